"""Turns a JSON schema or a regular expression into token masks, with llguidance."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache, partial

import llguidance

from warpfuse import _native
from warpfuse._grammar import NO_MATCH, cause_of, grammar_of, matcher_of
from warpfuse.results import EngineInfo


class Constraints:
    def __init__(self, tokenizer: _native.Tokenizer, info: EngineInfo) -> None:
        vocabulary = _Vocabulary(tokenizer, info)
        wrapped = llguidance.TokenizerWrapper(vocabulary)
        compiled = llguidance.LLTokenizer(wrapped, eos_token=vocabulary.special_token_ids)
        self._compile = lru_cache(maxsize=16)(
            lambda option, source: matcher_of(compiled, grammar_of(option, source))
        )

    def compile(self, option: str, source: str) -> Callable[[], _Mask]:
        """Gives what makes each request's mask. `option` is "json_schema" or "regex"."""
        try:
            return partial(_Mask, option, self._compile(option, source))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{option} cannot be used: {cause_of(str(error))}") from None


class _Mask:
    def __init__(self, option: str, start: llguidance.LLMatcher) -> None:
        self._option = option
        self._matcher = start.deep_copy()

    def __call__(self, token: int | None) -> bytes:
        """Takes a request's latest token, and gives a bit for each that may follow."""
        matcher = self._matcher
        if token is not None:
            matcher.consume_token(token)
        allowed = b"" if matcher.is_stopped() else matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(f"{self._option} cannot be followed: {cause_of(matcher.get_error())}")
        return allowed


class _Vocabulary:
    """The engine's own tokenizer, as llguidance takes one. A token is the text that it adds to a
    reply, so an added token matches its spelling, and a special one matches nothing.
    """

    bos_token_id = None

    def __init__(self, tokenizer: _native.Tokenizer, info: EngineInfo) -> None:
        self._tokenizer = tokenizer
        # llguidance needs an end, so a model without one gets an id past its vocabulary.
        self.special_token_ids = list(info.eos_token_ids) or [info.vocab_size]
        self.eos_token_id = self.special_token_ids[0]
        self.tokens = [*tokenizer.token_bytes(info.vocab_size), b""]
        for end in self.special_token_ids:
            self.tokens[end] = b"\xffend"  # no UTF-8 text has this byte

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
