"""The row operations and the products of warpfuse.ops, against PyTorch in float64."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn import functional

from arrays import assert_rounded, each_dtype, normal, operand_slack
from warpfuse import DeviceError, _native, ops

pytestmark = pytest.mark.usefixtures("default_device")

ROW_SHAPES = [(1,), (3, 17), (2, 5, 129), (70, 1000), (1, 50257), (0, 8), (4, 0)]
# Rows, outputs and inputs, on either side of a tile, a panel, a span and a pass.
PRODUCTS = [(1, 1, 1), (1, 33, 127), (5, 31, 130), (13, 300, 515), (270, 65, 64), (0, 3, 4)]
MANY_ROWS = [(600, 35, 9), (8200, 64, 64)]
WIDE = (33, 40, 4700)  # more inputs than a GPU has in flight
QUANTIZED = [
    (format, granularity)
    for format in ("int8", "fp8", "int4")
    for granularity in ("tensor", "channel", "group")
]
PLAIN = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def slack_of_sums(inputs):
    """The roundings of an FP32 sum add up like a random walk."""
    return 2e-6 * math.sqrt(max(inputs / 1024, 1))


def slack_with_codes(dtype, inputs):
    """On the CPU, 16-bit inputs meet integer codes as 16-bit integers."""
    return operand_slack(dtype, slack_of_sums(inputs) if dtype == torch.float32 else 2**-13)


@each_dtype
@pytest.mark.parametrize("shape", ROW_SHAPES, ids=str)
def test_row_operations(shape, dtype):
    x = 3 * normal(*shape, dtype=dtype) + 1
    weight, bias = (normal(shape[-1], dtype=dtype, seed=seed) for seed in (1, 2))
    wide, size = x.double(), shape[-1:]
    assert_rounded(ops.softmax(x), wide.softmax(-1), dtype)
    assert_rounded(ops.gelu(x), functional.gelu(wide, approximate="tanh"), dtype)
    assert_rounded(ops.gelu(x, "none"), functional.gelu(wide), dtype)
    exact = functional.rms_norm(wide, size, weight.double(), 0.5)
    assert_rounded(ops.rms_norm(x, weight, 0.5), exact, dtype)
    exact = functional.layer_norm(wide, size, weight.double(), bias.double())
    assert_rounded(ops.layer_norm(x, weight, bias.float()), exact, dtype)
    exact = functional.layer_norm(wide, size, weight.double())
    assert_rounded(ops.layer_norm(x, weight, None), exact, dtype)


def test_softmax_takes_masks_and_huge_scores_and_passes_nans_on():
    x = normal(7, 300)
    x[0, :200] = -math.inf
    x[1] = torch.arange(300) * 1e4
    x[2] = torch.finfo().min
    x[3] = -math.inf
    x[4, 299] = math.nan
    x[5, 0] = math.inf
    x[6, 1:] = -math.inf
    torch.testing.assert_close(ops.softmax(x), x.softmax(-1), equal_nan=True, atol=1e-8, rtol=2e-6)


@pytest.mark.parametrize("form", ["tanh", "none"])
def test_gelu_at_the_ends_of_the_range(form):
    x = torch.tensor([-3e38, -1e20, -50, 0, 50, 1e20, 3e38, math.nan])
    torch.testing.assert_close(ops.gelu(x, form), x.relu(), equal_nan=True, atol=0, rtol=0)


def test_layer_norm_keeps_a_small_spread_around_a_large_mean():
    x = normal(4, 1000) + 1000
    exact = functional.layer_norm(x.double(), (1000,))
    assert_rounded(ops.layer_norm(x, torch.ones(1000), None), exact, torch.float32, slack=1e-4)


@each_dtype
@pytest.mark.parametrize(("m", "n", "k"), [*PRODUCTS, *MANY_ROWS, WIDE])
def test_products_with_plain_weights(m, n, k, dtype):
    x, w, bias = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype), normal(n, dtype=dtype)
    exact = x.double() @ w.double().T
    by_columns = w.T.contiguous()
    for weights in (w, by_columns.T, ops.quantize_weights(w, PLAIN[dtype])):
        assert_rounded(ops.linear(x, weights, bias), exact + bias.double(), dtype, slack_of_sums(k))
    for b in (by_columns, w.T):
        assert_rounded(ops.matmul(x, b), exact, dtype, slack_of_sums(k))


@each_dtype
def test_the_fused_stage_with_plain_weights_and_extreme_rows(dtype):
    x, w, gain = normal(3, 200, dtype=dtype), normal(70, 200, dtype=dtype) / 14, 4 * normal(200)
    x[0] *= 10_000
    x[1] /= 10_000
    normed = functional.rms_norm(x.double(), (200,), gain.double(), 0)
    exact = functional.gelu(normed @ w.double().T, approximate="tanh")
    for call in (ops.fused_inference, ops.cpu_inference):
        assert_rounded(call(x, w, gain, 0), exact, dtype, operand_slack(dtype, 2e-6))


@each_dtype
@pytest.mark.parametrize("format", ["plain", "int8", "fp8", "int4"])
def test_the_fused_stage_on_many_rows_of_whole_blocks(format, dtype, device):
    sizes = [(50, 64, 576), (70, 64, 64), (130, 128, 256), (300, 320, 448)]
    if device == "cuda":
        sizes.append((2100, 2112, 192))  # with more tiles than a GPU has multiprocessors
    for m, n, k in sizes:
        x, w = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype) / math.sqrt(k)
        x[0] *= 10_000
        x[-1] /= 10_000
        weights = w if format == "plain" else ops.quantize_weights(w, format)
        w = w if format == "plain" else weights.dequantize()
        for gain in (normal(k, dtype=dtype), normal(k)):
            normed = functional.rms_norm(x.double(), (k,), gain.double(), 0)
            exact = functional.gelu(normed @ w.double().T, approximate="tanh")
            whole = ops.fused_inference(x, weights, gain, 0)
            assert_rounded(whole, exact, dtype, slack_with_codes(dtype, k))
            assert torch.equal(ops.fused_inference(x[:65], weights, gain, 0), whole[:65])


def test_matmul_gives_a_row_the_same_bits_at_any_size():
    a, b = normal(2100, 70), normal(70, 2100)
    whole = ops.matmul(a, b)
    assert_rounded(whole, a.double() @ b.double(), torch.float32)
    for size in (1, 100, 512, 1024):
        assert torch.equal(ops.matmul(a[:size], b[:, :size]), whole[:size, :size])


def test_matmul_uses_every_bit_of_float32():
    a = 1 + torch.arange(1, 41) * torch.finfo().eps
    assert torch.equal(ops.matmul(a, torch.eye(40)), a)
    assert torch.equal(ops.matmul(torch.eye(40), a[:, None])[:, 0], a)


@each_dtype
@pytest.mark.parametrize(("format", "granularity"), QUANTIZED)
def test_products_with_quantised_weights(format, granularity, dtype):
    group_size = {"int8": 64, "fp8": 64, "int4": 32}[format] if granularity == "group" else 128
    for m, n, k in [*PRODUCTS, WIDE]:
        x, bias, gain = (normal(*shape, dtype=dtype) for shape in ((m, k), (n,), (k,)))
        packed = ops.quantize_weights(normal(n, k) / math.sqrt(k), format, granularity, group_size)
        w = packed.dequantize().double()
        exact = functional.linear(x.double(), w, bias.double())
        assert_rounded(ops.linear(x, packed, bias), exact, dtype, slack_with_codes(dtype, k))

        normed = functional.rms_norm(x.double(), (k,), gain.double(), 1e-6)
        exact = functional.gelu(normed @ w.T, approximate="tanh")
        assert_rounded(
            ops.fused_inference(x, packed, gain), exact, dtype, slack_with_codes(dtype, k)
        )
        assert_rounded(ops.cpu_inference(x, packed, gain), exact, dtype)


@pytest.mark.parametrize("granularity", ["tensor", "channel"])
@pytest.mark.parametrize(("format", "top"), [("int8", 127), ("fp8", 448), ("int4", 7)])
def test_a_scale_for_whole_rows_rounds_to_the_nearest_level(format, top, granularity):
    # Scales that are powers of two leave nothing to rounding but the levels.
    w = normal(40, 700).clamp(-3, 3) / 4 * top
    w[:, 600] = -top
    w *= 2.0 ** -(torch.arange(40)[:, None] % 3)
    scales = (w.abs().amax(1, keepdim=True) if granularity == "channel" else w.abs().max()) / top
    levels = (w / scales).to(torch.float8_e4m3fn) if format == "fp8" else (w / scales).round()
    packed = ops.quantize_weights(w, format, granularity)
    assert torch.equal(packed.dequantize(), levels.float() * scales)


@pytest.mark.parametrize(("format", "bits"), [("int8", 8), ("fp8", 8), ("int4", 4)])
def test_finer_scales_cost_bytes_and_lose_less(format, bits):
    w = normal(64, 1024) * (2 * normal(64, 8, seed=1)).exp().repeat_interleave(128, 1)
    channel, group = (ops.quantize_weights(w, format, each) for each in ("channel", "group"))
    assert (group.dequantize() - w).norm() < (channel.dequantize() - w).norm()
    assert channel.nbytes == 64 * (1024 * bits // 8 + 2 * 4)
    assert group.nbytes == 64 * (1024 * bits // 8 + 8 * 4)
    assert (group.shape, group.format) == ((64, 1024), format)


@pytest.mark.parametrize(("format", "granularity"), [*QUANTIZED, ("bf16", "channel")])
def test_weights_survive_copies_and_give_single_rows(format, granularity):
    w = normal(35, 601)
    w[3] = 0
    packed = ops.quantize_weights(w, format, granularity)
    values = packed.dequantize()
    assert not values[3].any()
    for twin in (pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed)):
        assert torch.equal(twin.dequantize(), values)
        assert twin.nbytes == packed.nbytes
    rows = torch.tensor([[34, 0, 0], [3, 33, 7]]).T
    assert torch.equal(packed.dequantize(rows), values[rows])


@pytest.mark.parametrize("format", ["fp16", "int8", "fp8", "int4"])
def test_a_row_depends_on_neither_its_neighbours_nor_the_threads(format):
    x, gain = normal(300, 200, dtype=torch.float16), normal(200)
    x[1] = math.nan
    packed = ops.quantize_weights(normal(600, 200), format)
    together = ops.fused_inference(x, packed, gain)
    assert together[1].isnan().all()
    try:
        ops.set_threads(5)
        for rows in (slice(0, 1), slice(2, 9), slice(250, 300)):
            assert torch.equal(ops.fused_inference(x[rows], packed, gain), together[rows])
    finally:
        ops.set_threads(None)


def test_benchmark_counts_bytes_and_operations(device):
    result = ops.benchmark(3, 64, 128, device)
    for timing in (result.fused, result.linear):
        assert timing.flops_per_second * timing.seconds == pytest.approx(2 * 3 * 64 * 128)
    moved = 2 * 3 * 128 + 64 * (128 + 4) + 2 * 3 * 64
    assert result.linear.bytes_per_second * result.linear.seconds == pytest.approx(moved)
    names = [line.split()[0] for line in str(result).splitlines()]
    assert names == ["fused", "rms_norm", "linear", "gelu"]


def test_benchmark_falls_back_from_an_unusable_gpu(monkeypatch):
    def refuse(*arguments):
        raise DeviceError("too old")

    monkeypatch.setattr(_native, "nvidia_gpu_present", lambda: True)
    monkeypatch.setattr(_native, "Gpu", refuse)
    with pytest.warns(RuntimeWarning, match="timing the CPU.*too old"):
        assert ops.benchmark(3, 64, 128).fused.seconds > 0
    with pytest.raises(DeviceError):
        ops.benchmark(3, 64, 128, "cuda")
