"""Flash attention as an autograd function."""

from typing import Any

import torch

from warpfuse import ops
from warpfuse._arguments import wrong_type
from warpfuse.torch._autocast import autocast


@torch.compiler.disable
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """warpfuse.ops.attention(), with a deterministic backward pass and for any strides."""
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        if not isinstance(tensor, torch.Tensor):
            wrong_type(name, "a torch.Tensor", tensor)
    return _Attention.apply(*(_adjacent(autocast(each)) for each in (q, k, v)), causal, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        causal: bool,
        scale: float | None,
    ) -> torch.Tensor:
        context.options = {"causal": causal, "scale": scale}
        o, lse = ops.attention(q, k, v, return_lse=True, **context.options)
        context.save_for_backward(q, k, v, o, lse)
        return o

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = context.saved_tensors
        return *ops.attention_backward(_adjacent(grad), *saved, **context.options), None, None


def _adjacent(heads: torch.Tensor) -> torch.Tensor:
    return heads if heads.stride()[-1:] == (1,) else heads.contiguous()
