"""Llama 3.1 to 3.3, whose reply is nothing but its calls.

{"name": "f", "parameters": {"x": 1}}

`<|python_tag|>` may come first. A prompt may also ask for `<function=f>{"x": 1}</function>`.
"""

from collections.abc import Sequence

from warpfuse.chat.formats import json_calls
from warpfuse.chat.formats.base import Format
from warpfuse.chat.lark import Lark, quote
from warpfuse.chat.parser import ReplyParser
from warpfuse.chat.rules import ReplyRules
from warpfuse.chat.scanner import Parse
from warpfuse.results import ToolCall

_TAG, _FUNCTION = "<|python_tag|>", "<function="


class Llama3(Format):
    name = "llama3"
    signature = r"<\|python_tag\|>|ipython"
    markers = (_TAG,)
    openers = (_TAG, _FUNCTION)
    stops = ("<|eom_id|>",)

    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        if opener == _TAG and not (yield from reply.accept(_FUNCTION)):
            yield from json_calls.read(reply)
            return
        name = yield from reply.span(json_calls.NAME)
        yield from reply.expect(">")
        yield from json_calls.read_arguments(reply, name)
        reply.end_call()
        yield from reply.close("</function>")

    def rule_after(self, lark: Lark, opener: str) -> str:
        if opener == _TAG:
            return lark.calls(json_calls.rule(lark, "parameters"), "; ")
        calls = (f"{quote(name + '>')} {lark.json(x)}" for name, x in lark.parameters.items())
        return f'{lark.either(calls)} "</function>"'

    def forced_rule(self, lark: Lark) -> str:
        return f"({lark.literal(_TAG)})? {self.rule_after(lark, _TAG)}"

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(json_calls.write(call, "parameters") for call in calls)

    def takes_bare_calls(self, rules: ReplyRules) -> bool:
        return bool(rules.tools) and (
            rules.start != "text" or rules.must_call or bool(rules.answer)
        )
