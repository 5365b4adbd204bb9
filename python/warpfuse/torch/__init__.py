"""warpfuse.ops for PyTorch: attention with gradients, and INT8 layers. Only this imports torch."""

from warpfuse.torch._attention import attention
from warpfuse.torch._layers import QuantizedEmbedding, QuantizedLinear
from warpfuse.torch._matrix import QuantizedMatrix
from warpfuse.torch._swap import quantize_model

__all__ = [
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedMatrix",
    "attention",
    "quantize_model",
]
