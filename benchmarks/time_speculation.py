#!/usr/bin/env python3
"""Times a real model with drafts and without, on copying, editing and free prose."""

import argparse
import itertools
import statistics
from dataclasses import dataclass
from functools import partial

from warpfuse import Completion, InferenceEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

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

TOPICS = ["rivers", "glaciers", "volcanoes", "forests", "winds", "farms", "roads", "mines"]

# Each is a request, the start of its answer, and a temperature.
TASKS = {
    "copy": (f"Repeat this text exactly:\n\n{PASSAGE}", "The lighthouse at", 0),
    "edit": (f"Rename `orders` to `sales` in this code:\n\n{CODE}", "def summarise(sales):", 0),
    "prose": ("Explain how TOPIC shape a landscape.", "", 0),
    "sampled": ("Write a story about a dog that is lost among TOPIC.", "", 0.8),
}


@dataclass
class Run:
    replies: list[Completion]

    @property
    def seconds(self) -> float:
        """Of decoding. All prompts of a batch run before that starts."""
        first_tokens = max(reply.time_to_first_token for reply in self.replies)
        return max(reply.total_time for reply in self.replies) - first_tokens


def run(engine: InferenceEngine, task: str, seed: int, batch: int, tokens: int) -> Run:
    request, start, temperature = TASKS[task]
    prompts = [
        f"<|im_start|>user\n{request.replace('TOPIC', topic)}<|im_end|>\n"
        f"<|im_start|>assistant\n{start}"
        for topic in (TOPICS[(seed + index) % len(TOPICS)] for index in range(batch))
    ]
    return Run(engine.complete(prompts, max_tokens=tokens, temperature=temperature, seed=seed))


def report(name: str, pairs: list[tuple[Run, Run]]) -> None:
    replies = [
        pair for slow, fast in pairs for pair in zip(slow.replies, fast.replies, strict=True)
    ]
    if any(slow.token_ids != fast.token_ids for slow, fast in replies):
        raise SystemExit(f"{name}: the outputs differ")
    gain = statistics.median(slow.seconds / fast.seconds for slow, fast in pairs)
    tokens = sum(len(fast.token_ids) for _, fast in replies)
    rate = tokens / sum(fast.seconds for _, fast in pairs)
    kept = sum(fast.speculated_tokens for _, fast in replies)
    drafted = sum(fast.drafted_tokens for _, fast in replies)
    print(
        f"{name:20}{gain:5.2f}x, {rate:.1f} tokens/s, {kept} of {drafted} guesses kept in {tokens}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="one that takes ChatML")
    parser.add_argument("--draft-model")
    parser.add_argument("--speculate", type=int, help="in place of auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()

    options = {"device": arguments.device, "precision": arguments.precision}
    drafts = {"speculate": arguments.speculate or "auto", "draft_model": arguments.draft_model}
    with (
        InferenceEngine(arguments.model, speculate=0, **options) as plain,
        InferenceEngine(arguments.model, **options, **drafts) as drafting,
    ):
        for task, batch in itertools.product(arguments.tasks, arguments.batch):
            pairs = []
            for seed in range(arguments.runs):
                timed = partial(run, task=task, seed=seed, batch=batch, tokens=arguments.tokens)
                pairs.append((timed(plain), timed(drafting)))
            report(f"{task}, batch {batch}", pairs)


if __name__ == "__main__":
    main()
