"""Reads a text that is still being written.

Parsers are generators that yield when they need more text. Each method here waits until its answer
is certain, so no parser can tell how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from warpfuse.chat.markers import Markers

T = TypeVar("T")
Parse = Generator[None, None, T]

SPACE = r"[ \t\r\n]*"
_SPACE = re.compile(SPACE)


class MalformedError(Exception):
    """The text is not what its start promised."""


class Scanner:
    """Of two literals that start alike, give the longer first."""

    def __init__(self, markers: Markers, text: str = "", has_ended: bool = False) -> None:
        self.markers = markers
        self.text = text
        self.has_ended = has_ended
        self.position = 0

    def peek(self, size: int = 1) -> Parse[str]:
        """The next characters, which are fewer only at the end."""
        while len(self.text) < self.position + size and not self.has_ended:
            yield
        return self.text[self.position : self.position + size]

    def span(self, characters: re.Pattern[str]) -> Parse[str]:
        """Takes a run of characters, given as a pattern like `[a-z]*`."""
        start = self.position
        while True:
            if run := characters.match(self.text, self.position):
                self.position = run.end()
            if self.position < len(self.text) or self.has_ended:
                return self.text[start : self.position]
            yield

    def take(self, *literals: str) -> Parse[str]:
        """Takes whichever comes next, and gives it, or else ""."""
        yield from self.peek()
        while found := self.markers.finder(literals, self.has_ended).match(
            self.text, self.position
        ):
            if found.lastindex:
                self.position = found.end()
                return literals[found.lastindex - 1]
            yield
        return ""

    def skip_space(self) -> Parse[str]:
        """Gives the character after it."""
        yield from self.span(_SPACE)
        return self.text[self.position : self.position + 1]

    def accept(self, *literals: str) -> Parse[str]:
        """As `take`, after any white space. That stays if no literal follows it."""
        start = self.position
        yield from self.skip_space()
        if not (literal := (yield from self.take(*literals))):
            self.position = start
        return literal

    def close(self, *literals: str) -> Parse[str]:
        """As `accept`, but also takes the start of one if the text ends there."""
        literal = yield from self.accept(*literals)
        rest = (
            self.text[self.position :].lstrip(" \t\r\n") if self.has_ended and not literal else ""
        )
        if rest and any(self.markers.mark(each).startswith(rest) for each in literals):
            self.position = len(self.text)
        return literal

    def expect(self, *literals: str) -> Parse[str]:
        if literal := (yield from self.accept(*literals)):
            return literal
        raise MalformedError

    def sees(self, *literals: str) -> Parse[str]:
        """As `accept`, but takes nothing."""
        start = self.position
        literal = yield from self.accept(*literals)
        self.position = start
        return literal

    def sees_end(self) -> Parse[bool]:
        start = self.position
        following = yield from self.skip_space()
        self.position = start
        return not following

    def until(self, write: Callable[[str], object], *literals: str) -> Parse[str]:
        """Writes the text as it comes, up to the first literal. Gives that, or "" at the end."""
        while True:
            found = self.markers.finder(literals, self.has_ended).search(self.text, self.position)
            start, self.position = self.position, found.start() if found else len(self.text)
            if start < self.position:
                write(self.text[start : self.position])
            if found and found.lastindex:
                return literals[found.lastindex - 1]
            if self.has_ended:
                return ""
            yield
