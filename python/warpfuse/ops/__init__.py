"""The engine's kernels on their own, over NumPy, PyTorch, CuPy or JAX arrays on the CPU or a GPU.

Arrays are passed by DLPack, without a copy. A result is an array of the first argument's library,
device and type, or is written to `out`. `stream` is a GPU's: by default the current one of PyTorch
or CuPy. A call with any other library's arrays returns when its work is done.
"""

from warpfuse.ops._attention import attention, attention_backward
from warpfuse.ops._benchmark import Benchmark, Timing, benchmark
from warpfuse.ops._products import cpu_inference, fused_inference, linear, matmul
from warpfuse.ops._rows import gelu, layer_norm, rms_norm, softmax
from warpfuse.ops._threads import set_threads
from warpfuse.ops._weights import PackedWeights, quantize_weights

__all__ = [
    "Benchmark",
    "PackedWeights",
    "Timing",
    "attention",
    "attention_backward",
    "benchmark",
    "cpu_inference",
    "fused_inference",
    "gelu",
    "layer_norm",
    "linear",
    "matmul",
    "quantize_weights",
    "rms_norm",
    "set_threads",
    "softmax",
]
