"""Granite 3. With `thinking`, it puts `<response>` around its answer.

<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]
"""

from collections.abc import Sequence

from warpfuse.chat.formats import hermes, json_calls
from warpfuse.chat.formats.base import Format
from warpfuse.chat.lark import Lark
from warpfuse.chat.parser import ReplyParser
from warpfuse.chat.scanner import Parse
from warpfuse.results import ToolCall

_OPENER = "<|tool_call|>"


class Granite(Format):
    name = "granite"
    signature = r"<\|tool_call\|>"
    markers = (_OPENER, hermes.OPENER, hermes.CLOSER)
    openers = (_OPENER, hermes.OPENER)
    wrappers = ("<response>", "</response>")

    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        return json_calls.read(reply, hermes.CLOSER)

    def rule_after(self, lark: Lark, opener: str) -> str:
        return rf"/ ?\[/ {json_calls.list_rule(lark)}"

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        return _OPENER + json_calls.write_list(calls)
