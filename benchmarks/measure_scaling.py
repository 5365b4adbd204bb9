#!/usr/bin/env python3
"""Measures what ten times the prompt, the requests or the tokenizer's input costs.

Each size runs in a new process. Memory is the growth of the host's peak beyond the loaded engine.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial

from benchmarking.memory import peak_bytes, reset_peak
from benchmarking.worker import make_prompts, new_process
from warpfuse import InferenceEngine

Job = Callable[[], object]


def long_prompt(engine: InferenceEngine, tokens: int) -> Job:
    return partial(engine.complete, make_prompts(1, tokens), max_tokens=1, progress=False)


def requests(engine: InferenceEngine, count: int) -> Job:
    prompts = make_prompts(count, 4)
    return partial(engine.complete, prompts, max_tokens=2, ignore_eos=True, progress=False)


def words(engine: InferenceEngine, size: int) -> Job:
    text = "".join(random.Random(0).choices("etaoinshrdlu  ,é", k=size))
    return partial(engine.tokenize, text)


def one_word(engine: InferenceEngine, size: int) -> Job:
    return partial(engine.tokenize, "a" * size)


JOBS = {
    "tokens of prompt": (long_prompt, 800),
    "requests": (requests, 320),
    "characters of words": (words, 1_000_000),
    "characters of one word": (one_word, 1_000_000),
}


def measure(model: str, device: str, name: str, size: int) -> tuple[float, int]:
    make, _ = JOBS[name]
    with InferenceEngine(model, device=device, prefix_cache=False, speculate=0) as engine:
        make(engine, 32)()
        job = make(engine, size)
        before, start = reset_peak(), time.perf_counter()
        job()
        return time.perf_counter() - start, peak_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder, with a context of 8,192 or more")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    for name, (_, smaller) in JOBS.items():
        for size in (smaller, 10 * smaller):
            with new_process() as process:
                task = process.submit(measure, arguments.model, arguments.device, name, size)
                seconds, memory = task.result()
            print(f"{size:10,} {name:24}{seconds * 1e3:10.1f} ms{memory / 1e6:8.1f} MB")


if __name__ == "__main__":
    main()
