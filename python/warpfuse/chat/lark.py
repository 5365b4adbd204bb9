"""Builds a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never backtracks. So free text and the literal that ends it must be one
terminal, or the text would swallow the start of the literal.
"""

import json
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from warpfuse._grammar import JSON_LAYOUT
from warpfuse.chat.markers import Markers
from warpfuse.chat.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
_MAX_CHARACTERS = 2_000_000


class Lark:
    """Methods take and give expressions."""

    def __init__(self, markers: Markers, parameters: Mapping[str, Schema], one_call: bool) -> None:
        self.markers = markers
        self.parameters = parameters  # by tool
        self.one_call = one_call
        self._names: dict[Hashable, str] = {}
        self._bodies: dict[str, str] = {}
        self._size = 0

    def source(self, *start: str) -> str:
        rules = {"start": " ".join(start), **self._bodies}
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def declare(self, key: Hashable) -> tuple[str, bool]:
        """The name of a rule that may refer to itself, and whether it is still to be defined."""
        is_new = key not in self._names
        return self._names.setdefault(key, f"rule{len(self._names)}"), is_new

    def define(self, name: str, body: str) -> str:
        self._size += 0 if name in self._bodies else len(body)
        if self._size > _MAX_CHARACTERS:
            raise ValueError(f"their grammar passes the limit of {_MAX_CHARACTERS} characters")
        self._bodies[name] = body
        return name

    def rule(self, body: str) -> str:
        return self.define(self.declare(body)[0], body)

    def terminal(self, body: str) -> str:
        return self.define(self.declare(body)[0].upper(), body)

    def shortest(self, terminal: str) -> str:
        """Ends at its first match."""
        name = self.declare(("lazy", terminal))[0]
        self.define(f"{name}[lazy]", terminal)
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        """A format's own text, in which markers are their tokens."""
        pieces = re.findall(r"[\ud800-\udfff]|[^\ud800-\udfff]+", self.markers.mark(text))
        tokens = self.markers.tokens
        return " ".join(f"<[{tokens[x].id}]>" if x in tokens else quote(x) for x in pieces)

    def json(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            schema = {"allOf": [schema]}
        own = schema.get("x-guidance", {})
        layout = {**JSON_LAYOUT, **own} if isinstance(own, dict) else own
        return self.rule("%json " + json.dumps({**schema, "x-guidance": layout}, allow_nan=False))

    def calls(self, call: str, separator: str = "") -> str:
        """One call, and more if the request allows them."""
        return call if self.one_call else f"{call} ({self.literal(separator)} {call})*"

    def text_until(self, end: str, text: str = ANY_TEXT, start: str = "") -> str:
        """`start`, then `text` up to the first `end`, and that."""
        if self.markers.is_token(end):
            return f"{self.literal(start)} {self.terminal(text)}? {self.literal(end)}"
        return self.shortest(f"{quote(start)} ({text}) {quote(end)}")

    def any_text(self, *but: str) -> str:
        """Text that may hold the tokens of markers, but for some."""
        ids = [f"<[{t.id}]>" for t in self.markers.tokens.values() if t.text not in but]
        return f"{self.either([self.terminal('/(?s:.+)/'), *ids])}*"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def text_of_length(schema: Schema, start: str = ".") -> str:
    """A part of a terminal. The characters that the schema requires must match `start`."""
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if not isinstance(least, int) or not isinstance(most, int | None) or least > (most or least):
        raise ValueError("minLength and maxLength must be integers, and in that order")
    return f"/(?s:{start}{{{least}}}.{{0,{'' if most is None else most - least}}})/"


def without(text: str, *literals: str) -> str:
    """The part of a terminal that holds none of these."""
    return " & ".join([f"({text})", *(f"~({ANY_TEXT} {quote(x)} {ANY_TEXT})" for x in literals)])
