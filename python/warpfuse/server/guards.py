"""What a request must pass before its fields are looked at."""

import hashlib
import hmac
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from warpfuse import _strict_json
from warpfuse.server.errors import ApiError

MAX_NESTING = 64


def check_key(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Digests have one length, so the time does not tell the key's either.
    theirs, ours = (
        hashlib.sha256(key).digest() for key in (given.strip().encode("latin-1"), api_key.encode())
    )
    if not hmac.compare_digest(theirs, ours) or scheme.lower() != "bearer":
        raise ApiError(
            "the API key is wrong or missing; send it as `Authorization: Bearer KEY`",
            status=401,
            code="invalid_api_key",
        )


async def read_json(request: Request, max_bytes: int) -> Any:
    # A web page may send any other type to any address, without the browser asking the server.
    content_type = request.headers.get("content-type", "").lower()
    if "origin" in request.headers and not content_type.startswith("application/json"):
        raise ApiError("the Content-Type must be application/json")
    body = await _read_body(request, max_bytes)
    try:
        value = _strict_json.read(body.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    _check_nesting(value)
    return value


async def _read_body(request: Request, max_bytes: int) -> bytearray:
    too_large = ApiError(f"the body is over the limit of {max_bytes} bytes", status=413)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise ApiError("the client left before the end of its body") from None
    return body


def _check_nesting(value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [x for each in containers for x in (each.values() if type(each) is dict else each)]
    raise ApiError(f"the body is nested too deeply: the limit is {MAX_NESTING} levels")
