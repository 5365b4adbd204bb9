#!/usr/bin/env python3
"""Measures warpfuse beside its peers in one run, prints tables, and writes JSON and plots.

With --shapes it gives the README's figures, on random weights. With a model it also measures the
start and the memory. `pip install ".[peers]"` installs the peers, but for vLLM. Each engine has a
process of its own, and the machine to itself: nothing else may be using the GPU.
"""

import argparse
import json
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

from benchmarking import copies, headline, pytorch, runners, vllm_peer
from benchmarking.measurements import Contender, Plan, measure
from benchmarking.memory import ask_gpus
from benchmarking.report import Report, headline_tables, save_headline_plot, save_plots, table
from benchmarking.worker import new_process
from benchmarking.workloads import Agents

LIBRARIES = ("warpfuse", "torch", "transformers", "llama-cpp-python", "vllm")
PEERS = {"vllm": ["vllm"], "llama.cpp": ["llama_cpp", "gguf", "transformers"]}  # and their modules


def ours(model: Path, device: str, precision: str, arguments: argparse.Namespace) -> Contender:
    options = {"device": device, "precision": precision, "threads": arguments.threads}
    if device == arguments.device:
        options["prefill"] = arguments.prefill
    if arguments.agents and device == arguments.device:
        options["prefix_cache"] = True  # and the default cache, which grows
    else:
        batch, context = max(arguments.batch), runners.CONTEXT
        options |= {"max_context": context, "kv_cache_tokens": batch * context, "max_batch": batch}
    name = _on(_in("warpfuse", precision), device, arguments)
    return Contender(name, partial(runners.Warpfuse, model, options), device == "cuda")


def pytorch_peers(model: Path, arguments: argparse.Namespace) -> Iterator[Contender]:
    ways: dict[str, type[pytorch.Eager]] = {"transformers": pytorch.Eager}
    if on_gpu := arguments.device == "cuda":
        ways |= {"transformers, compiled": pytorch.Compiled, "PyTorch, CUDA graph": pytorch.Graph}
    for name, way in ways.items():
        make = partial(way, model, arguments.device, arguments.threads)
        yield Contender(name, make, on_gpu, reuses_prompts=False)


def vllm_peers(model: Path, arguments: argparse.Namespace) -> Iterator[Contender]:
    """vLLM would need a quantised checkpoint, so there it makes dummy weights."""
    if not (config := model / "config.json").exists():
        print(f"Leaving vLLM out: there is no {config}", file=sys.stderr)
        return
    limits = vllm_peer.limits(arguments.batch, _context(arguments), arguments.agents)
    for precision in arguments.precision:
        name, options = _in("vLLM", precision), vllm_peer.stored_model(model, precision)
        if precision in vllm_peer.QUANTIZATIONS:
            name, folder = f"{name}, dummy weights", arguments.output / "vllm" / precision
            options = vllm_peer.dummy_model(json.loads(config.read_bytes()), precision, folder)
        make = partial(vllm_peer.Vllm, options | limits | arguments.vllm_options)
        yield Contender(name, make, arguments.device == "cuda", is_server=True)


def llama_cpp_peers(
    model: Path, folder: Path, arguments: argparse.Namespace
) -> Iterator[Contender]:
    types = list(dict.fromkeys(map(copies.gguf_type, arguments.precision)))
    with new_process() as converter:
        conversion = converter.submit(copies.write_ggufs, model, folder, types)
        if refusal := conversion.exception() or conversion.result():
            print(f"Leaving llama.cpp out: {refusal}", file=sys.stderr)
            return
        on_gpu = arguments.device == "cuda" and converter.submit(copies.has_gpu_code).result()
    for name in types:
        file, room = folder / f"{name}.gguf", (max(arguments.batch), _context(arguments))
        make = partial(runners.LlamaCpp, file, arguments.threads, on_gpu, on_gpu, *room)
        yield Contender(
            _on(f"llama.cpp {name}", "cuda" if on_gpu else "cpu", arguments), make, on_gpu
        )


def _in(name: str, precision: str) -> str:
    return name if precision == "auto" else f"{name} {precision}"


def _on(name: str, device: str, arguments: argparse.Namespace) -> str:
    return name if device == arguments.device else f"{name}, CPU"


def _context(arguments: argparse.Namespace) -> int:
    return max(runners.CONTEXT, arguments.agents.context if arguments.agents else 0)


def contenders(model: Path, folder: Path, arguments: argparse.Namespace) -> Iterator[Contender]:
    for precision in arguments.precision:
        yield ours(model, arguments.device, precision, arguments)
    if arguments.compare_pytorch:
        yield from pytorch_peers(model, arguments)
    if "vllm" in arguments.peers:
        yield from vllm_peers(model, arguments)
    if "llama.cpp" in arguments.peers:
        yield from llama_cpp_peers(model, folder, arguments)
    if arguments.device == "cuda" and arguments.compare_cpu:
        yield ours(model, "cpu", arguments.precision[0], arguments)


def numbers(text: str) -> list[int]:
    if min(values := [int(each) for each in text.split(",")]) < 1:
        raise argparse.ArgumentTypeError(f"{text} has a number below 1")
    return values


def agent_sizes(text: str) -> Agents | None:
    return None if text == "none" else Agents(*numbers(text))


def shape_row(text: str) -> headline.Row:
    from warpfuse import _native

    row = headline.Row(*text.split(":"))
    try:
        _native.shape_config(row.shape)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return row


def make_parser() -> argparse.ArgumentParser:
    from warpfuse import _native

    parser = argparse.ArgumentParser(description=__doc__)
    device = "cuda" if _native.nvidia_gpu_present() else "cpu"
    add = parser.add_mutually_exclusive_group().add_argument
    add("model", nargs="?", default="openai-community/gpt2", help="a hub id or a folder")
    add(
        "--shapes",
        nargs="*",
        type=shape_row,
        metavar="NAME[:PRECISION[:PREFILL]]",
        help="of `warpfuse bench`; without a name, the usual ones",
    )
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default=device)
    add("--peers", nargs="*", choices=PEERS, help="by default, those that are installed")
    add("--batch", type=numbers, help="1,8,32 for a model, and 1,128 for shapes")
    add(
        "--agents",
        nargs="?",
        type=agent_sizes,
        const=Agents(),
        default=argparse.SUPPRESS,
        metavar="COUNT,TOKENS,TURNS",
        help="time the agent workload, of 12,8000,4. Shapes do so unless this is `none`",
    )
    add("--vllm-options", type=json.loads, default={}, metavar="JSON", help="for vllm.LLM")
    add("--threads", type=int, default=_native.usable_cores())
    add("--seconds", type=float, default=1, help="to repeat each measurement for; 0 is a dry run")
    add("--output", type=Path, default=Path("benchmark-results"), help="a folder")
    add("--resume", action="store_true", help="measure only what --output lacks")
    add("--draw", action="store_true", help="measure nothing, and show what --output has")
    add = parser.add_argument_group("with a model").add_argument
    add("--precision", nargs="+", default=["auto"], help="one or more of warpfuse's")
    add("--prefill", default="auto", help="warpfuse's")
    add("--compare-pytorch", action="store_true", help="eager, compiled and in a CUDA graph")
    add("--compare-cpu", action=argparse.BooleanOptionalAction, default=True, help="beside the GPU")
    add("--tokens", type=numbers, default=[5, 20, 100, 1000], help="how many to generate")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    arguments = parser.parse_args()
    if arguments.shapes == []:
        arguments.shapes = list(map(shape_row, headline.ROWS.split()))
    arguments.batch = arguments.batch or ([1, 128] if arguments.shapes else [1, 8, 32])
    arguments.agents = getattr(arguments, "agents", Agents() if arguments.shapes else None)
    for flag in ("precision", "prefill", "compare_pytorch", "tokens"):
        if arguments.shapes and getattr(arguments, flag) != parser.get_default(flag):
            parser.error(f"--{flag.replace('_', '-')} is for a model, and not for --shapes")
    if max(arguments.tokens) > 1000:
        parser.error("--tokens must be from 1 to 1000")
    if arguments.peers is None:
        usable = list(PEERS) if arguments.device == "cuda" else ["llama.cpp"]
        arguments.peers = [peer for peer in usable if all(map(find_spec, PEERS[peer]))]
    modules = [module for peer in arguments.peers for module in PEERS[peer]]
    for needed in ["matplotlib", *modules, *["transformers"] * arguments.compare_pytorch]:
        if not find_spec(needed):
            package = "vllm" if needed == "vllm" else '".[peers]"'
            parser.error(f"{needed} is missing; run: pip install {package}")
    return arguments


class Results:
    """A report that is saved after each figure, so that a failure costs only its own engine."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._file = arguments.output / ("headline.json" if arguments.shapes else "results.json")
        self.failed: list[str] = []
        if arguments.draw:
            if not self._file.exists():
                sys.exit(f"there is no {self._file} to draw; choose another --output")
            self.report: Report = json.loads(self._file.read_text())
            return
        installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
        processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        subject = {
            "model": "shapes" if arguments.shapes else arguments.model,
            "gpu": ask_gpus("name")[0] if arguments.device == "cuda" else None,
        }
        self.report = {
            "command": sys.argv[1:],
            **subject,
            "cpu": f"{next(iter(processors), 'a CPU')}, {arguments.threads} threads",
            "versions": {},
            **({"batches": [], "rows": {}} if arguments.shapes else {"engines": {}}),
        }
        if arguments.resume and self._file.exists():
            self.report = json.loads(self._file.read_text())
        for key, value in subject.items():
            if self.report[key] != value:
                sys.exit(f"{self._file} is of {self.report[key] or 'a CPU'}; change --output")
        self.report["versions"] |= {
            name: installed[name] for name in LIBRARIES if name in installed
        }
        arguments.output.mkdir(parents=True, exist_ok=True)

    def save(self) -> None:
        self._file.write_text(json.dumps(self.report) + "\n")

    @contextmanager
    def measuring(self, name: str) -> Iterator[None]:
        print(f"Measuring {name}", file=sys.stderr)
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failed.append(name)
        self.save()


def measure_model(results: Results, arguments: argparse.Namespace) -> None:
    # The workers import this module, and their start must not pay for warpfuse.
    from warpfuse import download

    model = Path(arguments.model) if Path(arguments.model).exists() else download(arguments.model)
    engines = results.report["engines"]
    whole = Plan(arguments.tokens, arguments.batch, arguments.agents, arguments.seconds)
    with tempfile.TemporaryDirectory() as folder:
        for contender in contenders(model, Path(folder), arguments):
            if contender.name not in engines:
                plan = whole if contender.on_gpu or arguments.device == "cpu" else whole.shortened()
                with results.measuring(contender.name):
                    engines[contender.name] = asdict(measure(contender, plan))


def measure_shapes(results: Results, arguments: argparse.Namespace) -> None:
    report = results.report
    report["batches"] = sorted({*report["batches"], *arguments.batch})
    settings = headline.Settings(
        device=arguments.device,
        threads=arguments.threads,
        seconds=arguments.seconds,
        batches=arguments.batch,
        agents=arguments.agents,
        vllm_options=arguments.vllm_options,
        vllm_folder=arguments.output / "vllm",
    )
    for name, rows in groupby(arguments.shapes, lambda row: row.shape):
        with tempfile.TemporaryDirectory() as folder:
            shape = headline.Shape(name, Path(folder), settings)
            for row in rows:
                for engine, time_it in shape.engines(arguments.peers).items():
                    figures = report["rows"].setdefault(str(row), {}).setdefault(engine, {})
                    if work := shape.work.lacking(figures):
                        with results.measuring(f"{engine} on {row}"):
                            for figure, value in time_it(row, work):
                                figures[figure] = value
                                results.save()


def main() -> None:
    arguments = parse_arguments()
    results = Results(arguments)
    if not arguments.draw:
        (measure_shapes if arguments.shapes else measure_model)(results, arguments)
    if arguments.shapes:
        print(headline_tables(results.report))
        save_headline_plot(results.report, arguments.output)
    elif results.report["engines"]:
        print(table(results.report))
        save_plots(results.report, arguments.output)
    if results.failed:
        sys.exit(f"Not measured: {'; '.join(results.failed)}. --resume tries these again.")


if __name__ == "__main__":
    main()
