"""Flash attention and its backward pass, over [batch, heads, tokens, head_dim]."""

from collections.abc import Sequence

from warpfuse import _native
from warpfuse._arguments import FLOAT32_MAX, as_bool, as_float, wrong_type
from warpfuse.ops._libraries import Array
from warpfuse.ops._operand import Operand
from warpfuse.ops._outputs import new_output, output

_MOST_HEAD_DIM = 128


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    stream: object = None,
) -> Array:
    """softmax(q @ k.T * scale) @ v, without ever storing the scores.

    k and v may have other tokens than q, and fewer heads, each serving consecutive heads of q.
    `scale` is 1 / sqrt(head_dim) unless given. A causal mask is aligned to the last key, and a
    query that sees none gives zeros. With `return_lse` the result is `(o, lse)`, where lse is each
    query's log-sum-exp in float32.
    """
    inputs = _Inputs(q, k, v, causal, scale, stream)
    return_lse = as_bool("return_lse", return_lse)
    o = output(out, inputs.q, inputs.q.shape, apart_from=(inputs.k, inputs.v))
    lse = new_output(inputs.q, inputs.q.shape[:3], "float32")
    if o.size:
        inputs.place.kernels.attention(inputs.call(o, lse))
    return (o.array, lse.array) if return_lse else o.array


def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    o: Array,
    lse: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Sequence[Array | None] | None = None,
    stream: object = None,
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v, from that of the `o` which attention() returned with `lse`.

    `causal` and `scale` must be those of that call. The bits are the same in every run.
    """
    inputs = _Inputs(q, k, v, causal, scale, stream)
    place = inputs.place
    gradient, result = Operand("grad", grad, place), Operand("o", o, place)
    log_sums = Operand("lse", lse, place)
    for operand in (gradient, result):
        operand.require_dtype(inputs.q.dtype)
        operand.require_shape(inputs.q.shape, "that of q")
    log_sums.require_dtype("float32")
    log_sums.require_shape(inputs.q.shape[:3], "one for each query")
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 3):
        wrong_type("out", "a tuple of three arrays, for the gradients of q, k and v", out)

    given = [inputs.q, inputs.k, inputs.v, gradient, result, log_sums]
    targets: list[Operand] = []
    for index, (like, target) in enumerate(zip(given, out or [None] * 3, strict=False)):
        others = given + targets
        targets.append(output(target, like, like.shape, apart_from=others, name=f"out[{index}]"))
    dq, dk, dv = targets
    scratch = [new_output(inputs.q, log_sums.shape, "float32")] if place.gpu else []
    if dk.size:
        arrays = (each.heads() for each in (gradient, dq, dk, dv, *scratch))
        place.kernels.attention_backward(inputs.call(result, log_sums), *arrays)
    return dq.array, dk.array, dv.array


class _Inputs:
    """What both passes take."""

    def __init__(
        self, q: Array, k: Array, v: Array, causal: bool, scale: float | None, stream: object
    ) -> None:
        self.q = Operand.first("q", q, stream)
        self.place = self.q.place
        self.k, self.v = Operand("k", k, self.place), Operand("v", v, self.place)
        for operand in (self.q, self.k, self.v):
            operand.require_dtype(self.q.dtype)
            if len(operand.shape) != 4 or operand.shape[1] == 0:
                raise operand.wrong_shape("[batch, heads, tokens, head_dim], with some heads")
        batch, heads, _, size = self.q.shape
        _, kv_heads, keys, _ = self.k.shape
        if not 1 <= size <= _MOST_HEAD_DIM:
            raise self.q.wrong_shape(f"a head_dim from 1 to {_MOST_HEAD_DIM}")
        self.k.require_shape((batch, kv_heads, keys, size), "with the batch and head_dim of q")
        if heads % kv_heads != 0 or keys == 0:
            raise self.k.wrong_shape(f"some tokens, and heads that divide the {heads} of q")
        self.v.require_shape(self.k.shape, "that of k")

        self._causal = as_bool("causal", causal)
        self._scale = size**-0.5 if scale is None else as_float("scale", scale)
        if not abs(self._scale) <= FLOAT32_MAX:
            raise ValueError(f"scale must be finite, not {scale}")

    def call(self, o: Operand, lse: Operand) -> _native.AttentionCall:
        q, k, v = self.q.heads(), self.k.heads(), self.v.heads()
        return _native.AttentionCall(q, k, v, o.heads(), lse.heads(), self._scale, self._causal)
