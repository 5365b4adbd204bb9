"""An engine in a process of its own, so that its memory and its threads are its alone."""

import multiprocessing
import random
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress

from benchmarking.memory import peak_bytes
from benchmarking.runners import Prompts, Run, Runner

# Of the standard decode test.
PROMPT_TOKENS = 448
STEPS = 128

TOKEN_IDS = range(1000, 10000)  # ordinary tokens in every vocabulary

_runner: Runner  # of a worker process


def make_prompts(count: int, length: int) -> Prompts:
    """A model goes on with a repeated pattern, so a bad conversion shows in its tokens."""
    patterns = (random.Random(seed).sample(TOKEN_IDS, 64) for seed in range(count))
    return [(pattern * length)[:length] for pattern in patterns]


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Worker:
    def __init__(self, make: Callable[[], Runner]) -> None:
        self._process = new_process()
        self._started = self._process.submit(_start, make)

    def generate(self, prompts: Prompts, count: int) -> Run:
        self._started.result()
        return self._process.submit(_generate, prompts, count).result()

    def peak_host_bytes(self) -> int:
        return self._process.submit(peak_bytes).result()

    def close(self) -> None:
        with self._process, suppress(BrokenExecutor):  # a crash has been raised already
            if not self._started.exception():
                self._process.submit(_stop).result()


def _start(make: Callable[[], Runner]) -> None:
    global _runner
    _runner = make()


def _stop() -> None:
    if close := getattr(_runner, "close", None):
        close()


def _generate(prompts: Prompts, count: int) -> Run:
    return _runner.generate(prompts, count)
