"""All that run_benchmark.py measures of one engine."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import median

from benchmarking.memory import used_gpu_bytes
from benchmarking.runners import Run, Runner
from benchmarking.worker import PROMPT_TOKENS, STEPS, Worker, make_prompts

SHORT_PROMPT_TOKENS = 16  # which leaves room for 1,000 more in GPT-2's context
MOST_RUNS = 10


@dataclass(frozen=True)
class Plan:
    lengths: Sequence[int]
    batches: Sequence[int]
    seconds: float  # after which a measurement is not repeated

    def shortened(self) -> "Plan":
        """For a CPU beside a GPU, which would otherwise take most of the time."""
        return Plan([count for count in self.lengths if count <= STEPS], [1], self.seconds)


@dataclass(frozen=True)
class Measurements:
    start_seconds: float  # from the start of the process to the first token, before any compiling
    first_token_ms: float  # of a call for one token after the standard decode test's prompt
    step_ms: float
    ms_per_token: dict[int, float]  # by tokens generated, the short prompt's time included
    tokens_per_second: dict[int, float]  # by batch, the prompts' time included
    gpu_bytes: int | None  # after the largest batch, the CUDA context included
    host_bytes: int  # the peak of the resident set
    tokens: list[int]  # of the standard decode test


def measure(make: Callable[[], Runner], on_gpu: bool, plan: Plan) -> Measurements:
    gpu_bytes_before = used_gpu_bytes() if on_gpu else 0
    if plan.seconds > 0:  # a first start brings its libraries and weights into the page cache
        with closing(Worker(make)) as rehearsal:
            rehearsal.generate(make_prompts(1, SHORT_PROMPT_TOKENS), 1)
    start = time.perf_counter()
    with closing(Worker(make)) as worker:
        worker.generate(make_prompts(1, SHORT_PROMPT_TOKENS), 1)
        start_seconds = time.perf_counter() - start

        def repeat(batch: int, prompt_tokens: int, count: int) -> list[Run]:
            prompts = make_prompts(batch, prompt_tokens)
            for _ in range(2 if on_gpu else 1):  # to compile, and then to capture
                worker.generate(prompts, min(count, 4))
            runs: list[Run] = []
            while len(runs) < MOST_RUNS and sum(run.last for run in runs) <= plan.seconds:
                runs.append(worker.generate(prompts, count))
            return runs

        short = {count: repeat(1, SHORT_PROMPT_TOKENS, count) for count in plan.lengths}
        first_token = repeat(1, PROMPT_TOKENS, 1)
        standard = {n: repeat(n, PROMPT_TOKENS, 1 + STEPS) for n in sorted({1, *plan.batches})}
        return Measurements(
            start_seconds,
            _seconds(first_token) * 1e3,
            median(run.last - run.first for run in standard[1]) / STEPS * 1e3,
            {count: _seconds(runs) / count * 1e3 for count, runs in short.items()},
            {batch: batch * (1 + STEPS) / _seconds(runs) for batch, runs in standard.items()},
            used_gpu_bytes() - gpu_bytes_before if on_gpu else None,
            worker.peak_host_bytes(),
            standard[1][0].tokens,
        )


def _seconds(runs: list[Run]) -> float:
    return median(run.last for run in runs)
