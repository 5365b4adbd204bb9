"""The engine: one loaded model, and the calls that run it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, Literal, overload

from warpfuse import _native, hub
from warpfuse._arguments import (
    as_bool,
    as_int,
    as_prompt,
    as_prompts,
    as_text,
    as_token_ids,
    set_options,
)
from warpfuse.async_stream import AsyncStream
from warpfuse.chat.files import TemplateFiles
from warpfuse.errors import ModelError
from warpfuse.results import Completion, EngineInfo, EngineStats
from warpfuse.sampling import SamplingKeywords, SamplingParams, merge_params, native_params
from warpfuse.stream import Stream, wait_for_all

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

    from warpfuse._reader import Tools
    from warpfuse.chat.prompt import ChatPrompts
    from warpfuse.constraints import Constraints

    Messages = Sequence[Mapping[str, Any]]
    TokenIds = Sequence[int] | NDArray[np.integer[Any]]
    Prompt = str | TokenIds
    Prompts = Sequence[Prompt]
    Params = SamplingParams | Sequence[SamplingParams] | None

    class ListKeywords(SamplingKeywords, total=False):
        params: Params
        progress: bool

    class ChatKeywords(SamplingKeywords, total=False):
        tools: Tools | None
        template_kwargs: Mapping[str, Any] | None
        params: SamplingParams | None


class InferenceEngine:
    """A model loaded on one device. Many threads may call it, and their requests share a batch.

    Args:
        model: A Hugging Face id or URL, a folder, or a .safetensors file beside its config.
        device: "cpu", "cuda" or "cuda:N". "auto" takes a GPU if there is a usable one.
        precision: The weights' type: "fp32", "fp16" or "bf16", or "int8", "fp8" or "int4" to
            quantise them while they load. "auto" keeps what is stored, except that FP32 becomes
            16 bits on a GPU. Here and in `dtype`, "float32", "float16" and "bfloat16" work too.
        dtype: The activations' type. With quantised weights it is "fp16", "bf16", or on the CPU
            "fp32". "auto" is the checkpoint's 16-bit type, or for one in FP32, FP16 if that cannot
            overflow and otherwise BF16. Unquantised weights compute in their own type.
        group_size: How many quantised weights share a scale: 32 (not in FP8), 64 or 128. By
            default it follows the model's width.
        prefill: How prompts are multiplied: "exact", or "fp8" or "int8" to quantise their
            activations too, which on a GPU needs Hopper. Weights of another precision then get a
            second copy, and unquantised ones at precision "auto" take this type. "auto" is exact
            unless the checkpoint declares an activation scheme that the kernels have.
        kv_cache_dtype: The cache's type. "auto" is that of the activations, and "fp8" rounds keys
            and values to a byte each, at some cost in quality. On a GPU, "fp8" needs 16-bit
            activations.
        revision: A branch, tag or commit of a Hugging Face id.
        local_files_only: Take a Hugging Face id from the cache, without asking the hub.
        max_context: The most prompt plus output tokens of one request.
        max_batch: How many requests are decoded together; the rest queue.
        kv_cache_tokens: The size of the cache that all requests share. Unset, it grows with use.
        prefix_cache: Reuse the cache's pages where a prompt starts as an earlier one did.
        speculate: The most tokens, up to 31, to draft in a step by lookup in the context. Like
            `prefix_cache`, it changes no token and no log-probability.
        threads: The CPU back end's threads; by default, the cores that this process may use.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        precision: str = "auto",
        dtype: str = "auto",
        group_size: int | None = None,
        prefill: str = "auto",
        kv_cache_dtype: str = "auto",
        revision: str | None = None,
        local_files_only: bool = False,
        max_context: int | None = None,
        max_batch: int = 256,
        kv_cache_tokens: int | None = None,
        threads: int | None = None,
        prefix_cache: bool = True,
        speculate: int = 0,
    ) -> None:
        options = _native.EngineOptions()
        set_options(options, locals())
        path = hub.resolve(model, revision=revision, local_files_only=local_files_only)
        self._template_files = TemplateFiles(_native.model_folder(path).absolute())
        self._engine, self._tokenizer, messages = _native.load(path, options)
        self._info = EngineInfo(**self._engine.info())
        self._model = os.fspath(model)
        try:
            for message in messages:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        except RuntimeWarning:  # the caller made warnings errors, and gets no engine to close
            self.close()
            raise

    @property
    def info(self) -> EngineInfo:
        """The device, precision, memory and limits in use."""
        return self._info

    def stats(self) -> EngineStats:
        """How many requests run and wait, and how much of the cache they hold."""
        return EngineStats(**self._engine.stats())

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is also a sequence of str
        self, prompt: Prompt, *, n: None = None, **options: Unpack[ListKeywords]
    ) -> str: ...
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: int, **options: Unpack[ListKeywords]
    ) -> list[str]: ...
    @overload
    def generate(
        self, prompt: Prompts, *, n: None = None, **options: Unpack[ListKeywords]
    ) -> list[str]: ...
    @overload
    def generate(
        self, prompt: Prompts, *, n: int, **options: Unpack[ListKeywords]
    ) -> list[list[str]]: ...
    def generate(
        self,
        prompt: Prompt | Prompts,
        *,
        params: Params = None,
        progress: bool = True,
        **sampling: Any,
    ) -> Any:
        """The text that continues a prompt. A list of prompts runs as a batch and gives a list.

        A prompt is a str or a sequence of token ids. `sampling` takes the fields of
        SamplingParams, and overrides `params`, which is one SamplingParams or one per prompt.
        With `n`, each prompt gives a list of that many texts.
        A list that takes over a second draws a bar on a terminal, unless `progress` is False.
        """
        return _texts(self.complete(prompt, params=params, progress=progress, **sampling))

    @overload
    def complete(  # type: ignore[overload-overlap]  # a str is also a sequence of str
        self, prompt: Prompt, *, n: None = None, **options: Unpack[ListKeywords]
    ) -> Completion: ...
    @overload
    def complete(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: int, **options: Unpack[ListKeywords]
    ) -> list[Completion]: ...
    @overload
    def complete(
        self, prompt: Prompts, *, n: None = None, **options: Unpack[ListKeywords]
    ) -> list[Completion]: ...
    @overload
    def complete(
        self, prompt: Prompts, *, n: int, **options: Unpack[ListKeywords]
    ) -> list[list[Completion]]: ...
    def complete(
        self,
        prompt: Prompt | Prompts,
        *,
        params: Params = None,
        progress: bool = True,
        **sampling: Any,
    ) -> Any:
        """As `generate`, with token ids, log-probabilities, the reason for stopping and timings."""
        prompts, is_list = as_prompts(prompt)
        entries = merge_params(params, sampling, len(prompts))
        results = self._complete(prompts, entries, as_bool("progress", progress) and is_list)
        return results if is_list else results[0]

    def stream(
        self,
        prompt: Prompt,
        *,
        params: SamplingParams | None = None,
        **sampling: Unpack[SamplingKeywords],
    ) -> Stream:
        """Starts one request, whose text can be read as it is generated."""
        return Stream(self._start_one(as_prompt("prompt", prompt), params, sampling), self._engine)

    def astream(
        self,
        prompt: Prompt,
        *,
        params: SamplingParams | None = None,
        **sampling: Unpack[SamplingKeywords],
    ) -> AsyncStream:
        """As `stream`, for asyncio: waiting for a token leaves the event loop free."""
        request = self._start_one(as_prompt("prompt", prompt), params, sampling)
        return AsyncStream(request, self._engine)

    @overload
    def chat(
        self, messages: Messages, *, n: None = None, **options: Unpack[ChatKeywords]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Messages, *, n: int, **options: Unpack[ChatKeywords]
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        params: SamplingParams | None = None,
        **sampling: Any,
    ) -> Completion | list[Completion]:
        """The reply to a conversation, or a list of `n`, through the model's own chat template.

        With `tools`, calls are taken out of the reply's text and put in its `tool_calls`.
        `template_kwargs` sets variables of the template, such as `enable_thinking`.
        """
        prompt = self.chat_prompt(messages, tools=tools, template_kwargs=template_kwargs)
        entry = self._reply_params(prompt, params, sampling)
        return self._complete([prompt], [entry], tools=tools)[0]

    def chat_stream(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        params: SamplingParams | None = None,
        **sampling: Unpack[SamplingKeywords],
    ) -> Stream:
        """As `chat`, but the reply can be read as it is generated."""
        prompt = self.chat_prompt(messages, tools=tools, template_kwargs=template_kwargs)
        entry = self._reply_params(prompt, params, sampling)
        return Stream(self._start_one(prompt, entry, {}), self._engine, tools)

    def achat_stream(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        params: SamplingParams | None = None,
        **sampling: Unpack[SamplingKeywords],
    ) -> AsyncStream:
        """As `chat_stream`, for asyncio."""
        prompt = self.chat_prompt(messages, tools=tools, template_kwargs=template_kwargs)
        entry = self._reply_params(prompt, params, sampling)
        return AsyncStream(self._start_one(prompt, entry, {}), self._engine, tools)

    def chat_prompt(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that `chat` starts from. Control tokens spelled in a message stay text."""
        return self._chat_prompt(messages, tools, template_kwargs, check=lambda _: None)

    def tokenize(
        self, text: str, *, add_special_tokens: bool = True, split_special_tokens: bool = False
    ) -> list[int]:
        """Token ids. With `split_special_tokens`, text that spells a special token stays text."""
        return self._engine.tokenize(
            as_text("text", text),
            as_bool("add_special_tokens", add_special_tokens),
            as_bool("split_special_tokens", split_special_tokens),
        )

    def detokenize(self, ids: TokenIds, *, skip_special_tokens: bool = True) -> str:
        """The text of token ids. Bytes that are no whole character become U+FFFD."""
        return self._engine.detokenize(
            as_token_ids("ids", ids), as_bool("skip_special_tokens", skip_special_tokens)
        )

    def token_bytes(self, token: int) -> bytes:
        """What a token spells in the middle of a text. It need not be whole characters."""
        return self._engine.token_bytes(as_int("token", token))

    def logits(
        self, prompt: Prompt, *, path: Literal["prefill", "decode"] = "prefill"
    ) -> NDArray[np.float32]:
        """[tokens, vocabulary]: the logits after each token, through the kernels of `path`."""
        values = self._engine.logits(as_prompt("prompt", prompt), _is_decode(path), None, "")
        return _as_array(values).reshape(-1, self._info.vocab_size)

    def score(
        self,
        prompt: Prompt,
        *,
        start: int | None = None,
        cache_salt: str | None = None,
        path: Literal["prefill", "decode"] = "prefill",
    ) -> NDArray[np.float32]:
        """[tokens - 1]: the log-probability of each token given those before it.

        With `start`, [tokens - start]: those from that token on. The pages before it then go
        through the prefix cache, under `cache_salt`.
        """
        first = None if start is None else as_int("start", start)
        salt = "" if cache_salt is None else as_text("cache_salt", cache_salt)
        values = self._engine.score(as_prompt("prompt", prompt), _is_decode(path), first, salt)
        return _as_array(values)

    def close(self) -> None:
        """Returns all memory. Unfinished requests raise Error, and only `info` still works."""
        self._engine.close()
        self._tokenizer = None
        vars(self).pop("_constraints", None)

    def __enter__(self) -> InferenceEngine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        device, precision = self._info.device, self._info.precision
        return f"InferenceEngine({self._model!r}, {device=}, {precision=})"

    def _chat_prompt(
        self, messages: object, tools: object, template_kwargs: object, check: Callable[[str], None]
    ) -> list[int]:
        """`check` may refuse the rendered text, before the work that grows with it."""
        text, plain = self._chat_prompts.render(messages, tools, template_kwargs, check)
        return self._engine.tokenize_mixed(text, plain)

    def _astreams(
        self,
        prompts: Sequence[str | list[int]],
        params: SamplingParams,
        tools: Tools | None = None,
    ) -> list[AsyncStream]:
        """Starts the `n` requests of each prompt, which share the work of checking `params`."""
        return [AsyncStream(each, self._engine, tools) for each in self._start(prompts, [params])]

    def _complete(
        self,
        prompts: Sequence[str | list[int]],
        entries: list[SamplingParams],
        progress: bool = False,
        tools: Tools | None = None,
    ) -> list[Completion | list[Completion]]:
        """For each prompt its result, or a list of them if its entry has an `n`."""
        with ExitStack() as running:  # a failure or Ctrl-C cancels every request
            requests = self._start(prompts, entries, read_at_end=True)
            streams = [running.enter_context(Stream(r, self._engine, tools)) for r in requests]
            results = iter(wait_for_all(streams, self._info.max_batch, progress))
        return [
            next(results) if entry.n is None else list(islice(results, entry.n))
            for entry in islice(cycle(entries), len(prompts))
        ]

    def _reply_params(
        self, prompt: list[int], params: SamplingParams | None, sampling: Mapping[str, Any]
    ) -> SamplingParams:
        """A reply with no `max_tokens` runs to its end or the context's."""
        [entry] = merge_params(params, sampling, 1)
        if entry.max_tokens is not None:
            return entry
        room = min(self._info.max_context, self._info.kv_cache_tokens) - len(prompt)
        return replace(entry, max_tokens=max(room, 1))

    def _start_one(
        self, prompt: str | list[int], params: SamplingParams | None, sampling: SamplingKeywords
    ) -> _native.Stream:
        [entry] = merge_params(params, sampling, 1)
        if entry.n not in (None, 1):
            raise ValueError(f"n is {entry.n}, but a stream has one result; start one for each")
        return self._start([prompt], [entry])[0]

    def _start(
        self,
        prompts: Sequence[str | list[int]],
        entries: list[SamplingParams],
        read_at_end: bool = False,
    ) -> list[_native.Stream]:
        natives = [native_params(entry, lambda: self._constraints) for entry in entries]
        return self._engine.stream_all(prompts, natives, read_at_end)

    def _require_tokenizer(self, purpose: str) -> _native.Tokenizer:
        if self._tokenizer is None:
            self.stats()  # raises if the cause is that the engine is closed
            raise ModelError(
                f"{purpose} needs text, but the model has no tokenizer.json; put that file beside "
                "config.json"
            )
        return self._tokenizer

    # These two are made late, since most callers need neither Jinja nor llguidance.

    @cached_property
    def _chat_prompts(self) -> ChatPrompts:
        from warpfuse.chat.prompt import ChatPrompts

        return ChatPrompts(self._template_files, self._require_tokenizer("chat").added_tokens())

    @cached_property
    def _constraints(self) -> Constraints:
        from warpfuse.constraints import Constraints

        return Constraints(self._require_tokenizer("json_schema or regex"), self._info)


def _texts(results: Completion | list[Any]) -> str | list[Any]:
    return list(map(_texts, results)) if isinstance(results, list) else results.text


def _as_array(values: _native.Floats) -> NDArray[np.float32]:
    import numpy  # late, since it takes several times as long to import as warpfuse

    return numpy.asarray(values, dtype=numpy.float32)


def _is_decode(path: str) -> bool:
    if as_text("path", path) not in ("prefill", "decode"):
        raise ValueError(f"path must be 'prefill' or 'decode', not {path!r}")
    return path == "decode"
