"""Times fused_inference() beside its three parts."""

import copy
import itertools
import re
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np

from warpfuse import _native
from warpfuse._arguments import as_count, as_text
from warpfuse.errors import DeviceError
from warpfuse.ops._libraries import Array
from warpfuse.ops._operand import MOST_ROWS, Operand
from warpfuse.ops._products import fused_inference, linear
from warpfuse.ops._rows import gelu, rms_norm
from warpfuse.ops._weights import PackedWeights, quantize_weights

_ROTATED_BYTES = 256 << 20  # of weights, which is more than caches hold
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


def benchmark(m: int, n: int, k: int, device: str = "auto") -> Benchmark:
    """For FP16 rows [m, k] and INT8 weights [n, k], on "cpu", "cuda" or "cuda:N".

    The CPU's times are of calls from Python, and a GPU's of calls in a CUDA graph. Up to 64 copies
    of the weights take turns, so that those of 4 MB or more come from memory.
    """
    m, n, k = as_count("m", m, MOST_ROWS), as_count("n", n, MOST_ROWS), as_count("k", k, MOST_ROWS)
    gpu = _open_gpu(as_text("device", device))
    random = np.random.default_rng(0)
    x = random.standard_normal((m, k), np.float32).astype(np.float16)
    weights = quantize_weights(random.standard_normal((n, k), np.float32) * k**-0.5)
    count = min(-(-_ROTATED_BYTES // weights.nbytes), _MOST_COPIES)
    if gpu:
        copies = [gpu.upload(weights._on_host()) for _ in range(count)]
        seconds = gpu.time_stages(Operand.first("x", x).rows(), copies)
    else:
        seconds = _time_on_cpu(x, weights, count)

    gain_bytes, y_bytes = 2 * k, 2 * m * n
    moved = x.nbytes + weights.nbytes + y_bytes
    operations = 2 * m * n * k
    work = [
        (moved + gain_bytes, operations),
        (2 * x.nbytes + gain_bytes, 0),
        (moved, operations),
        (2 * y_bytes, 0),
    ]
    return Benchmark(
        *(Timing(t, size / t, flops / t) for t, (size, flops) in zip(seconds, work, strict=True))
    )


def _open_gpu(device: str) -> _native.Gpu | None:
    if device == "cpu" or (device == "auto" and not _native.nvidia_gpu_present()):
        return None
    if not (named := re.fullmatch("auto|cuda(?::([0-9]{1,4}))?", device)):
        raise ValueError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}')
    try:
        return _native.Gpu(int(named[1] or 0), 0, True)
    except DeviceError as error:
        if device != "auto":
            raise
        message = f"timing the CPU, since the GPU is unusable: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return None


def _time_on_cpu(x: Array, packed: PackedWeights, count: int) -> list[float]:
    weights = itertools.cycle([copy.deepcopy(packed) for _ in range(count)])
    gain = np.ones(x.shape[1], np.float16)
    normed = rms_norm(x, gain)
    product = linear(normed, packed)
    y = gelu(product)
    return [
        _median_seconds(lambda: fused_inference(x, next(weights), gain, out=y)),
        _median_seconds(lambda: rms_norm(x, gain, out=normed)),
        _median_seconds(lambda: linear(normed, next(weights), out=product)),
        _median_seconds(lambda: gelu(product, out=y)),
    ]


def _median_seconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < deadline or len(times) < _FEWEST_RUNS:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
