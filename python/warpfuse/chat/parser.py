"""Parts a reply into reasoning, text and calls while it is written. A format says what is which."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Literal, NamedTuple

from warpfuse.chat.scanner import MalformedError, Parse, Scanner
from warpfuse.chat.values import from_json
from warpfuse.results import Delta, ToolCall

if TYPE_CHECKING:
    from warpfuse.chat.rules import ReplyRules

Kind = Literal["reasoning", "text"]


class Span(NamedTuple):
    """A part of the scanner's text that was given out, and how its tokens were spelled."""

    start: int
    end: int
    spellings: dict[int, str]


@dataclass
class _Call:
    name: str
    id: str  # empty if the call is not given out
    arguments: list[str] = field(default_factory=list)


def call_ids() -> Callable[[int], str]:
    """Names the calls of one reply by their index."""
    stem = secrets.token_hex(10)
    return lambda index: f"call_{stem}{index:04x}"


class ReplyParser(Scanner):
    """White space next to markup is dropped, except after it where it parts two texts."""

    def __init__(self, rules: ReplyRules, call_id: Callable[[int], str]) -> None:
        super().__init__(rules.markers)
        self.rules = rules
        self.calls: list[ToolCall] = []
        self.spans: dict[Kind, list[Span]] = {"reasoning": [], "text": []}
        self._call_id = call_id
        self._deltas: list[Delta] = []
        self._pending = 0  # where the text starts that is neither given out nor dropped
        self._follows_markup = False
        self._call: _Call | None = None
        self._last_was_call = False
        self._steps = self._read()

    def push(self, text: str, *, last: bool = False) -> list[Delta]:
        """Takes more of the reply, with its markers marked, and gives what is now certain."""
        self.text += text
        self.has_ended = last
        next(self._steps, None)
        deltas, self._deltas = self._deltas, []
        return deltas if len(deltas) < 2 else _joined(deltas)

    # The rest is for formats.

    def read(self, kind: Kind, *stops: str) -> Parse[str]:
        """Gives out what comes before the first of `stops`, as Scanner.until."""
        keeps_space = kind == "text" and not self.rules.has_markup
        return self.until(lambda _: self._give(kind, keeps_space), *stops)

    def end_text(self) -> None:
        """Gives out the white space that a text ends in."""
        if not self._follows_markup:
            self._give("text", keeps_space=True)

    def drop_markup(self, *, trim: bool = True) -> None:
        """Drops all that was taken since the last text."""
        self._pending = self.position
        self._follows_markup = trim

    def read_calls(self, calls: Parse[None]) -> Parse[bool]:
        """Whatever `calls` takes that is no call to an offered tool is text."""
        self._last_was_call = False
        try:
            yield from calls
        except MalformedError:
            self._abandon_call()
            return False
        if self._last_was_call:
            self.drop_markup()
        else:
            self._give("text", spellings=self.markers.spelled)
        return True

    def start_call(self, name: str) -> None:
        is_given = name in self.rules.tools and not (self.calls and self.rules.one_call)
        self._call = _Call(name, self._call_id(len(self.calls)) if is_given else "")
        if is_given:
            self._deltas.append(Delta("call", name, self._call.id))
        self.write_arguments("{")

    def write_arguments(self, text: str) -> None:
        """The JSON between the braces. The last is kept back, so a broken call is never valid."""
        if self._call and text:
            self._call.arguments.append(text)
            if self._call.id:
                self._deltas.append(Delta("arguments", text, self._call.id))

    def end_call(self) -> None:
        if (call := self._call) is None:
            raise MalformedError
        arguments = from_json("".join(call.arguments) + "}")
        self.write_arguments("}")
        self._call = None
        if call.id:
            self.calls.append(ToolCall(name=call.name, arguments=arguments, id=call.id))
        self._last_was_call = call.name in self.rules.tools
        if self._last_was_call:
            self.drop_markup()
        else:
            self._give("text", spellings=self.markers.spelled)

    def _read(self) -> Parse[None]:
        yield from self.rules.format.read(self)
        self.end_text()

    def _abandon_call(self) -> None:
        call, self._call = self._call, None
        self._give("text", spellings=self.markers.spelled if call else None)
        if call and call.id:
            self._deltas[-1] = Delta("broken_call", self._deltas[-1].text, call.id)

    def _give(
        self, kind: Kind, keeps_space: bool = False, spellings: dict[int, str] | None = None
    ) -> None:
        """Gives out what was taken. White space at its end waits to see what follows."""
        text = self.text[self._pending : self.position]
        if self._follows_markup and not self.spans[kind]:
            text = text.lstrip()
        start = self.position - len(text)
        if text := text if keeps_space else text.rstrip():
            span = Span(start, start + len(text), spellings or self.markers.visible)
            self._pending = span.end
            self._follows_markup = False
            self.spans[kind].append(span)
            if shown := text if text.isascii() else text.translate(span.spellings):
                self._deltas.append(Delta(kind, shown))


def _joined(deltas: list[Delta]) -> list[Delta]:
    runs = groupby(deltas, key=lambda delta: (delta.kind, delta.call_id))
    return [Delta(kind, "".join(d.text for d in run), call_id) for (kind, call_id), run in runs]
