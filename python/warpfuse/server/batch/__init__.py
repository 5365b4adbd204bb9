"""Runs a file of the server's requests, in OpenAI's batch format, with no HTTP."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence

from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error, ModelError
from warpfuse.server.batch.requests import Request
from warpfuse.server.batch.results import Results
from warpfuse.server.errors import (
    ApiError,
    as_api_error,
    blaming_the_constraint,
    blaming_the_request,
)
from warpfuse.server.protocols import read_request
from warpfuse.server.protocols.call import Call
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json


async def run_batch(
    requests: Sequence[Request],
    results: Results,
    engine: InferenceEngine,
    settings: ServerSettings,
    report: Callable[[int], object],
) -> None:
    """Gives `report` the number of requests that are done. A failing engine ends the run."""
    count = itertools.count(1)

    async def work(shared: Iterator[Request]) -> None:
        for request in shared:
            outcome: Json | ApiError
            try:
                outcome = await _reply(request, engine, settings)
            except Exception as error:
                if isinstance(error, Error) and not isinstance(error, ModelError):
                    raise
                outcome = as_api_error(error)
            results.add(request, outcome)
            report(next(count))
            await asyncio.sleep(0)  # a run of bad lines must not hold up other results

    waiting = iter(requests)
    # Twice a batch, so that the engine always has the next request.
    await asyncio.gather(*(work(waiting) for _ in range(2 * engine.info.max_batch)))


async def _reply(request: Request, engine: InferenceEngine, settings: ServerSettings) -> Json:
    if request.fault:
        raise ApiError(request.fault)
    with blaming_the_request():
        # The command names the model, whichever one the file was written for.
        call = read_request(request.url, request.body() | {"model": None}, engine, settings)
        if not isinstance(call, Call):
            return call
        streams = call.start()
    with blaming_the_constraint():
        return call.whole(await asyncio.gather(*(stream.completion for stream in streams)))
