"""Fits a conversation to a template, so that all of it reaches the prompt.

Templates differ in what they take, and say so nowhere. So each rewrite has a small sample, and is
used only if the template does better on that sample once it is rewritten. Whatever a
template can take therefore renders as it does in transformers.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from datetime import datetime
from enum import IntEnum
from functools import cached_property, partial
from itertools import product

from warpfuse.chat import rewrites
from warpfuse.chat.conversation import EFFORTS, Json, function_of
from warpfuse.chat.formats.base import Format
from warpfuse.chat.rewrites import Messages
from warpfuse.chat.template import ChatTemplate

Rewrite = Callable[[Messages], Messages]

_WORD = re.compile(r"sample_\w+")  # what a sample's prompt must show
_EARLY = "sample_early"  # and before any result


class _Outcome(IntEnum):
    REFUSED = 0
    TAKEN = 1  # but a part is missing or out of place
    SHOWN = 2


def _say(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def _calling(*ids: str, arguments: object = None, **fields: str) -> Messages:
    """A question, a reply with these calls, and their results."""
    calls, results = [], []
    for index, id in enumerate(ids):
        function = {"name": "f", "arguments": arguments or {"x": f"sample_argument{index}"}}
        calls.append({"id": id, "type": "function", "function": function})
        results.append({**_say("tool", "Done"), "tool_call_id": id, "name": "f"})
    return [_ASK, {"role": "assistant", **fields, "tool_calls": calls}, *results]


_ASK, _ASK_AGAIN = _say("user", "Hi"), _say("user", "sample_question")
_SYSTEM, _REPLY = _say("system", "sample_rule"), _say("assistant", "sample_reply")
_ID, _OTHER_ID = "a00000001", "a00000002"
_LATE_SYSTEM = _say("system", "sample_reminder")
_RESULT = {**_say("tool", "sample_result"), "tool_call_id": _ID, "name": "f"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
_FUNCTION = {"name": "f", "description": "F", "parameters": {**_PARAMETERS, "required": ["x"]}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class TemplateFit:
    def __init__(self, template: ChatTemplate, format: Format) -> None:
        self._template = template
        self._format = format
        self._needed: dict[Hashable, bool] = {}

    def variables(self, given: Json) -> Json:
        tools = given["tools"] and self._fit_tools(given["tools"])
        messages = rewrites.named_results(given["messages"])
        if tools and not self._template.reads("tools"):
            messages = self._with_tools(messages, tools)
        for rewrite, sample in self._rewrites:
            changed = rewrite(messages)
            if changed != messages and (sample is None or self._needs(rewrite, sample)):
                messages = changed
        return {**given, "messages": self._shaped(messages), "tools": tools}

    def effort_variables(self, effort: str) -> Json:
        """A level that the template refuses becomes the nearest that it takes."""
        thinks = effort != "none"
        variables: Json = {"enable_thinking": thinks, "thinking": thinks}
        levels = [level for level in self._efforts if (level != "none") == thinks]
        if levels := levels or self._efforts[:1]:
            place = EFFORTS.index(effort) + 0.1  # of two as near, the higher
            variables["reasoning_effort"] = min(levels, key=lambda x: abs(EFFORTS.index(x) - place))
        return variables

    @cached_property
    def _efforts(self) -> list[str]:
        if not self._template.reads("reasoning_effort"):
            return []
        levels = self._format.efforts or EFFORTS
        return [x for x in levels if self._try([_ASK], reasoning_effort=x, enable_thinking=True)]

    @cached_property
    def _rewrites(self) -> list[tuple[Rewrite, Messages | None]]:
        """In order, each with its sample. One without a sample is always needed."""
        template = self._template
        in_content = partial(rewrites.calls_in_content, format=self._format)
        turns: list[tuple[Rewrite, Messages | None]] = [
            (rewrites.one_system_message, [_SYSTEM, _ASK, _REPLY, _LATE_SYSTEM, _ASK]),
            (rewrites.no_system_message, [_SYSTEM, _ASK]),
            (rewrites.merged_questions, [_ASK, _ASK_AGAIN]),
            (rewrites.merged_replies, [_ASK, _say("assistant", "sample_start"), _REPLY, _ASK]),
        ]
        if not template.mentions("tool_calls"):
            # One with no tools may still write any role's name, though its model never saw it.
            has_tools = template.reads("tools") or template.mentions("tool")
            return [
                (partial(in_content, only_with_text=False), None),
                (rewrites.results_from_the_user, [_ASK, _REPLY, _RESULT] if has_tools else None),
                *turns,
            ]
        thought = {"thinking": "sample_thought", "reasoning_content": "sample_thought"}
        thought_parts = [(rewrites.reasoning_as_a_part, _calling(_ID, **thought))]
        return [
            (rewrites.results_from_the_user, [*_calling(_ID)[:-1], _RESULT]),
            (rewrites.no_system_message_before_a_result, [_SYSTEM, *_calling(_ID)]),
            *turns,
            (rewrites.short_ids, _calling("call_of_another_length")),
            (rewrites.arguments_as_objects, _calling(_ID, arguments='{"sample_x')),
            (rewrites.one_call_a_turn, _calling(_ID, _OTHER_ID)),
            (rewrites.reply_after_results, [*_calling(_ID), _ASK_AGAIN]),
            (partial(in_content, only_with_text=True), _calling(_ID, content="So")),
            (rewrites.text_joins_reasoning, _calling(_ID, content="So", **thought)),
            (rewrites.text_becomes_reasoning, [*_calling(_ID, content=_EARLY)[:-1], _RESULT]),
            *(thought_parts if template.mentions("THINK") else []),  # any other would print them
        ]

    @cached_property
    def _shape(self) -> Rewrite:
        """What the template wants as the arguments of a call, and as the content beside it."""
        arguments: list[Rewrite] = [list, rewrites.arguments_as_text]
        contents: list[Rewrite] = [list, rewrites.empty_content, rewrites.null_content]
        first, second = max(
            product(arguments, contents), key=lambda x: self._try(x[1](x[0](_calling(_ID))))
        )
        return lambda messages: second(first(messages))

    def _needs(self, rewrite: Rewrite, sample: Messages) -> bool:
        if rewrite not in self._needed:
            before = self._try(self._shaped(sample))
            options = (rewrite(sample), rewrites.merged_questions(rewrite(sample)))
            improves = (self._try(self._shaped(each)) > before for each in options)
            self._needed[rewrite] = before < _Outcome.SHOWN and any(improves)
        return self._needed[rewrite]

    def _shaped(self, messages: Messages) -> Messages:
        return self._shape(messages) if _has_calls(messages) else messages

    def _with_tools(self, messages: Messages, tools: list[Json]) -> Messages:
        if self._has_field_for_tools:
            return rewrites.tools_in_system_field(messages, tools)
        return rewrites.tools_in_system_text(messages, tools, self._format)

    @cached_property
    def _has_field_for_tools(self) -> bool:
        return self._try([{**_SYSTEM, "tools": "sample_tools"}, _ASK]) == _Outcome.SHOWN

    def _fit_tools(self, tools: list[Json]) -> list[Json]:
        for fix, sample in ((_nested, _FUNCTION), (_complete, _nested({"name": "f"}))):
            changed = list(map(fix, tools))
            if changed != tools and fix not in self._needed:
                self._needed[fix] = self._try([_ASK], [fix(sample)]) > self._try([_ASK], [sample])
            tools = changed if self._needed.get(fix) else tools
        return tools

    def _try(self, messages: Messages, tools: Sequence[Json] = (), **variables: object) -> _Outcome:
        shown = list(tools) or (_TOOLS if _has_calls(messages) else None)
        given = {"messages": messages, "tools": shown, **variables}
        try:
            text = self._template.render(given, datetime.now())
        except ValueError:
            return _Outcome.REFUSED
        is_late = _EARLY in text.partition(_RESULT["content"])[2]
        is_whole = all(word in text for word in _WORD.findall(str(messages)))
        return _Outcome.SHOWN if is_whole and not is_late else _Outcome.TAKEN


def _has_calls(messages: Messages) -> bool:
    return any("tool_calls" in message for message in messages)


def _nested(tool: Json) -> Json:
    is_flat = "name" in tool and "function" not in tool
    fields = {key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": fields} if is_flat else tool


def _complete(tool: Json) -> Json:
    if "function" not in tool:
        return tool
    function = {key: value for key, value in function_of(tool).items() if value is not None}
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}
