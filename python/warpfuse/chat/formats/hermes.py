"""Hermes, Qwen2.5, Qwen3, Granite 4, and any model whose template shows no format of its own.

<tool_call>
{"name": "f", "arguments": {"x": 1}}
</tool_call>
"""

from warpfuse.chat.formats import json_calls
from warpfuse.chat.formats.base import Format
from warpfuse.chat.lark import Lark
from warpfuse.chat.parser import ReplyParser
from warpfuse.chat.scanner import Parse

OPENER, CLOSER = "<tool_call>", "</tool_call>"


class Hermes(Format):
    name = "hermes"
    signature = OPENER
    markers: tuple[str, ...] = (OPENER, CLOSER)
    openers: tuple[str, ...] = (OPENER,)

    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        return json_calls.read(reply, CLOSER)

    def rule_after(self, lark: Lark, opener: str) -> str:
        call = lark.rule(rf'"\n"? {json_calls.rule(lark)} "\n"? {lark.literal(CLOSER)}')
        return lark.calls(call, "\n" + OPENER) + r' "\n"?'
