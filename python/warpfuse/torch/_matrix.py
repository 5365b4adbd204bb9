"""A weight matrix in INT8, but for its outlier channels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from warpfuse import ops
from warpfuse._arguments import as_float, wrong_type
from warpfuse.ops._operand import Operand
from warpfuse.ops._weights import codes_of, pack_codes
from warpfuse.torch._autocast import autocast

OUTLIERS = 1 / 128  # of the input channels, at most

_OUTLIER_RATIO = 6  # to the median channel's error
_GROUP_SIZE = 64
_SMALLEST_SCALE = 2**-14  # FP16 holds it, should the module be cast
_SAVED = ("codes", "scales", "zeros")


class QuantizedMatrix(nn.Module):
    """[outputs, inputs] as column_offsets + column_scales * INT8. Calling it gives x @ W.T.

    Input channels that would lose far more than the others stay in the weight's own type, up to the
    share `outliers`. The loss follows from their weights' spread and, if given, `input_squares`.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        *,
        outliers: float = OUTLIERS,
        input_squares: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, torch.Tensor) or weight.ndim != 2:
            wrong_type("weight", "a torch.Tensor with two axes", weight)
        weight = weight.detach()
        Operand.first("weight", weight.contiguous()).matrix()  # refuses a wrong dtype or device
        if not weight.isfinite().all():
            raise ValueError("weight holds an infinity or a NaN")
        if not 0 <= as_float("outliers", outliers) <= 1:
            raise ValueError(f"outliers must be a share from 0 to 1, not {outliers}")
        if input_squares is not None and input_squares.shape != weight.shape[1:]:
            raise ValueError(
                f"input_squares must have a value for each of {weight.shape[1]} inputs"
            )

        offsets = weight.median(0).values.bfloat16()  # a mean would spread large rows to the others
        rest = weight.to(torch.float32, copy=True).sub_(offsets)
        spreads = torch.linalg.vector_norm(rest, dim=0)
        losses = spreads if input_squares is None else spreads * input_squares.sqrt()
        found = int((losses > _OUTLIER_RATIO * losses.median()).sum())
        count = min(found, math.floor(outliers * weight.shape[1]))
        channels = losses.argsort(descending=True, stable=True)[:count].sort().values
        spreads[channels] = 0
        scales = (spreads / spreads.max()).nan_to_num(1).clamp(min=_SMALLEST_SCALE).bfloat16()

        self.register_buffer("column_offsets", offsets.index_fill(0, channels, 0))
        self.register_buffer("column_scales", scales)
        self.register_buffer("outlier_channels", channels)
        self.register_buffer("outlier_weights", weight[:, channels])
        rest.div_(scales).index_fill_(1, channels, 0)
        self.packed = ops.quantize_weights(rest, "int8", "group", _GROUP_SIZE)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packed.shape

    @property
    def nbytes(self) -> int:
        return int(self.packed.nbytes + sum(buffer.nbytes for buffer in self.buffers()))

    @torch.compiler.disable
    def forward(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.shape[-1:] != self.shape[1:]:
            raise ValueError(f"x has shape {tuple(x.shape)}, but the weights have {self.shape}")
        x = autocast(x)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            # The terms could leave FP16's range where their sum does not.
            return self._multiply(x.float() if x.dtype == torch.float16 else x, bias).to(x.dtype)

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        y = _PackedProduct.apply(x * self.column_scales.to(x.dtype), self.packed)
        rest = nn.functional.linear(
            x.index_select(-1, self.outlier_channels),
            self.outlier_weights.to(x.dtype),
            None if bias is None else bias.to(x.dtype),
        )
        return y.add_(rest + x @ self.column_offsets.to(x.dtype)[:, None])

    @torch.compiler.disable
    def dequantize(self, rows: torch.Tensor | None = None) -> torch.Tensor:
        """In the weight's own type. `rows` picks some, as an embedding does."""
        values = self.packed.dequantize(rows).mul_(self.column_scales).add_(self.column_offsets)
        outliers = self.outlier_weights if rows is None else self.outlier_weights[rows]
        return values.to(outliers.dtype).index_copy_(-1, self.outlier_channels, outliers)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, outlier_channels={len(self.outlier_channels)}"

    def _apply(self, change: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """The packed weights follow the buffers to another device."""
        super()._apply(change, recurse)
        device = self.outlier_weights.device
        if device.type in ("cpu", "cuda") and str(device) != self.packed.device:
            self.packed = self.packed.to(self.outlier_weights)
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # A tied matrix is asked once for each of its names, which must share one copy.
        earlier = [
            key.removesuffix("column_scales")
            for key, value in state.items()
            if key.endswith("column_scales") and value.is_set_to(self.column_scales)
        ]
        super()._save_to_state_dict(state, prefix, keep_vars)
        if earlier:
            state.update({prefix + name: state[earlier[0] + name] for name in _SAVED})
        else:
            codes = codes_of(self.packed)
            state.update({prefix + name: torch.from_numpy(getattr(codes, name)) for name in _SAVED})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        saved = {name: state.pop(prefix + name) for name in _SAVED if prefix + name in state}
        if (channels := state.get(prefix + "outlier_channels")) is not None:
            self._resize_outliers(channels.numel())
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        missing += [prefix + name for name in _SAVED if name not in saved]
        if not saved:
            return
        codes = codes_of(self.packed)._replace(
            **{n: array.cpu().numpy() for n, array in saved.items()}
        )
        try:
            if codes.codes.shape != self.shape:
                raise ValueError(f"codes has shape {codes.codes.shape}, not {self.shape}")
            self.packed = pack_codes(codes, like=self.outlier_weights)
        except ValueError as error:
            errors.append(f"{prefix}{error}")

    def _resize_outliers(self, count: int) -> None:
        """How many there are depends on the weights, so a saved matrix may have another number."""
        if count != len(self.outlier_channels):
            self.register_buffer("outlier_channels", self.outlier_channels.new_zeros(count))
            weights = self.outlier_weights.new_zeros(self.shape[0], count)
            self.register_buffer("outlier_weights", weights)


class _PackedProduct(torch.autograd.Function):
    """The weights are frozen, but a gradient passes through to x."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, packed: ops.PackedWeights) -> torch.Tensor:
        context.packed = packed
        return ops.linear(x.contiguous(), packed)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad @ context.packed.dequantize().to(grad.dtype), None
