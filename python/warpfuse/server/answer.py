"""Runs a Call and sends its reply, for as long as the client stays."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from warpfuse.async_stream import AsyncStream
from warpfuse.errors import Error
from warpfuse.results import Completion, Event
from warpfuse.server.admission import Admission
from warpfuse.server.call import Call
from warpfuse.server.errors import (
    ApiError,
    as_api_error,
    blaming_the_request,
    encode,
    json_response,
)
from warpfuse.server.metrics import Metrics
from warpfuse.server.validation import Json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]

_LARGE_BYTES = 1 << 18  # of a body, or of a body times its choices

T = TypeVar("T")


class Answer(Response):
    """Starlette's own responses notice a client's leaving only when they next write, if at all."""

    def __init__(
        self, read: Callable[[], Call], body_bytes: int, admission: Admission, metrics: Metrics
    ) -> None:
        super().__init__()
        self._read = read
        self._body_bytes = body_bytes
        self._admission = admission
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _tasks([self._answer(scope, receive, send), _leaving(receive)]) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reading = _threads(scope["path"], self._body_bytes > _LARGE_BYTES)
            call = await self._prepare(1, reading, self._read)
            async with self._running(call) as streams:
                if call.streams:
                    return await self._stream(call, streams, send)
                with _blaming_the_constraint():
                    completions = [await stream.completion for stream in streams]
            # With log-probabilities it can have many megabytes.
            showing = _threads("reply", call.options["logprobs"] is not None)
            response = await _in_thread(showing, lambda: json_response(call.whole(completions)))
        except Exception as error:
            response = self._failure(error).response()
        await response(scope, receive, send)

    async def _prepare(self, choices: int, threads: Executor, work: Callable[[], T]) -> T:
        """Work that comes before the engine's, and counts in the queue as that does."""
        with self._admission.starting(choices), blaming_the_request():
            try:
                return await _in_thread(threads, work)
            except asyncio.CancelledError:
                self._metrics.count_dropped(choices)
                raise

    @asynccontextmanager
    async def _running(self, call: Call) -> AsyncIterator[list[AsyncStream]]:
        is_large = self._body_bytes * call.n > _LARGE_BYTES
        starting = _threads("grammar" if call.is_constrained else "start", is_large)
        # If this is cancelled, the thread's result is dropped, which cancels the requests.
        streams = await self._prepare(call.choice_count, starting, call.start)
        try:
            with self._admission.running(streams):
                yield streams
        finally:
            for stream in streams:
                stream.cancel()
            for stream in streams:
                with suppress(Error, ValueError):
                    self._metrics.count_end(await stream.completion)

    async def _stream(self, call: Call, streams: list[AsyncStream], send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            with suppress(OSError):  # the client left, which the other task is about to hear
                await send({"type": "http.response.body", "body": data, "more_body": more})

        def show(index: int, event: Event) -> bytes:
            choice = call.chunk_choice(index, event)
            return _event(call.chunk([choice])) if choice else b""

        async def relay(index: int, stream: AsyncStream) -> Completion:
            with _blaming_the_constraint():
                async for event in stream.events(merge=True):
                    if event.prompt_logprobs:
                        await write(await _in_thread(_threads("reply", True), show, index, event))
                    elif data := show(index, event):
                        await write(data)
                    await asyncio.sleep(0)  # one that is always ready must not starve the others
                completion = await stream.completion
            await write(_event(call.chunk([call.last_choice(index, completion)])))
            return completion

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b""
        try:
            async with _tasks(relay(*each) for each in enumerate(streams)) as tasks:
                completions = await asyncio.gather(*tasks)
            if call.reports_usage:
                ending = _event(call.chunk([], call.usage(completions)))
        except Exception as error:
            ending = _event(self._failure(error).body)
        await write(ending + b"data: [DONE]\n\n", more=False)

    def _failure(self, error: Exception) -> ApiError:
        failure = as_api_error(error)
        self._metrics.count_error(failure.status)
        return failure


@cache
def _threads(purpose: str, is_large: bool) -> Executor:
    """Work waits only behind its like. Few threads take large work, which bounds its memory."""
    return ThreadPoolExecutor(2 if is_large else 8, "warpfuse-server")


def _in_thread(threads: Executor, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


def _event(value: Json) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


@contextmanager
def _blaming_the_constraint() -> Iterator[None]:
    """A running request fails with a ValueError if its constraint leaves it no token."""
    try:
        yield
    except ValueError as error:
        raise ApiError(str(error)) from None


async def _leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@asynccontextmanager
async def _tasks(
    coroutines: Iterable[Coroutine[Any, Any, T]],
) -> AsyncIterator[list[asyncio.Task[T]]]:
    """None of them outlives the block."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
