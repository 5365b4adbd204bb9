"""The markers that give a reply its structure, such as `<think>` or `[TOOL_CALLS]`.

Where a model has a token for a marker, only that token is the marker, and the same text in pieces
is just text. The parser sees each such token as one surrogate, which no decoded text can hold.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_FIRST_SURROGATE = 0xD800


class Token(NamedTuple):
    id: int
    text: str
    is_special: bool


class Markers:
    def __init__(self, tokens: Iterable[Token]) -> None:
        self.tokens = {chr(_FIRST_SURROGATE + i): token for i, token in enumerate(tokens)}
        self.surrogates = {token.id: surrogate for surrogate, token in self.tokens.items()}
        # Tables for str.translate. As anywhere else, a special token adds nothing to the text.
        self.spelled = {ord(surrogate): token.text for surrogate, token in self.tokens.items()}
        self.visible = {ord(s): "" if t.is_special else t.text for s, t in self.tokens.items()}
        self.finder = lru_cache(maxsize=256)(self._finder)

    def mark(self, text: str) -> str:
        """A format's own literal text, as the parser sees it."""
        for surrogate, token in self.tokens.items():
            text = text.replace(token.text, surrogate)
        return text

    def is_token(self, marker: str) -> bool:
        """Whether it starts with one."""
        return self.mark(marker)[0] in self.tokens

    def _finder(self, literals: tuple[str, ...], has_ended: bool) -> re.Pattern[str]:
        """Group i + 1 is literal i. No group matches if the text ends within one of them."""
        marked = [self.mark(literal) for literal in literals]
        starts = {text[:size] for text in marked for size in range(1, len(text))}
        unfinished = [] if has_ended else [rf"{re.escape(start)}\Z" for start in starts]
        whole = [f"{re.escape(text)}()" for text in marked]
        return re.compile("|".join([*unfinished, *whole]) or "(?!)")
