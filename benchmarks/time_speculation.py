#!/usr/bin/env python3
"""Times a real model with and without `speculate`, on copying, editing and free prose."""

import argparse
import statistics

from warpfuse import Completion, InferenceEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 160

PASSAGE = """\
The lighthouse at Grey Point was built in 1871, after three ships had run aground on the reef in a \
single winter. Its first keeper, Anna, climbed the ninety steps twice each night to trim the wick \
and wind the clockwork. In summer she grew potatoes behind the wall, and in autumn she counted the \
geese that passed on their way south. A boat brought oil, flour and letters once a month, if the \
weather allowed. When the lamp was made electric in 1932, the last keeper locked the door, left \
the key under a stone, and rowed back to the village. Today the tower is a museum, and visitors \
can still read her notes in the margins of the log."""

CODE = """\
def summarise(orders):
    total = 0
    largest = None
    by_customer = {}
    for order in orders:
        amount = order["price"] * order["quantity"]
        total += amount
        if largest is None or amount > largest:
            largest = amount
        name = order["customer"]
        by_customer[name] = by_customer.get(name, 0) + amount
    average = total / len(orders) if orders else 0
    return {"total": total, "largest": largest, "average": average, "customers": by_customer}"""

# Each is a request, the start of its answer, and a temperature.
TASKS = {
    "copy": (f"Repeat this text exactly:\n\n{PASSAGE}", "The lighthouse at", 0),
    "edit": (f"Rename `orders` to `sales` in this code:\n\n{CODE}", "def summarise(sales):", 0),
    "prose, greedy": ("Explain how rivers shape a landscape.", "", 0),
    "prose, sampled": ("Write a story about a lost dog.", "", 0.8),
}


def run(engine: InferenceEngine, task: str, seed: int) -> Completion:
    request, start, temperature = TASKS[task]
    prompt = f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{start}"
    return engine.complete(prompt, max_tokens=TOKENS, temperature=temperature, seed=seed)


def decode_time(completion: Completion) -> float:
    return completion.total_time - completion.time_to_first_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="one that takes ChatML")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--speculate", type=int, default=7)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()

    options = {"device": arguments.device, "precision": arguments.precision}
    with (
        InferenceEngine(arguments.model, **options) as plain,
        InferenceEngine(arguments.model, speculate=arguments.speculate, **options) as drafting,
    ):
        for task in TASKS:
            pairs = [(run(plain, task, n), run(drafting, task, n)) for n in range(arguments.runs)]
            if any(slow.token_ids != fast.token_ids for slow, fast in pairs):
                raise SystemExit(f"{task}: the outputs differ")
            gain = statistics.median(decode_time(slow) / decode_time(fast) for slow, fast in pairs)
            drafted = sum(fast.speculated_tokens for _, fast in pairs)
            tokens = sum(len(fast.token_ids) for _, fast in pairs)
            print(f"{task:15}{gain:5.2f}x as fast, {drafted} of {tokens} tokens drafted")


if __name__ == "__main__":
    main()
