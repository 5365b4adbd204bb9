"""The body of OpenAI's /v1/responses. Nothing is stored, so `input` is the whole conversation."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from warpfuse.chat.conversation import Effort
from warpfuse.server.protocols.conversation import (
    Arguments,
    ConversationRequest,
    Verbosity,
    function_tool,
    only_tools_of,
    past_call,
)
from warpfuse.server.protocols.unsupported import UNSUPPORTED_FIELDS
from warpfuse.server.validation import Items, Json, Model, Parts, Tagged, or_else, refuse

_STATELESS = "is not supported, since this server stores nothing; send the whole history as input"


class Part(Tagged):
    type: Literal[
        "text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"
    ] = "text"
    text: str | None = None
    refusal: str | None = None

    needs: ClassVar = {"refusal": ("refusal",)} | dict.fromkeys(
        ("text", "input_text", "output_text", "reasoning_text", "summary_text"), ("text",)
    )


class Tool(Model):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def translate(self) -> Json:
        return function_tool(**self.model_dump(exclude={"type"}))


Tools = Annotated[Items[Tool], only_tools_of("function")]


class Item(Tagged):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "additional_tools",
        "agent_message",  # from one of Codex's agents to another
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts[Part] | None = None
    summary: Parts[Part] = Field([])
    call_id: str | None = None
    name: str | None = None
    arguments: Arguments = ""
    output: Parts[Part] | None = None
    tools: Tools = Field([])

    needs: ClassVar = {
        "message": ("role", "content"),
        "function_call": ("call_id", "name"),
        "function_call_output": ("call_id", "output"),
        "agent_message": ("content",),
    }

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_reference(cls, given: object) -> object:
        return refuse(f"{given!r} {_STATELESS}") if given == "item_reference" else given

    def add_to(self, messages: list[Json]) -> None:
        if self.type == "function_call":
            call = past_call(self.call_id, self.name, self.arguments)
            _reply_in(messages).setdefault("tool_calls", []).append(call)
        elif self.type == "function_call_output":
            result = {"role": "tool", "tool_call_id": self.call_id, "content": _joined(self.output)}
            messages.append(result)
        elif self.type == "reasoning":
            if text := _joined(self.content or self.summary):
                _extend(_reply_in(messages), "reasoning_content", text)
        elif self.role == "assistant":
            _extend(_reply_in(messages), "content", _joined(self.content))
        elif self.type != "additional_tools":
            messages.append({"role": self.role or "user", "content": _joined(self.content)})


class ToolChoice(Tagged):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Tools | None = None

    needs: ClassVar = {"function": ("name",), "allowed_tools": ("mode", "tools")}

    def translate(self) -> Json:
        if self.type == "function":
            return function_tool(self.name)
        tools = [function_tool(tool.name) for tool in self.tools or ()]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}


class Reasoning(Model):
    effort: Effort | None = None


class Format(Tagged):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    needs: ClassVar = {"json_schema": ("definition",)}


class Text(Model):
    format: Format = Format()
    verbosity: Verbosity | None = None


class ResponsesRequest(ConversationRequest):
    previous_response_id: object = None
    conversation: object = None
    input: Items[Item] = Field(min_length=1)
    instructions: str | None = None
    tools: Tools = Field([])
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | ToolChoice,
        or_else('must be "none", "auto", "required", a function or allowed_tools'),
    ] = "auto"
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    max_output_tokens: int | None = None
    include: Items[str] = Field([])
    metadata: Json = Field({})
    n: Literal[1] = 1

    unsupported: ClassVar = UNSUPPORTED_FIELDS | {
        "background": False,
        "logprobs": False,
        "prompt": None,
        "truncation": "disabled",
    }

    @field_validator("previous_response_id", "conversation")
    @classmethod
    def _refuse_state(cls, given: object) -> None:
        refuse(_STATELESS)

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, names: list[str]) -> list[str]:
        if "message.output_text.logprobs" in names:
            refuse("asks for log-probabilities, which are not supported; use /v1/chat/completions")
        return names

    def functions(self) -> list[Tool]:
        return [*self.tools, *(tool for item in self.input for tool in item.tools)]

    def translate(self) -> Json:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            item.add_to(messages)
        choice = self.tool_choice
        return {
            "messages": messages,
            "tools": [tool.translate() for tool in self.functions()] or None,
            "tool_choice": choice if isinstance(choice, str) else choice.translate(),
            "reasoning_effort": self.reasoning.effort or self.reasoning_effort,
        }

    def template_variables(self) -> Json:
        return super().template_variables() | {"verbosity": self.text.verbosity}

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_output_tokens is None else self.max_output_tokens

    def reply_schema(self) -> Json | None:
        if self.text.format.type == "json_schema":
            return self.text.format.definition
        is_json = self.text.format.type == "json_object"
        return {"type": "object"} if is_json else super().reply_schema()


def _reply_in(messages: list[Json]) -> Json:
    """The reasoning, text and calls of one reply are several items, but one message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _extend(message: Json, field: str, text: str) -> None:
    message[field] = "\n".join(filter(None, [message.get(field), text]))


def _joined(parts: Sequence[Part] | None) -> str:
    return "\n".join(part.text or part.refusal or "" for part in parts or ())
