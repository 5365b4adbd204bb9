"""The timed workloads, which are the same for every engine."""

import random
from statistics import median
from typing import NamedTuple

from benchmarking.runners import CONTEXT, Prompts
from benchmarking.worker import PROMPT_TOKENS, STEPS, TOKEN_IDS, Worker

MOST_RUNS = 10
NEW_TOKENS = 256  # that a turn of an agent adds after its reply, as a tool's output does


class Agents(NamedTuple):
    """Long conversations that run side by side, as those of coding agents do."""

    conversations: int = 12
    tokens: int = 8000  # of each, at the start
    turns: int = 4

    @property
    def context(self) -> int:
        return self.tokens + self.turns * (STEPS + NEW_TOKENS)


class Stopwatch:
    """Every prompt is new, so a prefix cache helps only with an agent's later turns."""

    def __init__(self, worker: Worker, on_gpu: bool, seconds: float) -> None:
        self._worker = worker
        self._warm_ups = 2 if on_gpu else 1  # to compile, and then to capture
        self._seconds = seconds  # after which a measurement is not repeated
        self._random = random.Random(0)
        self._warm_for = (0, 0)

    def call_seconds(self, batch: int, length: int, count: int) -> float:
        """The median time of a call that adds `count` tokens to prompts of `length`."""
        if self._warm_for != (batch, length):
            self._warm_for = (batch, length)
            for _ in range(self._warm_ups):
                self._worker.generate(self._prompts(batch, length), 4)
        times: list[float] = []
        while len(times) < MOST_RUNS and sum(times) <= self._seconds:
            times.append(self._worker.generate(self._prompts(batch, length), count).last)
        return median(times)

    def decode_test(self, batch: int) -> tuple[float, float]:
        """Seconds for the prompts of the standard decode test, and for each of its steps.

        The steps take the difference of two calls, since an engine may mix them with the prompts.
        """
        first, whole = (self.call_seconds(batch, PROMPT_TOKENS, count) for count in (1, 1 + STEPS))
        return first, (whole - first) / STEPS

    def agents_seconds(self, agents: Agents) -> float:
        """Of one run, so that the growth of a cache counts."""
        batch, tokens, turns = agents
        self._worker.generate(self._prompts(batch, min(tokens, CONTEXT)), 4)  # to warm up
        talks, seconds = self._prompts(batch, tokens), 0.0
        for _ in range(turns):
            run = self._worker.generate(talks, STEPS)
            parts = zip(talks, run.replies, self._prompts(batch, NEW_TOKENS), strict=True)
            talks = [talk + reply + news for talk, reply, news in parts]
            seconds += run.last
        return seconds

    def _prompts(self, count: int, length: int) -> Prompts:
        return [self._random.choices(TOKEN_IDS, k=length) for _ in range(count)]
