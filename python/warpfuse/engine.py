"""The engine: one loaded model, and the calls that run it."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Literal

from warpfuse import _native, hub
from warpfuse._adapters import resolve_paths
from warpfuse._arguments import (
    as_bool,
    as_int,
    as_path_or_id,
    as_prompt,
    as_text,
    as_token_ids,
    set_options,
)
from warpfuse._chat import ChatCalls
from warpfuse._generate import GenerateCalls
from warpfuse.results import EngineInfo, EngineStats

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from warpfuse._generate import Prompt, TokenIds


class InferenceEngine(GenerateCalls, ChatCalls):
    """A model loaded on one device. Many threads may call it, and their requests share a batch.

    Args:
        model: A Hugging Face id or URL, a folder, a GGUF file, or a .safetensors file beside its
            config. "owner/name:Q4_K_M" chooses among a repository's GGUF files.
        adapter: The folder or Hugging Face id of a PEFT LoRA adapter, to merge into the weights.
            An adapter that is given as `model` loads the base that it names.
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
        speculate: The most tokens, up to 31, to draft in a step. 0 is off, and "auto" drafts as
            many as pay. Like `prefix_cache`, it changes no token and no log-probability.
        draft_model: The folder or Hugging Face id of a smaller model with the same tokenizer, or
            of a DFlash or DSpark drafter. Without one, drafts come from the model's MTP head, or
            else from lookup in the context.
        threads: The CPU back end's threads; by default, the cores that this process may use.
        chat_template: The source of a Jinja template, in place of the model's own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        adapter: str | os.PathLike[str] | None = None,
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
        speculate: int | Literal["auto"] = "auto",
        draft_model: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
    ) -> None:
        options = _native.EngineOptions()
        set_options(options, locals() | {"adapter": None, "draft_model": None})
        template = None if chat_template is None else as_text("chat_template", chat_template)
        paths = resolve_paths(model, adapter, revision=revision, local_files_only=local_files_only)
        options["adapter"] = bytes(paths.adapter) if paths.adapter else None
        if draft_model is not None and options["speculate"] != 0:
            as_path_or_id("draft_model", draft_model)
            drafter = hub.resolve(draft_model, local_files_only=local_files_only)
            options["draft_model"] = bytes(drafter)
        files = paths.template_files(template)
        engine, tokenizer, messages = _native.load(paths.base, options)
        super().__init__(engine, tokenizer, files)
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
        self._close()

    def __enter__(self) -> InferenceEngine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        device, precision = self._info.device, self._info.precision
        return f"InferenceEngine({self._model!r}, {device=}, {precision=})"


def _as_array(values: _native.Floats) -> NDArray[np.float32]:
    import numpy  # late, since it takes several times as long to import as warpfuse

    return numpy.asarray(values, dtype=numpy.float32)


def _is_decode(path: str) -> bool:
    if as_text("path", path) not in ("prefill", "decode"):
        raise ValueError(f"path must be 'prefill' or 'decode', not {path!r}")
    return path == "decode"
