"""Turns a JSON schema or a regular expression into token masks, with llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

import llguidance

from warpfuse import _native
from warpfuse.results import EngineInfo

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

# Given free whitespace, a model that is unsure fills its reply with it.
_JSON_LAYOUT: JsonCompileOptions = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)

# Beyond these llguidance may compile for minutes, or overflow its stack on a chain of references.
_MAX_PATTERN_CHARACTERS = 4000
_MAX_SCHEMA_CHARACTERS = 100_000
_MAX_SCHEMA_OBJECTS = 1000
_MAX_SCHEMA_KEYS = 4000


class Constraints:
    def __init__(self, tokenizer: _native.Tokenizer, info: EngineInfo) -> None:
        vocabulary = _Vocabulary(tokenizer, info)
        wrapped = llguidance.TokenizerWrapper(vocabulary)
        compiled = llguidance.LLTokenizer(wrapped, eos_token=vocabulary.special_token_ids)
        self._compile = lru_cache(maxsize=16)(partial(_compile, compiled))

    def compile(self, option: str, source: str) -> Callable[[], _Mask]:
        """Gives what makes each request's mask. `option` is "json_schema" or "regex"."""
        try:
            return partial(_Mask, option, self._compile(option, source))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{option} cannot be used: {_brief(str(error))}") from None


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
            raise ValueError(f"{self._option} cannot be followed: {_brief(matcher.get_error())}")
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
            self.tokens[end] = b"<end>"

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, which a constraint forces in the middle of a reply."""
        for before in (b"", b"\x02"):  # some tokenizers put a space at the start of a text
            ids = self._encode(before + text)[len(self._encode(before)) :]
            if self._spelling(ids) == text:
                return ids
        return [self._byte_tokens[byte] for byte in text]  # the tokenizer normalises it

    def _encode(self, text: bytes) -> list[int]:
        whole = [(0, len(text))]
        return self._tokenizer.encode(text.decode(), add_special_tokens=False, plain_ranges=whole)

    def _spelling(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in ids if token < len(self.tokens))

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}


def _compile(tokenizer: llguidance.LLTokenizer, option: str, source: str) -> llguidance.LLMatcher:
    if option == "regex":
        _check_size(len(source), _MAX_PATTERN_CHARACTERS, "characters")
        grammar = llguidance.LLMatcher.grammar_from_regex(source)
    else:
        _check_schema_size(source)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(source, _JSON_LAYOUT)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    trial = matcher.deep_copy()
    trial.compute_bitmask()  # some faults show only now
    if trial.is_error():
        raise ValueError(trial.get_error())
    for warning in matcher.get_grammar_warnings():  # of a part that it would ignore
        raise ValueError(warning)
    return matcher


def _check_schema_size(source: str) -> None:
    _check_size(len(source), _MAX_SCHEMA_CHARACTERS, "characters")
    objects: list[dict[str, Any]] = []
    try:
        json.loads(source, object_hook=objects.append)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    _check_size(len(objects), _MAX_SCHEMA_OBJECTS, "objects")
    _check_size(sum(map(len, objects)), _MAX_SCHEMA_KEYS, "keys")
    patterns = {each["pattern"] for each in objects if isinstance(each.get("pattern"), str)}
    _check_size(sum(map(len, patterns)), _MAX_PATTERN_CHARACTERS, "characters of patterns")


def _check_size(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count} {things}, and the limit is {limit}")


def _brief(message: str) -> str:
    return re.sub(r"\s+", " ", message)[:400]
