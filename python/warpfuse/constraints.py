"""Turns a JSON schema or a regular expression into token masks, with llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llguidance

from warpfuse._model_files import read_text
from warpfuse.errors import ModelError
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
    def __init__(self, folder: Path, info: EngineInfo) -> None:
        source = read_text(folder / "tokenizer.json")
        if source is None:
            raise ModelError(
                f"json_schema and regex need text, but {folder} has no tokenizer.json; put that "
                "file beside config.json"
            )
        ends = [token for token in info.eos_token_ids if 0 <= token < info.vocab_size]
        try:
            tokenizer = llguidance.LLTokenizer(source.lstrip(), info.vocab_size, ends or None)
        except ValueError as error:
            raise ModelError(f"llguidance cannot use the tokenizer of {folder}: {error}") from None
        self._compile = lru_cache(maxsize=16)(partial(_compile, tokenizer))

    def mask(self, option: str, source: str) -> Callable[[int | None], bytes]:
        """For one request: takes its latest token, and gives a bit for each that may follow.

        `option` is "json_schema" or "regex".
        """
        try:
            matcher = self._compile(option, source).deep_copy()
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{option} cannot be used: {_brief(str(error))}") from None

        def next_mask(token: int | None) -> bytes:
            if token is not None:
                matcher.consume_token(token)
            allowed = b"" if matcher.is_stopped() else matcher.compute_bitmask()
            if matcher.is_error():
                raise ValueError(f"{option} cannot be followed: {_brief(matcher.get_error())}")
            return allowed

        return next_mask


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
