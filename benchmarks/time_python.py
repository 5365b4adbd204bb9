#!/usr/bin/env python3
"""Times the standard decode test as a Python caller sees it, to compare with `warpfuse bench`."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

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


def longest_pause(engine: InferenceEngine, prompt: list[int], long_prompt: list[int]) -> float:
    """Milliseconds between two tokens of a stream, while the engine reads another prompt.

    It counts events and not pieces of text, since a token that starts a character has no text.
    """
    room = engine.info.max_context - len(prompt)
    stream = engine.stream(prompt, max_tokens=room, temperature=0, ignore_eos=True)
    with stream, ThreadPoolExecutor(1) as thread:
        events = stream.events()
        next(events)
        other = thread.submit(engine.complete, long_prompt, max_tokens=1)
        longest, latest = 0.0, time.perf_counter()
        for _ in events:
            now = time.perf_counter()
            longest, latest = max(longest, now - latest), now
            if other.done():
                break
        other.result()
    return longest * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--beside", type=int, help="time a stream's pauses beside so long a prompt")
    arguments = parser.parse_args()

    with InferenceEngine(
        arguments.model, device=arguments.device, prefix_cache=False, speculate=0
    ) as engine:
        prompt = random.Random(0).choices(range(engine.info.vocab_size), k=PROMPT_TOKENS)
        whole = milliseconds_per_step(lambda params: engine.complete(prompt, params=params))
        streamed = milliseconds_per_step(lambda params: list(engine.stream(prompt, params=params)))
        print(f"{engine.info.device}, {engine.info.precision}")
        if arguments.beside:
            long_prompt = random.Random(1).choices(prompt, k=arguments.beside)
            print(f"pause:    {longest_pause(engine, prompt, long_prompt):.1f} ms at most")
    print(f"complete: {whole:.4f} ms per step\nstream:   {streamed:.4f} ms per step")


if __name__ == "__main__":
    main()
