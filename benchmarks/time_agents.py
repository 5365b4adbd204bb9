#!/usr/bin/env python3
"""Times long conversations that run side by side, as those of coding agents do.

Each turn adds a reply and some new tokens, so the prefix cache and the pool's growth both count.
"""

import argparse
import random
import time

from warpfuse import InferenceEngine

REPLY_TOKENS = 128
NEW_TOKENS = 256


def random_tokens(count: int) -> list[int]:
    return random.choices(range(300, 30_000), k=count)


def time_turns(engine: InferenceEngine, conversations: int, context: int, turns: int) -> float:
    talks = [random_tokens(context) for _ in range(conversations)]
    start = time.perf_counter()
    for _ in range(turns):
        replies = engine.complete(
            talks, max_tokens=REPLY_TOKENS, temperature=0, ignore_eos=True, progress=False
        )
        for talk, reply in zip(talks, replies, strict=True):
            talk += [*reply.token_ids, *random_tokens(NEW_TOKENS)]
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--prefill", default="auto")
    parser.add_argument("--conversations", type=int, default=12)
    parser.add_argument("--context", type=int, default=8000, help="tokens of each at the start")
    parser.add_argument("--turns", type=int, default=4)
    arguments = parser.parse_args()
    options = {"precision": arguments.precision, "prefill": arguments.prefill}
    with InferenceEngine(arguments.model, speculate=0, **options) as engine:
        seconds = time_turns(engine, arguments.conversations, arguments.context, arguments.turns)
    print(f"{seconds:.2f} s")


if __name__ == "__main__":
    main()
