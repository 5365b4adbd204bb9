"""Reading the source's tensors, and narrowing them to 16 bits."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from warpfuse import _native
from warpfuse.errors import ModelError

Floats = NDArray[np.float32]
HalfType = np.dtype[Any]

FP16: HalfType = np.dtype(np.float16)
BF16: HalfType = np.dtype(ml_dtypes.bfloat16)

_ROWS_PER_READ = 1024


def rounded(values: Floats, half: HalfType) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(half).astype(np.float32)


def read_stacked(matrices: Sequence[_native.NamedTensor], half: HalfType) -> Floats:
    """[the outputs of all of them, inputs]"""
    return np.concatenate([block for matrix in matrices for block in _blocks(matrix, half)])


def read_narrowed(tensor: _native.NamedTensor, half: HalfType) -> NDArray[Any]:
    blocks = [block.astype(half) for block in _blocks(tensor, half)]
    return np.concatenate(blocks).reshape(tensor.shape)


def _blocks(tensor: _native.NamedTensor, half: HalfType) -> Iterator[Floats]:
    """Some rows at a time, since an embedding in FP32 can fill gigabytes."""
    rows = math.prod(tensor.shape[:-1])
    for first in range(0, rows, _ROWS_PER_READ):
        block = np.empty((min(_ROWS_PER_READ, rows - first), tensor.shape[-1]), np.float32)
        tensor.read_rows(first, len(block), block)
        extremes = np.array([block.min(), block.max()])
        if not np.isfinite(np.append(extremes, rounded(extremes, half))).all():
            raise ModelError(
                f"{tensor.name} holds a value that is NaN or too large for {half}; "
                "download the model again, or save it in bfloat16"
            )
        yield block
