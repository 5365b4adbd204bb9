"""What one reply may be. The parser and the grammar both follow this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from warpfuse.chat.conversation import Tool
    from warpfuse.chat.formats.base import Format, Reasoning
    from warpfuse.chat.markers import Markers

# Where the prompt leaves the model: at the top of its turn, within its reasoning, just after it,
# or within a text that it is to continue.
Start = Literal["turn", "reasoning", "answer", "text"]


@dataclass(frozen=True, kw_only=True)
class ReplyRules:
    format: Format
    reasoning: Reasoning
    markers: Markers
    start: Start
    tools: Mapping[str, Tool]  # those that may be called
    must_call: bool = False
    one_call: bool = False
    answer: tuple[str, str] | None = None  # "json_schema" or "regex", and its source

    @property
    def has_markup(self) -> bool:
        return bool(self.tools) or self.reasoning.is_expected

    @property
    def constrains_calls(self) -> bool:
        is_strict = any(tool.is_strict for tool in self.tools.values())
        return self.must_call or is_strict or bool(self.tools and self.answer)

    def binds(self, tool: str) -> bool:
        """Whether a call to it is held to its schema."""
        return tool in self.tools and (self.must_call or self.tools[tool].is_strict)

    @property
    def trims_answer(self) -> bool:
        """A regular expression binds the answer's white space too."""
        return self.answer is None or self.answer[0] != "regex"
