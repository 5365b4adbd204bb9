"""One HTTP request, from its arrival to its line in the log."""

import time
from collections.abc import Mapping

from fastapi import Request, Response

from warpfuse.results import Completion
from warpfuse.server import log
from warpfuse.server.encoding import encode
from warpfuse.server.errors import ApiError, as_api_error
from warpfuse.server.metrics import Metrics

CLIENT_LEFT = 499  # nginx's status for it

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, "application/json")


class Exchange:
    """The log gets `route` and never the path, which is the client's text."""

    def __init__(self, request: Request, route: str, metrics: Metrics) -> None:
        self.route = route
        self.status = CLIENT_LEFT  # until it is answered
        self._path: str = request.scope["path"]
        self._metrics = metrics
        self._arrival = time.monotonic()
        self._completions: list[Completion] = []
        self._choices_per_prompt = 1

    def count_ends(self, completions: list[Completion], choices_per_prompt: int) -> None:
        self._completions, self._choices_per_prompt = completions, choices_per_prompt
        for completion in completions:
            self._metrics.count_end(completion)

    def count_dropped(self, choices: int) -> None:
        self._metrics.count_dropped(choices)

    def fail(self, error: Exception) -> ApiError:
        failure = as_api_error(error)
        self.status = failure.status
        self._metrics.count_error(failure.status)
        return failure

    def refuse(self, error: Exception) -> Response:
        failure = self.fail(error)
        return json_response(failure.body(self._path), self.status, _HEADERS.get(self.status))

    def log(self) -> None:
        line = f"{self.route} status={self.status}"
        if ended := self._completions:
            firsts = ended[:: self._choices_per_prompt]
            line += (
                f" prompt_tokens={sum(each.prompt_tokens for each in firsts)}"
                f" cached_tokens={sum(each.cached_tokens for each in firsts)}"
                f" generated_tokens={sum(len(each.token_ids) for each in ended)}"
                f" finish={','.join(sorted({each.finish_reason for each in ended}))}"
            )
        if waits := [each.time_to_first_token for each in ended if each.token_ids]:
            line += f" first_token={min(waits):.3f}s"
        log.info(f"{line} total={time.monotonic() - self._arrival:.3f}s")
