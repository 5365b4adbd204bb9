#!/usr/bin/env python3
"""Measures warpfuse beside its peers in one run, and writes results.json and two plots.

`pip install ".[peers]"` installs them. Each engine has a process of its own, and the machine to
itself. Nothing else may be using the GPU, since its memory is read from the driver.
"""

import argparse
import json
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

from benchmarking import copies, pytorch, runners
from benchmarking.measurements import Plan, measure
from benchmarking.memory import ask_gpus
from benchmarking.report import Report, save_plots, table
from benchmarking.worker import new_process

LIBRARIES = ("warpfuse", "torch", "transformers", "llama-cpp-python")
GGUF_TYPES = {"int8": "Q8_0", "fp8": "Q8_0", "int4": "Q4_0"}  # and F16 for the others


class Contender(NamedTuple):
    name: str
    make: Callable[[], runners.Runner]
    on_gpu: bool


def ours(model: Path, device: str, precision: str, arguments: argparse.Namespace) -> Contender:
    batch = max(arguments.batch)
    options = {"device": device, "precision": precision, "threads": arguments.threads}
    room = {"max_context": runners.CONTEXT, "kv_cache_tokens": batch * runners.CONTEXT}
    make = partial(runners.Warpfuse, model, options | room | {"max_batch": batch})
    name = "warpfuse" if precision == "auto" else f"warpfuse {precision}"
    return Contender(_on(name, device, arguments), make, device == "cuda")


def pytorch_peers(model: Path, arguments: argparse.Namespace) -> Iterator[Contender]:
    ways: dict[str, type[pytorch.Eager]] = {"transformers": pytorch.Eager}
    if on_gpu := arguments.device == "cuda":
        ways |= {"transformers, compiled": pytorch.Compiled, "PyTorch, CUDA graph": pytorch.Graph}
    for name, way in ways.items():
        yield Contender(name, partial(way, model, arguments.device, arguments.threads), on_gpu)


def llama_cpp_peers(
    model: Path, folder: Path, arguments: argparse.Namespace
) -> Iterator[Contender]:
    types = list(dict.fromkeys(GGUF_TYPES.get(each, "F16") for each in arguments.precision))
    with new_process() as converter:
        conversion = converter.submit(copies.write_ggufs, model, folder, types)
        if refusal := conversion.exception() or conversion.result():
            print(f"Leaving llama.cpp out: {refusal}", file=sys.stderr)
            return
        on_gpu = arguments.device == "cuda" and converter.submit(copies.has_gpu_code).result()
    for name in types:
        file, batch = folder / f"{name}.gguf", max(arguments.batch)
        make = partial(runners.LlamaCpp, file, arguments.threads, on_gpu, on_gpu, batch)
        yield Contender(
            _on(f"llama.cpp {name}", "cuda" if on_gpu else "cpu", arguments), make, on_gpu
        )


def _on(name: str, device: str, arguments: argparse.Namespace) -> str:
    return name if device == arguments.device else f"{name}, CPU"


def contenders(model: Path, folder: Path, arguments: argparse.Namespace) -> Iterator[Contender]:
    for precision in arguments.precision:
        yield ours(model, arguments.device, precision, arguments)
    if arguments.compare_pytorch:
        yield from pytorch_peers(model, arguments)
    if find_spec("llama_cpp") and find_spec("gguf"):
        yield from llama_cpp_peers(model, folder, arguments)
    if arguments.device == "cuda" and arguments.compare_cpu:
        yield ours(model, "cpu", arguments.precision[0], arguments)


def numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    from warpfuse import _native

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="openai-community/gpt2", help="a hub id or a folder")
    add(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda" if _native.nvidia_gpu_present() else "cpu",
    )
    add("--precision", nargs="+", default=["auto"], help="one or more of warpfuse's")
    add("--compare-pytorch", action="store_true", help="eager, compiled and in a CUDA graph")
    add("--compare-cpu", action=argparse.BooleanOptionalAction, default=True, help="beside the GPU")
    add("--tokens", type=numbers, default="5,20,100,1000", help="how many to generate")
    add("--batch", type=numbers, default="1,8,32")
    add("--threads", type=int, default=_native.usable_cores())
    add("--seconds", type=float, default=1, help="to repeat each measurement for; 0 is a dry run")
    add("--output", type=Path, default=Path("benchmark-results"), help="a folder")
    add("--resume", action="store_true", help="measure only the engines that --output lacks")
    arguments = parser.parse_args()
    if not 1 <= min(arguments.tokens) <= max(arguments.tokens) <= 1000:
        parser.error("--tokens must be from 1 to 1000")
    for needed in ["matplotlib", *["transformers"] * arguments.compare_pytorch]:
        if not find_spec(needed):
            parser.error(f'{needed} is missing; run: pip install ".[peers]"')
    return arguments


def open_report(file: Path, arguments: argparse.Namespace) -> Report:
    if arguments.resume and file.exists():
        report: Report = json.loads(file.read_text())
        if report["model"] != arguments.model:
            sys.exit(f"{file} is of {report['model']}; choose another --output")
        return report
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "command": sys.argv[1:],
        "model": arguments.model,
        "gpu": ask_gpus("name")[0] if arguments.device == "cuda" else None,
        "cpu": f"{next(iter(processors), 'a CPU')}, {arguments.threads} threads",
        "versions": {name: installed[name] for name in LIBRARIES if name in installed},
        "engines": {},
    }


def main() -> None:
    # The workers import this module, and their start must not pay for warpfuse.
    from warpfuse import download

    arguments = parse_arguments()
    model = Path(arguments.model) if Path(arguments.model).exists() else download(arguments.model)
    arguments.output.mkdir(parents=True, exist_ok=True)
    file = arguments.output / "results.json"
    report = open_report(file, arguments)
    engines, failed = report["engines"], []
    whole = Plan(arguments.tokens, arguments.batch, arguments.seconds)
    with tempfile.TemporaryDirectory() as folder:
        for name, make, on_gpu in contenders(model, Path(folder), arguments):
            if name in engines:
                continue
            print(f"Measuring {name}", file=sys.stderr)
            plan = whole if on_gpu or arguments.device == "cpu" else whole.shortened()
            try:
                engines[name] = asdict(measure(make, on_gpu, plan))
            except Exception:
                traceback.print_exc()
                failed.append(name)
            file.write_text(json.dumps(report) + "\n")
    if engines:
        print(table(report))
        save_plots(report, arguments.output)
    if failed:
        sys.exit(f"Not measured: {'; '.join(failed)}. --resume tries these again.")


if __name__ == "__main__":
    main()
