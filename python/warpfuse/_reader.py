"""Makes Events and a Completion of what a native request gives."""

from typing import Protocol

from warpfuse import _native
from warpfuse.results import Completion, Event


class Request(Protocol):
    """What can be waited for: a native request, or what stands in for one."""

    def wait_for_event(self, seconds: float, /) -> bool: ...
    def wait_for_end(self, seconds: float, /) -> bool: ...


class Reader(Protocol):
    """Its methods may block, unless its request was waited for."""

    @property
    def request(self) -> Request: ...
    def next_event(self, merge: bool) -> Event | None: ...
    def completion(self) -> Completion: ...


class TextReader:
    """For a prompt that is no chat."""

    def __init__(self, request: _native.Stream) -> None:
        self.request = request

    def next_event(self, merge: bool) -> Event | None:
        fields = self.request.next(merge)
        return None if fields is None else Event(**fields)

    def completion(self) -> Completion:
        return Completion(**self.request.completion())
