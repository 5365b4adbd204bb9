"""Turns a JSON schema or a regular expression into token masks, with llguidance."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, lru_cache, partial, reduce

import llguidance

from warpfuse import _native
from warpfuse._grammar import (
    NO_MATCH,
    Grammar,
    cause_of,
    check_cost,
    grammar_of,
    matcher_of,
    refusing,
)
from warpfuse.results import EngineInfo

Masks = Callable[[], Callable[[int | None], bytes]]  # makes each request's mask


class Constraints:
    def __init__(
        self,
        tokenizer: _native.Tokenizer,
        info: EngineInfo,
        markers: Collection[int] = (),
        ends: Collection[int] = (),
    ) -> None:
        """A grammar names `markers` by their ids. `ends` end a reply, as the model's own do."""
        vocabulary = _Vocabulary(tokenizer, info, markers, ends)
        wrapped = llguidance.TokenizerWrapper(vocabulary)
        compiled = llguidance.LLTokenizer(wrapped, eos_token=vocabulary.ends)

        @lru_cache(maxsize=16)
        def matcher(grammar: Grammar) -> llguidance.LLMatcher:
            with refusing(grammar.option):
                check_cost(grammar)
                return matcher_of(compiled, grammar.source)

        self._matcher = matcher

    def text(self, option: str, source: str) -> Masks:
        """`option` is "json_schema" or "regex"."""
        return self.compile(grammar_of(option, source))

    def compile(self, *grammars: Grammar) -> Masks:
        """For a text that matches any of them."""
        return partial(_Mask, [(each.option, self._matcher(each)) for each in grammars])


class _Mask:
    def __init__(self, starts: Sequence[tuple[str, llguidance.LLMatcher]]) -> None:
        self._matchers = [(option, start.deep_copy()) for option, start in starts]

    def __call__(self, token: int | None) -> bytes:
        """Takes a request's latest token, and gives a bit for each that may follow."""
        if token is not None:
            if len(self._matchers) > 1:
                self._matchers = [x for x in self._matchers if x[1].validate_tokens([token])]
            for _, matcher in self._matchers:
                matcher.consume_token(token)
        has_ended = all(matcher.is_stopped() for _, matcher in self._matchers)
        masks = [] if has_ended else [matcher.compute_bitmask() for _, matcher in self._matchers]
        for option, matcher in self._matchers:
            if matcher.is_error():
                raise ValueError(f"{option} cannot be followed: {cause_of(matcher.get_error())}")
        return reduce(_union, masks) if masks else b""


def _union(a: bytes, b: bytes) -> bytes:
    return (int.from_bytes(a, "little") | int.from_bytes(b, "little")).to_bytes(len(a), "little")


class _Vocabulary:
    """The engine's own tokenizer, as llguidance takes one. A token is the text that it adds to a
    reply, so an added token matches its spelling, and a special one or a marker matches no text.
    """

    bos_token_id = None

    def __init__(
        self,
        tokenizer: _native.Tokenizer,
        info: EngineInfo,
        markers: Collection[int],
        ends: Collection[int],
    ) -> None:
        self._tokenizer = tokenizer
        # llguidance needs an end, so a model without one gets an id past its vocabulary.
        self.ends = list(dict.fromkeys([*info.eos_token_ids, *ends])) or [info.vocab_size]
        self.eos_token_id = self.ends[0]
        self.special_token_ids = [*self.ends, *markers]
        self.tokens = [*tokenizer.token_bytes(info.vocab_size), b""]
        for token in self.special_token_ids:
            self.tokens[token] = b"\xff<%d>" % token  # no UTF-8 text has the first byte

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, which a constraint forces in the middle of a reply."""
        for before in (b"", b"\x02"):  # some tokenizers put a space at the start of a text
            ids = self._encode(before + text)[len(self._encode(before)) :]
            if self._spelling(ids) == text:
                return ids
        # The tokenizer normalises it, or drops some of it.
        if not self._byte_tokens.keys() >= set(text):
            raise ValueError(NO_MATCH)
        return [self._byte_tokens[byte] for byte in text]

    def _encode(self, text: bytes) -> list[int]:
        whole = [(0, len(text))]
        return self._tokenizer.encode(text.decode(), add_special_tokens=False, plain_ranges=whole)

    def _spelling(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in ids if token < len(self.tokens))

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}
