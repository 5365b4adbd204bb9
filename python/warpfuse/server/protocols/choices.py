"""The frame that OpenAI's completions and chat completions share: a list of choices."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache

from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event
from warpfuse.server.encoding import data_event, encode, new_id
from warpfuse.server.errors import ApiError
from warpfuse.server.protocols.call import Call
from warpfuse.server.protocols.sampling import GenerationRequest
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json

_DONE = b"data: [DONE]\n\n"


class ChoicesCall(Call):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self,
        request: GenerationRequest,
        engine: InferenceEngine,
        settings: ServerSettings,
        prompt_count: int = 1,
    ) -> None:
        super().__init__(request, engine, settings, prompt_count)
        self.token_bytes = cache(engine.token_bytes)
        self._reports_usage = request.stream_options.include_usage
        self._heading = {
            "id": new_id(f"{self.id_prefix}-"),
            "created": int(time.time()),
            "model": settings.model_name,
        }
        # All of a chunk but its choice, which is thus encoded once and not for each token.
        self._before, _, self._after = self._chunk([]).rpartition(b"[]")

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
        usage = self._usage(completions)
        return {**self._heading, "object": self.whole_object, "choices": choices, "usage": usage}

    def show(self, index: int, event: Event) -> bytes:
        choice = self.chunk_choice(index, event)
        return b"%b[%b]%b" % (self._before, encode(choice), self._after) if choice else b""

    def show_end(self, index: int, completion: Completion) -> bytes:
        return self._chunk([self.last_choice(index, completion)])

    def closing(self, completions: Sequence[Completion]) -> bytes:
        return self._chunk([], self._usage(completions)) + _DONE if self._reports_usage else _DONE

    def failing(self, error: ApiError) -> bytes:
        return data_event({"error": error.for_openai()}) + _DONE

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = {**self._heading, "object": self.chunk_object, "choices": choices}
        return data_event({**chunk, "usage": usage} if self._reports_usage else chunk)

    def _usage(self, completions: Sequence[Completion]) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = completions[:: self.n]
        prompt_tokens = sum(each.prompt_tokens for each in firsts)
        completion_tokens = sum(len(each.token_ids) for each in completions)
        reasoning_tokens = sum(each.reasoning_tokens for each in completions)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }
