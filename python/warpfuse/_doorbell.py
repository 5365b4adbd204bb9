"""Lets coroutines wait for requests, with one file descriptor per event loop and no thread."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from warpfuse import _native


class _Listener:
    """Answers one event loop's doorbell, and wakes the coroutines whose requests rang it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._doorbell = _native.Doorbell()
        self._waiters: dict[int, set[asyncio.Future[None]]] = {}  # by the id of their request
        loop.add_reader(self._doorbell.fileno(), self._answer)

    async def wait(self, request: _native.Stream, is_ready: Callable[[float], bool]) -> None:
        """Waits for the request's next token or its end, unless it `is_ready` already."""
        key, waiter = id(request), self._loop.create_future()
        waiters = self._waiters.setdefault(key, set())
        waiters.add(waiter)
        try:
            self._doorbell.expect(request, key)
            if not is_ready(0.0):  # only now, since what came before it was expected rang no bell
                await waiter
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[key]
                self._doorbell.forget(key)
            if not self._waiters:
                self._close()

    def _answer(self) -> None:
        for key in self._doorbell.answer():
            for waiter in self._waiters.get(key, ()):
                if not waiter.done():
                    waiter.set_result(None)

    def _close(self) -> None:
        _listeners.pop(id(self._loop), None)
        self._loop.remove_reader(self._doorbell.fileno())
        del self._doorbell  # a traceback may keep this listener alive for long


# By the id of their loop. Nothing here keeps alive the waiters of a loop that was abandoned.
_listeners: WeakValueDictionary[int, _Listener] = WeakValueDictionary()


def listener_of(loop: asyncio.AbstractEventLoop) -> _Listener:
    """To be waited on at once: it closes when its last waiter leaves."""
    listener = _listeners.get(id(loop))
    if listener is None:
        listener = _listeners[id(loop)] = _Listener(loop)
    return listener
