"""What the generating routes share: starting their choices, and what a reply is made of."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from warpfuse.async_stream import AsyncStream
from warpfuse.chat.prompt import ChatPrompt
from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event
from warpfuse.sampling import SamplingParams
from warpfuse.server import limits
from warpfuse.server.errors import ApiError
from warpfuse.server.protocols.conversation import ConversationRequest
from warpfuse.server.protocols.sampling import GenerationRequest
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json


class Call(ABC):
    """One request. Its choices are numbered by prompt, and then from 0 to n - 1.

    Making one tokenises its prompts, and starting one may compile a grammar, so neither belongs in
    the event loop. A stream is `opening`, each choice's `show`s and `show_end`, and then `closing`
    or `failing`. Each of those gives any number of server-sent events.
    """

    def __init__(
        self,
        request: GenerationRequest,
        engine: InferenceEngine,
        settings: ServerSettings,
        prompt_count: int = 1,
    ) -> None:
        self.n = request.n
        self.choice_count = prompt_count * request.n
        limits.check_choices(self.choice_count, len(request.logit_bias), engine, settings)
        self.engine = engine
        self.settings = settings
        self.streams = request.stream
        self.options = request.sampling_options()
        if request.temperature is None:
            self.options["temperature"] = engine.info.default_temperature or 1.0
        self.is_constrained = bool(self.options.keys() & {"json_schema", "regex"})
        self.prompts: list[list[int]] | list[ChatPrompt] = []

    def take_prompts(self, prompts: list[list[int]]) -> None:
        longest = max(map(len, prompts))
        limits.check_length(longest, self.engine, self.options["max_tokens"])
        limit = limits.reply_limit(longest, self.options, self.engine, self.settings)
        self.options["max_tokens"] = limit
        limits.check_logprobs(prompts, self.options, self.engine, self.settings)
        self.prompts = prompts

    def take_conversation(self, request: ConversationRequest) -> ChatPrompt:
        prompt = request.render(self.engine)
        self.take_prompts([prompt.token_ids])
        self.prompts = [prompt]
        self.is_constrained |= prompt.is_constrained
        return prompt

    def start(self) -> list[AsyncStream]:
        return self.engine._astreams(self.prompts, SamplingParams(**self.options))

    @abstractmethod
    def whole(self, completions: Sequence[Completion]) -> Json: ...

    def opening(self) -> bytes:
        return b""

    def ping(self) -> bytes:
        """What keeps a client from giving up on a request that is queued, or has a long prompt."""
        return b""

    @abstractmethod
    def show(self, index: int, event: Event) -> bytes: ...

    @abstractmethod
    def show_end(self, index: int, completion: Completion) -> bytes: ...

    @abstractmethod
    def closing(self, completions: Sequence[Completion]) -> bytes: ...

    @abstractmethod
    def failing(self, error: ApiError) -> bytes: ...
