"""DeepSeek-R1 and its distills, which also write Hermes calls. Its bars are U+FF5C.

<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>f
```json
{"x": 1}
```<|tool▁call▁end|><|tool▁calls▁end|>

V3.1 has the name in place of `function`, and its arguments straight after the separator.
"""

from collections.abc import Sequence

from warpfuse.chat.formats import json_calls
from warpfuse.chat.formats.hermes import Hermes
from warpfuse.chat.lark import Lark, quote
from warpfuse.chat.parser import ReplyParser
from warpfuse.chat.scanner import Parse
from warpfuse.chat.values import to_json
from warpfuse.results import ToolCall

_PARTS = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
_MARKERS = _OPENER, _BEGIN, _SEPARATOR, _END, _CLOSER = [f"<\uff5ctool▁{x}\uff5c>" for x in _PARTS]
_HEAD, _FENCE, _TAIL = f"{_BEGIN}function{_SEPARATOR}", "\n```json\n", f"\n```{_END}"


class DeepSeek(Hermes):
    name = "deepseek"
    signature = "<\uff5ctool▁call"
    markers = (*_MARKERS, *Hermes.markers)
    openers = (_OPENER, *Hermes.openers)

    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        if opener != _OPENER:
            yield from super().read_calls(reply, opener)
            return
        yield from reply.accept(_BEGIN)
        while True:
            name = yield from reply.span(json_calls.NAME)
            yield from reply.expect(_SEPARATOR)
            name = (yield from reply.span(json_calls.NAME)) or name
            yield from reply.accept("```json", "```")
            yield from json_calls.read_arguments(reply, name)
            reply.end_call()
            yield from reply.accept("```")
            yield from reply.close(_END)
            if (yield from reply.close(_BEGIN, _CLOSER)) != _BEGIN:
                return

    def rule_after(self, lark: Lark, opener: str) -> str:
        if opener != _OPENER:
            return super().rule_after(lark, opener)
        calls = (f"{quote(name + _FENCE)} {lark.json(x)}" for name, x in lark.parameters.items())
        call = lark.rule(f"{lark.literal(_HEAD)} {lark.either(calls)} {lark.literal(_TAIL)}")
        return lark.calls(call, "\n") + f" ({lark.literal(_CLOSER)})?"

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        written = (f"{_HEAD}{x.name}{_FENCE}{to_json(x.arguments)}{_TAIL}" for x in calls)
        return _OPENER + "\n".join(written) + _CLOSER
