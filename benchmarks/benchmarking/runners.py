"""Greedy generation in each engine. Each imports its library only when it is made."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

CONTEXT = 1024

Prompts = list[list[int]]  # of one length


class Run(NamedTuple):
    tokens: list[int]  # that follow the first prompt
    first: float  # seconds from the call to the first of them
    last: float  # and to the last token of all prompts


class Runner(Protocol):
    def generate(self, prompts: Prompts, count: int) -> Run: ...


class Warpfuse:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        from warpfuse import InferenceEngine

        self._engine = InferenceEngine(model, prefix_cache=False, speculate=0, **options)

    def generate(self, prompts: Prompts, count: int) -> Run:
        start = time.perf_counter()
        results = self._engine.complete(
            prompts, max_tokens=count, temperature=0, ignore_eos=True, progress=False
        )
        seconds = time.perf_counter() - start
        return Run(results[0].token_ids, results[0].time_to_first_token, seconds)


class _TokenByToken:
    def _tokens(self, prompts: Prompts, count: int) -> Iterator[int]:
        raise NotImplementedError

    def generate(self, prompts: Prompts, count: int) -> Run:
        start = time.perf_counter()
        timed = [(token, time.perf_counter() - start) for token in self._tokens(prompts, count)]
        return Run([token for token, _ in timed], timed[0][1], timed[-1][1])


class LlamaCpp(_TokenByToken):
    """Calls the C interface, so that a step costs only a few microseconds of Python."""

    def __init__(
        self, file: Path, threads: int, flash_attention: bool, gpu: bool = False, batch: int = 1
    ) -> None:
        import llama_cpp

        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        model_params = llama_cpp.llama_model_default_params()
        model_params.n_gpu_layers = -1 if gpu else 0
        model = llama_cpp.llama_model_load_from_file(bytes(file), model_params)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max = batch * CONTEXT, batch
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        self._library = llama_cpp
        self._context = llama_cpp.llama_init_from_model(model, params)
        self._batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def _tokens(self, prompts: Prompts, count: int) -> Iterator[int]:
        llama = self._library
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        latest = [self._step({number: prompt}, 0)[0] for number, prompt in enumerate(prompts)]
        yield latest[0]
        for position in range(len(prompts[0]), len(prompts[0]) + count - 1):
            latest = self._step({number: [token] for number, token in enumerate(latest)}, position)
            yield latest[0]

    def _step(self, sequences: dict[int, list[int]], first_position: int) -> list[int]:
        """Adds tokens to some sequences, and gives the next token of each."""
        import numpy as np

        llama, batch = self._library, self._batch
        row, last_rows = 0, []
        for number, tokens in sequences.items():
            for position, token in enumerate(tokens, first_position):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, number
                row += 1
            batch.logits[row - 1] = True
            last_rows.append(row - 1)
        batch.n_tokens = row
        if llama.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        logits = (llama.llama_get_logits_ith(self._context, row) for row in last_rows)
        return [int(np.ctypeslib.as_array(each, (self._vocab_size,)).argmax()) for each in logits]


class CTranslate2(_TokenByToken):
    def __init__(self, folder: Path, threads: int) -> None:
        import ctranslate2

        self._generator = ctranslate2.Generator(
            str(folder), compute_type="int8", intra_threads=threads
        )
        self._vocabulary = json.loads((folder / "vocabulary.json").read_bytes())

    def _tokens(self, prompts: Prompts, count: int) -> Iterator[int]:
        [prompt] = prompts
        pieces = [self._vocabulary[token] for token in prompt]
        for step in self._generator.generate_tokens(pieces, max_length=count, min_length=count):
            yield step.token_id
