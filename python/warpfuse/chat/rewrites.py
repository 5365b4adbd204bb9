"""Ways to restate a conversation for a template that would refuse it, or drop a part of it.

Each takes the messages and gives new ones. template_fit.py decides which a template needs.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import takewhile

from warpfuse.chat.conversation import REASONING_FIELDS, Json, function_of
from warpfuse.chat.formats.base import Format
from warpfuse.chat.formats.mistral import SHORT_ID
from warpfuse.chat.values import to_json
from warpfuse.results import ToolCall

Messages = list[Json]

RESULT_TAGS = ("<tool_response>", "</tool_response>")


def named_results(messages: Messages) -> Messages:
    """Gives each result its tool's name."""
    names: dict[str, object] = {}
    named = []
    for message in messages:
        names |= {str(x.get("id")): function_of(x).get("name") for x in _calls(message)}
        name = names.get(str(message.get("tool_call_id", "")))
        named.append({"name": name, **message} if name and message["role"] == "tool" else message)
    return named


def short_ids(messages: Messages) -> Messages:
    """Nine letters or digits, as Mistral's templates insist. A call's stays the same next turn."""
    ids: dict[str, str] = {}
    unanswered: deque[str] = deque()
    count = 0

    def shortened(given: object) -> str:
        nonlocal count
        count += 1
        return str(given) if re.fullmatch(SHORT_ID, str(given)) else f"c{count:08d}"

    changed = []
    for message in messages:
        if calls := _calls(message):
            short = [{**call, "id": shortened(call.get("id"))} for call in calls]
            ids |= {str(a["id"]): b["id"] for a, b in zip(calls, short, strict=True) if a.get("id")}
            unanswered = deque(call["id"] for call in short)
            message = {**message, "tool_calls": short}
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            in_order = unanswered.popleft() if unanswered else shortened(given)
            message = {**message, "tool_call_id": ids.get(str(given), in_order)}
        changed.append(message)
    return changed


def arguments_as_text(messages: Messages) -> Messages:
    return _map_arguments(messages, _as_text)


def arguments_as_objects(messages: Messages) -> Messages:
    """For those that were no JSON object, as when a call was cut short."""
    return _map_arguments(messages, _as_object)


def empty_content(messages: Messages) -> Messages:
    return [{"content": "", **message} for message in messages]


def null_content(messages: Messages) -> Messages:
    return [{**x, "content": None} if _calls(x) and not x.get("content") else x for x in messages]


def calls_in_content(messages: Messages, format: Format, only_with_text: bool) -> Messages:
    def call_of(given: Json) -> ToolCall:
        function = function_of(given)
        arguments = _as_object(function.get("arguments", {}))
        return ToolCall(name=function.get("name", ""), arguments=arguments)

    def restated(message: Json) -> Json:
        if not _calls(message) or (only_with_text and not message.get("content")):
            return message
        written = format.write_calls(list(map(call_of, _calls(message))))
        return {
            **_without(message, "tool_calls"),
            "content": _join(message.get("content"), written),
        }

    return [restated(message) for message in messages]


def text_joins_reasoning(messages: Messages) -> Messages:
    """Beside calls, where gpt-oss takes only one of the two."""
    return [_text_as_reasoning(x) if x.get("reasoning_content") else x for x in messages]


def text_becomes_reasoning(messages: Messages) -> Messages:
    """Beside the calls of this turn. Gemma 4 would put it after their results, and end the turn."""
    start = max((i for i, x in enumerate(messages) if x["role"] == "user"), default=0)
    return [*messages[:start], *map(_text_as_reasoning, messages[start:])]


def reasoning_as_a_part(messages: Messages) -> Messages:
    def restated(message: Json) -> Json:
        if not (reasoning := message.get("reasoning_content")):
            return message
        parts = [{"type": "thinking", "thinking": reasoning}]
        parts += [{"type": "text", "text": message["content"]}] if message.get("content") else []
        return {**_without(message, *REASONING_FIELDS), "content": parts}

    return [restated(message) for message in messages]


def one_call_a_turn(messages: Messages) -> Messages:
    """Each call is followed by its own result."""
    changed: Messages = []
    moved: set[int] = set()
    for index, message in enumerate(messages):
        if len(_calls(message)) < 2:
            changed += [] if index in moved else [message]
            continue
        results: dict[str, deque[int]] = defaultdict(deque)
        later = range(index + 1, len(messages))
        for place in takewhile(lambda place: messages[place]["role"] == "tool", later):
            results[str(messages[place].get("tool_call_id"))].append(place)
        for call in _calls(message):
            changed.append({**message, "tool_calls": [call]})
            message = {"role": message["role"], "content": ""}
            if own := results[str(call.get("id"))] or results[str(None)]:
                moved.add(own[0])
                changed.append(messages[own.popleft()])
    return changed


def results_from_the_user(messages: Messages) -> Messages:
    changed: Messages = []
    follows_result = False
    for message in messages:
        if message["role"] == "tool":
            text = f"\n{_as_text(message['content'])}\n".join(RESULT_TAGS)
            earlier = changed.pop()["content"] + "\n" if follows_result else ""
            changed.append({"role": "user", "content": earlier + text})
        else:
            changed.append(message)
        follows_result = message["role"] == "tool"
    return changed


def reply_after_results(messages: Messages) -> Messages:
    """A blank one, where a user speaks straight after a tool."""
    changed: Messages = []
    for message in messages:
        if message["role"] == "user" and changed and changed[-1]["role"] == "tool":
            changed.append({"role": "assistant", "content": " "})
        changed.append(message)
    return changed


def one_system_message(messages: Messages) -> Messages:
    """A later one becomes the user's, so that the prompt before it stays as it was."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return _merged(leading, "system") + no_system_message(messages[len(leading) :])


def no_system_message(messages: Messages) -> Messages:
    return [{**x, "role": "user"} if x["role"] == "system" else x for x in messages]


def no_system_message_before_a_result(messages: Messages) -> Messages:
    """Mistral's older templates show it only if the user spoke last."""
    return no_system_message(messages) if messages[-1]["role"] == "tool" else messages


def merged_questions(messages: Messages) -> Messages:
    return _merged(messages, "user")


def merged_replies(messages: Messages) -> Messages:
    return _merged(messages, "assistant")


def tools_in_system_text(messages: Messages, tools: list[Json], format: Format) -> Messages:
    example = ToolCall(name="TOOL_NAME", arguments={"PARAMETER": "VALUE"})
    text = "\n".join(
        [
            "You can call these tools:\n<tools>",
            *map(to_json, tools),
            "</tools>\n\nTo call one, write this, and wait for its result:",
            format.write_calls([example]),
        ]
    )
    system, *rest = _with_system(messages)
    return [{**system, "content": _join(system["content"], text)}, *rest]


def tools_in_system_field(messages: Messages, tools: list[Json]) -> Messages:
    """Where Phi-4-mini's template looks for them."""
    system, *rest = _with_system(messages)
    return [{"tools": to_json([function_of(tool) for tool in tools]), **system}, *rest]


def _merged(messages: Messages, role: str) -> Messages:
    """Joins the neighbours that have this role. A message with calls ends its run."""
    runs: list[Messages] = []
    for message in messages:
        if runs and message["role"] == role == runs[-1][-1]["role"] and not _calls(runs[-1][-1]):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        {**run[0], **run[-1], "content": _join(*(x.get("content") for x in run))}
        if run[1:]
        else run[0]
        for run in runs
    ]


def _text_as_reasoning(message: Json) -> Json:
    if not (_calls(message) and message.get("content")):
        return message
    reasoning = _join(message.get("reasoning_content"), message["content"])
    return {**message, **dict.fromkeys(REASONING_FIELDS, reasoning), "content": ""}


def _with_system(messages: Messages) -> Messages:
    has_one = messages[0]["role"] == "system"
    return messages if has_one else [{"role": "system", "content": ""}, *messages]


def _calls(message: Json) -> list[Json]:
    return message.get("tool_calls") or []


def _map_arguments(messages: Messages, change: Callable[[object], object]) -> Messages:
    def restated(call: Json) -> Json:
        if "arguments" not in (function := function_of(call)) or function is call:
            return call
        return {**call, "function": {**function, "arguments": change(function["arguments"])}}

    return [
        {**x, "tool_calls": list(map(restated, _calls(x)))} if _calls(x) else x for x in messages
    ]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


def _as_object(arguments: object) -> Json:
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _join(*texts: object) -> str:
    return "\n\n".join(_as_text(text) for text in texts if text)


def _without(message: Json, *keys: str) -> Json:
    return {key: value for key, value in message.items() if key not in keys}
