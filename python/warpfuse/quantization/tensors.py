"""Reading the source's tensors, and narrowing them to 16 bits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warpfuse import _native
from warpfuse.errors import ModelError

Floats = NDArray[np.float32]

_ROWS_PER_READ = 1024


@dataclass(frozen=True)
class HalfType:
    """A 16-bit floating-point type. NumPy has no BF16, so values are held as their bits."""

    stored_name: str  # in a safetensors file
    config_name: str  # in config.json

    def narrow(self, values: Floats) -> NDArray[np.uint16]:
        """Rounds to the nearest value, ties to even."""
        if self == FP16:
            with np.errstate(over="ignore"):
                return values.astype(np.float16).view(np.uint16)
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)

    def widen(self, bits: NDArray[np.uint16]) -> Floats:
        if self == FP16:
            return bits.view(np.float16).astype(np.float32)
        return (bits.astype(np.uint32) << 16).view(np.float32)

    def round(self, values: Floats) -> Floats:
        return self.widen(self.narrow(values))


FP16 = HalfType("F16", "float16")
BF16 = HalfType("BF16", "bfloat16")


def read_stacked(matrices: Sequence[_native.NamedTensor], half: HalfType) -> Floats:
    """[the outputs of all of them, inputs]"""
    return np.concatenate([block for matrix in matrices for block in _blocks(matrix, half)])


def read_narrowed(tensor: _native.NamedTensor, half: HalfType) -> NDArray[np.uint16]:
    return np.concatenate([*map(half.narrow, _blocks(tensor, half))]).reshape(tensor.shape)


def _blocks(tensor: _native.NamedTensor, half: HalfType) -> Iterator[Floats]:
    """Some rows at a time, since an embedding in FP32 can fill gigabytes."""
    rows = math.prod(tensor.shape[:-1])
    for first in range(0, rows, _ROWS_PER_READ):
        block = np.empty((min(_ROWS_PER_READ, rows - first), tensor.shape[-1]), np.float32)
        tensor.read_rows(first, len(block), block)
        extremes = np.array([block.min(), block.max()])
        if not np.isfinite([extremes, half.round(extremes)]).all():
            raise ModelError(
                f"{tensor.name} holds a value that is NaN or too large for {half.config_name}; "
                "download the model again, or save it in bfloat16"
            )
        yield block
