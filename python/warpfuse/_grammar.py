"""From a JSON schema or a regular expression to llguidance's grammar, if that is cheap to use."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import llguidance

from warpfuse._workers import OverBudgetError, Workers

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

NO_MATCH = "no text that the model can write matches it"

# Given free whitespace, a model that is unsure fills its reply with it.
JSON_LAYOUT: JsonCompileOptions = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_PARSER_LIMITS = llguidance.LLParserLimits(verbose_errors=False)

# Beyond these llguidance may compile for minutes, or overflow its stack on a chain of references.
_MAX_PATTERN_CHARACTERS = 4000
_MAX_PATTERN_PROPERTIES = 100  # it compares each with every other
_MAX_SCHEMA_CHARACTERS = 100_000
_MAX_SCHEMA_OBJECTS = 1000
_MAX_SCHEMA_KEYS = 4000
_MAX_SECONDS = 0.5  # of processor time, for whatever is expensive in a way that no count shows

_WORKERS = Workers()


class Grammar(NamedTuple):
    option: str  # the caller's, which its errors name
    source: str
    trial: str  # what a worker tries in its place, on a vocabulary of bytes
    seconds: float = _MAX_SECONDS


def grammar_of(option: str, source: str) -> Grammar:
    """`option` is "json_schema" or "regex"."""
    with refusing(option):
        if option == "regex":
            _check_size(len(source), _MAX_PATTERN_CHARACTERS, "characters")
            grammar = llguidance.LLMatcher.grammar_from_regex(source)
        else:
            check_schema_size(source)
            grammar = llguidance.LLMatcher.grammar_from_json_schema(source, JSON_LAYOUT)
    return Grammar(option, grammar, grammar)


def check_cost(grammar: Grammar) -> None:
    try:
        _WORKERS.call(grammar.seconds, partial(_try, grammar.trial))
    except OverBudgetError:
        raise ValueError(
            f"compiling it passes the limit of {grammar.seconds} seconds, or of memory; simplify it"
        ) from None


@contextmanager
def refusing(option: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{option} cannot be used: {cause_of(str(error))}") from None


def matcher_of(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
    trial = matcher.deep_copy()
    trial.compute_bitmask()  # some faults show only now
    if trial.is_error():
        raise ValueError(trial.get_error())
    for warning in matcher.get_grammar_warnings():  # of a part that it would ignore
        raise ValueError(warning)
    return matcher


def cause_of(message: str) -> str:
    """One of llguidance's errors as a line, without its place in a grammar that nobody wrote."""
    if "NoExtensionBias" in message or NO_MATCH in message:
        return NO_MATCH
    cause = re.sub(r"^at \d+\(\d+\): |\n +1 \|.*|<non-verbose/>", "", message, flags=re.DOTALL)
    return " ".join(cause.split())[:400]


def _try(grammar: str) -> None:
    """Does in a worker what a request does first, on a vocabulary of bytes."""
    matcher = matcher_of(llguidance.LLTokenizer("byte"), grammar)
    matcher.compute_ff_bytes()
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())


def check_schema_size(source: str) -> None:
    _check_size(len(source), _MAX_SCHEMA_CHARACTERS, "characters")
    objects: list[dict[str, Any]] = []

    def keep(value: dict[str, Any]) -> dict[str, Any]:
        objects.append(value)
        return value

    def values(key: str, kind: type) -> list[Any]:
        return [each[key] for each in objects if isinstance(each.get(key), kind)]

    try:
        json.loads(source, object_hook=keep)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    _check_size(len(objects), _MAX_SCHEMA_OBJECTS, "objects")
    _check_size(sum(map(len, objects)), _MAX_SCHEMA_KEYS, "keys")
    _check_size(sum(map(len, values("required", list))), _MAX_SCHEMA_KEYS, "required properties")
    key_patterns = {key for keys in values("patternProperties", dict) for key in keys}
    _check_size(len(key_patterns), _MAX_PATTERN_PROPERTIES, "patternProperties")
    patterns = {*key_patterns, *values("pattern", str)}
    _check_size(sum(map(len, patterns)), _MAX_PATTERN_CHARACTERS, "characters of patterns")


def _check_size(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count} {things}, and the limit is {limit}")
