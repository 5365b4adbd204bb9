#!/usr/bin/env python3
"""Times prefill and its kernels beside PyTorch in one run, on a Hopper GPU and random weights.

PyTorch gets its best: compiled blocks, FP8 with fast accumulation, and one CUDA graph for each
measurement. Both sides cycle through weights that exceed the L2 cache.
"""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

FP8 = torch.float8_e4m3fn
HEAD_SIZE = 128
KV_HEADS = 8
VOCABULARY = 128256

# As `warpfuse bench` and time_prefill have them, with their warm-ups.
BENCH_RUNS = 11
SAMPLED_LAYERS = 4
PART_MILLISECONDS = 1000


@dataclass(frozen=True)
class Shape:
    name: str
    width: int
    units: int
    layers: int

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Outputs and inputs."""
        return {
            "qkv": (self.width + 2 * KV_HEADS * HEAD_SIZE, self.width),
            "out": (self.width, self.width),
            "up": (2 * self.units, self.width),
            "down": (self.width, self.units),
        }

    def attention_flops(self, rows: int) -> int:
        return 2 * rows * rows * self.width

    def block_flops(self, rows: int) -> int:
        weights = sum(outputs * inputs for outputs, inputs in self.matrices().values())
        return 2 * rows * weights + self.attention_flops(rows)


LLAMA_8B = Shape("llama-3.1-8b", 4096, 14336, 32)
LLAMA_70B = Shape("llama-3.1-70b", 8192, 28672, 80)


def normal(*sizes: int, deviation: float = 1) -> Tensor:
    return torch.randn(sizes, device="cuda", dtype=torch.bfloat16) * deviation


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(FP8).max
    return (x / scales).to(FP8), scales


def multiply_fp8(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    return torch._scaled_mm(
        x, w.T, x_scales, w_scales, out_dtype=torch.bfloat16, use_fast_accum=True
    )


class Linear:
    def __init__(self, outputs: int, inputs: int, mode: str) -> None:
        self.weight = normal(outputs, inputs, deviation=0.02)
        self.scales: Tensor | None = None
        if mode == "fp8":
            self.weight, scales = quantize_rows(self.weight)
            self.scales = scales.view(1, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        if self.scales is None:
            return x @ self.weight.T
        return multiply_fp8(*quantize_rows(x), self.weight, self.scales)


def attend(*heads: Tensor) -> Tensor:
    """From the queries, keys and values, each [row, head, element]."""
    query, key, value = (part.transpose(0, 1)[None] for part in heads)
    out = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    return out[0].transpose(0, 1).flatten(1)


def gate_up(x: Tensor, gain: Tensor, up: Linear) -> Tensor:
    gates, values = up(functional.rms_norm(x, gain.shape, gain)).chunk(2, 1)
    return functional.silu(gates) * values


def block(x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, layer: dict[str, Linear]) -> Tensor:
    def rotate(heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    heads = layer["qkv"](functional.rms_norm(x, gain.shape, gain)).unflatten(1, (-1, HEAD_SIZE))
    query, key, value = heads.split([heads.shape[1] - 2 * KV_HEADS, KV_HEADS, KV_HEADS], 1)
    x = x + layer["out"](attend(rotate(query), rotate(key), value))
    return x + layer["down"](gate_up(x, gain, layer["up"]))


Work = Callable[[], object]


def pytorch_layers(shape: Shape, mode: str, rows: int, count: int) -> Callable[[], Tensor]:
    matrices = shape.matrices().items()
    layers = [{name: Linear(*sizes, mode) for name, sizes in matrices} for _ in range(count)]
    start, gain = normal(rows, shape.width), normal(shape.width, deviation=0.02) + 1
    angles = normal(rows, 1, HEAD_SIZE // 2)
    cos, sin = angles.cos(), angles.sin()
    compiled = torch.compile(block, dynamic=False, fullgraph=True)
    return lambda: functools.reduce(lambda x, w: compiled(x, gain, cos, sin, w), layers, start)


def pytorch_first_token(mode: str, rows: int) -> Work:
    layers = pytorch_layers(LLAMA_8B, mode, rows, LLAMA_8B.layers)
    head = Linear(VOCABULARY, LLAMA_8B.width, "bf16")
    return lambda: head(functional.rms_norm(layers()[-1:], [LLAMA_8B.width])).argmax()


def pytorch_gate_up(mode: str, rows: int) -> Work:
    matrices = [Linear(*LLAMA_8B.matrices()["up"], mode) for _ in range(SAMPLED_LAYERS)]
    x, gain = normal(rows, LLAMA_8B.width), normal(LLAMA_8B.width, deviation=0.02) + 1
    compiled = torch.compile(gate_up, dynamic=False, fullgraph=True)
    return lambda: [compiled(x, gain, up) for up in matrices]


def cublas(mode: str, rows: int, outputs: int, inputs: int) -> Work:
    """In FP8 with one scale for each tensor, which is its fastest form."""
    weights = [Linear(outputs, inputs, mode).weight for _ in range(SAMPLED_LAYERS)]
    x = normal(rows, inputs)
    if mode == "bf16":
        return lambda: [x @ weight.T for weight in weights]
    codes, one = quantize_rows(x)[0], torch.ones((), device="cuda")
    return lambda: [multiply_fp8(codes, one, weight, one) for weight in weights]


def cudnn_attention(rows: int) -> Work:
    counts = (LLAMA_8B.width // HEAD_SIZE, KV_HEADS, KV_HEADS)
    heads = [normal(rows, count, HEAD_SIZE) for count in counts]

    def run() -> list[Tensor]:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return [attend(*heads) for _ in range(SAMPLED_LAYERS)]

    return run


def capture(work: Work) -> Work:
    with torch.no_grad():
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
    return lambda _owner_of_the_tensors=work: graph.replay()


def milliseconds(work: Work, runs: int) -> float:
    """The median of runs that follow each other without a pause."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    events[-1].synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)))


@dataclass(frozen=True)
class Case:
    name: str
    flops: int
    ours: Callable[[], float]  # gives milliseconds
    theirs: Callable[[], Work]
    is_part: bool = True  # of a layer, so that their work has SAMPLED_LAYERS of it

    # Under load the GPU's clock falls, so both sides run for about as long.
    def time_theirs(self, work: Work) -> float:
        if not self.is_part:
            return milliseconds(work, BENCH_RUNS)
        return (
            milliseconds(work, 1 + int(PART_MILLISECONDS / milliseconds(work, 1))) / SAMPLED_LAYERS
        )

    def report(self, theirs: Work) -> str:
        times = (self.ours(), self.time_theirs(theirs))
        cells = (f"{ms:9.3f} ms {self.flops / ms / 1e9:5.0f} TFLOP/s" for ms in times)
        return f"{self.name:30}{''.join(cells)}{times[1] / times[0]:7.2f}x"


class Warpfuse:
    def __init__(self, build: Path) -> None:
        self.build = build

    def first_token(self, precision: str, prefill: str, rows: int) -> float:
        flags = f"--shape {LLAMA_8B.name} --device cuda --precision {precision} --prefill {prefill}"
        flags += f" --prompt {rows} --steps 1 --json"
        output = subprocess.check_output([self.build / "warpfuse-cli", "bench", *flags.split()])
        return float(json.loads(output)["results"][0]["first_token_ms"])

    def part(self, shape: Shape, mode: str, rows: int, name: str) -> float:
        program = self.build / "tests" / "time_prefill"
        output = subprocess.check_output([program, shape.name, mode, str(rows), name])
        return float(output.split()[1]) / 1000


def cases(ours: Warpfuse) -> Iterator[Case]:
    bind = functools.partial
    for precision, mode, rows in [
        ("bf16", "bf16", 2048),
        ("fp8", "fp8", 2048),
        ("int4", "fp8", 2048),
        ("fp8", "fp8", 8192),
    ]:
        yield Case(
            f"first-token-{precision}-{rows}",
            LLAMA_8B.layers * LLAMA_8B.block_flops(rows),
            bind(ours.first_token, precision, "exact" if mode == "bf16" else mode, rows),
            bind(pytorch_first_token, mode, rows),
            is_part=False,
        )
    rows = 2048
    for mode in ("bf16", "fp8"):
        for name, (outputs, inputs) in LLAMA_8B.matrices().items():
            yield Case(
                f"gemm-{mode}-{name}",
                2 * rows * outputs * inputs,
                bind(ours.part, LLAMA_8B, mode, rows, f"{name}_plain"),
                bind(cublas, mode, rows, outputs, inputs),
            )
        yield Case(
            f"gate-up-{mode}",
            4 * rows * LLAMA_8B.width * LLAMA_8B.units,
            bind(ours.part, LLAMA_8B, mode, rows, "up"),
            bind(pytorch_gate_up, mode, rows),
        )
        yield Case(
            f"block-70b-{mode}",
            LLAMA_70B.block_flops(rows),
            bind(ours.part, LLAMA_70B, mode, rows, "block"),
            bind(pytorch_layers, LLAMA_70B, mode, rows, SAMPLED_LAYERS),
        )
    for rows in (2048, 8192):
        yield Case(
            f"attention-{rows}",
            LLAMA_8B.attention_flops(rows),
            bind(ours.part, LLAMA_8B, "bf16", rows, "attention"),
            bind(cudnn_attention, rows),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a CMake build made with -DWARPFUSE_TESTS=ON")
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    arguments = parser.parse_args()

    print(f"{'':30}{'warpfuse':>26}{'PyTorch':>26}")
    for case in cases(Warpfuse(arguments.build)):
        if arguments.only in case.name:
            torch.compiler.reset()
            print(case.report(capture(case.theirs())), flush=True)


if __name__ == "__main__":
    main()
