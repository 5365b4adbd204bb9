"""Phi-4-mini, which writes either of these.

<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]<|/tool_call|>
functools[{"name": "f", "arguments": {"x": 1}}]
"""

from collections.abc import Sequence

from warpfuse.chat.formats import json_calls
from warpfuse.chat.formats.base import Format
from warpfuse.chat.lark import Lark
from warpfuse.chat.parser import ReplyParser
from warpfuse.chat.scanner import Parse
from warpfuse.results import ToolCall

_OPENER, _CLOSER, _FUNCTOOLS = "<|tool_call|>", "<|/tool_call|>", "functools["


class Phi4(Format):
    name = "phi4"
    signature = r"<\|/tool(_call)?\|>|functools"
    markers = (_OPENER, _CLOSER)
    openers = (_OPENER, _FUNCTOOLS)

    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        return json_calls.read(reply, _CLOSER, in_list=opener == _FUNCTOOLS)

    def rule_after(self, lark: Lark, opener: str) -> str:
        calls = json_calls.list_rule(lark)
        return calls if opener == _FUNCTOOLS else f'"[" {calls} ({lark.literal(_CLOSER)})?'

    def forced_rule(self, lark: Lark) -> str:
        return lark.either(f"{lark.literal(x)} {self.rule_after(lark, x)}" for x in self.openers)

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        return _OPENER + json_calls.write_list(calls) + _CLOSER
