"""Counts the choices in flight, and refuses those for which the queue has no room."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from warpfuse.async_stream import AsyncStream
from warpfuse.server.errors import ApiError


class Admission:
    """A choice leaves when the engine ends it, whether or not its client has read it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._starting = 0
        self._running: set[AsyncStream] = set()  # some may have ended

    def in_flight(self) -> int:
        self._running -= {stream for stream in self._running if stream.done}
        return self._starting + len(self._running)

    @contextmanager
    def starting(self, count: int) -> Iterator[None]:
        most = self._capacity - count
        if self._starting + len(self._running) > most and self.in_flight() > most:
            raise ApiError("the queue is full; try again soon", status=429, code="queue_full")
        self._starting += count
        try:
            yield
        finally:
            self._starting -= count

    @contextmanager
    def running(self, streams: Sequence[AsyncStream]) -> Iterator[None]:
        self._running.update(streams)
        try:
            yield
        finally:
            self._running.difference_update(streams)
