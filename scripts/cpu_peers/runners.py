"""One greedy generation in each engine. Each imports its library only when it is made."""

import ctypes
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

CONTEXT = 1024


class Runner(Protocol):
    def generate(self, prompt: list[int], count: int) -> tuple[list[int], float, float]:
        """Gives `count` tokens, and the seconds from the call to the first and to the last."""


class Warpfuse:
    def __init__(self, model: Path, threads: int, options: dict[str, Any]) -> None:
        from warpfuse import InferenceEngine

        self._engine = InferenceEngine(
            model, device="cpu", threads=threads, prefix_cache=False, **options
        )

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], float, float]:
        result = self._engine.complete(prompt, max_tokens=count, temperature=0, ignore_eos=True)
        return result.token_ids, result.time_to_first_token, result.total_time


class _TokenByToken:
    def _tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        raise NotImplementedError

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], float, float]:
        start = time.perf_counter()
        timed = [(token, time.perf_counter() - start) for token in self._tokens(prompt, count)]
        return [token for token, _ in timed], timed[0][1], timed[-1][1]


class LlamaCpp(_TokenByToken):
    """Calls the C interface, so that a step costs only a few microseconds of Python."""

    def __init__(self, file: Path, threads: int, flash_attention: bool) -> None:
        import llama_cpp

        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        model_params = llama_cpp.llama_model_default_params()
        model_params.n_gpu_layers = 0
        model = llama_cpp.llama_model_load_from_file(bytes(file), model_params)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = CONTEXT
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        self._library = llama_cpp
        self._context = llama_cpp.llama_init_from_model(model, params)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def _tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        llama = self._library
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        rows = prompt
        for _ in range(count):
            ids = (ctypes.c_int32 * len(rows))(*rows)
            if llama.llama_decode(self._context, llama.llama_batch_get_one(ids, len(rows))):
                raise RuntimeError("llama_decode failed")
            logits = llama.llama_get_logits_ith(self._context, -1)
            rows = [int(np.ctypeslib.as_array(logits, (self._vocab_size,)).argmax())]
            yield rows[0]


class CTranslate2(_TokenByToken):
    def __init__(self, folder: Path, threads: int) -> None:
        import ctranslate2

        self._generator = ctranslate2.Generator(
            str(folder), compute_type="int8", intra_threads=threads
        )
        self._vocabulary = json.loads((folder / "vocabulary.json").read_bytes())

    def _tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        pieces = [self._vocabulary[token] for token in prompt]
        for step in self._generator.generate_tokens(pieces, max_length=count, min_length=count):
            yield step.token_id


class Transformers(_TokenByToken):
    def __init__(self, model: Path, threads: int) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._tensor = torch.tensor
        self._network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def _tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        rows, cache = prompt, None
        for _ in range(count):
            output = self._network(self._tensor([rows]), past_key_values=cache, logits_to_keep=1)
            rows, cache = [int(output.logits[0, -1].argmax())], output.past_key_values
            yield rows[0]
