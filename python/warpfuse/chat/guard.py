"""Keeps what a caller wrote from becoming the tokens that give a conversation its structure.

A template may trim, cut and join the messages in any way. So wherever the caller's text spells such
a token, its first character is swapped for a placeholder before the template sees it. The
placeholders in the output are swapped back, and the tokenizer matches no added token across them.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import accumulate, groupby, takewhile
from typing import Any, NoReturn

from warpfuse.chat.conversation import REASONING_FIELDS

Variables = dict[str, Any]
Ranges = list[tuple[int, int]]  # of bytes

# A template may build these from a message's role, so that its source does not spell them.
_ROLE_MARKER = re.compile(
    r"\W+(system|developer|user|assistant|ipython|observation|tool|tool.(response|output).*)\W*",
    re.IGNORECASE,
)
# Words and runs of spaces are ordinary vocabulary, even if they were added to it.
_MARKUP = re.compile(r"[^\w\s]")
# Rare ideographs, which neither repr() nor a change of case alters.
_PLACEHOLDERS = range(0x20000, 0x2A6D7)


class Guard:
    """Guards special tokens, role markers, and the other added tokens that the template can write.

    An assistant's own text keeps the last kind, such as `<think>`.
    """

    def __init__(self, added_tokens: Mapping[str, bool], template_text: str) -> None:
        special = {token for token, is_special in added_tokens.items() if is_special}
        roles = set(filter(_ROLE_MARKER.fullmatch, added_tokens)) - special
        written = {t for t in added_tokens if t in template_text and _MARKUP.search(t)}
        others = written - special - roles
        self._template_text = template_text
        self._guarded = _Tokens(special | roles | others)
        self._guarded_in_replies = _Tokens(special | roles, spared=others)
        self._not_special = _Tokens(roles | others)
        self._roles = _Tokens(roles)

    def render(
        self, variables: Variables, fill: Callable[[Variables], str], check: Callable[[str], None]
    ) -> tuple[str, Ranges]:
        """The text that `fill` makes, and where in it no added token may be matched.

        `check` sees that text first, and may raise.
        """
        swap = _Placeholders(self._guarded.initials, [self._template_text, variables])

        def hide(how: Callable[[_Tokens, str, _Placeholders], str], *tokens: _Tokens) -> Variables:
            everywhere, in_replies = tokens
            return _map_conversation(
                variables, lambda t: how(everywhere, t, swap), lambda t: how(in_replies, t, swap)
            )

        hidden = hide(_Tokens.hide, self._guarded, self._guarded_in_replies)
        output = fill(hidden)
        text, ranges = swap.restore(output)
        check(text)

        # A template that deletes text could make a token of what is left.
        wiped = hide(_Tokens.hide_all_initials, self._guarded, self._guarded_in_replies)
        if wiped != hidden and self._guarded.count(output) - self._guarded.count(fill(wiped)):
            _refuse()
        # One that acts on a special token, as by cutting there, was not written for it as text.
        exposed = hide(_Tokens.hide, self._not_special, self._roles)
        if exposed != hidden and swap.restore(fill(exposed))[0] != text:
            _refuse()
        return text, ranges


class _Placeholders(dict[str, str]):
    """For each of some characters, one that `context` has neither as it is nor as JSON's escape."""

    def __init__(self, characters: Iterable[str], context: object) -> None:
        escapes = json.dumps(context).replace("\\", "")
        taken = set(re.findall("ud8[0-9a-f]{2}ud[0-9a-f]{3}", escapes))
        free = (c for c in map(chr, _PLACEHOLDERS) if _escape(c).replace("\\", "") not in taken)
        super().__init__((character, next(free, None) or _refuse()) for character in characters)

    def restore(self, text: str) -> tuple[str, Ranges]:
        """Also gives where the placeholders were."""
        originals = {placeholder: character for character, placeholder in self.items()}
        originals |= {_escape(placeholder): _escape(c) for placeholder, c in originals.items()}
        pieces = re.split(f"({_any_of(originals)})", text)
        pieces[1::2] = [originals[placeholder] for placeholder in pieces[1::2]]
        ends = list(accumulate(len(piece.encode()) for piece in pieces))
        return "".join(pieces), list(zip(ends[:-1:2], ends[1::2], strict=True))


class _Tokens:
    """Finds and hides the spellings of some tokens."""

    def __init__(self, tokens: Collection[str], spared: Collection[str] = ()) -> None:
        self.initials = {token[0] for token in tokens}
        self._spelling = re.compile(f"(?=({_any_of(tokens)})).", re.DOTALL)
        markup = [token for token in tokens if not token[0].isalnum()]
        self._starts = {token[:size] for token in markup for size in range(1, len(token))}
        self._start_sizes = sorted({len(start) for start in self._starts})
        self._initial = re.compile(f"(?!{_any_of(spared)}){_any_of({t[0] for t in markup})}")

    def count(self, text: str) -> Counter[str]:
        return Counter(self._spelling.findall(text))

    def hide(self, text: str, swap: _Placeholders) -> str:
        if not any(initial in text for initial in self.initials):
            return text
        text = self._spelling.sub(lambda match: swap[match[0]], text)
        # The next piece of text could complete a token that this one starts.
        end = len(text.rstrip())
        for start in (end - size for size in self._start_sizes if size <= end):
            if text[start:end] in self._starts:
                text = text[:start] + swap[text[start]] + text[start + 1 :]
        return text

    def hide_all_initials(self, text: str, swap: _Placeholders) -> str:
        """Wherever they stand, unless a spared token starts there."""
        return self._initial.sub(lambda match: swap[match[0]], self.hide(text, swap))


def _any_of(texts: Collection[str]) -> str:
    """A regular expression in the form of a trie, since a model may have thousands of tokens."""
    if not texts:
        return "(?!)"
    pairs = zip(min(texts), max(texts), strict=False)
    common = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    rests = sorted(text[len(common) :] for text in texts)
    if not rests[0]:  # the shortest is enough
        return re.escape(common)
    branches = (_any_of(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(common)}(?:{'|'.join(branches)})"


def _map_conversation(
    variables: Variables, change: Callable[[str], str], change_reply: Callable[[str], str]
) -> Variables:
    """`change_reply` is for what an assistant wrote, apart from the data of its calls."""
    changed: Variables = _map_text(variables, change)
    for message, copy in zip(variables["messages"], changed["messages"], strict=True):
        if message["role"] == "assistant":
            for field in message.keys() & {"content", *REASONING_FIELDS}:
                copy[field] = _map_text(message[field], change_reply)
    return changed


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1]


def _refuse() -> NoReturn:
    raise ValueError(
        "a message spells a special token that the model's chat template acts on, so it cannot be "
        "kept as text; remove it"
    )
