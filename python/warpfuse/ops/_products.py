"""Products with a matrix. Sums are FP32, and a row's result never depends on the other rows."""

from warpfuse import _native
from warpfuse.ops._libraries import Array
from warpfuse.ops._operand import Operand, vector
from warpfuse.ops._outputs import check_stream, output
from warpfuse.ops._rows import as_epsilon
from warpfuse.ops._weights import PLAIN_FORMATS, PackedWeights


def linear(
    x: Array,
    weights: PackedWeights | Array,
    bias: Array | None = None,
    *,
    out: Array | None = None,
    stream: object = None,
) -> Array:
    """x @ W.T + bias, for W as [outputs, inputs]: from quantize_weights(), or a plain array."""
    check_stream(stream)
    rows = Operand("x", x)
    matrix = _Matrix("weights", weights, rows)
    shift = None if bias is None else vector("bias", bias, matrix.outputs, rows)
    y = matrix.output(out, shift)
    _native.linear(rows.rows(), matrix.native, y.rows(), bias=shift.rows() if shift else None)
    return y.array


def matmul(a: Array, b: Array, *, out: Array | None = None, stream: object = None) -> Array:
    """a @ b, for a as [..., K] and b as [K, N]. Float32 is multiplied with all its bits."""
    check_stream(stream)
    rows = Operand("a", a)
    matrix = _Matrix("b", b, rows, transposed=True)
    y = matrix.output(out)
    _native.linear(rows.rows(), matrix.native, y.rows())
    return y.array


def fused_inference(
    x: Array,
    weights: PackedWeights | Array,
    norm_weight: Array,
    eps: float = 1e-6,
    *,
    out: Array | None = None,
    stream: object = None,
) -> Array:
    """gelu(rms_norm(x, norm_weight, eps) @ W.T) as one stage, with GELU's tanh form."""
    check_stream(stream)
    return _fused(x, weights, norm_weight, eps, out, reference=False)


def cpu_inference(
    x: Array,
    weights: PackedWeights | Array,
    norm_weight: Array,
    eps: float = 1e-6,
    *,
    out: Array | None = None,
    stream: object = None,
) -> Array:
    """What fused_inference() computes, by slow plain loops that sum in double precision."""
    check_stream(stream)
    return _fused(x, weights, norm_weight, eps, out, reference=True)


def _fused(
    x: Array,
    weights: PackedWeights | Array,
    norm_weight: Array,
    eps: float,
    out: Array | None,
    reference: bool,
) -> Array:
    rows = Operand("x", x)
    matrix = _Matrix("weights", weights, rows)
    gain = vector("norm_weight", norm_weight, rows.shape[-1], rows)
    norm = _native.Norm(False, as_epsilon(eps), gain.rows(), None)
    y = matrix.output(out, gain)
    _native.linear(
        rows.rows(), matrix.native, y.rows(), norm=norm, gelu=_native.Gelu.tanh, reference=reference
    )
    return y.array


class _Matrix:
    """Packed or plain weights that `x` can be multiplied by."""

    native: _native.Weights | _native.Rows

    def __init__(
        self, name: str, weights: PackedWeights | Array, x: Operand, transposed: bool = False
    ) -> None:
        self._x = x
        self._plain = None
        if isinstance(weights, PackedWeights) and not transposed:
            self.native = weights._native
            self.outputs, inputs = weights.shape
            if weights.format in PLAIN_FORMATS:
                x.require_dtype(PLAIN_FORMATS[weights.format])
        else:
            self._plain = plain = Operand(name, weights)
            plain.require_dtype(x.dtype)
            self.native = plain.matrix().transposed() if transposed else plain.matrix()
            self.outputs, inputs = plain.shape[::-1] if transposed else plain.shape
        if x.shape[-1] != inputs:
            shape = tuple(weights.shape) if self._plain is None else self._plain.shape
            raise x.wrong_shape(f"a last axis of {inputs}, since {name} has shape {shape}")

    def output(self, out: Array | None, vector: Operand | None = None) -> Operand:
        shape = (*self._x.shape[:-1], self.outputs)
        return output(out, self._x, shape, apart_from=(self._plain, vector))
