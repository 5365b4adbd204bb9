"""The body of /v1/chat/completions, whose messages and tools are nearly the engine's own."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from warpfuse.server.protocols.conversation import (
    Arguments,
    ConversationRequest,
    Verbosity,
    past_call,
)
from warpfuse.server.validation import Items, Json, Model, Parts, Tagged, or_else, refuse


class TextPart(Tagged):
    type: Literal["text", "refusal"] = "text"
    text: str | None = None
    refusal: str | None = None

    needs: ClassVar = {"text": ("text",), "refusal": ("refusal",)}


class FunctionCall(Model):
    name: str
    arguments: Arguments = ""


class PastCall(Model):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts[TextPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Items[PastCall] = Field([])

    unsupported: ClassVar[Json] = {"audio": {}, "function_call": {}, "images": []}

    @model_validator(mode="after")
    def _check_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            refuse("is required", field="content")
        return self

    def translate(self) -> Json:
        message = self.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
        texts = (getattr(part, part.type) for part in self.content or ())
        message["content"] = None if self.content is None else "\n".join(texts)
        calls = [past_call(x.id, x.function.name, x.function.arguments) for x in self.tool_calls]
        return {**message, "tool_calls": calls} if calls else message


class Function(Model):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class Tool(Model):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(ConversationRequest):
    messages: Items[Message] = Field(min_length=1)
    tools: Items[Tool] = Field([])
    tools_as_sent: Items[Json] = Field([], alias="tools")  # templates show every key, in order
    tool_choice: Annotated[str | Json, or_else("must be a string or a JSON object")] = "auto"
    verbosity: Verbosity | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @model_validator(mode="after")
    def _check_logprobs(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            refuse("needs logprobs to be true", field="top_logprobs")
        return self

    def translate(self) -> Json:
        return {
            "messages": [message.translate() for message in self.messages],
            "tools": self.tools_as_sent or None,
            "tool_choice": self.tool_choice,
        }

    def template_variables(self) -> Json:
        return super().template_variables() | {"verbosity": self.verbosity}

    def sampling_options(self) -> Json:
        alternatives = self.top_logprobs if self.logprobs else None
        return super().sampling_options() | {"logprobs": alternatives}

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
