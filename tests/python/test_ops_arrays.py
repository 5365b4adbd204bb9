"""How arrays cross into warpfuse.ops: libraries, strides, `out`, refusals, threads and forks."""

import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from arrays import each_dtype, normal
from processes import run_python
from warpfuse import ops

X, W, GAIN, Q = normal(6, 8), normal(5, 8), normal(8), normal(1, 4, 3, 8)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_numpy_arrays_give_numpy_arrays(dtype):
    x, w = X.numpy().astype(dtype), W.numpy().astype(dtype)
    packed = ops.quantize_weights(w)
    y = ops.linear(x, packed)
    assert (type(y), y.dtype, type(packed.dequantize())) == (np.ndarray, dtype, np.ndarray)
    assert np.array_equal(y, ops.linear(torch.from_numpy(x), packed).numpy())


def test_a_read_only_numpy_array_is_read_and_never_written():
    x = np.random.default_rng(0).standard_normal((6, 40), np.float32)
    frozen = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)
    assert np.array_equal(ops.softmax(frozen[::2, 3:]), ops.softmax(x[::2, 3:]))
    with pytest.raises(ValueError, match="out is read-only"):
        ops.softmax(x, out=frozen)


def test_jax_arrays_give_jax_arrays_and_are_never_written():
    # JAX starts threads, which the tests that fork must not inherit.
    source = """
import os; os.environ["JAX_PLATFORMS"] = "cpu"
import jax, numpy as np, pytest
from warpfuse import ops
for dtype, tolerance in (("float32", 1e-6), ("bfloat16", 1e-2)):
    x = jax.numpy.asarray(np.random.default_rng(0).normal(size=(5, 33)), dtype)
    y, other = ops.softmax(x), ops.softmax(-x)
    assert isinstance(y, jax.Array) and y.dtype == dtype
    np.testing.assert_allclose(y.astype("float32"), jax.nn.softmax(x.astype("float32")), tolerance)
    assert isinstance(ops.quantize_weights(x).dequantize(), jax.Array)
    with pytest.raises(ValueError, match="out is read-only"):
        ops.softmax(x, out=y)
print("done")
"""
    assert run_python(source) == "done\n"


def test_a_library_with_only_the_old_dlpack():
    class Old:
        def __dlpack__(self):
            return X.numpy().__dlpack__()

    assert np.array_equal(ops.gelu(Old()), ops.gelu(X).numpy())


def test_ops_and_the_engine_do_not_import_torch():
    source = "import sys, warpfuse.ops; print('torch' in sys.modules)"
    assert run_python(source) == "False\n"


def test_no_array_is_kept():
    x = X.numpy().copy()
    y, packed = ops.gelu(x), ops.quantize_weights(x)
    references = [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert [reference() for reference in references] == [None, None]
    assert packed.shape == (6, 8)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 3:11],
        lambda x: x[:, ::2, :8],
        lambda x: x[:, 2:3, :8],
        lambda x: x[0, 0, :8].expand(2, 3, 8),
    ],
    ids=["columns", "alternate rows", "one of each", "broadcast"],
)
def test_a_view_gives_the_result_of_its_contiguous_copy(view, default_device):
    x, w = view(normal(3, 4, 20)), normal(5, 8)
    assert torch.equal(ops.softmax(x), ops.softmax(x.contiguous()))
    assert torch.equal(ops.linear(x, w), ops.linear(x.contiguous(), w))


@each_dtype
@pytest.mark.parametrize("rows", [6, 100])
def test_out_is_written_and_nothing_around_it(rows, dtype, default_device):
    x, w = normal(rows, 8, dtype=dtype), normal(5, 8, dtype=dtype)
    for call in (
        partial(ops.linear, x, w),
        partial(ops.gelu, x[:, :5]),
        partial(ops.cpu_inference, x, w, x[0]),
    ):
        whole = torch.zeros(rows + 2, 9, dtype=dtype)
        out = whole[1:-1, 2:7]
        assert call(out=out) is out
        assert torch.equal(whole, torch.nn.functional.pad(call(), (2, 2, 1, 1)))


def test_row_operations_work_in_place(default_device):
    original, gain = normal(6, 8), normal(8)
    for call in (ops.softmax, ops.gelu, partial(ops.layer_norm, weight=gain, bias=gain)):
        x = original.clone()
        assert torch.equal(call(x, out=x), call(original))


def test_attention_writes_to_out(default_device):
    q, out = normal(1, 4, 3, 8), torch.empty(1, 3, 4, 8).transpose(1, 2)
    o, lse = ops.attention(q, q, q, return_lse=True, out=out)
    assert o is out
    assert torch.equal(out, ops.attention(q, q, q))
    dq = torch.empty(1, 4, 3, 9)[..., 1:]
    gradients = ops.attention_backward(q, q, q, q, o, lse, out=(dq, None, None))
    assert gradients[0] is dq
    assert torch.equal(dq, ops.attention_backward(q, q, q, q, o, lse)[0])


def test_parameters_are_taken_where_no_gradient_is_lost():
    weight = torch.nn.Parameter(W)
    assert ops.quantize_weights(weight).shape == (5, 8)
    with torch.no_grad():
        assert torch.equal(ops.linear(X, weight), ops.linear(X, W))
    with pytest.raises(ValueError, match="weights requires a gradient"):
        ops.linear(X, weight)


def backward(**changes):
    arguments = dict.fromkeys(["grad", "q", "k", "v", "o"], Q) | {"lse": Q[..., 0]}
    return ops.attention_backward(**arguments | changes)


UNALIGNED = np.zeros(33, np.uint8)[1:].view(np.float32)
REFUSALS = [
    (TypeError, "x must be an array", lambda: ops.gelu([1.0])),
    (TypeError, "x has dtype float64", lambda: ops.gelu(np.zeros(3))),
    (TypeError, "x has dtype int64", lambda: ops.softmax(torch.arange(3))),
    (TypeError, "x has dtype bool", lambda: ops.softmax(X > 0)),
    (TypeError, "weights has dtype float16", lambda: ops.linear(X, W.half())),
    (TypeError, "x has dtype float32", lambda: ops.linear(X, ops.quantize_weights(W, "fp16"))),
    (TypeError, "weight has dtype float16", lambda: ops.rms_norm(X, GAIN.half())),
    (TypeError, "out has dtype float16", lambda: ops.gelu(X, out=X.half())),
    (TypeError, "v has dtype bfloat16", lambda: ops.attention(Q, Q, Q.bfloat16())),
    (TypeError, "lse has dtype float16", lambda: backward(lse=Q[..., 0].half())),
    (TypeError, "out must be a tuple of three", lambda: backward(out=Q)),
    (TypeError, "b must be an array", lambda: ops.matmul(X, ops.quantize_weights(W))),
    (TypeError, "causal must be", lambda: ops.attention(Q, Q, Q, causal="yes")),
    (TypeError, "rows has dtype", lambda: ops.quantize_weights(W).dequantize([0.5])),
    (IndexError, "rows holds 5", lambda: ops.quantize_weights(W).dequantize([0, 5])),
    (IndexError, "rows holds -1", lambda: ops.quantize_weights(W).dequantize([-1])),
    (ValueError, "x is a scalar", lambda: ops.gelu(torch.tensor(1.0))),
    (ValueError, "x has shape .* last axis of 8", lambda: ops.linear(X[:, :7], W)),
    (ValueError, "x has shape .* at most", lambda: ops.gelu(GAIN.expand(2**31, 8))),
    (ValueError, r"a has shape .* b has shape \(5, 8\)", lambda: ops.matmul(X, W)),
    (ValueError, "b has shape .* two axes", lambda: ops.matmul(X, GAIN)),
    (ValueError, "w has shape .* two axes", lambda: ops.quantize_weights(W[:0])),
    (ValueError, "bias has shape", lambda: ops.linear(X, W, GAIN)),
    (ValueError, "norm_weight has shape", lambda: ops.fused_inference(X, W, GAIN[:7])),
    (ValueError, "out has shape", lambda: ops.linear(X, W, out=X)),
    (ValueError, "q has shape .* tokens", lambda: ops.attention(Q[0], Q, Q)),
    (ValueError, "q has shape .* 128", lambda: ops.attention(*[normal(1, 1, 1, 129)] * 3)),
    (ValueError, "k has shape .* divide", lambda: ops.attention(Q, Q[:, :3], Q[:, :3])),
    (ValueError, "k has shape .* head_dim", lambda: ops.attention(Q, Q[..., :4], Q)),
    (ValueError, "k has shape .* some tokens", lambda: ops.attention(Q, Q[:, :, :0], Q[:, :, :0])),
    (ValueError, "v has shape", lambda: ops.attention(Q, Q, Q[:, :, :2])),
    (ValueError, "grad has shape", lambda: backward(grad=Q[:, :2])),
    (ValueError, "lse has shape", lambda: backward(lse=Q)),
    (ValueError, "x has strides .* last must be 1", lambda: ops.softmax(X.T)),
    (ValueError, "x has strides .* evenly", lambda: ops.softmax(Q[:, :, :2])),
    (ValueError, "x has strides .* negative", lambda: ops.softmax(X.numpy()[::-1])),
    (ValueError, "b has strides", lambda: ops.matmul(X[:, :3], X[::2, ::2])),
    (ValueError, "k has strides", lambda: ops.attention(Q, Q.mT.contiguous().mT, Q)),
    (ValueError, "out has strides .* share", lambda: ops.gelu(X, out=torch.empty(8).expand(6, 8))),
    (ValueError, "out may overlap x", lambda: ops.gelu(X[:5], out=X[1:])),
    (ValueError, "out may overlap a", lambda: ops.matmul(X, torch.eye(8), out=X)),
    (ValueError, "out may overlap weight", lambda: ops.rms_norm(X, X[2], out=X)),
    (ValueError, r"out\[1\] may overlap out\[0\]", lambda: backward(out=[Q.clone()] * 3)),
    (ValueError, "out .*read-?only", lambda: ops.gelu(GAIN, out=np.frombuffer(bytes(32), "f4"))),
    (ValueError, "x .*align", lambda: ops.gelu(UNALIGNED)),
    (ValueError, "x cannot be shared", lambda: ops.gelu(np.zeros(3, ">f4"))),
    (ValueError, "x cannot be shared", lambda: ops.gelu(X.to_sparse())),
    (ValueError, "x cannot be shared", lambda: ops.gelu(X.to("meta"))),
    (ValueError, "stream is given", lambda: ops.gelu(X, stream=1)),
    (ValueError, "eps must be", lambda: ops.rms_norm(X, GAIN, -1)),
    (ValueError, "scale must be", lambda: ops.attention(Q, Q, Q, scale=math.nan)),
    (ValueError, "approximate must be", lambda: ops.gelu(X, "erf")),
    (ValueError, "format must be", lambda: ops.quantize_weights(W, "int3")),
    (ValueError, "granularity must be", lambda: ops.quantize_weights(W, "int8", "row")),
    (ValueError, "group_size must be", lambda: ops.quantize_weights(W, "fp8", "group", 32)),
    (ValueError, "needs granularity", lambda: ops.quantize_weights(W, "int4", group_size=32)),
    (ValueError, "x cannot be shared.* sign", lambda: ops.gelu(X[:, :1].cfloat().conj().imag)),
    (ValueError, "row 0 of w holds", lambda: ops.quantize_weights(W / 0)),
    (ValueError, "overflows fp16", lambda: ops.quantize_weights(W * 1e6, "fp16")),
    (ValueError, "threads must be", lambda: ops.set_threads(0)),
    (ValueError, "k must be", lambda: ops.benchmark(1, 1, 0)),
    (ValueError, "device must be", lambda: ops.benchmark(1, 1, 1, "gpu")),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS, ids=[r[1] for r in REFUSALS])
def test_a_wrong_argument_is_named(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_threads_take_turns():
    inputs = [normal(40, 300, seed=seed) for seed in range(64)]
    packed = ops.quantize_weights(normal(500, 300))
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda x: ops.linear(x, packed), inputs))
    assert all(torch.equal(y, ops.linear(x, packed)) for x, y in zip(inputs, results, strict=True))


def test_a_child_that_is_forked_during_a_call_can_call_too():
    source = """
import os, threading, numpy as np
from warpfuse import ops
ops.set_threads(3)
x = np.ones((300, 300), np.float32)
def work():
    while True:
        ops.matmul(x, x)
threading.Thread(target=work, daemon=True).start()
for _ in range(10):
    if (child := os.fork()) == 0:
        os._exit(int((ops.matmul(x, x) != 300).any()))
    print(os.waitpid(child, 0)[1], end="")
"""
    assert run_python(source) == "0" * 10
