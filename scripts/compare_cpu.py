#!/usr/bin/env python3
"""Times the CPU back end beside llama.cpp, CTranslate2 and transformers, with equal threads.

`pip install ".[peers]"` installs those, and compiles llama.cpp for this machine. Each engine has a
process of its own. They take turns, so that a busy neighbour slows them alike, and a ratio is the
median of those within a round.
"""

import argparse
import multiprocessing
import random
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from cpu_peers import copies, runners

import warpfuse
from warpfuse import _native

PROMPT_TOKENS = 448
STEPS = 128

# Our options, and the peer that each is held against.
MATCHES: dict[str, tuple[dict[str, Any], str]] = {
    "fp16": ({"precision": "fp16"}, "llama.cpp F16"),
    "int8": ({"precision": "int8"}, "llama.cpp Q8_0"),
    "int4": ({"precision": "int4"}, "llama.cpp Q4_0"),
    "prefill int8": ({"prefill": "int8"}, "CTranslate2 INT8"),
}


class Timing(NamedTuple):
    tokens: list[int]
    prompt_rate: float  # tokens per second
    decode_rate: float
    peak_bytes: int  # of the process so far


_runner: runners.Runner  # of a worker process


def _start(make: Callable[[], runners.Runner]) -> None:
    global _runner
    _runner = make()


def _time(prompt: list[int]) -> Timing:
    tokens, first, last = _runner.generate(prompt, 1 + STEPS)
    kibibytes = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return Timing(tokens, len(prompt) / first, STEPS / (last - first), int(kibibytes) * 1024)


def _process(*start: Any) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), *start)


def contenders(model: Path, folder: Path, threads: int) -> dict[str, Callable[[], runners.Runner]]:
    """In the order of their turns, each of ours next to its peer."""
    makers: dict[str, Callable[[], runners.Runner]] = {}
    for name, (options, peer) in MATCHES.items():
        ours = partial(runners.Warpfuse, model, threads, options)
        if peer.startswith("llama.cpp"):
            llama = partial(runners.LlamaCpp, folder / f"{peer.split()[1]}.gguf", threads)
            makers[peer] = partial(llama, flash_attention=False)
            makers[f"warpfuse {name}"] = ours
            makers[f"{peer}, flash"] = partial(llama, flash_attention=True)
        else:
            makers[f"warpfuse {name}"] = ours
            makers[peer] = partial(runners.CTranslate2, folder / "ctranslate2", threads)
    makers["transformers FP32"] = partial(runners.Transformers, model, threads)
    return makers


def race(makers: dict[str, Callable[[], runners.Runner]], rounds: int) -> dict[str, list[Timing]]:
    # A model goes on with a repeated pattern, so a bad conversion shows in its tokens.
    prompt = random.Random(0).sample(range(1000, 10000), PROMPT_TOKENS // 7) * 7
    workers = {name: _process(_start, (make,)) for name, make in makers.items()}
    timings: dict[str, list[Timing]] = {name: [] for name in makers}
    for _ in range(1 + rounds):
        for name, worker in workers.items():
            timings[name].append(worker.submit(_time, prompt).result())
    for worker in workers.values():
        worker.shutdown()
    return {name: runs[1:] for name, runs in timings.items()}  # the first warms up


def report(timings: dict[str, list[Timing]]) -> None:
    truth = timings["transformers FP32"][0].tokens
    print(f"{'':24}{'prompt tokens/s':>16}{'decode tokens/s':>17}{'peak MB':>9}  same tokens")
    for name, runs in timings.items():
        same = sum(a == b for a, b in zip(runs[0].tokens, truth, strict=True))
        print(
            f"{name:24}{median(run.prompt_rate for run in runs):16.0f}"
            f"{median(run.decode_rate for run in runs):17.1f}"
            f"{runs[-1].peak_bytes / 1e6:9.0f}  {same} of {len(truth)}"
        )

    for name, runs in timings.items():
        if runs[0].tokens[0] != truth[0]:
            print(f"{name} gets even the first token wrong, so its weights may be badly converted")

    def lead(ours: str, peer: str, rate: str) -> float:
        """Over the peer's better setting."""
        return min(
            median(
                float(getattr(our, rate) / getattr(their, rate))
                for our, their in zip(timings[f"warpfuse {ours}"], runs, strict=True)
            )
            for name, runs in timings.items()
            if name.startswith(peer)
        )

    for ours, (_, peer) in MATCHES.items():
        prompt, decode = lead(ours, peer, "prompt_rate"), lead(ours, peer, "decode_rate")
        print(f"{ours} against {peer}: prompt {prompt:.2f}x, decode {decode:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder, of the GPT-2 or Llama family")
    parser.add_argument("--threads", type=int, default=_native.usable_cores())
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()

    model = Path(arguments.model)
    if not model.exists():
        model = warpfuse.download(arguments.model)
    print(f"{arguments.model}, {arguments.threads} threads, {arguments.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder:
        with _process() as converter:
            converter.submit(copies.write_copies, model, Path(folder)).result()
        report(race(contenders(model, Path(folder), arguments.threads), arguments.rounds))


if __name__ == "__main__":
    main()
