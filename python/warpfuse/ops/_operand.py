"""A caller's array, checked and described for the kernels. They trust what passes here."""

import copy
import math
from collections.abc import Sequence

import numpy as np

from warpfuse import _native
from warpfuse.ops import _libraries
from warpfuse.ops._libraries import Array
from warpfuse.ops._place import Place, device_named, device_of

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
NATIVE_DTYPES = _native.DType.__members__
MOST_ROWS = 2**30  # and elements along an axis; the kernels count them in 32 bits

_COPY = "pass a contiguous copy"


class Operand:
    """Keeps the memory alive, so it must outlast the native call."""

    def __init__(self, name: str, array: Array, place: Place) -> None:
        self.name = name
        self.place = place
        self.array = array
        self._memory, view = _exported(name, array, place)
        self.address = view.address
        self.dtype = view.dtype
        self.shape = tuple(view.shape)
        self._strides = tuple(view.strides)
        self.size = math.prod(self.shape)
        self.writable = view.writable and not _libraries.is_immutable(array)
        # The stride of an axis that is never stepped along means nothing.
        self.steps = {
            axis: stride
            for axis, stride in enumerate(self._strides)
            if self.shape[axis] > 1 and self.size > 0
        }

        self.require_dtype(*ELEMENT_BYTES)
        if not self.shape:
            raise ValueError(f"{name} is a scalar; it needs at least one axis")
        if max(self.shape[-1], math.prod(self.shape[:-1])) > MOST_ROWS:
            raise self.wrong_shape(f"at most {MOST_ROWS} rows of at most as many elements")
        if self.address % ELEMENT_BYTES[self.dtype] != 0:
            raise ValueError(f"{name} is not aligned to the size of its elements; {_COPY}")
        if any(stride < 0 for stride in self.steps.values()):
            raise self.wrong_strides("none may be negative")

    @classmethod
    def first(cls, name: str, array: Array, stream: object = None) -> "Operand":
        """The one that says where a call runs."""
        return cls(name, array, Place(name, array, stream))

    def require_dtype(self, *dtypes: str) -> None:
        if self.dtype not in dtypes:
            wanted = " or ".join(dict.fromkeys(dtypes))
            raise TypeError(f"{self.name} has dtype {self.dtype}, but must have {wanted}")

    def require_shape(self, shape: Sequence[int], reason: str) -> None:
        if self.shape != tuple(shape):
            raise self.wrong_shape(f"{tuple(shape)}, {reason}")

    def wrong_shape(self, wanted: str) -> ValueError:
        return ValueError(f"{self.name} has shape {self.shape}, but must have {wanted}")

    def wrong_strides(self, rule: str) -> ValueError:
        return ValueError(f"{self.name} has strides {self._strides}, but {rule}; {_COPY}")

    def rows(self) -> _native.Rows:
        """As [all other axes, the last]."""
        self._require_adjacent_elements()
        axes = [axis for axis in self.steps if axis < len(self.shape) - 1]
        stride = self.steps[axes[-1]] if axes else 0
        if any(self.steps[axis] != stride * math.prod(self.shape[axis + 1 : -1]) for axis in axes):
            raise self.wrong_strides("its rows must be evenly spaced")
        shape = (math.prod(self.shape[:-1]), self.shape[-1])
        return _native.Rows(NATIVE_DTYPES[self.dtype], self.address, shape, (stride, 1))

    def matrix(self) -> _native.Rows:
        """Two axes, by rows or by columns."""
        if len(self.shape) != 2 or self.size == 0:
            raise self.wrong_shape("two axes, neither of them empty")
        strides = (self.steps.get(0, 1), self.steps.get(1, 1))
        if 1 not in strides:
            raise self.wrong_strides("one of them must be 1")
        return _native.Rows(NATIVE_DTYPES[self.dtype], self.address, self.shape, strides)

    def heads(self) -> _native.Heads:
        """[batch, heads, tokens, head_dim], or without the last for one number a token."""
        if len(self.shape) == 4:
            self._require_adjacent_elements()
        strides = [self.steps.get(axis, 0) for axis in range(3)]
        return _native.Heads(NATIVE_DTYPES[self.dtype], self.address, (*self.shape, 1)[:4], strides)

    def extent(self) -> range:
        """The addresses from its first byte to its last."""
        last = sum(stride * (self.shape[axis] - 1) for axis, stride in self.steps.items())
        length = (last + 1) * ELEMENT_BYTES[self.dtype] if self.size else 0
        return range(self.address, self.address + length)

    def on_host(self) -> "Operand":
        """Itself, or else a copy of its extent."""
        if self.place.gpu is None:
            return self
        twin = copy.copy(self)
        twin._memory = memory = np.empty(len(self.extent()), np.uint8)
        twin.address = memory.ctypes.data
        self.place.gpu.copy(twin.address, self.address, memory.size)
        return twin

    def take_back(self, twin: "Operand") -> None:
        """What was written to the result of on_host()."""
        if self.place.gpu is not None:
            self.place.gpu.copy(self.address, twin.address, len(self.extent()))

    def _require_adjacent_elements(self) -> None:
        if self.steps.get(len(self.shape) - 1, 1) != 1:
            raise self.wrong_strides("the last must be 1")


def vector(name: str, array: Array, size: int, x: Operand) -> Operand:
    """A bias or a norm's weight, in x's type or in FP32."""
    operand = Operand(name, array, x.place)
    operand.require_dtype(x.dtype, "float32")
    operand.require_shape((size,), "one for each column")
    return operand


def _exported(name: str, array: Array, place: Place) -> tuple[object, _native.ArrayView]:
    place.require(name, device_of(name, array))
    if _libraries.needs_gradient(array):
        raise ValueError(
            f"{name} requires a gradient, which warpfuse.ops does not record; "
            "use warpfuse.torch, torch.no_grad() or .detach()"
        )
    try:
        capsule = _libraries.export(_libraries.detached(array), place.stream)
        view = _native.ArrayView(capsule)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ValueError(f"{name} cannot be shared by DLPack: {error}") from None
    place.require(name, device_named(name, view.device_type, view.device_index))
    if view.address == 0 and all(view.shape):
        raise ValueError(f"{name} holds no data of its own; pass a plain array")
    return capsule, view
