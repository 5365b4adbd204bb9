"""Turns a JSON schema or a regular expression into token masks, with llguidance."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import llguidance

from warpfuse._model_files import read_text
from warpfuse.errors import Error, ModelError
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
            self._tokenizer = llguidance.LLTokenizer(source.lstrip(), info.vocab_size, ends or None)
        except ValueError as error:
            raise ModelError(f"llguidance cannot use the tokenizer of {folder}: {error}") from None

    def mask(self, option: str, source: str) -> Callable[[int | None], bytes]:
        """For one request: takes its latest token, and gives a bit for each that may follow.

        `option` is "json_schema" or "regex".
        """
        try:
            if option == "regex":
                grammar = llguidance.LLMatcher.grammar_from_regex(source)
            else:
                grammar = llguidance.LLMatcher.grammar_from_json_schema(source, _JSON_LAYOUT)
        except ValueError as error:
            raise ValueError(f"{option} cannot be used: {error}") from None
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        # llguidance warns where it would ignore a part of the schema.
        if problems := [matcher.get_error()] * matcher.is_error() + matcher.get_grammar_warnings():
            raise ValueError(f"{option} cannot be used: {_brief(problems[0])}")

        def next_mask(token: int | None) -> bytes:
            if token is not None:
                matcher.consume_token(token)
            allowed = b"" if matcher.is_stopped() else matcher.compute_bitmask()
            if matcher.is_error():
                raise Error(f"{option} cannot be followed further: {_brief(matcher.get_error())}")
            return allowed

        return next_mask


def _brief(message: str) -> str:
    return re.sub(r"\s+", " ", message)[:400]
