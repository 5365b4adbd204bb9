"""Attention and its gradients against PyTorch in float64, and a model that trains with them."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import warpfuse.torch
from arrays import assert_rounded, each_dtype, normal, operand_slack
from warpfuse import ops

pytestmark = pytest.mark.usefixtures("default_device")

# Batch, heads, KV heads, queries, keys and head_dim.
SHAPES = [
    (1, 1, 1, 1, 1, 1),
    (2, 3, 3, 13, 13, 7),
    (1, 4, 2, 129, 129, 64),
    (2, 6, 1, 1, 300, 80),
    (1, 2, 2, 50, 261, 128),
    (1, 4, 2, 261, 50, 32),
    (3, 14, 7, 5, 140, 96),  # more heads than are packed at once
    (1, 2, 1, 390, 390, 128),
]


def inputs(batch, heads, kv_heads, queries, keys, size, dtype=torch.float32):
    """q, k, v and the result's gradient, with tokens ahead of heads in memory, as in a model."""
    sizes = [(queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)]
    return [
        normal(batch, *each, size, dtype=dtype, seed=seed).transpose(1, 2)
        for seed, each in enumerate(sizes)
    ]


def exact_attention(q, k, v, grad, causal, scale, rounded_o=None):
    """A backward pass that is given a rounded o subtracts its error · grad from each weight's
    gradient. That is the same as a gradient for lse, so autograd can follow it exactly."""
    q, k, v = leaves = [each.double().requires_grad_() for each in (q, k, v)]
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool)
    if causal:
        seen = seen.tril(k.shape[2] - q.shape[2])
    scores = scores.masked_fill(~seen, -1e300)
    o, lse = (scores.softmax(-1) * seen) @ v, scores.logsumexp(-1)
    error = torch.zeros_like(o) if rounded_o is None else rounded_o - o.detach()
    gradients = torch.autograd.grad((o, lse), leaves, (grad.double(), -(error * grad).sum(-1)))
    return o.detach(), lse.detach().masked_fill(~seen.any(-1), -math.inf), gradients


@each_dtype
@pytest.mark.parametrize(
    ("causal", "scale"), [(False, None), (True, None), (True, -0.3), (True, 0)]
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_results_and_gradients(shape, causal, scale, dtype):
    q, k, v, grad = inputs(*shape, dtype)
    o, lse = ops.attention(q, k, v, causal=causal, scale=scale, return_lse=True)
    rounded_o = None if dtype == torch.float32 else o
    exact_o, exact_lse, exact_gradients = exact_attention(q, k, v, grad, causal, scale, rounded_o)
    assert_rounded(o, exact_o, dtype, operand_slack(dtype, 5e-6))
    torch.testing.assert_close(lse, exact_lse.float(), atol=1e-5, rtol=1e-6)

    gradients = ops.attention_backward(grad, q, k, v, o, lse, causal=causal, scale=scale)
    for actual, exact in zip(gradients, exact_gradients, strict=True):
        assert_rounded(actual, exact, dtype, operand_slack(dtype, 1e-5))


def both_passes(q, k, v, grad, **options):
    o, lse = ops.attention(q, k, v, return_lse=True, **options)
    return o, lse, *ops.attention_backward(grad, q, k, v, o, lse, **options)


@each_dtype
def test_the_bits_depend_on_neither_the_threads_nor_the_batch(dtype):
    arrays = inputs(3, 4, 2, 150, 200, 64, dtype)
    together = both_passes(*arrays, causal=True)
    try:
        for threads in (1, 7):
            ops.set_threads(threads)
            alone = both_passes(*(each[1:2] for each in arrays), causal=True)
            assert all(torch.equal(a, b[1:2]) for a, b in zip(alone, together, strict=True))
    finally:
        ops.set_threads(None)


@each_dtype
def test_arrays_that_are_repeated_or_not_aligned(dtype):
    q, k, v, grad = inputs(2, 4, 2, 70, 90, 41, dtype)
    arrays = (
        q[..., 1:],
        k[:1, ..., :40].contiguous().expand(2, -1, -1, -1),
        v[..., :40],
        grad[..., 1:],
    )
    actual = both_passes(*arrays, causal=True)
    expected = both_passes(*(each.contiguous() for each in arrays), causal=True)
    assert all(map(torch.equal, actual, expected))


def test_a_later_token_does_not_reach_an_earlier_query():
    q, k, v, _ = inputs(1, 2, 2, 140, 140, 32)
    clean = ops.attention(q, k, v, causal=True)
    k[:, :, 70:] = v[:, :, 70:] = math.nan
    assert torch.equal(ops.attention(q, k, v, causal=True)[:, :, :70], clean[:, :, :70])


def test_no_queries_or_no_batch():
    o, lse, dq, dk, dv = both_passes(*inputs(2, 2, 1, 0, 5, 8), causal=True)
    assert (o.shape, lse.shape, dq.shape) == ((2, 2, 0, 8), (2, 2, 0), (2, 2, 0, 8))
    assert torch.equal(dk, torch.zeros(2, 1, 5, 8))
    assert torch.equal(dv, dk)
    assert [each.numel() for each in both_passes(*inputs(0, 2, 1, 3, 5, 8))] == [0] * 5


def test_autograd_takes_any_strides_and_notices_a_changed_result():
    q, k, v = (normal(1, 2, 8, 9, seed=seed).mT.requires_grad_() for seed in range(3))
    *_, exact = exact_attention(q, k, v, torch.ones_like(q), True, None)
    actual = torch.autograd.grad(warpfuse.torch.attention(q, k, v, causal=True).sum(), (q, k, v))
    torch.testing.assert_close(actual, [each.float() for each in exact])

    o = warpfuse.torch.attention(q, k, v)
    with torch.no_grad():
        ops.gelu(o, out=o)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        o.sum().backward()


def test_autocast_unifies_the_types(device):
    q, k, v, _ = inputs(1, 2, 2, 5, 5, 8)
    with torch.autocast(device, torch.bfloat16):
        o = warpfuse.torch.attention(q, k, v.bfloat16())
    assert torch.equal(o, ops.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.q, self.kv, self.o = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, attend, x, memory=None):
        normed = self.norm(x)
        q = self.q(normed).unflatten(-1, (4, 8)).transpose(1, 2)
        kv = self.kv(normed if memory is None else memory).unflatten(-1, (4, 8)).transpose(1, 2)
        x = x + self.o(attend(q, *kv.chunk(2, 1)).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(11, 32), nn.Parameter(torch.randn(14, 32))
        self.encoder, self.decoder, self.cross = Block(), Block(), Block()
        self.head = nn.Linear(32, 11)

    def forward(self, attend, source, target):
        source, target = (self.tokens(t) + self.positions[: t.shape[1]] for t in (source, target))
        target = self.decoder(partial(attend, causal=True), target)
        return self.head(self.cross(attend, target, self.encoder(attend, source)))


def losses_while_learning_to_reverse(model, attend):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.8)
    generator = torch.Generator().manual_seed(0)
    losses = []
    for _ in range(150):
        source = torch.randint(1, 11, (32, 14), generator=generator, device="cpu")
        source = source.to(model.positions.device)
        target = source.flip(1)[:, :5]
        loss = cross_entropy(model(attend, source, nn.functional.pad(target, (1, -1))).mT, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_an_encoder_decoder_trains_to_pytorchs_loss_curve(device):
    def theirs(q, k, v, causal=False):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    torch.manual_seed(0)
    with torch.device("cpu"):
        model = EncoderDecoder()
    model.to(device)
    expected = losses_while_learning_to_reverse(copy.deepcopy(model), theirs)
    assert expected[-1] < expected[0] / 10
    actual = losses_while_learning_to_reverse(model, warpfuse.torch.attention)
    assert actual == pytest.approx(expected, rel=1e-3)
