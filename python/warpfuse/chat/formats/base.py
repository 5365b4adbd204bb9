"""What most formats share: reasoning between two markers, then text in which one opens calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from warpfuse.chat.formats import json_calls
from warpfuse.chat.lark import ANY_TEXT, Lark, quote, without
from warpfuse.chat.scanner import SPACE, Parse

if TYPE_CHECKING:
    from warpfuse.chat.parser import ReplyParser
    from warpfuse.chat.rules import ReplyRules
    from warpfuse.results import ToolCall


class Reasoning(NamedTuple):
    opening: str
    closing: str
    is_expected: bool = True  # the template has it, so a constraint leaves room for it


THINK = Reasoning("<think>", "</think>")
_GAP = r"/\n{1,2}/?"  # after the reasoning


class Format(ABC):
    """How a family of models writes its replies."""

    name: str
    signature: str  # a regular expression that finds it in a template, or among added tokens
    markers: tuple[str, ...]  # any of which may be a token
    openers: tuple[str, ...]  # of calls; a forced call takes the first
    reasoning = THINK
    stops: tuple[str, ...] = ()  # tokens that end a reply, even if the model's config omits them
    wrappers: tuple[str, ...] = ()  # markers around the answer
    efforts: tuple[str, ...] = ()  # the model's own, if its template would take any

    @abstractmethod
    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        """Reads what follows an opener."""

    @abstractmethod
    def rule_after(self, lark: Lark, opener: str) -> str:
        """The grammar of what follows an opener."""

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        """For a template that cannot."""
        return "\n".join(f"<tool_call>\n{json_calls.write(call)}\n</tool_call>" for call in calls)

    def read(self, reply: ReplyParser) -> Parse[None]:
        rules, reasoning = reply.rules, reply.rules.reasoning
        has_reasoned = rules.start in ("reasoning", "answer")
        if rules.start == "reasoning" or (yield from self._opens(reply, reasoning)):
            yield from self._read_reasoning(reply, reasoning)
            has_reasoned = True
        openers = self.openers if rules.tools else ()
        if self.takes_bare_calls(rules) and (yield from reply.sees("{", "[")):
            yield from reply.read_calls(json_calls.read_bare(reply))
        if rules.answer and not rules.must_call and not (yield from reply.sees(*openers)):
            yield from reply.read("text")  # whatever it spells, the answer is text
            return

        while True:
            reopening = self._reopening(reply, has_reasoned)
            marker = yield from reply.read("text", *openers, *self.wrappers, *reopening)
            if not marker:
                return
            yield from reply.take(marker)
            if marker in openers:
                yield from reply.read_calls(self.read_calls(reply, marker))
            elif marker == reasoning.opening:
                yield from self._read_reasoning(reply, reasoning)
                has_reasoned = True
            else:
                reply.drop_markup()

    def reasoning_rule(self, lark: Lark, rules: ReplyRules) -> str:
        is_free = not rules.must_call and not rules.answer
        if not _may_reason(rules) and not (is_free and rules.start == "turn"):
            return ""
        reasoning = rules.reasoning
        opening = reasoning.opening if rules.start == "turn" else ""
        if lark.markers.is_token(reasoning.closing):
            thought = lark.any_text(reasoning.closing)
            rule = f"{lark.literal(opening)} {thought} {lark.literal(reasoning.closing)}"
        else:
            rule = lark.text_until(reasoning.closing, start=opening)
        # Free text takes the gap itself, and would leave the lexer no way back to what follows it.
        gap = _GAP if rules.trims_answer and not is_free else ""
        return f"({rule} {gap}){'?' if opening else ''}"

    def answer_rule(self, lark: Lark, rules: ReplyRules, answer: str) -> str:
        return answer

    def calls_rule(self, lark: Lark, rules: ReplyRules) -> str:
        """Calls, or unless the rules call for those or for an answer, also any text."""
        if rules.must_call or rules.answer:
            return self.forced_rule(lark)
        text = without(ANY_TEXT, *(x for x in self.openers if not lark.markers.is_token(x)))
        options = []
        if self.takes_bare_calls(rules):
            text += f" & ~({json_calls.bare_start(lark)} {ANY_TEXT})"
            options.append(json_calls.bare_rule(lark))
        if not lark.markers.is_token(rules.reasoning.opening):
            text += f" & ~(/{SPACE}/ {quote(rules.reasoning.opening)} {ANY_TEXT})"
        options += [f"{lark.text_until(x, text)} {self.rule_after(lark, x)}" for x in self.openers]
        return lark.either([f"{lark.terminal(text)}?", *options])

    def forced_rule(self, lark: Lark) -> str:
        return f"{lark.literal(self.openers[0])} {self.rule_after(lark, self.openers[0])}"

    def takes_bare_calls(self, rules: ReplyRules) -> bool:
        """Many models leave out their markers, and reply with nothing but a call in JSON."""
        return bool(rules.tools) and rules.start != "text" and not rules.answer

    def _opens(self, reply: ReplyParser, reasoning: Reasoning) -> Parse[bool]:
        rules = reply.rules
        may_open = _may_reason(rules) if rules.answer else rules.start == "turn"
        return may_open and bool((yield from reply.accept(reasoning.opening)))

    def _reopening(self, reply: ReplyParser, has_reasoned: bool) -> list[str]:
        """In the middle of a text only a token opens reasoning. Once the model has reasoned, it
        must be a special one, since an answer may well mention `<think>`.
        """
        reasoning = reply.rules.reasoning
        token = reply.markers.tokens.get(reply.markers.mark(reasoning.opening)[0])
        return [reasoning.opening] if token and (token.is_special or not has_reasoned) else []

    def _read_reasoning(self, reply: ReplyParser, reasoning: Reasoning) -> Parse[None]:
        reply.drop_markup()
        if reply.rules.start == "reasoning":  # some models open it again
            yield from reply.accept(reasoning.opening)
            reply.drop_markup()
        yield from reply.read("reasoning", reasoning.closing)
        yield from reply.take(reasoning.closing)
        reply.drop_markup(trim=reply.rules.trims_answer)


def _may_reason(rules: ReplyRules) -> bool:
    """Before a forced call or a constrained answer."""
    return rules.start == "reasoning" or (rules.start == "turn" and rules.reasoning.is_expected)
