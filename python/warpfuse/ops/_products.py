"""Products with a matrix. Sums are FP32, and no row's values reach another's result."""

from warpfuse import _native
from warpfuse.ops._libraries import Array
from warpfuse.ops._operand import Operand, vector
from warpfuse.ops._outputs import output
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
    rows = Operand.first("x", x, stream)
    matrix = _Matrix("weights", weights, rows)
    shift = None if bias is None else vector("bias", bias, matrix.outputs, rows)
    y = matrix.output(out, shift)
    call = _native.LinearCall(rows.rows(), y.rows(), bias=shift.rows() if shift else None)
    rows.place.kernels.linear(call, matrix.native)
    return y.array


def matmul(a: Array, b: Array, *, out: Array | None = None, stream: object = None) -> Array:
    """a @ b, for a as [..., K] and b as [K, N]. Float32 is multiplied with all its bits."""
    rows = Operand.first("a", a, stream)
    matrix = _Matrix("b", b, rows, transposed=True)
    y = matrix.output(out)
    rows.place.kernels.linear(_native.LinearCall(rows.rows(), y.rows()), matrix.native)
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
    rows, matrix, gain, y = _fused_operands(x, weights, norm_weight, out, stream)
    rows.place.kernels.linear(_fused_call(rows, gain, eps, y), matrix.native)
    return y.array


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
    rows, matrix, gain, y = _fused_operands(x, weights, norm_weight, out, stream)
    host_rows, host_gain, host_y = rows.on_host(), gain.on_host(), y.on_host()
    _native.linear(_fused_call(host_rows, host_gain, eps, host_y), matrix.on_host(), reference=True)
    y.take_back(host_y)
    return y.array


def _fused_operands(
    x: Array, weights: PackedWeights | Array, norm_weight: Array, out: Array | None, stream: object
) -> tuple[Operand, "_Matrix", Operand, Operand]:
    rows = Operand.first("x", x, stream)
    matrix = _Matrix("weights", weights, rows)
    gain = vector("norm_weight", norm_weight, rows.shape[-1], rows)
    return rows, matrix, gain, matrix.output(out, gain)


def _fused_call(x: Operand, gain: Operand, eps: float, y: Operand) -> _native.LinearCall:
    norm = _native.Norm(False, as_epsilon(eps), gain.rows(), None)
    return _native.LinearCall(x.rows(), y.rows(), norm=norm, gelu=_native.Gelu.tanh)


class _Matrix:
    """Packed or plain weights that `x` can be multiplied by."""

    native: _native.Weights | _native.GpuWeights | _native.Rows

    def __init__(
        self, name: str, weights: PackedWeights | Array, x: Operand, transposed: bool = False
    ) -> None:
        self._x = x
        self._weights = weights
        self._plain = None
        if isinstance(weights, PackedWeights) and not transposed:
            x.place.require(name, weights.device)
            self.native = weights._native
            self.outputs, inputs = weights.shape
            if weights.format in PLAIN_FORMATS:
                x.require_dtype(PLAIN_FORMATS[weights.format])
        else:
            self._plain = plain = Operand(name, weights, x.place)
            plain.require_dtype(x.dtype)
            self.native = plain.matrix().transposed() if transposed else plain.matrix()
            self.outputs, inputs = plain.shape[::-1] if transposed else plain.shape
        if x.shape[-1] != inputs:
            shape = tuple(weights.shape) if self._plain is None else self._plain.shape
            raise x.wrong_shape(f"a last axis of {inputs}, since {name} has shape {shape}")

    def on_host(self) -> _native.Weights | _native.Rows:
        """Valid while this object lives."""
        if self._plain is None:
            return self._weights._on_host(self._x.place)
        self._plain = self._plain.on_host()
        return self._plain.matrix()

    def output(self, out: Array | None, vector: Operand | None = None) -> Operand:
        shape = (*self._x.shape[:-1], self.outputs)
        return output(out, self._x, shape, apart_from=(self._plain, vector))
