"""Failures, in the shape that OpenAI gives them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi import Response
from pydantic_core import to_json

from warpfuse.errors import DeviceError, Error, ModelError
from warpfuse.server import log

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def encode(value: object) -> bytes:
    # In ASCII, since some clients end an event's line at U+0085 or U+2028.
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, "application/json")


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, DeviceError):
        return ApiError(str(error), status=503)
    if isinstance(error, ModelError):
        return ApiError(str(error), status=500)
    if isinstance(error, Error):  # the engine is closed
        return ApiError("the server is shutting down", status=503)
    log.failure(error)
    return ApiError("the server failed; its log has the cause", status=500)


@contextmanager
def blaming_the_request() -> Iterator[None]:
    """Around the start of a request, when the engine checks it."""
    try:
        yield
    except (TypeError, ValueError, ModelError) as error:
        too_long = "max_context" in str(error) or "kv_cache_tokens" in str(error)
        raise ApiError(str(error), code="context_length_exceeded" if too_long else None) from None
