"""Operations on each row, which is the last axis. Their `out` may be `x` itself."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from warpfuse import _native
from warpfuse._arguments import FLOAT32_MAX, as_choice, as_float
from warpfuse.ops._libraries import Array
from warpfuse.ops._operand import Operand, vector
from warpfuse.ops._outputs import output

_GELU_FORMS = _native.Gelu.__members__


def softmax(x: Array, *, out: Array | None = None, stream: object = None) -> Array:
    """Reads each row twice: its peak and its total are found together."""
    rows = Operand.first("x", x, stream)
    return _run(rows.place.kernels.softmax, rows, out)


def gelu(
    x: Array,
    approximate: Literal["tanh", "none"] = "tanh",
    *,
    out: Array | None = None,
    stream: object = None,
) -> Array:
    """`approximate` is as in PyTorch, but its default is "tanh"."""
    form = _GELU_FORMS[as_choice("approximate", approximate, _GELU_FORMS)]
    rows = Operand.first("x", x, stream)
    return _run(partial(rows.place.kernels.gelu, form), rows, out)


def rms_norm(
    x: Array, weight: Array, eps: float = 1e-6, *, out: Array | None = None, stream: object = None
) -> Array:
    """x / sqrt(mean(x²) + eps) * weight"""
    rows = Operand.first("x", x, stream)
    gain = vector("weight", weight, rows.shape[-1], rows)
    norm = _native.Norm(False, as_epsilon(eps), gain.rows(), None)
    return _run(partial(rows.place.kernels.normalize, norm), rows, out, gain)


def layer_norm(
    x: Array,
    weight: Array,
    bias: Array | None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
    stream: object = None,
) -> Array:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias"""
    rows = Operand.first("x", x, stream)
    gain = vector("weight", weight, rows.shape[-1], rows)
    shift = None if bias is None else vector("bias", bias, rows.shape[-1], rows)
    norm = _native.Norm(True, as_epsilon(eps), gain.rows(), shift.rows() if shift else None)
    return _run(partial(rows.place.kernels.normalize, norm), rows, out, gain, shift)


def as_epsilon(eps: float) -> float:
    eps = as_float("eps", eps)
    if not 0 <= eps <= FLOAT32_MAX:
        raise ValueError(f"eps must be finite and not negative, not {eps}")
    return eps


def _run(
    kernel: Callable[[_native.Rows, _native.Rows], None],
    x: Operand,
    out: Array | None,
    *vectors: Operand | None,
) -> Array:
    y = output(out, x, x.shape, apart_from=vectors, in_place=True)
    if y.size:
        kernel(x.rows(), y.rows())
    return y.array
