"""Makes Events and a Completion of what a native request gives."""

from typing import Protocol

from warpfuse import _native
from warpfuse.results import Completion, Event


class Reader(Protocol):
    """Its methods may block."""

    def next_event(self, merge: bool) -> Event | None: ...
    def completion(self) -> Completion: ...


class TextReader:
    """For a prompt that is no chat."""

    def __init__(self, request: _native.Stream) -> None:
        self._request = request

    def next_event(self, merge: bool) -> Event | None:
        fields = self._request.next(merge)
        return None if fields is None else Event(**fields)

    def completion(self) -> Completion:
        return Completion(**self._request.completion())
