"""Turns OpenAI's messages and tools into what chat templates expect."""

from contextlib import suppress
from typing import Any

from warpfuse import _strict_json
from warpfuse.server.call import Json
from warpfuse.server.fields import Fields

_ROLES = {name: name for name in ("system", "user", "assistant", "tool")} | {"developer": "system"}


def read_messages(fields: Fields) -> list[Json]:
    messages = fields.require("messages", list)
    if not messages:
        fields.refuse("messages", "is empty; give at least one")
    return [_read_message(each) for each in fields.each("messages", messages)]


def _read_message(fields: Fields) -> Json:
    """Clients send whole replies back, so other fields are let through unread."""
    role = _ROLES.get(fields.require("role", str))
    if role is None:
        fields.refuse("role", f"must be one of {', '.join(_ROLES)}")
    for name in ("audio", "function_call"):
        if fields.take(name, dict):
            fields.refuse(name, "is not supported; leave it out")
    if role == "assistant":
        content = fields.take("content", str, list, default="")
    else:
        content = fields.require("content", str, list)
    if isinstance(content, list):
        content = "\n".join(map(_read_part, fields.each("content", content)))

    message = {"role": role, "content": content}
    for name in ("name", "tool_call_id", "reasoning_content"):
        if (value := fields.take(name, str)) is not None:
            message[name] = value
    if calls := fields.take("tool_calls", list):
        message["tool_calls"] = [_read_call(each) for each in fields.each("tool_calls", calls)]
    return message


def _read_part(fields: Fields) -> Any:
    return fields.require(fields.one_of("type", "text", "refusal"), str)


def _read_call(fields: Fields) -> Json:
    kind = fields.one_of("type", "function")
    function = fields.within("function")
    arguments = function.take("arguments", str, dict) or {}
    if isinstance(arguments, str):  # templates write them as JSON themselves
        with suppress(ValueError):
            arguments = _strict_json.read(arguments)
    call = {"name": function.require("name", str), "arguments": arguments}
    return {"id": fields.take("id", str, default=""), "type": kind, "function": call}


def read_tools(fields: Fields) -> tuple[list[Json] | None, Json | None]:
    """The tools to show, and the schema of the reply if it must be a call."""
    tools = fields.take("tools", list, default=[])
    choice = fields.take("tool_choice", str, dict, default="auto")
    schemas = {}
    for tool in fields.each("tools", tools):
        tool.one_of("type", "function")
        function = tool.within("function")
        name = function.require("name", str)
        schemas[name] = function.take("parameters", dict, default={"additionalProperties": False})
        if function.take("strict", bool) and choice == "auto":
            function.refuse("strict", 'holds only if tool_choice is "required" or a function')

    match choice:
        case "none":
            return None, None
        case "auto":
            return tools or None, None
        case "required" if tools:
            return tools, _schema_of_calls(schemas)
        case {"type": "function", "function": {"name": str(name)}} if name in schemas:
            return tools, _schema_of_calls({name: schemas[name]})
    fields.refuse("tool_choice", 'must be "none", "auto", or with tools "required" or one of them')


def _schema_of_calls(schemas: dict[str, Json]) -> Json:
    root: Json = {"$defs": {}, "anyOf": []}
    for index, (name, given) in enumerate(schemas.items()):
        place = f"#/$defs/tool{index}"
        root["$defs"][f"tool{index}"] = _moved({**given, "type": "object"}, place)
        root["anyOf"].append(
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": place}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    return root


def _moved(schema: Any, place: str) -> Any:
    """Its references start from its own root, which is now at `place`."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(item, place) for key, item in schema.items()}
    match schema.get("$ref"):
        case str(target) if target == "#" or target.startswith("#/"):
            moved["$ref"] = place + target[1:]
    return moved
