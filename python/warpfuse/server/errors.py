"""Failures, in the shapes that OpenAI and Anthropic give them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warpfuse.errors import DeviceError, Error, ModelError
from warpfuse.server import log

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.anthropic_message = message

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, self._usual_type("server_error"))
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, self._usual_type("api_error"))
        return {"type": kind, "message": self.anthropic_message}

    def body(self, path: str) -> dict[str, Any]:
        """In the protocol of the route."""
        if "/v1/messages" in path:
            return {"type": "error", "error": self.for_anthropic()}
        return {"error": self.for_openai()}

    def _usual_type(self, of_server: str) -> str:
        return of_server if self.status >= 500 else "invalid_request_error"


def prompt_too_long(tokens: int | str, context: int) -> ApiError:
    """In each vendor's own words, on which agents shorten their history and try again."""
    cure = "or raise max_context and kv_cache_tokens if the model allows"
    error = ApiError(
        f"This model's maximum context length is {context} tokens. However, your messages resulted "
        f"in {tokens} tokens. Please reduce the length of the messages, {cure}.",
        code="context_length_exceeded",
    )
    error.anthropic_message = (
        f"prompt is too long: {tokens} tokens > {context - 1} maximum; shorten it, {cure}"
    )
    return error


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
        raise ApiError(str(error)) from None


@contextmanager
def blaming_the_constraint() -> Iterator[None]:
    """A running request fails with a ValueError if its constraint leaves it no token."""
    try:
        yield
    except ValueError as error:
        raise ApiError(str(error)) from None
