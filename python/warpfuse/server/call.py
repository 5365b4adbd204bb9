"""What the two generating routes share: their options, and the frame of their replies."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from warpfuse.async_stream import AsyncStream
from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event
from warpfuse.server.errors import ApiError
from warpfuse.server.fields import Fields
from warpfuse.server.sampling import read_sampling
from warpfuse.server.settings import ServerSettings

Json = dict[str, Any]

# These change no reply.
_LABELS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
)


def check_model(name: str, settings: ServerSettings) -> None:
    if name != settings.model_name:
        raise ApiError(
            f"the model {name[:200]!r} does not exist; this server has {settings.model_name!r}",
            status=404,
            param="model",
            code="model_not_found",
        )


class Call(ABC):
    """One HTTP request. Its choices are numbered by prompt, and then from 0 to n - 1."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    prompt_count = 1

    def __init__(self, fields: Fields, engine: InferenceEngine, settings: ServerSettings) -> None:
        check_model(fields.take("model", str, default=settings.model_name), settings)
        fields.ignore(*_LABELS)
        self.engine = engine
        self.token_bytes = cache(engine.token_bytes)
        self.n: int = fields.take("n", int, default=1)
        if self.n < 1:
            fields.refuse("n", "must be 1 or more")
        self.streams: bool = fields.take("stream", bool, default=False)
        stream_options = fields.within("stream_options")
        self.reports_usage: bool = stream_options.take("include_usage", bool, default=False)
        self.options = read_sampling(fields)
        self._seed: int | None = fields.take("seed", int)
        self._heading = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": settings.model_name,
        }

    @property
    def choice_count(self) -> int:
        return self.prompt_count * self.n

    @property
    def is_constrained(self) -> bool:
        return self.options["json_schema"] is not None or self.options["regex"] is not None

    def options_of_choices(self) -> Iterator[Json]:
        for choice in range(self.n):
            seed = None if self._seed is None else (self._seed + choice) % 2**64
            yield {**self.options, "seed": seed}

    @abstractmethod
    def start(self) -> Iterator[AsyncStream]:
        """Starts each choice. It tokenises, so it should not run in the event loop."""

    @abstractmethod
    def whole_choice(self, index: int, completion: Completion) -> Json: ...

    @abstractmethod
    def chunk_choice(self, index: int, event: Event) -> Json | None:
        """None if the event has nothing to show."""

    @abstractmethod
    def last_choice(self, index: int, completion: Completion) -> Json: ...

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [self.whole_choice(index, each) for index, each in enumerate(completions)]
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
