"""A running request, for asyncio."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from warpfuse import _native
from warpfuse._reader import Reader
from warpfuse.results import Completion, Event

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class AsyncStream:
    """An asynchronous iterator of text pieces, which join to what `generate` returns.

    The request runs ahead whether or not it is read. Leaving an `async with` block, dropping the
    stream, and cancelling a task that waits on it all cancel the request. A stream belongs to the
    first event loop that waits on it, until that loop closes.
    """

    def __init__(self, request: _native.Stream, reader: Reader, engine: _native.Engine) -> None:
        self._request = request
        self._reader = reader
        self._engine = engine  # a request may outlive the caller's last reference to its engine
        self._loop: AbstractEventLoop | None = None

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> str:
        while event := await self._next_event(merge=False):
            if event.text:
                return event.text
        raise StopAsyncIteration

    async def events(self, *, merge: bool = False) -> AsyncIterator[Event]:
        """The rest of the stream, with token ids and log-probabilities beside the text.

        An event has one token, or with `merge` every token that is ready.
        """
        while event := await self._next_event(merge):
            yield event

    @property
    def completion(self) -> Coroutine[Any, Any, Completion]:
        """Everything from the first token on. Awaiting it waits for the request to end."""
        return self._complete()

    @property
    def done(self) -> bool:
        """Whether the request has ended, however much of it is still to be read."""
        return self._reader.request.wait_for_end(0.0)

    def cancel(self) -> None:
        """Ends the request, if it is still running. Any thread may call this."""
        self._request.cancel()

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    async def _next_event(self, merge: bool) -> Event | None:
        await self._wait(self._reader.request.wait_for_event)
        return self._reader.next_event(merge)

    async def _complete(self) -> Completion:
        await self._wait(self._reader.request.wait_for_end)
        return self._reader.completion()

    async def _wait(self, is_ready: Callable[[float], bool]) -> None:
        # Late, since asyncio would slow the import of warpfuse for everyone.
        import asyncio

        from warpfuse import _doorbell

        while not is_ready(0.0):
            self._belong_to(loop := asyncio.get_running_loop())
            try:
                await _doorbell.listener_of(loop).wait(self._request, is_ready)
            except BaseException:
                self.cancel()  # the traceback may keep this stream alive for long
                raise

    def _belong_to(self, loop: AbstractEventLoop) -> None:
        if self._loop is None or self._loop.is_closed():
            self._loop = loop
        if self._loop is not loop:  # a request wakes only one loop, so the other would hang
            raise RuntimeError("this stream belongs to another event loop; read it in that one")
