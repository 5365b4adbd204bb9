"""Runs a Call and sends its reply, for as long as the client stays."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from warpfuse.async_stream import AsyncStream
from warpfuse.errors import Error
from warpfuse.results import Completion, Event
from warpfuse.server.call import Call, Json
from warpfuse.server.errors import (
    ApiError,
    as_api_error,
    blaming_the_request,
    encode,
    json_response,
)
from warpfuse.server.metrics import Metrics

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]

# A grammar can take seconds to compile, which must not hold up the requests without one.
_GRAMMAR_THREADS = ThreadPoolExecutor(2, "warpfuse-grammar")

T = TypeVar("T")


class Answer(Response):
    """Starlette's own responses notice a client's leaving only when they next write, if at all."""

    def __init__(self, call: Call, metrics: Metrics, capacity: int) -> None:
        super().__init__()
        self._call = call
        self._metrics = metrics
        self._capacity = capacity  # choices in flight

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _tasks([self._answer(scope, receive, send), _leaving(receive)]) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._running() as streams:
                if self._call.streams:
                    return await self._stream(streams, send)
                completions = [await _end_of(stream) for stream in streams]
            # With log-probabilities it can have many megabytes.
            response = await asyncio.to_thread(lambda: json_response(self._call.whole(completions)))
        except Exception as error:
            response = self._failure(error).response()
        await response(scope, receive, send)

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[list[AsyncStream]]:
        count = self._call.choice_count
        if self._metrics.in_flight + count > self._capacity:
            raise ApiError("the queue is full; try again soon", status=429, code="queue_full")
        self._metrics.in_flight += count
        streams: list[AsyncStream] = []
        threads = _GRAMMAR_THREADS if self._call.is_constrained else None
        try:
            # If this is cancelled, the thread's result is dropped, which cancels the requests.
            streams = await asyncio.get_running_loop().run_in_executor(threads, self._start)
            yield streams
        except asyncio.CancelledError:
            self._metrics.count_dropped(count - len(streams))
            raise
        finally:
            self._metrics.in_flight -= count
            for stream in streams:
                stream.cancel()
            for stream in streams:
                with suppress(Error, ValueError):
                    self._metrics.count_end(await stream.completion)

    def _start(self) -> list[AsyncStream]:
        streams = []
        with blaming_the_request(), ExitStack() as undo:
            for stream in self._call.start():
                undo.callback(stream.cancel)
                streams.append(stream)
            undo.pop_all()
        return streams

    async def _stream(self, streams: list[AsyncStream], send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            with suppress(OSError):  # the client left, which the other task is about to hear
                await send({"type": "http.response.body", "body": data, "more_body": more})

        def show(index: int, event: Event) -> bytes:
            choice = self._call.chunk_choice(index, event)
            return _event(self._call.chunk([choice])) if choice else b""

        async def relay(index: int, stream: AsyncStream) -> Completion:
            with suppress(ValueError):  # _end_of reports it
                async for event in stream.events(merge=True):
                    if event.prompt_logprobs:
                        await write(await asyncio.to_thread(show, index, event))
                    elif data := show(index, event):
                        await write(data)
                    await asyncio.sleep(0)  # one that is always ready must not starve the others
            completion = await _end_of(stream)
            await write(_event(self._call.chunk([self._call.last_choice(index, completion)])))
            return completion

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b""
        try:
            async with _tasks(relay(*each) for each in enumerate(streams)) as tasks:
                completions = await asyncio.gather(*tasks)
            if self._call.reports_usage:
                ending = _event(self._call.chunk([], self._call.usage(completions)))
        except Exception as error:
            ending = _event(self._failure(error).body)
        await write(ending + b"data: [DONE]\n\n", more=False)

    def _failure(self, error: Exception) -> ApiError:
        failure = as_api_error(error)
        self._metrics.count_error(failure.status)
        return failure


def _event(value: Json) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


async def _end_of(stream: AsyncStream) -> Completion:
    try:
        completion = await stream.completion
    except ValueError as error:
        raise ApiError(str(error)) from None
    if completion.finish_reason == "cancelled":
        raise ApiError("the server is shutting down", status=503)
    return completion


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
