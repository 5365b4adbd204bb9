"""OpenAI's messages and tools, and what chat templates expect of them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from warpfuse.server.validation import Items, Json, Model, or_else, read_json, refuse


class TextPart(Model):
    type: Literal["text", "refusal"] = "text"
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _check_text(self) -> "TextPart":
        if getattr(self, self.type) is None:
            refuse("is required", field=self.type)
        return self


class FunctionCall(Model):
    name: str
    arguments: Annotated[str | Json, or_else("must be a string or a JSON object")] = ""


class PastCall(Model):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    def for_template(self) -> Json:
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):  # templates write them as JSON themselves
            with suppress(ValueError):
                arguments = read_json(arguments)
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class Message(Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] = Field([])

    unsupported: ClassVar[Json] = {"audio": {}, "function_call": {}}

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _check_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            refuse("is required", field="content")
        return self

    @property
    def text(self) -> str:
        return "\n".join(getattr(part, part.type) for part in self.content or ())

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": self.text}
        message |= self.model_dump(exclude={"role", "content", "tool_calls"}, exclude_none=True)
        calls = [call.for_template() for call in self.tool_calls]
        return {**message, "tool_calls": calls} if calls else message


class Function(Model):
    name: str
    description: str = ""
    parameters: Json = Field({"additionalProperties": False})
    strict: bool = False


class Tool(Model):
    type: Literal["function"] = "function"
    function: Function


class Conversation(Model):
    messages: Items[Message] = Field(min_length=1)
    tools: Items[Tool] = Field([])
    tools_as_sent: Items[Json] = Field([], alias="tools")  # templates show every key, in order
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Tool,
        or_else('must be "none", "auto", "required" or a function'),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None

    @model_validator(mode="after")
    def _check_tool_choice(self) -> "Conversation":
        if self.tool_choice not in ("none", "auto") and not self._forced_functions():
            refuse("must be met by one of the tools", field="tool_choice")
        for index, tool in enumerate(self.tools):
            if tool.function.strict and self.tool_choice == "auto":
                problem = 'holds only if tool_choice is "required" or a function'
                refuse(problem, field=f"tools[{index}].function.strict")
        return self

    def shown_tools(self) -> list[Json] | None:
        return None if self.tool_choice == "none" else self.tools_as_sent or None

    def shown_texts(self) -> Iterator[str]:
        """What any template puts in the prompt. It may drop the reasoning of past turns."""
        for message in self.messages:
            is_reply = message.role == "assistant"
            yield message.text.rpartition("</think>")[2] if is_reply else message.text
        yield from (tool.function.description for tool in self.tools if self.shown_tools())

    def call_schema(self) -> Json | None:
        """The schema of the reply, if that must be a call."""
        schemas = {each.name: each.parameters for each in self._forced_functions()}
        return _schema_of_calls(schemas) if schemas else None

    def _forced_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            return [each for each in functions if each.name == self.tool_choice.function.name]
        return functions if self.tool_choice == "required" else []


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
