"""Quantised weights in no kernel's layout, which is the form in which they are saved."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpfuse import _native

WHOLE_ROW_GROUP = 512  # a scale for more columns is repeated

# The kernels keep a group's zero in the lowest byte of its FP32 scale.
_ZERO_BITS = np.uint32(0xFF)


class Codes(NamedTuple):
    format: str
    group_size: int
    codes: NDArray[np.uint8]  # [outputs, inputs]
    scales: NDArray[np.float32]  # [outputs, groups]
    zeros: NDArray[np.uint8]  # [outputs, groups]

    @classmethod
    def read(
        cls, weights: _native.Weights, shape: tuple[int, ...], format: str, group_size: int
    ) -> "Codes":
        codes = np.empty(shape, np.uint8)
        words = np.empty(_scale_shape(shape, group_size), np.uint32)
        weights.read_codes(codes.ctypes.data, words.ctypes.data)
        scales = (words & ~_ZERO_BITS).view(np.float32)
        return cls(format, group_size, codes, scales, (words & _ZERO_BITS).astype(np.uint8))

    def pack(self) -> _native.Weights:
        scale_shape = _scale_shape(self.codes.shape, self.group_size)
        for name, shape, dtype in (
            ("codes", self.codes.shape, "uint8"),
            ("scales", scale_shape, "float32"),
            ("zeros", scale_shape, "uint8"),
        ):
            array = getattr(self, name)
            if (array.shape, array.dtype) != (shape, dtype):
                raise ValueError(f"{name} is {array.dtype} {array.shape}, not {dtype} {shape}")
        codes = np.ascontiguousarray(self.codes)
        words = np.ascontiguousarray(self.scales.view(np.uint32) & ~_ZERO_BITS | self.zeros)
        outputs, inputs = codes.shape
        return _native.Weights.from_codes(
            outputs, inputs, self.format, self.group_size, codes.ctypes.data, words.ctypes.data
        )


def _scale_shape(shape: tuple[int, ...], group_size: int) -> tuple[int, int]:
    outputs, inputs = shape
    return outputs, -(-inputs // group_size)
