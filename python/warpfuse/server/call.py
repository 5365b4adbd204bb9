"""What the generating routes share: starting their choices, and the frame of their replies."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache

from warpfuse.async_stream import AsyncStream
from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event
from warpfuse.sampling import SamplingParams
from warpfuse.server import limits
from warpfuse.server.guards import check_model
from warpfuse.server.sampling import GenerationRequest
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json


class Call(ABC):
    """One HTTP request. Its choices are numbered by prompt, and then from 0 to n - 1.

    Making one tokenises its prompts, and starting one may compile a grammar, so neither belongs in
    the event loop.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str
    prompts: list[list[int]]
    tools: list[Json] | None = None

    def __init__(
        self,
        request: GenerationRequest,
        engine: InferenceEngine,
        settings: ServerSettings,
        prompt_count: int = 1,
    ) -> None:
        check_model(request.model, settings)
        self.n = request.n
        self.choice_count = prompt_count * request.n
        limits.check_choices(self.choice_count, len(request.logit_bias), engine, settings)
        self.engine = engine
        self.token_bytes = cache(engine.token_bytes)
        self.streams = request.stream
        self.reports_usage = request.stream_options.include_usage
        self.options = request.sampling_options()
        if request.temperature is None:
            self.options["temperature"] = engine.info.default_temperature or 1.0
        self._heading = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": settings.model_name,
        }

    @property
    def is_constrained(self) -> bool:
        return self.options["json_schema"] is not None or self.options["regex"] is not None

    def start(self) -> list[AsyncStream]:
        return self.engine._astreams(self.prompts, SamplingParams(**self.options), self.tools)

    @abstractmethod
    def whole_choice(self, index: int, completion: Completion) -> Json: ...

    @abstractmethod
    def chunk_choice(self, index: int, event: Event) -> Json | None:
        """None if the event has nothing to show."""

    @abstractmethod
    def last_choice(self, index: int, completion: Completion) -> Json: ...

    def whole(self, completions: Sequence[Completion]) -> Json:
        # Lazy, so that each choice's objects are freed as soon as they are encoded.
        choices = (self.whole_choice(index, each) for index, each in enumerate(completions))
        usage = self.usage(completions)
        return {**self._heading, "object": self.whole_object, "choices": choices, "usage": usage}

    def chunk(self, choices: list[Json], usage: Json | None = None) -> Json:
        chunk = {**self._heading, "object": self.chunk_object, "choices": choices}
        return {**chunk, "usage": usage} if self.reports_usage else chunk

    def usage(self, completions: Sequence[Completion]) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = completions[:: self.n]
        prompt_tokens = sum(each.prompt_tokens for each in firsts)
        completion_tokens = sum(len(each.token_ids) for each in completions)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }
