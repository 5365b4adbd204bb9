"""Greedy generation in each engine. Each imports its library only when it is made."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

CONTEXT = 1024  # holds all but the long prompts and the agents
ROWS = 2048  # that one call of llama.cpp takes by default

Prompts = list[list[int]]  # of one length


class Run(NamedTuple):
    replies: list[list[int]]
    first: float  # seconds from the call to the first reply's first token, or NaN if unknown
    last: float  # and to the last token of all


class Runner(Protocol):
    def generate(self, prompts: Prompts, count: int) -> Run: ...


class Warpfuse:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        from warpfuse import InferenceEngine

        options = {"prefix_cache": False, "speculate": 0, **options}
        self._engine = InferenceEngine(model, **options)

    def generate(self, prompts: Prompts, count: int) -> Run:
        start = time.perf_counter()
        results = self._engine.complete(
            prompts, max_tokens=count, temperature=0, ignore_eos=True, progress=False
        )
        seconds = time.perf_counter() - start
        return Run([each.token_ids for each in results], results[0].time_to_first_token, seconds)


class _TokenByToken:
    def _tokens(self, prompts: Prompts, count: int) -> Iterator[list[int]]:
        """Each step's token for each prompt."""
        raise NotImplementedError

    def generate(self, prompts: Prompts, count: int) -> Run:
        start = time.perf_counter()
        timed = [(step, time.perf_counter() - start) for step in self._tokens(prompts, count)]
        replies = zip(*(step for step, _ in timed), strict=True)
        return Run(list(map(list, replies)), timed[0][1], timed[-1][1])


class LlamaCpp(_TokenByToken):
    """Calls the C interface, so that a step costs only a few microseconds of Python.

    It reads prompts one after another, and goes on from its cache if they all continue the last
    call's. Tokens are chosen on the host.
    """

    def __init__(
        self,
        file: Path,
        threads: int,
        flash_attention: bool,
        gpu: bool = False,
        batch: int = 1,
        long_context: int = CONTEXT,
    ) -> None:
        import llama_cpp

        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        model_params = llama_cpp.llama_model_default_params()
        model_params.n_gpu_layers = -1 if gpu else 0
        self._model = model = llama_cpp.llama_model_load_from_file(bytes(file), model_params)
        self._params = params = llama_cpp.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        self._library, self._long_context = llama_cpp, long_context
        self._open(batch, CONTEXT)
        self._batch = llama_cpp.llama_batch_init(ROWS, 0, 1)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def _open(self, batch: int, length: int) -> None:
        """Each sequence has a cache of its own, so many long ones would not fit."""
        self._params.n_ctx, self._params.n_seq_max = batch * length, batch
        self._context = self._library.llama_init_from_model(self._model, self._params)
        if not self._context:
            raise RuntimeError(f"llama.cpp has no room for {batch} sequences of {length} tokens")
        self._length = length
        self._cached: Prompts = []

    def _tokens(self, prompts: Prompts, count: int) -> Iterator[list[int]]:
        llama, length = self._library, len(prompts[0]) + count
        if len(prompts) > self._params.n_seq_max or length > self._length:
            llama.llama_free(self._context)
            self._open(len(prompts), CONTEXT if length <= CONTEXT else self._long_context)
        if not self._are_continued(prompts):
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
            self._cached = [[] for _ in prompts]
        latest = [self._read(number, prompt) for number, prompt in enumerate(prompts)]
        yield latest
        for _ in range(count - 1):
            latest = self._step({number: [token] for number, token in enumerate(latest)})
            yield latest

    def _are_continued(self, prompts: Prompts) -> bool:
        return len(prompts) == len(self._cached) and all(
            len(prompt) > len(cached) and prompt[: len(cached)] == cached
            for prompt, cached in zip(prompts, self._cached, strict=True)
        )

    def _read(self, number: int, prompt: list[int]) -> int:
        for start in range(len(self._cached[number]), len(prompt), ROWS):
            [token] = self._step({number: prompt[start : start + ROWS]})
        return token

    def _step(self, sequences: dict[int, list[int]]) -> list[int]:
        """Adds tokens to some sequences, and gives the next token of each."""
        import numpy as np

        llama, batch = self._library, self._batch
        row, last_rows = 0, []
        for number, tokens in sequences.items():
            for position, token in enumerate(tokens, len(self._cached[number])):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, number
                row += 1
            batch.logits[row - 1] = True
            last_rows.append(row - 1)
            self._cached[number] += tokens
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

    def _tokens(self, prompts: Prompts, count: int) -> Iterator[list[int]]:
        [prompt] = prompts
        pieces = [self._vocabulary[token] for token in prompt]
        for step in self._generator.generate_tokens(pieces, max_length=count, min_length=count):
            yield [step.token_id]
