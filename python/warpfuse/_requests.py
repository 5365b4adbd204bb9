"""Starts an engine's requests, for plain prompts and for chats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from warpfuse import _native
from warpfuse._reader import Reader, TextReader
from warpfuse.async_stream import AsyncStream
from warpfuse.chat.files import TemplateFiles
from warpfuse.errors import ModelError
from warpfuse.results import Completion, EngineInfo
from warpfuse.sampling import SamplingParams, merge_params, native_params
from warpfuse.stream import Stream, wait_for_all

if TYPE_CHECKING:
    from warpfuse.chat.model import ChatModel
    from warpfuse.chat.prompt import ChatPrompt
    from warpfuse.constraints import Constraints

    AnyPrompts = Sequence[str | list[int]] | Sequence[ChatPrompt]
    Started = tuple[_native.Stream, Reader, _native.Engine]  # what a stream is made of


class Requests:
    def __init__(
        self, engine: _native.Engine, tokenizer: _native.Tokenizer | None, files: TemplateFiles
    ) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._template_files = files
        self._info = EngineInfo(**engine.info())

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_files.sources)

    def _astreams(self, prompts: AnyPrompts, params: SamplingParams) -> list[AsyncStream]:
        """Starts the `n` requests of each prompt."""
        return [AsyncStream(*each) for each in self._start(prompts, [params])]

    def _complete(
        self, prompts: AnyPrompts, entries: list[SamplingParams], progress: bool
    ) -> list[Completion | list[Completion]]:
        """For each prompt its result, or a list of them if its entry has an `n`."""
        with ExitStack() as running:  # a failure or Ctrl-C cancels every request
            started = self._start(prompts, entries, read_at_end=True)
            streams = [running.enter_context(Stream(*each)) for each in started]
            results = iter(wait_for_all(streams, self._info.max_batch, progress))
        return [
            next(results) if entry.n is None else list(islice(results, entry.n))
            for entry in islice(cycle(entries), len(prompts))
        ]

    def _start_one(
        self, prompt: Any, params: SamplingParams | None, sampling: Mapping[str, Any]
    ) -> Started:
        [entry] = merge_params(params, sampling, 1)
        if entry.n not in (None, 1):
            raise ValueError(f"n is {entry.n}, but a stream has one result; start one for each")
        return self._start([prompt], [entry])[0]

    def _start(
        self, prompts: Sequence[Any], entries: list[SamplingParams], read_at_end: bool = False
    ) -> list[Started]:
        """`entries` has one for each prompt, or one for all, which is then checked only once."""
        if not prompts or isinstance(prompts[0], str | list):
            natives = [native_params(entry, lambda: self._constraints) for entry in entries]
            requests = self._engine.stream_all(prompts, natives, read_at_end)
            return [(request, TextReader(request), self._engine) for request in requests]

        replies = list(map(self._chat_model.reply, prompts, cycle(entries)))
        ids = [prompt.token_ids for prompt in prompts]
        started = iter(self._engine.stream_all(ids, [x.params for x in replies], read_at_end))
        return [
            (request, reply.reader(request), self._engine)
            for reply, entry in zip(replies, cycle(entries))
            for request in islice(started, entry.n or 1)
        ]

    def _close(self) -> None:
        self._engine.close()
        self._tokenizer = None
        for name in ("_constraints", "_chat_model"):
            vars(self).pop(name, None)

    def _require_tokenizer(self, purpose: str) -> _native.Tokenizer:
        if self._tokenizer is None:
            self._engine.stats()  # raises if the cause is that the engine is closed
            raise ModelError(
                f"{purpose} needs text, but the model has no tokenizer; give a GGUF file that has "
                "a vocabulary, or a safetensors folder with a tokenizer.json"
            )
        return self._tokenizer

    # These two are made late, since most callers need neither Jinja nor llguidance.

    @cached_property
    def _chat_model(self) -> ChatModel:
        from warpfuse.chat.model import ChatModel

        return ChatModel(self._template_files, self._require_tokenizer("chat"), self._info)

    @cached_property
    def _constraints(self) -> Constraints:
        from warpfuse.constraints import Constraints

        return Constraints(self._require_tokenizer("json_schema or regex"), self._info)
