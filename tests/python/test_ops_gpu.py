"""What only a GPU has: streams, graphs, launches, and moves between devices."""

import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from arrays import each_dtype, normal
from processes import run_python
from warpfuse import DeviceError, ops

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 50_000_000  # far longer than a call takes on the host


def on_gpu(*shape, **options):
    return normal(*shape, **options).cuda()


def every_kernel(dtype):
    """Calls that take `x`, of 100 by 72."""
    w, gain = on_gpu(90, 72, dtype=dtype) / 8, on_gpu(72)
    packed = ops.quantize_weights(w)

    def attend(x, size, **options):
        q = x.view(1, -1, 50, size)
        o, lse = ops.attention(q, q, q, causal=True, return_lse=True, **options)
        return ops.attention_backward(q, q, q, q, o, lse, causal=True, **options)[1]

    return [
        ops.softmax,
        ops.gelu,
        partial(ops.rms_norm, weight=gain),
        partial(ops.layer_norm, weight=gain, bias=gain),
        partial(ops.linear, weights=packed),
        partial(ops.matmul, b=w.T),
        partial(ops.fused_inference, weights=packed, norm_weight=gain),
        partial(attend, size=72),
        partial(attend, size=9),
    ]


@each_dtype
def test_a_graph_replays_each_operation_on_new_values(dtype):
    for call in every_kernel(dtype):
        x = on_gpu(100, 72, dtype=dtype)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = call(x)
        for seed in (1, 2):
            x.copy_(on_gpu(100, 72, seed=seed))
            graph.replay()
            assert torch.equal(y, call(x))


def test_the_first_call_of_a_process_can_be_captured():
    source = """
import torch
from warpfuse import ops
x = torch.ones(70, 70, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y = ops.matmul(x, x) + ops.matmul(x.half(), x.half())
graph.replay()
print(y.unique().tolist())
"""
    assert run_python(source) == "[140.0]\n"


def test_what_needs_the_host_refuses_to_be_captured():
    w = on_gpu(5, 8)
    packed = ops.quantize_weights(w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in (partial(ops.quantize_weights, w), packed.dequantize):
            with pytest.raises(DeviceError, match="cannot capture"):
                call()
        del packed, call
        y = ops.gelu(w)
    graph.replay()
    assert torch.equal(y, ops.gelu(w))


@pytest.mark.parametrize("named", [False, True], ids=["current", "named"])
def test_work_waits_its_turn_in_the_stream(named):
    stream, values = torch.cuda.Stream(), on_gpu(100, 72, dtype=torch.float16)
    for call in every_kernel(torch.float16):
        expected, x = call(values), torch.zeros_like(values)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            x.copy_(values)
        with torch.cuda.stream(None if named else stream):
            y = call(x, stream=stream if named else None)
        stream.synchronize()
        assert torch.equal(y, expected)


def test_a_named_stream_waits_for_the_arrays_of_the_current_one():
    stream, x = torch.cuda.Stream(), torch.zeros(4, device="cuda")
    torch.cuda._sleep(BUSY_CYCLES)
    x += 100
    y = ops.gelu(x, stream=stream.cuda_stream)
    stream.synchronize()
    assert y.tolist() == [100] * 4


@each_dtype
@pytest.mark.parametrize(("m", "n", "k"), [(1, 300, 515), (1000, 300, 515), (1000, 320, 512)])
def test_the_fused_stage_is_one_launch(m, n, k, dtype):
    x, packed = on_gpu(m, k, dtype=dtype), ops.quantize_weights(on_gpu(n, k))
    gain = on_gpu(k)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops.fused_inference(x, packed, gain)
        torch.cuda.synchronize()
    assert [event.device_type.name for event in profile.events()].count("CUDA") == 1


@pytest.mark.parametrize("format", ["bf16", "int8", "fp8", "int4"])
def test_weights_are_the_same_on_both_devices_and_move_between_them(format):
    w = normal(35, 601)
    on_cpu, packed = (ops.quantize_weights(each, format, "group") for each in (w, w.cuda()))
    for twin in (packed, on_cpu.to(w.cuda()), pickle.loads(pickle.dumps(packed))):
        assert twin.device == "cuda:0"
        assert torch.equal(twin.dequantize().cpu(), on_cpu.dequantize())
    assert torch.equal(packed.to(w).dequantize(), on_cpu.dequantize())


def test_weights_from_a_library_with_nothing_but_dlpack_come_back():
    w = on_gpu(35, 601)
    bare = SimpleNamespace(__dlpack__=w.__dlpack__, __dlpack_device__=w.__dlpack_device__)
    packed, expected = ops.quantize_weights(bare), ops.quantize_weights(w).dequantize()
    assert packed.device == "cuda:0"
    assert packed.dequantize().tolist() == expected.tolist()
    assert torch.equal(packed.to(w).dequantize(), expected)


def test_a_large_matrix_is_dequantised_in_parts():
    x, bias, packed = on_gpu(20, 4099), on_gpu(9001), ops.quantize_weights(on_gpu(9001, 4099))
    assert torch.equal(ops.linear(x, packed, bias), ops.linear(x, packed.dequantize(), bias))


def test_arguments_on_two_devices_are_named():
    x = normal(6, 8)
    with pytest.raises(DeviceError, match="weights is on the device cuda:0, but x is on cpu"):
        ops.linear(x, x.cuda())
    with pytest.raises(DeviceError, match="weights is on the device cpu, but x is on cuda:0"):
        ops.linear(x.cuda(), ops.quantize_weights(x))
    with pytest.raises(DeviceError, match="out is on the device cpu"):
        ops.gelu(x.cuda(), out=x)
    with pytest.raises(TypeError, match="stream must be"):
        ops.gelu(x.cuda(), stream="default")


def test_cupy_arrays_run_in_its_current_stream():
    cupy = pytest.importorskip("cupy")
    x = on_gpu(5, 33, dtype=torch.float16)
    expected = ops.linear(x, ops.quantize_weights(x))
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.from_dlpack(x).copy()
        packed = ops.quantize_weights(array)
        stream.begin_capture()
        y = ops.linear(array, packed)
        stream.end_capture().launch()
        assert isinstance(y, cupy.ndarray)
        assert y.tolist() == expected.tolist()
        assert isinstance(packed.dequantize(cupy.arange(2)), cupy.ndarray)
    y = ops.linear(array, packed, stream=stream)
    stream.synchronize()
    assert y.tolist() == expected.tolist()


def test_jax_arrays_are_ready_on_return():
    pytest.importorskip("jax_plugins")
    source = """
import os; os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax, numpy as np
from warpfuse import ops
x = jax.numpy.asarray(np.random.default_rng(0).normal(size=(500, 3300)), "float32")
y, other = ops.softmax(x * 2), ops.softmax(-x)
np.testing.assert_allclose(y, jax.nn.softmax(x * 2), 1e-5)
print(y.device.platform)
"""
    assert run_python(source) == "gpu\n"
