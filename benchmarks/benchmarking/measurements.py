"""All that run_benchmark.py measures of one engine on a checkpoint."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from benchmarking.memory import used_gpu_bytes
from benchmarking.runners import Runner
from benchmarking.worker import PROMPT_TOKENS, STEPS, Worker, make_prompts
from benchmarking.workloads import Agents, Stopwatch

SHORT_PROMPT_TOKENS = 16  # which leaves room for 1,000 more in GPT-2's context


class Contender(NamedTuple):
    name: str
    make: Callable[[], Runner]
    on_gpu: bool
    reuses_prompts: bool = True  # without which the agent workload says little
    is_server: bool = False  # which takes minutes to start, and works in a further process


@dataclass(frozen=True)
class Plan:
    lengths: Sequence[int]
    batches: Sequence[int]
    agents: Agents | None
    seconds: float  # after which a measurement is not repeated

    def shortened(self) -> "Plan":
        """For a CPU beside a GPU, which would otherwise take most of the time."""
        return Plan([count for count in self.lengths if count <= STEPS], [1], None, self.seconds)


@dataclass(frozen=True)
class Measurements:
    start_seconds: float  # from the start of the process to the first token
    first_token_ms: float  # of a call for one token after the standard decode test's prompt
    step_ms: dict[int, float]  # by batch
    ms_per_token: dict[int, float]  # by tokens generated, the short prompt's time included
    tokens_per_second: dict[int, float]  # by batch, the prompts' time included
    agents_seconds: float | None
    gpu_bytes: int | None  # after the last workload, the CUDA context included
    host_bytes: int | None  # the peak of the resident set
    tokens: list[int]  # of the standard decode test


def measure(contender: Contender, plan: Plan) -> Measurements:
    _, make, on_gpu, reuses_prompts, is_server = contender
    gpu_bytes_before = used_gpu_bytes() if on_gpu else 0
    if plan.seconds > 0 and not is_server:  # brings the libraries and weights into the page cache
        with closing(Worker(make)) as rehearsal:
            rehearsal.generate(make_prompts(1, SHORT_PROMPT_TOKENS), 1)
    start = time.perf_counter()
    with closing(Worker(make)) as worker:
        worker.generate(make_prompts(1, SHORT_PROMPT_TOKENS), 1)
        start_seconds = time.perf_counter() - start
        watch = Stopwatch(worker, on_gpu, plan.seconds)
        short = {count: watch.call_seconds(1, SHORT_PROMPT_TOKENS, count) for count in plan.lengths}
        [tokens] = worker.generate(make_prompts(1, PROMPT_TOKENS), 1 + STEPS).replies
        tests = {batch: watch.decode_test(batch) for batch in sorted({1, *plan.batches})}
        return Measurements(
            start_seconds,
            tests[1][0] * 1e3,
            {batch: step * 1e3 for batch, (_, step) in tests.items()},
            {count: seconds / count * 1e3 for count, seconds in short.items()},
            {n: n * (1 + STEPS) / (first + STEPS * step) for n, (first, step) in tests.items()},
            watch.agents_seconds(plan.agents) if plan.agents and reuses_prompts else None,
            used_gpu_bytes() - gpu_bytes_before if on_gpu else None,
            None if is_server else worker.peak_host_bytes(),
            tokens,
        )
