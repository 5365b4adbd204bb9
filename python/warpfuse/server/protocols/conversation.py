"""What the three chat protocols share: each translates its request to the engine's Conversation."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from warpfuse.chat.conversation import Conversation, Effort
from warpfuse.chat.prompt import ChatPrompt
from warpfuse.engine import InferenceEngine
from warpfuse.server import limits, log
from warpfuse.server.protocols.sampling import GenerationRequest
from warpfuse.server.validation import Json, or_else, read_json

Verbosity = Literal["low", "medium", "high"]
Arguments = Annotated[str | Json, or_else("must be a string or a JSON object")]


class ConversationRequest(GenerationRequest):
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json | None = None

    @abstractmethod
    def translate(self) -> Json:
        """Keywords of a Conversation: `messages`, whose content is text or None, and any others."""

    def template_variables(self) -> Json:
        """A null leaves one unset."""
        return self.model_dump(include={"enable_thinking", "add_generation_prompt"})

    def render(self, engine: InferenceEngine, only_counted: bool = False) -> ChatPrompt:
        variables = {k: v for k, v in self.template_variables().items() if v is not None}
        given: Json = {
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
            "continue_final_message": self.continue_final_message,
            "template_kwargs": variables | (self.chat_template_kwargs or {}),
            **self.translate(),
        }
        check = partial(limits.check_text, engine=engine, only_counted=only_counted)
        check("\n".join(_shown_texts(given)), split_special_tokens=True)
        limits.check_values(given["messages"], given.get("tools"), self.chat_template_kwargs)
        return engine._chat_prompt(Conversation(**given), check=check)


def only_tools_of(kind: str) -> BeforeValidator:
    """The others run on the vendor's side, or need its models. Coding agents always offer some."""

    def is_kept(tool: object) -> bool:
        match tool:
            case {"type": str(other)} if other != kind:
                log.ignored("tool", other)
                return False
        return True

    return BeforeValidator(lambda x: list(filter(is_kept, x)) if isinstance(x, list) else x)


def past_call(call_id: str | None, name: str | None, arguments: Any) -> Json:
    if isinstance(arguments, str):  # read here, so that they count in the limits
        with suppress(ValueError):
            arguments = read_json(arguments or "{}")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str | None, **fields: object) -> Json:
    """A tool, or with only a name the choice of one."""
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": {"name": name, **given}}


def _shown_texts(given: Json) -> Iterator[str]:
    """What any template puts in the prompt. It may drop the reasoning of past turns."""
    for message in given["messages"]:
        text = message["content"] or ""
        yield text.rpartition("</think>")[2] if message["role"] == "assistant" else text
    if given.get("tool_choice") != "none":
        for tool in given.get("tools") or ():
            yield tool["function"].get("description") or ""
