"""gpt-oss. A reply is a run of messages, and the header of each says what it is.

<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hello
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>

The recipient may come before the channel, and a call may be on any channel.
"""

import re

from warpfuse.chat.formats import json_calls
from warpfuse.chat.formats.base import Format, Reasoning
from warpfuse.chat.lark import ANY_TEXT, Lark, quote
from warpfuse.chat.parser import ReplyParser
from warpfuse.chat.rules import ReplyRules
from warpfuse.chat.scanner import Parse

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL, _RETURN = _ENDS = "<|end|>", "<|call|>", "<|return|>"
_NEXT = f"{_END}{_START}assistant"
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({json_calls.NAME.pattern})")


class Harmony(Format):
    name = "harmony"
    signature = re.escape(_CHANNEL)
    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS)
    openers = ()
    reasoning = Reasoning(f"{_CHANNEL}analysis{_MESSAGE}", _END)
    stops = (_CALL, _RETURN)
    efforts = ("low", "medium", "high")

    def read(self, reply: ReplyParser) -> Parse[None]:
        if reply.rules.start in ("reasoning", "text"):
            yield from _read_body(reply, is_reasoning=reply.rules.start == "reasoning")
        while (yield from reply.peek()):
            if (yield from reply.take(*_ENDS)):
                reply.drop_markup()
            else:
                yield from self._read_message(reply)

    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        """The recipient takes the place of an opener."""
        yield from json_calls.read_arguments(reply, opener)
        reply.end_call()

    def rule_after(self, lark: Lark, opener: str) -> str:
        to = quote(f" to=functions.{opener}")
        channel = lark.literal(_CHANNEL + "commentary")
        header = f'({to} {channel} | {channel} {to}) (" json" | {_json_hint(lark)})?'
        return f"{header} {lark.literal(_MESSAGE)} {lark.json(lark.parameters[opener])}"

    def reasoning_rule(self, lark: Lark, rules: ReplyRules) -> str:
        rest = lark.text_until(_NEXT)
        more = f"({lark.literal(self.reasoning.opening)} {rest})?"
        return {"reasoning": rest, "text": ""}.get(rules.start, more)

    def answer_rule(self, lark: Lark, rules: ReplyRules, answer: str) -> str:
        if rules.start == "text":
            return answer
        channel = lark.literal(_CHANNEL + "final")
        return f"{channel} ({_json_hint(lark)})? {lark.literal(_MESSAGE)} {answer}"

    def calls_rule(self, lark: Lark, rules: ReplyRules) -> str:
        call = lark.either(self.rule_after(lark, name) for name in lark.parameters)
        if rules.start == "text":
            call = f"{lark.literal(_NEXT)} {call}"
        if rules.must_call or rules.answer:
            return call
        text = self.answer_rule(lark, rules, f"{lark.terminal(ANY_TEXT)}?")
        preamble = lark.text_until(_NEXT, start=f"{_CHANNEL}commentary{_MESSAGE}")
        return text if rules.start == "text" else f"({preamble})? ({call} | {text})"

    def _read_message(self, reply: ReplyParser) -> Parse[None]:
        start, mark = reply.position, reply.markers.mark
        pieces: list[str] = []
        ending = yield from reply.until(pieces.append, _MESSAGE, *_ENDS)
        header = "".join(pieces)
        if ending != _MESSAGE:
            # The header was cut short, or is missing, or runs straight into the answer.
            markers = "|".join(re.escape(mark(each)) for each in (_START, _CHANNEL))
            found = re.match(f"(?s).*({markers})[a-z]* ?", header)
            if not found or ending == _RETURN:
                reply.position = start + (found.end() if found else 0)
            reply.drop_markup(trim=False)
            yield from _read_body(reply, is_reasoning=False)
            return

        yield from reply.take(_MESSAGE)
        is_reasoning = mark(f"{_CHANNEL}analysis") in header
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] in reply.rules.tools:
            yield from reply.read_calls(self.read_calls(reply, recipient[1]))
        elif is_reasoning or not recipient or recipient[1] in ("assistant", "user"):
            reply.drop_markup(trim=is_reasoning)
        yield from _read_body(reply, is_reasoning)


def _read_body(reply: ReplyParser, is_reasoning: bool) -> Parse[None]:
    yield from reply.read("reasoning" if is_reasoning else "text", *_ENDS, _START, _CHANNEL)
    if not is_reasoning:
        reply.end_text()
    reply.drop_markup()


def _json_hint(lark: Lark) -> str:
    return f'" "? {lark.literal(_CONSTRAIN + "json")}'
