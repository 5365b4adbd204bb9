"""Matrices that are packed once, for many products."""

from typing import Any, Literal

import numpy as np

from warpfuse import _native
from warpfuse._arguments import as_choice, as_int
from warpfuse.ops import _libraries
from warpfuse.ops._codes import WHOLE_ROW_GROUP, Codes
from warpfuse.ops._libraries import Array
from warpfuse.ops._operand import NATIVE_DTYPES, Operand
from warpfuse.ops._place import Place, gpu_index

PLAIN_FORMATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_GROUP_SIZES = {"int8": (32, 64, 128), "fp8": (64, 128), "int4": (32, 64, 128)}

Format = Literal["int8", "fp8", "int4", "fp16", "bf16", "fp32"]
Granularity = Literal["tensor", "channel", "group"]


class PackedWeights:
    """What quantize_weights() returns: [outputs, inputs], in the kernels' own layout."""

    def __init__(
        self,
        native: _native.Weights,
        shape: tuple[int, ...],
        format: str,
        group_size: int,
        like: Array,
    ) -> None:
        place = Place("like", like)
        self._native = place.gpu.upload(native) if place.gpu else native
        self._device = place.device
        self._shape = shape
        self._format = format
        self._group_size = group_size
        self._like = _libraries.empty(like, (0,), "float32")  # stands for its library and device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def format(self) -> str:
        return self._format

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return self._device

    @property
    def nbytes(self) -> int:
        """Of memory, with the scales and the padding."""
        return self._native.nbytes

    def to(self, like: Array) -> "PackedWeights":
        """The same weights for the device and the library of the array `like`."""
        return PackedWeights(self._on_host(), self.shape, self.format, self._group_size, like)

    def dequantize(self, rows: Array | None = None) -> Array:
        """The values that it holds, in float32. `rows` picks some, as an embedding does."""
        outputs, inputs = self.shape
        indices = np.arange(outputs) if rows is None else _libraries.to_numpy(rows)
        if indices.size and indices.dtype.kind not in "iu":
            raise TypeError(f"rows has dtype {indices.dtype}, but must hold integers")
        wanted = indices.astype(np.int64, order="C")
        if (outside := wanted[(wanted < 0) | (wanted >= outputs)]).size:
            raise IndexError(f"rows holds {outside[0]}, but the weights have {outputs} rows")
        values = _libraries.empty(self._like, (*wanted.shape, inputs), "float32")
        result = Operand.first("the result", values)
        where = (wanted.ctypes.data, wanted.size, result.address)
        if result.place.gpu:
            result.place.kernels.read_rows(self._native, *where)
        else:
            self._on_host().read_rows(*where)
        return values

    def _on_host(self, place: Place | None = None) -> _native.Weights:
        if isinstance(self._native, _native.Weights):
            return self._native
        # `_like` is NumPy's if the weights came from a library that has no way to make arrays.
        gpu = (place or Place("like", self._like)).gpu
        return (gpu or _native.Gpu(gpu_index(self._device), 0, True)).download(self._native)

    def __repr__(self) -> str:
        return f"PackedWeights(shape={self.shape}, format={self.format!r}, nbytes={self.nbytes})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.format in PLAIN_FORMATS:
            return quantize_weights, (self.dequantize(), self.format)
        return _from_codes, (*codes_of(self), self._like)


def quantize_weights(
    w: Array,
    format: Format = "int8",
    granularity: Granularity = "channel",
    group_size: int = 128,
    *,
    stream: object = None,
) -> PackedWeights:
    """Packs [outputs, inputs] for linear() and fused_inference().

    One scale serves the whole "tensor", a "channel" (a row), or a "group" of `group_size` columns
    in a row. The formats "fp16", "bf16" and "fp32" have none. The codes are chosen on the CPU, so
    they are the same for every device.
    """
    as_choice("format", format, [*_GROUP_SIZES, *PLAIN_FORMATS])
    granularities = _native.Granularity.__members__
    as_choice("granularity", granularity, granularities)
    group_size = as_int("group_size", group_size)
    if group_size != 128 and granularity != "group":
        raise ValueError(f"group_size is {group_size}, which needs granularity='group'")
    values = Operand.first("w", _libraries.detached(w), stream).on_host()

    if format in PLAIN_FORMATS:
        native = _native.Weights.plain(values.matrix(), NATIVE_DTYPES[PLAIN_FORMATS[format]])
        return PackedWeights(native, values.shape, format, 0, w)
    if granularity != "group":
        group_size = WHOLE_ROW_GROUP
    elif group_size not in _GROUP_SIZES[format]:
        raise ValueError(f"group_size must be in {_GROUP_SIZES[format]}, not {group_size}")
    native = _native.Weights.quantized(
        values.matrix(), format, granularities[granularity], group_size
    )
    return PackedWeights(native, values.shape, format, group_size, w)


def codes_of(weights: PackedWeights) -> Codes:
    return Codes.read(weights._on_host(), weights.shape, weights.format, weights._group_size)


def pack_codes(codes: Codes, like: Array) -> PackedWeights:
    return PackedWeights(codes.pack(), codes.codes.shape, codes.format, codes.group_size, like)


def _from_codes(*fields: Any) -> PackedWeights:
    """Pickles name this function."""
    return pack_codes(Codes(*fields[:-1]), like=fields[-1])
