"""The engine's calls that reply to a conversation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from warpfuse._arguments import as_bool
from warpfuse._requests import Requests
from warpfuse.async_stream import AsyncStream
from warpfuse.results import Completion
from warpfuse.sampling import Params, SamplingKeywords, SamplingParams, merge_params
from warpfuse.stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from warpfuse.chat.conversation import Conversation
    from warpfuse.chat.prompt import ChatPrompt

Messages = Sequence[Mapping[str, Any]]


class PromptKeywords(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: str | None
    continue_final_message: bool
    template_kwargs: Mapping[str, Any] | None


class StreamKeywords(PromptKeywords, SamplingKeywords, total=False):
    pass


class ChatKeywords(StreamKeywords, total=False):
    params: Params
    progress: bool


class ChatCalls(Requests):
    @overload
    def chat(
        self, messages: Messages, *, n: None = None, **options: Unpack[ChatKeywords]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Messages, *, n: int, **options: Unpack[ChatKeywords]
    ) -> list[Completion]: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], *, n: None = None, **options: Unpack[ChatKeywords]
    ) -> list[Completion]: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], *, n: int, **options: Unpack[ChatKeywords]
    ) -> list[list[Completion]]: ...
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        params: Params = None,
        progress: bool = True,
        **options: Any,
    ) -> Any:
        """The reply to a conversation. A list of conversations runs as a batch and gives a list.

        Reasoning and calls leave the reply's `text`, for its `reasoning` and `tool_calls`.
        `params`, `progress`, `n` and the sampling options are as in `generate`. The others:

        Args:
            tools: OpenAI's descriptions of functions. A call to a `strict` one obeys its schema.
            tool_choice: "auto", "none", "required", a function, or OpenAI's `allowed_tools`.
            parallel_tool_calls: If False, a reply has at most one call.
            reasoning_effort: "none", "minimal", "low", "medium", "high", "xhigh" or "max".
            continue_final_message: Carry on with the last message, and start no new turn.
            template_kwargs: Variables of the model's template, such as `enable_thinking`.
        """
        keywords, sampling = _parted(options)
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        is_list = isinstance(first, list | tuple)
        conversations: Sequence[object] = messages if is_list else [messages]
        entries = merge_params(params, sampling, len(conversations))
        prompts = []
        for index, each in enumerate(conversations):
            try:
                prompts.append(self._prompt_of(each, keywords))
            except (TypeError, ValueError) as error:
                if is_list:
                    error.args = (f"conversation {index}: {error}",)
                raise
        results = self._complete(prompts, entries, as_bool("progress", progress) and is_list)
        return results if is_list else results[0]

    def chat_stream(
        self,
        messages: Messages,
        *,
        params: SamplingParams | None = None,
        **options: Unpack[StreamKeywords],
    ) -> Stream:
        """As `chat`, but the reply can be read as it is generated."""
        keywords, sampling = _parted(options)
        return Stream(*self._start_one(self._prompt_of(messages, keywords), params, sampling))

    def achat_stream(
        self,
        messages: Messages,
        *,
        params: SamplingParams | None = None,
        **options: Unpack[StreamKeywords],
    ) -> AsyncStream:
        """As `chat_stream`, for asyncio."""
        keywords, sampling = _parted(options)
        return AsyncStream(*self._start_one(self._prompt_of(messages, keywords), params, sampling))

    def chat_prompt(self, messages: Messages, **options: Unpack[PromptKeywords]) -> list[int]:
        """The token ids that `chat` starts from. Control tokens spelled in a message stay text."""
        return self._prompt_of(messages, options).token_ids

    def _prompt_of(self, messages: object, keywords: Mapping[str, object]) -> ChatPrompt:
        from warpfuse.chat.conversation import Conversation

        return self._chat_prompt(Conversation(messages, **keywords))

    def _chat_prompt(
        self, conversation: Conversation, check: Callable[[str], None] = lambda _: None
    ) -> ChatPrompt:
        """`check` may refuse the rendered text, before the work that grows with it."""
        prompter = self._chat_model.prompter(with_tools=conversation.tools is not None)
        return prompter.prompt(conversation, check, self._engine.tokenize_mixed)


def _parted(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the conversation, and those of sampling."""
    own = {name: options[name] for name in PromptKeywords.__annotations__ if name in options}
    return own, {name: value for name, value in options.items() if name not in own}
