"""A running request, and the wait for a list of them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence

from warpfuse import _native
from warpfuse._reader import Reader
from warpfuse.progress import progress_bar
from warpfuse.results import Completion, Event

# Python runs signal handlers only between native calls, so this bounds the wait for Ctrl-C.
_WAIT_SECONDS = 0.05
_BAR_DELAY_SECONDS = 1.0


class Stream:
    """An iterator of text pieces, which join to what `generate` returns.

    The request runs ahead whether or not it is read. Leaving a `with` block, dropping the stream,
    and Ctrl-C while waiting on it all cancel the request.
    """

    def __init__(self, request: _native.Stream, reader: Reader, engine: _native.Engine) -> None:
        self._request = request
        self._reader = reader
        self._engine = engine  # a request may outlive the caller's last reference to its engine
        self._reading = threading.Lock()  # the native stream takes one reader at a time

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        for event in self.events():
            if event.text:
                return event.text
        raise StopIteration

    def events(self, *, merge: bool = False) -> Iterator[Event]:
        """The rest of the stream, with token ids and log-probabilities beside the text.

        An event has one token, or with `merge` every token that is ready.
        """
        while True:
            self._wait(self._reader.request.wait_for_event)
            with self._reading:
                event = self._reader.next_event(merge)
            if event is None:
                return
            yield event

    @property
    def completion(self) -> Completion:
        """Everything from the first token on. Waits for the request to end."""
        self._wait(self._reader.request.wait_for_end)
        return self._reader.completion()

    @property
    def done(self) -> bool:
        """Whether the request has ended, however much of it is still to be read."""
        return self._reader.request.wait_for_end(0.0)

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


def wait_for_all(streams: Sequence[Stream], max_batch: int, progress: bool) -> list[Completion]:
    """The completions of streams that were started in this order. The bar counts those ended."""
    completions: list[Completion] = []
    bar = progress_bar(
        "generating", len(streams), "prompt", wanted=progress, delay=_BAR_DELAY_SECONDS
    )
    with bar as show:
        for oldest in streams:
            while not oldest._reader.request.wait_for_end(_WAIT_SECONDS):
                # Even with no bar, since a chat meets its stop strings only when it is looked at.
                show(len(completions) + _count_ended(streams[len(completions) :], max_batch))
            completions.append(oldest.completion)
            show(len(completions))
    return completions


def _count_ended(streams: Sequence[Stream], max_batch: int) -> int:
    ended = 0
    for index, stream in enumerate(streams):
        if index - ended == max_batch:  # a whole batch is ahead, so the rest are still queued
            break
        ended += stream.done
    return ended
