"""The body of Anthropic's /v1/messages."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from warpfuse.chat.conversation import Effort
from warpfuse.server.protocols.conversation import (
    ConversationRequest,
    function_tool,
    only_tools_of,
    past_call,
)
from warpfuse.server.protocols.sampling import Stops
from warpfuse.server.protocols.unsupported import UNSUPPORTED_FIELDS
from warpfuse.server.validation import Items, Json, Model, Parts, Tagged

# Claude Code starts its system prompt with this line, which differs in each request and would
# defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")

# The least `budget_tokens` of each effort. No template takes a number of tokens.
_BUDGETS: dict[int, Effort] = {16384: "high", 4096: "medium", 0: "low"}


class TextBlock(Tagged):
    type: Literal["text"] = "text"
    text: str


class ContentBlock(Tagged):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"] = "text"
    text: str | None = None
    thinking: str | None = None
    signature: str = ""
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: Parts[TextBlock] = Field([])
    is_error: bool = False

    needs: ClassVar = {
        "text": ("text",),
        "thinking": ("thinking",),
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id",),
    }


class Message(Model):
    role: Literal["user", "assistant", "system"]
    content: Parts[ContentBlock]

    def translate(self) -> Iterator[Json]:
        """Each result is a message of its own, before the text that came with it."""
        results = self._blocks("tool_result")
        for result in results:
            text = "Error: " * result.is_error + _joined(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}

        message: Json = {"role": self.role, "content": _joined(self._blocks("text"))}
        if thoughts := self._blocks("thinking"):
            message["reasoning_content"] = "\n".join(each.thinking or "" for each in thoughts)
        if calls := self._blocks("tool_use"):
            message["tool_calls"] = [past_call(each.id, each.name, each.input) for each in calls]
        if message["content"] or calls or not results:
            yield message

    def _blocks(self, kind: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type == kind]


class Tool(Model):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def translate(self) -> Json:
        fields = {"description": self.description, "parameters": self.input_schema}
        return function_tool(self.name, **fields, strict=self.strict)


class ToolChoice(Tagged):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    needs: ClassVar = {"tool": ("name",)}

    def translate(self) -> Json | str:
        if self.type == "tool":
            return function_tool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Model):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int = Field(4096, ge=0)


class OutputFormat(Model):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Model):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(Model):
    user_id: str = ""


class MessagesRequest(ConversationRequest):
    messages: Items[Message] = Field(min_length=1)
    system: Parts[TextBlock] = Field([])
    tools: Annotated[Items[Tool], only_tools_of("custom")] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for output_config.format
    stop: Stops = Field([], alias="stop_sequences")
    metadata: Metadata = Metadata()
    n: Literal[1] = 1

    unsupported: ClassVar = UNSUPPORTED_FIELDS | {
        "container": None,
        "logprobs": False,
        "mcp_servers": [],
        "stop": [],
    }

    def translate(self) -> Json:
        texts = [text for block in self.system if (text := _BILLING_LINE.sub("", block.text))]
        messages: list[Json] = [{"role": "system", "content": "\n".join(texts)}] if texts else []
        messages += [each for message in self.messages for each in message.translate()]
        last = messages[-1]
        if last == {"role": "assistant", "content": ""} and len(messages) > 1:
            messages.pop()
        is_prefill = last["role"] == "assistant" and last["content"] and "tool_calls" not in last
        return {
            "messages": messages,
            "tools": [tool.translate() for tool in self.tools] or None,
            "tool_choice": self.tool_choice.translate(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            "continue_final_message": bool(is_prefill),
        }

    def reply_schema(self) -> Json | None:
        given = self.output_config.format or self.output_format
        return given.definition if given else super().reply_schema()

    def end_user(self) -> str:
        return self.metadata.user_id or self.user

    def _effort(self) -> Effort | None:
        if self.thinking is None:
            return self.output_config.effort or self.reasoning_effort
        if self.thinking.type == "disabled":
            return "none"
        afforded = (
            name for least, name in _BUDGETS.items() if self.thinking.budget_tokens >= least
        )
        return self.output_config.effort or next(afforded)


def _joined(blocks: Sequence[TextBlock | ContentBlock]) -> str:
    return "\n".join(block.text or "" for block in blocks)
