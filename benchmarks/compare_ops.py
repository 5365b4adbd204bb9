#!/usr/bin/env python3
"""Times warpfuse.ops beside PyTorch on the CPU, with the same arrays and the same cores."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

import warpfuse.torch
from warpfuse import ops

ROUNDS = 5
SECONDS = 0.15  # for each side in each round
WIDTH = 4096
COPIES = 8  # of the weights, which take turns so that they come from memory


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    theirs: Callable[[], object]


def fused(rows: int) -> Case:
    x, gain = torch.randn(rows, WIDTH).bfloat16(), torch.ones(WIDTH).bfloat16()
    weights = [(torch.randn(WIDTH, WIDTH) / WIDTH**0.5).bfloat16() for _ in range(COPIES)]
    plain = itertools.cycle(weights)
    packed = itertools.cycle([ops.quantize_weights(each) for each in weights])

    def theirs() -> object:
        normed = functional.rms_norm(x, (WIDTH,), gain)
        return functional.gelu(functional.linear(normed, next(plain)), approximate="tanh")

    return Case(
        f"fused_inference, {rows} rows", lambda: ops.fused_inference(x, next(packed), gain), theirs
    )


def matmul(size: int) -> Case:
    a, b = torch.randn(2, size, size)
    return Case(f"matmul, {size}", lambda: ops.matmul(a, b), lambda: a @ b)


def attention(tokens: int) -> Iterator[Case]:
    q, k, v = qkv = [torch.randn(1, 8, tokens, 64, requires_grad=True) for _ in range(3)]
    grad = torch.randn_like(q)

    def ours() -> torch.Tensor:
        return warpfuse.torch.attention(q, k, v, causal=True)

    def theirs() -> torch.Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def backward(o: torch.Tensor) -> Callable[[], object]:
        return lambda: torch.autograd.grad(o, qkv, grad, retain_graph=True)

    yield Case(f"attention, {tokens} tokens", ours, theirs)
    yield Case(f"attention_backward, {tokens} tokens", backward(ours()), backward(theirs()))


def row_operations(rows: int) -> Iterator[Case]:
    x, gain = torch.randn(rows, WIDTH), torch.ones(WIDTH)
    yield Case(f"softmax, {rows} rows", lambda: ops.softmax(x), lambda: x.softmax(-1))
    yield Case(
        f"layer_norm, {rows} rows",
        lambda: ops.layer_norm(x, gain, gain),
        lambda: functional.layer_norm(x, (WIDTH,), gain, gain),
    )
    yield Case(
        f"gelu, {rows} rows", lambda: ops.gelu(x), lambda: functional.gelu(x, approximate="tanh")
    )


def cases() -> Iterator[Case]:
    yield from map(fused, (1, 32))
    yield from map(matmul, (512, 2048))
    for tokens in (512, 2048):
        yield from attention(tokens)
    for rows in (1, 512):
        yield from row_operations(rows)


def milliseconds(call: Callable[[], object]) -> float:
    time.sleep(0.05)  # until the other side's threads have stopped spinning
    times = []
    deadline = time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < deadline:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> None:
    ops.set_threads(torch.get_num_threads())
    print(f"{'ms':32} {'warpfuse':>9} {'PyTorch':>9}  speed-up")
    for case in cases():
        rounds = [(milliseconds(case.ours), milliseconds(case.theirs)) for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"{case.name:32} {ours:9.3f} {theirs:9.3f} {theirs / ours:9.2f}")


if __name__ == "__main__":
    main()
