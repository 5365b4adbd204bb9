"""Times fused_inference() beside its three parts."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np

from warpfuse._arguments import as_count
from warpfuse.ops._operand import MOST_ROWS
from warpfuse.ops._products import fused_inference, linear
from warpfuse.ops._rows import gelu, rms_norm
from warpfuse.ops._weights import quantize_weights

_ROTATED_BYTES = 256 << 20  # of weights, which is more than a CPU's caches hold
_MOST_COPIES = 64
_FEWEST_RUNS = 5
_SECONDS = 0.2  # for each timing


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median of a call
    bytes_per_second: float  # of its arguments and its result, each counted once
    flops_per_second: float  # counting the matrix product alone


@dataclass(frozen=True)
class Benchmark:
    fused: Timing
    rms_norm: Timing
    linear: Timing
    gelu: Timing

    @property
    def speedup(self) -> float:
        """Of the fused call over the three in turn."""
        return (
            self.rms_norm.seconds + self.linear.seconds + self.gelu.seconds
        ) / self.fused.seconds

    def __str__(self) -> str:
        timings = {field.name: getattr(self, field.name) for field in fields(self)}
        return "\n".join(
            f"{name:8} {each.seconds * 1e6:10.1f} µs {each.bytes_per_second / 1e9:8.1f} GB/s"
            f" {each.flops_per_second / 1e9:8.1f} GFLOP/s"
            for name, each in timings.items()
        )


def benchmark(m: int, n: int, k: int) -> Benchmark:
    """For FP16 rows [m, k] and INT8 weights [n, k], as called from Python.

    Up to 64 copies of the weights take turns, so that those of 4 MB or more come from memory.
    """
    m, n, k = as_count("m", m, MOST_ROWS), as_count("n", n, MOST_ROWS), as_count("k", k, MOST_ROWS)
    random = np.random.default_rng(0)
    x = random.standard_normal((m, k), np.float32).astype(np.float16)
    w = random.standard_normal((n, k), np.float32) * k**-0.5
    gain = np.ones(k, np.float16)
    copies = [quantize_weights(w)]
    count = min(-(-_ROTATED_BYTES // copies[0].nbytes), _MOST_COPIES)
    copies += [quantize_weights(w) for _ in range(count - 1)]
    weights = itertools.cycle(copies)

    normed = rms_norm(x, gain)
    product = linear(normed, copies[0])
    y = gelu(product)
    moved = x.nbytes + copies[0].nbytes + y.nbytes
    operations = 2 * m * n * k
    return Benchmark(
        fused=_time(
            lambda: fused_inference(x, next(weights), gain, out=y), moved + gain.nbytes, operations
        ),
        rms_norm=_time(lambda: rms_norm(x, gain, out=normed), 2 * x.nbytes + gain.nbytes),
        linear=_time(lambda: linear(normed, next(weights), out=product), moved, operations),
        gelu=_time(lambda: gelu(product, out=y), 2 * y.nbytes),
    )


def _time(call: Callable[[], object], moved_bytes: int, operations: int = 0) -> Timing:
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < deadline or len(times) < _FEWEST_RUNS:
        call()
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times)
    return Timing(seconds, moved_bytes / seconds, operations / seconds)
