"""Mistral's two formats. Either parser reads both, and drops the ids that the model makes up.

[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]      up to Mistral Small 3.1
[TOOL_CALLS]f[ARGS]{"x": 1}                             later, once for each call
"""

from collections.abc import Sequence

from warpfuse.chat.formats import json_calls
from warpfuse.chat.formats.base import Format, Reasoning
from warpfuse.chat.lark import Lark, quote
from warpfuse.chat.parser import ReplyParser
from warpfuse.chat.scanner import Parse
from warpfuse.chat.values import to_json
from warpfuse.results import ToolCall

_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
SHORT_ID = "[a-zA-Z0-9]{9}"


class MistralList(Format):
    name = "mistral_list"
    signature = r"\[TOOL_CALLS\]"
    markers = (_CALLS, _ID, _ARGS)
    openers = (_CALLS,)
    reasoning = Reasoning("[THINK]", "[/THINK]")

    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        if (yield from reply.skip_space()) in ("[", "{"):
            yield from json_calls.read(reply)
            return
        name = yield from reply.span(json_calls.NAME)
        if (yield from reply.accept(_ID)):
            yield from reply.span(json_calls.NAME)
        yield from reply.accept(_ARGS)
        yield from json_calls.read_arguments(reply, name)
        reply.end_call()

    def rule_after(self, lark: Lark, opener: str) -> str:
        return r"/ ?\[/ " + json_calls.list_rule(lark, more=f'/, "id": "{SHORT_ID}"/?')

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        return _CALLS + json_calls.write_list(calls)


class Mistral(MistralList):
    name = "mistral"
    signature = r"\[ARGS\]"

    def rule_after(self, lark: Lark, opener: str) -> str:
        middle = f"({lark.literal(_ID)} /{SHORT_ID}/)? {lark.literal(_ARGS)}"
        calls = (f"{quote(name)} {middle} {lark.json(x)}" for name, x in lark.parameters.items())
        return lark.calls(lark.either(calls), _CALLS)

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        return "".join(f"{_CALLS}{call.name}{_ARGS}{to_json(call.arguments)}" for call in calls)
