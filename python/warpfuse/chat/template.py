"""A checkpoint's chat template, rendered as transformers renders it, within a budget."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from warpfuse._workers import OverBudgetError, Workers
from warpfuse.chat import sandbox
from warpfuse.chat.files import TemplateFiles
from warpfuse.errors import ModelError

T = TypeVar("T")

# Processor time. Compiling grows with the source, and some templates search the whole conversation
# once for each message.
_BASE_SECONDS = 0.3
_SECONDS_PER_CHARACTER = 20e-6
_SECONDS_PER_MESSAGE = 1e-3
_SECONDS_PER_PAIR = 10e-6  # of messages
_MAX_SECONDS = 10

# Characters of output. JSON's escapes and indentation make several of one.
_BASE_CHARACTERS = 100_000
_MAX_GROWTH = 16

_WORKERS = Workers()


class ChatTemplate:
    def __init__(self, files: TemplateFiles, source: str) -> None:
        self._folder = files.folder
        self._source = source
        self._defaults = {**files.named_tokens, "add_generation_prompt": True, "documents": None}
        self._variables, literals = self._run(partial(sandbox.outline, source))
        # Whatever it, or the model's other templates, may write besides the caller's text.
        self.own_text = "\n".join([literals, *files.sources.values(), *files.named_tokens.values()])

    def reads(self, variable: str) -> bool:
        return variable in self._variables

    def mentions(self, word: str) -> bool:
        return bool(re.search(rf"\b{word}\b", self._source))

    def render(self, variables: Mapping[str, Any], now: datetime) -> str:
        """`variables` has at least `messages` and `tools`, and only plain data."""
        variables = {**self._defaults, **variables}
        limit = _BASE_CHARACTERS + _MAX_GROWTH * len(str(variables))
        messages = len(variables["messages"]) + len(variables["tools"] or ())
        return self._run(partial(sandbox.render, self._source, variables, now, limit), messages)

    def _run(self, function: Callable[[], T], messages: int = 0) -> T:
        compiling = _SECONDS_PER_CHARACTER * len(self._source)
        rendering = _SECONDS_PER_MESSAGE * messages + _SECONDS_PER_PAIR * messages**2
        seconds = min(_BASE_SECONDS + compiling + rendering, _MAX_SECONDS)
        try:
            return _WORKERS.call(seconds, function)
        except OverBudgetError:
            fault = f"takes over {seconds:.1f} seconds or too much memory"
        except ModelError as error:
            fault = str(error)
        raise ModelError(
            f"the chat template of {self._folder} {fault}; correct it, or download the model again"
        )
