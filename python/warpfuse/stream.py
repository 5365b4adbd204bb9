"""A running request."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator

from warpfuse import _native
from warpfuse.results import Completion, Event

# Python runs signal handlers only between native calls, so this bounds the wait for Ctrl-C.
_WAIT_SECONDS = 0.05


class Stream:
    """An iterator of text pieces, which join to what `generate` returns.

    The request runs ahead whether or not it is read. Leaving a `with` block, dropping the stream,
    and Ctrl-C while waiting on it all cancel the request.
    """

    def __init__(self, request: _native.Stream, engine: _native.Engine) -> None:
        self._request = request
        self._engine = engine  # a request may outlive the caller's last reference to its engine
        self._reading = threading.Lock()  # the native stream takes one reader at a time

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        for event in self.events():
            if event.text:
                return event.text
        raise StopIteration

    def events(self) -> Iterator[Event]:
        """The rest of the stream, with token ids and log-probabilities beside the text."""
        while True:
            self._wait(self._request.wait_for_event)
            with self._reading:
                fields = self._request.next()
            if fields is None:
                return
            yield Event(**fields)

    @property
    def completion(self) -> Completion:
        """Everything from the first token on. Waits for the request to end."""
        self._wait(self._request.wait_for_end)
        return Completion(**self._request.completion())

    def cancel(self) -> None:
        """Ends the request, if it is still running. Any thread may call this."""
        self._request.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _wait(self, is_ready: Callable[[float], bool]) -> None:
        try:
            while not is_ready(_WAIT_SECONDS):
                pass
        except BaseException:
            self.cancel()  # the traceback may keep this stream alive for long
            raise
