"""A conversation as every caller gives it: OpenAI's chat messages, tools and tool_choice."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

from warpfuse._arguments import as_bool, as_choice, as_text, wrong_type
from warpfuse.chat.scanner import MalformedError
from warpfuse.chat.values import from_json

Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

EFFORTS: tuple[str, ...] = get_args(Effort)
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_NOT_VARIABLES = ("messages", "tools", "chat_template", "continue_final_message")
_MEDIUM = re.compile(r"(?:input_)?(image|audio|video)(?:s|_url|_pil|_embeds)?")
_NO_PARAMETERS = {"additionalProperties": False}


class Tool(NamedTuple):
    parameters: Json
    is_strict: bool


class Conversation:
    """Checked, and copied into plain types, so a template reaches none of the caller's objects."""

    def __init__(
        self,
        messages: object,
        *,
        tools: object = None,
        tool_choice: object = "auto",
        parallel_tool_calls: object = True,
        reasoning_effort: object = None,
        continue_final_message: object = False,
        template_kwargs: object = None,
    ) -> None:
        given = _objects("messages", messages, '[{"role": "user", "content": "Hello"}]')
        if not given:
            raise ValueError("messages is empty; give at least one")
        self.messages = [_message(f"messages[{i}]", message) for i, message in enumerate(given)]

        example = '[{"type": "function", "function": {"name": "f", "parameters": {...}}}]'
        described = _plain("tools", None if tools is None else _objects("tools", tools, example))
        mode, self.callable_tools = _choice(_plain("tool_choice", tool_choice), described or [])
        self.tools = None if mode == "none" else described  # as the template shows them
        self.must_call = mode in ("required", "function")
        is_parallel = as_bool("parallel_tool_calls", parallel_tool_calls)
        self.one_call = mode == "function" or not is_parallel

        self.reasoning_effort: str | None = None
        if reasoning_effort is not None:
            self.reasoning_effort = as_choice("reasoning_effort", reasoning_effort, EFFORTS)
        self.variables = _variables(template_kwargs)
        self.continues = as_bool("continue_final_message", continue_final_message)
        if self.continues:
            self._check_continuable()

    def _check_continuable(self) -> None:
        if self.variables.get("add_generation_prompt"):
            raise ValueError("continue_final_message and add_generation_prompt are both set")
        last = self.messages[-1]
        if not isinstance(last.get("content"), str) or "tool_calls" in last:
            raise ValueError("continue_final_message needs a last message with text and no calls")


def function_of(tool: Json) -> Json:
    """Of a tool or a call, either of which may also be flat."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _message(name: str, original: Json) -> Json:
    """As in transformers, null fields are dropped and reasoning is there under each name."""
    _refuse_media(name, original)
    given = _plain("messages", original)
    role = as_text(f'{name}["role"]', given.get("role"))
    if "content" not in given and not given.keys() & {"tool_calls", *REASONING_FIELDS}:
        raise ValueError(f'{name} has no "content"')
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = "system" if role == "developer" else role

    if isinstance(parts := message.get("content"), list):
        message |= _joined(f'{name}["content"]', parts, may_be_data=role == "tool")
    if calls := message.pop("tool_calls", None):
        listed = _objects(f'{name}["tool_calls"]', calls, '[{"function": {...}}]')
        message["tool_calls"] = [_call(call) for call in listed]
    else:
        message.setdefault("content", "")
    if fields := [field for field in REASONING_FIELDS if field in message]:
        reasoning = as_text(f'{name}["{fields[0]}"]', message[fields[0]])
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _joined(name: str, parts: list[Any], may_be_data: bool) -> Json:
    texts, thoughts = [], []
    for index, part in enumerate(parts):
        match part:
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case _ if may_be_data:
                continue
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case _:
                raise ValueError(f'{name}[{index}] must be like {{"type": "text", "text": "Hi"}}')
    if len(texts) + len(thoughts) < len(parts):  # a tool's result that is a list
        return {}
    reasoning = {"reasoning_content": "\n".join(thoughts)} if thoughts else {}
    return {"content": "\n".join(texts), **reasoning}


def _refuse_media(name: str, message: Json) -> None:
    words = [key for key, value in message.items() if not isinstance(value, list | None) or value]
    if isinstance(content := message.get("content"), list | tuple):
        for part in map(_fields, content):
            if isinstance(part, Mapping):
                is_data = message.get("role") == "tool"
                words += [part["type"]] if "type" in part else [] if is_data else list(part)
    for word in words:
        if medium := _MEDIUM.fullmatch(str(word)):
            raise ValueError(
                f"{name} has {medium[1]} input, but warpfuse takes only text; remove it"
            )


def _call(given: Json) -> Json:
    """Templates write the arguments as JSON themselves."""
    function = dict(function_of(given))
    if "arguments" in function or "name" in function:
        function["arguments"] = function.get("arguments") or {}
    with suppress(MalformedError):
        if isinstance(text := function.get("arguments"), str):
            parsed = from_json(text.strip())
            function["arguments"] = parsed if isinstance(parsed, dict) else text
    if function_of(given) is not given:
        return {**given, "function": function}
    if "name" not in function:
        return function
    call_id = {"id": function.pop("id")} if "id" in function else {}
    return {**call_id, "type": function.pop("type", "function"), "function": function}


def _choice(choice: object, described: list[Json]) -> tuple[str, dict[str, Tool]]:
    """Its mode, and the tools that it allows."""
    tools = {}
    for index, function in enumerate(map(function_of, described)):
        if isinstance(name := function.get("name"), str):
            if not isinstance(parameters := function.get("parameters"), dict | None):
                wrong_type(f"the parameters of tools[{index}]", "a JSON schema", parameters)
            schema = _NO_PARAMETERS if parameters is None else parameters
            tools[name] = Tool(schema, is_strict=function.get("strict") is True)

    names: list[object]
    match choice:
        case None | "auto" | "required" | "none":
            mode, names = str(choice or "auto"), [] if choice == "none" else list(tools)
        case {"type": "function", **given}:
            mode, names = "function", [function_of(given).get("name")]  # type: ignore[arg-type]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            names = [function_of(x).get("name") if isinstance(x, dict) else x for x in allowed]
        case _:
            raise ValueError(
                'tool_choice must be "none", "auto", "required", a function like '
                '{"type": "function", "function": {"name": "f"}}, or allowed_tools'
            )
    if missing := [name for name in names if not isinstance(name, str) or name not in tools]:
        raise ValueError(f"tool_choice names {missing[0]!r}, which is not one of the tools")
    if mode == "required" and not names:
        raise ValueError("tool_choice requires a call, but there is no tool to call")
    return mode, {name: tools[name] for name in map(str, names)}


def _variables(template_kwargs: object) -> Json:
    if not isinstance(template_kwargs, Mapping | None):
        wrong_type("template_kwargs", "a mapping", template_kwargs)
    given = template_kwargs or {}
    for name in _NOT_VARIABLES:
        if name in given:
            raise ValueError(f"template_kwargs cannot set {name}; leave it out")
    return {name: _plain(name, value) for name, value in given.items()}


def _objects(name: str, value: object, example: str) -> list[Any]:
    items = list(map(_fields, value)) if isinstance(value, list | tuple) else [None]
    if not all(isinstance(item, Mapping) for item in items):
        wrong_type(name, f"a list like {example}", value)
    return items


def _fields(value: Any) -> object:
    """Those of a dataclass or a pydantic model, such as a message from OpenAI's client."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_model = hasattr(value, "model_dump") and not isinstance(value, type)
    return value.model_dump() if is_model else value


def _plain(name: str, value: object) -> Any:
    try:
        return _copy(name, value)
    except RecursionError:
        raise ValueError("the conversation is nested too deeply, or holds itself") from None


def _copy(name: str, value: object) -> Any:
    if isinstance(value, str):
        return str.__str__(as_text(name, value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(fields := _fields(value), Mapping):
        return {_copy(name, key): _copy(name, item) for key, item in fields.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [_copy(name, item) for item in value]
    wrong_type(f"each value in {name}", "text, a number, None, a list or a mapping", value)
