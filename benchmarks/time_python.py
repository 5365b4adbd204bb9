#!/usr/bin/env python3
"""Times the standard decode test as a Python caller sees it, to compare with `warpfuse bench`."""

import argparse
import random
import statistics
import time
from collections.abc import Callable

from benchmarking.worker import PROMPT_TOKENS, STEPS
from warpfuse import InferenceEngine, SamplingParams

RUNS = 10


def milliseconds_per_step(call: Callable[[SamplingParams], object]) -> float:
    """What the steps after the first token add to the wall-clock time of a call."""

    def seconds(tokens: int) -> float:
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        start = time.perf_counter()
        call(params)
        return time.perf_counter() - start

    seconds(1 + STEPS)
    return statistics.median(seconds(1 + STEPS) - seconds(1) for _ in range(RUNS)) / STEPS * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    with InferenceEngine(
        arguments.model, device=arguments.device, prefix_cache=False, speculate=0
    ) as engine:
        prompt = random.Random(0).choices(range(engine.info.vocab_size), k=PROMPT_TOKENS)
        whole = milliseconds_per_step(lambda params: engine.complete(prompt, params=params))
        streamed = milliseconds_per_step(lambda params: list(engine.stream(prompt, params=params)))
        print(f"{engine.info.device}, {engine.info.precision}")
    print(f"complete: {whole:.4f} ms per step\nstream:   {streamed:.4f} ms per step")


if __name__ == "__main__":
    main()
