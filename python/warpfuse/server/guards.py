"""What a request must pass before its fields are looked at."""

import asyncio
import hashlib
import hmac
import ipaddress
import re

from fastapi import Request
from starlette.requests import ClientDisconnect

from warpfuse.server.errors import ApiError
from warpfuse.server.settings import ServerSettings

# No public name server can answer for these.
_LOCAL_NAME = re.compile(r"(.+\.)?localhost|host\.docker\.internal")


def check_host(request: Request, settings: ServerSettings) -> None:
    """Stops DNS rebinding, by which a web page reaches loopback under its own site's name."""
    arrived_at = _as_address((request.scope.get("server") or [""])[0])
    if settings.api_key is not None or arrived_at is None or not arrived_at.is_loopback:
        return
    host = request.headers.get("host", "localhost")  # a browser always sends one
    name = re.sub(r":\d*$", "", host).lower().removesuffix(".")
    allowed = {each.lower() for each in settings.allow_host}
    if not (_as_address(name.strip("[]")) or _LOCAL_NAME.fullmatch(name) or allowed & {name, "*"}):
        raise ApiError(
            f"this server has no API key, and does not answer to the host {name[:200]!r}; call it "
            "as localhost, or start it with --allow-host or --api-key",
            status=403,
            code="host_not_allowed",
        )


def _as_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def check_key(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""
    # Digests have one length, so the time does not tell the key's either.
    ours = hashlib.sha256(api_key.encode()).digest()
    theirs = (hashlib.sha256(key.strip().encode("latin-1")).digest() for key in given)
    if not any(hmac.compare_digest(each, ours) for each in theirs):
        raise ApiError(
            "the API key is wrong or missing; send it as `Authorization: Bearer KEY` or "
            "`x-api-key: KEY`",
            status=401,
            code="invalid_api_key",
        )


async def read_body(request: Request, settings: ServerSettings) -> bytearray:
    # A web page may send any other type to any address, without the browser asking the server.
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and content_type != "application/json":
        raise ApiError("the Content-Type must be application/json")
    seconds = settings.timeout_seconds
    try:
        return await asyncio.wait_for(_receive(request, settings.max_body_bytes), seconds)
    except asyncio.TimeoutError:
        raise ApiError(f"the body did not arrive within {seconds} s", status=408) from None
    except ClientDisconnect:
        raise ApiError("the client left before the end of its body") from None


async def _receive(request: Request, max_bytes: int) -> bytearray:
    too_large = ApiError(f"the body is over the limit of {max_bytes} bytes", status=413)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > max_bytes:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > max_bytes:
            raise too_large
    return body
