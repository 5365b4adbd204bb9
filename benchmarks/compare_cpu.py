#!/usr/bin/env python3
"""Times the CPU back end beside llama.cpp, CTranslate2 and transformers, with equal threads.

`pip install ".[peers]"` installs those, and compiles llama.cpp for this machine. Each engine has a
process of its own. They take turns, so that a busy neighbour slows them alike, and a ratio is the
median of those within a round. It converts GPT-2, Llama, Qwen3.5 and Granite with experts.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import warpfuse
from benchmarking import copies, pytorch, runners
from benchmarking.cold_start import time_cold_start
from benchmarking.worker import PROMPT_TOKENS, STEPS, Worker, make_prompts, new_process
from warpfuse import _native

# Our options, and the peer that each is held against.
MATCHES: dict[str, tuple[dict[str, Any], str]] = {
    "fp16": ({"precision": "fp16"}, "llama.cpp F16"),
    "int8": ({"precision": "int8"}, "llama.cpp Q8_0"),
    "int4": ({"precision": "int4"}, "llama.cpp Q4_0"),
    "prefill int8": ({"prefill": "int8"}, "CTranslate2 INT8"),
}

COLD_PROMPT_TOKENS = 32  # so that a cold start is mostly the load


class Timing(NamedTuple):
    tokens: list[int]
    prompt_rate: float  # tokens per second
    decode_rate: float
    peak_bytes: int  # of the process so far


def time_once(worker: Worker) -> Timing:
    [tokens], first, last = worker.generate(make_prompts(1, PROMPT_TOKENS), 1 + STEPS)
    return Timing(tokens, PROMPT_TOKENS / first, STEPS / (last - first), worker.peak_host_bytes())


def contenders(
    model: Path, folder: Path, threads: int, matches: list[str]
) -> dict[str, Callable[[], runners.Runner]]:
    """In the order of their turns, each of ours next to its peer."""
    makers: dict[str, Callable[[], runners.Runner]] = {}
    for name in matches:
        options, peer = MATCHES[name]
        ours = partial(runners.Warpfuse, model, options | {"device": "cpu", "threads": threads})
        if peer.startswith("llama.cpp"):
            llama = partial(runners.LlamaCpp, folder / f"{peer.split()[1]}.gguf", threads)
            makers[peer] = partial(llama, flash_attention=False)
            makers[f"warpfuse {name}"] = ours
            makers[f"{peer}, flash"] = partial(llama, flash_attention=True)
        else:
            makers[f"warpfuse {name}"] = ours
            makers[peer] = partial(runners.CTranslate2, folder / "ctranslate2", threads)
    makers["transformers FP32"] = partial(pytorch.Eager, model, "cpu", threads)
    return makers


def race(makers: dict[str, Callable[[], runners.Runner]], rounds: int) -> dict[str, list[Timing]]:
    workers = {name: Worker(make) for name, make in makers.items()}
    timings: dict[str, list[Timing]] = {name: [] for name in makers}
    for _ in range(1 + rounds):
        for name, worker in workers.items():
            timings[name].append(time_once(worker))
    for worker in workers.values():
        worker.close()
    return {name: runs[1:] for name, runs in timings.items()}  # the first warms up


def report(timings: dict[str, list[Timing]], peers: dict[str, str]) -> None:
    """The tokens of the last contender count as the truth."""
    truth = [*timings.values()][-1][0].tokens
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

    for ours, peer in peers.items():
        prompt, decode = lead(ours, peer, "prompt_rate"), lead(ours, peer, "decode_rate")
        print(f"{ours} against {peer}: prompt {prompt:.2f}x, decode {decode:.2f}x")


def compare_on_file(file: Path, threads: int, rounds: int, gpu: bool) -> None:
    """Both engines run one GGUF file, warm and then each time in a new process."""
    ours = partial(runners.Warpfuse, file, {"device": "cuda" if gpu else "cpu", "threads": threads})
    llama = partial(runners.LlamaCpp, file, threads, flash_attention=False, gpu=gpu)
    makers: dict[str, Callable[[], runners.Runner]] = {
        "llama.cpp, flash": partial(llama, flash_attention=True),
        "warpfuse GGUF": ours,
        "llama.cpp": llama,
    }
    report(race(makers, rounds), {"GGUF": "llama.cpp"})

    prompts = make_prompts(1, COLD_PROMPT_TOKENS)
    starts = [
        (time_cold_start("warpfuse", ours, prompts), time_cold_start("llama_cpp", llama, prompts))
        for _ in range(rounds)
    ]
    for index, origin in enumerate(("process start", "the end of the import")):
        our, their = ([start[index] for start in side] for side in zip(*starts, strict=True))
        ratio = median(a / b for a, b in zip(our, their, strict=True))
        print(
            f"first token from {origin}: {median(our):.2f} s against {median(their):.2f} s,"
            f" {ratio:.2f} times as long"
        )


def convert(model: Path, folder: Path, names: list[str]) -> None:
    peers = [name.split() for name in names]
    types = [kind for engine, kind in peers if engine == "llama.cpp"]
    with new_process() as converter:
        if types and (
            refusal := converter.submit(copies.write_ggufs, model, folder, types).result()
        ):
            sys.exit(refusal)
        if len(types) < len(peers):
            converter.submit(copies.write_ctranslate2, model, folder / "ctranslate2").result()


def find_model(arguments: argparse.Namespace, folder: Path) -> Path:
    if arguments.shape:
        try:
            copies.save_shape(arguments.shape, folder / "model")
        except subprocess.CalledProcessError:
            sys.exit(f"could not save the shape {arguments.shape}")
        return folder / "model"
    model = Path(arguments.model)
    return model if model.exists() else warpfuse.download(arguments.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "model", nargs="?", help="a GGUF file, or a hub id or a folder of a family that it converts"
    )
    source.add_argument("--shape", help="random weights of such a shape of `warpfuse bench`")
    settings = parser.add_mutually_exclusive_group()
    settings.add_argument("--only", nargs="+", choices=MATCHES, help="of our settings")
    settings.add_argument("--gguf", metavar="TYPE", help="run both on one file, such as Q4_K_M")
    parser.add_argument("--threads", type=int, default=_native.usable_cores())
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--gpu", action="store_true", help="run both there, on a GGUF file")
    arguments = parser.parse_args()

    name = arguments.model or arguments.shape
    print(f"{name}, {arguments.threads} threads, {arguments.rounds} rounds", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = find_model(arguments, folder)
        if arguments.gguf and not model.is_file():
            convert(model, folder, [f"llama.cpp {arguments.gguf}"])
            model = folder / f"{arguments.gguf}.gguf"
        if model.is_file():
            compare_on_file(model, arguments.threads, arguments.rounds, arguments.gpu)
            return
        if arguments.gpu:
            parser.error("--gpu needs a GGUF file, or --gguf")
        matches = arguments.only or list(MATCHES)
        if not arguments.only and copies.family_of(model).startswith(("qwen3_5", "granitemoe")):
            matches.remove("prefill int8")  # CTranslate2 has no gated delta rule, and no experts
        peers = {name: MATCHES[name][1] for name in matches}
        convert(model, folder, [*peers.values()])
        makers = contenders(model, folder, arguments.threads, matches)
        report(race(makers, arguments.rounds), peers)


if __name__ == "__main__":
    main()
