"""Runs a Call and sends its reply, for as long as the client stays."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from warpfuse.async_stream import AsyncStream
from warpfuse.errors import Error
from warpfuse.results import Completion
from warpfuse.server.admission import Admission
from warpfuse.server.errors import blaming_the_constraint, blaming_the_request
from warpfuse.server.exchange import Exchange, json_response
from warpfuse.server.protocols.call import Call
from warpfuse.server.validation import Json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]

_LARGE_BYTES = 1 << 18  # of a body, or of a body times its choices
_EVENTS_PER_TURN = 16  # after which a stream that is always ready lets the others run
_PING_SECONDS = 15

T = TypeVar("T")


class Answer(Response):
    """Starlette's own responses notice a client's leaving only when they next write, if at all.

    `read` gives the Call, or the reply itself if nothing is to be generated.
    """

    def __init__(
        self,
        read: Callable[[], Call | Json],
        body_bytes: int,
        admission: Admission,
        exchange: Exchange,
    ) -> None:
        super().__init__()
        self._read = read
        self._body_bytes = body_bytes
        self._admission = admission
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _tasks([self._answer(scope, receive, send), _leaving(receive)]) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            ending = await self._run(send)
        except Exception as error:
            ending = self._exchange.refuse(error)
        finally:
            self._exchange.log()
        await ending(scope, receive, send)

    async def _run(self, send: Send) -> ASGIApp:
        """Gives what sends the reply, or the end of its stream."""
        reading = _threads(self._exchange.route, self._body_bytes > _LARGE_BYTES)
        call = await self._prepare(1, reading, self._read)
        if not isinstance(call, Call):
            self._exchange.status = 200
            return json_response(call)
        async with self._running(call) as streams:
            if call.streams:
                ending = await self._stream(call, streams, send)
                return lambda *_: _write(send, ending, more=False)
            with blaming_the_constraint():
                async with _tasks(stream.completion for stream in streams) as tasks:
                    completions = await asyncio.gather(*tasks)
        # With log-probabilities it can have many megabytes.
        showing = _threads("reply", call.options["logprobs"] is not None)
        response = await _in_thread(showing, lambda: json_response(call.whole(completions)))
        self._exchange.status = 200
        return response

    async def _prepare(self, choices: int, threads: Executor, work: Callable[[], T]) -> T:
        """Work that comes before the engine's, and counts in the queue as that does."""
        with self._admission.starting(choices), blaming_the_request():
            try:
                return await _in_thread(threads, work)
            except asyncio.CancelledError:
                self._exchange.count_dropped(choices)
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
            ended = []
            for stream in streams:
                with suppress(Error, ValueError):
                    ended.append(await stream.completion)
            self._exchange.count_ends(ended, call.n)

    async def _stream(self, call: Call, streams: list[AsyncStream], send: Send) -> bytes:
        """Sends all but the last events, which it gives."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await _write(send, call.opening())
            relays = (_relay(call, index, stream, send) for index, stream in enumerate(streams))
            async with _tasks(relays) as tasks, _tasks([_ping(call, send)]):
                ending = call.closing(await asyncio.gather(*tasks))
        except Exception as error:
            return call.failing(self._exchange.fail(error))
        self._exchange.status = 200
        return ending


async def _relay(call: Call, index: int, stream: AsyncStream, send: Send) -> Completion:
    """The loop that every streamed token goes through."""
    count = 0
    with blaming_the_constraint():
        async for event in stream.events(merge=True):
            if event.prompt_logprobs:
                await _write(
                    send, await _in_thread(_threads("reply", True), call.show, index, event)
                )
            else:
                await _write(send, call.show(index, event))
            if (count := count + 1) % _EVENTS_PER_TURN == 0:
                await asyncio.sleep(0)
        completion = await stream.completion
    await _write(send, call.show_end(index, completion))
    return completion


async def _ping(call: Call, send: Send) -> None:
    while True:
        await asyncio.sleep(_PING_SECONDS)
        await _write(send, call.ping())


async def _write(send: Send, data: bytes, more: bool = True) -> None:
    if data or not more:
        try:  # noqa: SIM105 (suppress costs more than the rest of this function)
            await send({"type": "http.response.body", "body": data, "more_body": more})
        except OSError:  # the client left, which another task is about to hear
            pass


@cache
def _threads(purpose: str, is_large: bool) -> Executor:
    """Work waits only behind its like. Few threads take large work, which bounds its memory."""
    return ThreadPoolExecutor(2 if is_large else 8, "warpfuse-server")


def _in_thread(threads: Executor, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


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
