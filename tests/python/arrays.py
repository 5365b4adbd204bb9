"""What the tests of warpfuse.ops share."""

import pytest
import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "fp16", "bf16"])


def normal(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, device="cpu").to(torch.empty(0).device, dtype)


def operand_slack(dtype, otherwise):
    """A GPU's tensor cores take 16 bits on both sides. So it also rounds attention's weights, and a
    matrix's weights times their gain or scale, each by up to half of `eps`."""
    on_tensor_cores = torch.empty(0).is_cuda and dtype != torch.float32
    return torch.finfo(dtype).eps if on_tensor_cores else otherwise


def assert_rounded(actual, exact, dtype, slack=2e-6):
    """Within one rounding to `dtype` of a float64 result, and `slack` of its largest value."""
    assert actual.dtype == dtype
    largest = exact.abs().max().item() if exact.numel() else 0
    limits = torch.finfo(dtype)
    torch.testing.assert_close(
        actual.double(), exact, rtol=limits.eps / 2, atol=slack * largest + limits.tiny * limits.eps
    )
