#!/usr/bin/env python3
"""Times warpfuse.ops beside PyTorch on a GPU, each side from a CUDA graph of many calls."""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpfuse.torch
from warpfuse import ops

ROUNDS = 5  # in which the sides take turns
MILLISECONDS = 20  # for each side in each round
WIDTH = 4096
COPIES = 16  # of the weights, which take turns so that none is found in the L2 cache
BATCH, HEADS, HEAD_SIZE = 2, 32, 128
BACK_ENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}

Call = Callable[[], object]


class Case(NamedTuple):
    name: str
    flops: float
    sides: dict[str, Call]  # ours first


def normal(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def fused() -> Iterator[Case]:
    gain, weight = normal(WIDTH), normal(WIDTH, WIDTH) / WIDTH**0.5
    plain = itertools.cycle([weight.clone() for _ in range(COPIES)])
    packed = itertools.cycle([ops.quantize_weights(weight) for _ in range(COPIES)])

    def ours(x: torch.Tensor) -> object:
        return ops.fused_inference(x, next(packed), gain)

    def theirs(x: torch.Tensor) -> object:
        normed = functional.rms_norm(x, (WIDTH,), gain)
        return functional.gelu(functional.linear(normed, next(plain)), approximate="tanh")

    for rows in (1, 8, 32, 64, 256, 2048):
        x = normal(rows, WIDTH)
        sides: dict[str, Call] = {"warpfuse": partial(ours, x), "PyTorch": partial(theirs, x)}
        yield Case(f"fused_inference, {rows} rows", 2 * rows * WIDTH**2, sides)


def matmul() -> Iterator[Case]:
    torch.set_float32_matmul_precision("highest")
    for size in (512, 1024, 2048, 4096):
        a, b = normal(2, size, size, dtype=torch.float32)
        sides: dict[str, Call] = {
            "warpfuse": partial(ops.matmul, a, b),
            "cuBLAS": partial(torch.matmul, a, b),
        }
        yield Case(f"matmul, {size}", 2 * size**3, sides)


def attenders(tokens: int) -> dict[str, Callable[[], Call]]:
    """Each runs the forward pass, and returns the backward one."""
    shape = (BATCH, HEADS, tokens, HEAD_SIZE)
    grad, *qkv = (normal(*shape, dtype=torch.bfloat16).requires_grad_() for _ in range(4))

    def forward(back_end: SDPBackend | None) -> Call:
        if back_end is None:
            o = warpfuse.torch.attention(*qkv, causal=True)
        else:
            with sdpa_kernel(back_end):
                o = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
        return lambda: torch.autograd.grad(o, qkv, grad, retain_graph=True)

    return {name: partial(forward, each) for name, each in ({"warpfuse": None} | BACK_ENDS).items()}


def attention() -> Iterator[Case]:
    for tokens in (2048, 8192):
        flops = 2 * BATCH * HEADS * tokens**2 * HEAD_SIZE
        forwards = attenders(tokens)
        yield Case(f"attention, {tokens} tokens", flops, dict(forwards))
        backwards = {name: forward() for name, forward in forwards.items()}
        yield Case(f"attention_backward, {tokens} tokens", 2.5 * flops, backwards)


def row_operations() -> Iterator[Case]:
    x, gain = normal(8192, WIDTH), normal(WIDTH)
    weight = normal(WIDTH, WIDTH) / WIDTH**0.5
    packed = ops.quantize_weights(weight)
    pairs: dict[str, tuple[Call, Call]] = {
        "softmax": (lambda: ops.softmax(x), lambda: x.softmax(-1)),
        "layer_norm": (
            lambda: ops.layer_norm(x, gain, gain),
            lambda: functional.layer_norm(x, (WIDTH,), gain, gain),
        ),
        "gelu": (lambda: ops.gelu(x), lambda: functional.gelu(x, approximate="tanh")),
        "linear": (lambda: ops.linear(x, packed), lambda: functional.linear(x, weight)),
    }
    for name, (ours, theirs) in pairs.items():
        yield Case(f"{name}, {len(x)} rows", 0, {"warpfuse": ours, "PyTorch": theirs})


def capture(call: Call) -> torch.cuda.CUDAGraph:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        for _ in range(COPIES):
            call()
    return graph


def milliseconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / replays


def report(case: Case) -> str:
    graphs = [capture(call) for call in case.sides.values()]
    replays = 1 + int(MILLISECONDS / milliseconds(graphs[0], 1))
    rounds = [[milliseconds(graph, replays) for graph in graphs] for _ in range(ROUNDS)]
    times = [statistics.median(each) * 1000 / COPIES for each in zip(*rounds, strict=True)]
    cells = (
        f"{name} {time:.1f} µs, {case.flops / time / 1e6:.1f} TFLOP/s, {time / times[0]:.2f}x"
        for name, time in zip(case.sides, times, strict=True)
    )
    return f"{case.name:32} {' | '.join(cells)}"


def peak_megabytes(forward: Callable[[], Call]) -> str:
    """Beyond the inputs: of the forward pass, and of both."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    backward = forward()
    first = torch.cuda.max_memory_allocated() - before
    backward()
    return f"{first / 1e6:.1f}, {(torch.cuda.max_memory_allocated() - before) / 1e6:.1f} MB"


def main() -> None:
    groups = {each.__name__: each for each in (fused, matmul, attention, row_operations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    chosen = parser.parse_args().only

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.cuda.set_stream(torch.cuda.Stream())  # a backward pass runs in that of its forward one
    for name in chosen:
        for case in groups[name]():
            print(report(case), flush=True)
    for tokens in (512, 2048, 8192) if "attention" in chosen else ():
        cells = (f"{name} {peak_megabytes(each)}" for name, each in attenders(tokens).items())
        print(f"{f'peak memory, {tokens} tokens':32} {' | '.join(cells)}")


if __name__ == "__main__":
    main()
