"""Swapping a model's layers for quantised ones."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NoReturn

import torch
from torch import nn

from warpfuse._arguments import as_text, wrong_type
from warpfuse.torch._layers import QuantizedEmbedding, QuantizedLinear
from warpfuse.torch._matrix import OUTLIERS, QuantizedMatrix

_FEWEST_OUTPUTS = 32  # weights are packed for that many at a time, so a narrower layer could grow


def quantize_model(
    model: nn.Module,
    *,
    outliers: float = OUTLIERS,
    calibrate: Callable[[nn.Module], object] | None = None,
    skip: Collection[str] = (),
) -> nn.Module:
    """Swaps each nn.Linear for a QuantizedLinear, in place, and returns the model.

    The output projection is among them, and an embedding that is tied to it shares its matrix.
    `calibrate(model)` runs it on typical inputs, whose sizes then help to choose the outlier
    channels. Modules named in `skip` stay as they are, with all that they hold.
    """
    if not isinstance(model, nn.Module):
        wrong_type("model", "a torch.nn.Module", model)
    if calibrate is not None and not callable(calibrate):
        wrong_type("calibrate", "a function that takes the model and runs it", calibrate)
    places = _places(model, skip)
    linears = [layer for layer in places if _outputs_of(layer) >= _FEWEST_OUTPUTS]
    if model in linears:
        raise ValueError(
            "model is one layer, and has none to swap; use QuantizedLinear.from_linear"
        )
    if not linears:
        warnings.warn(f"model has no nn.Linear of {_FEWEST_OUTPUTS} or more outputs", stacklevel=2)
        return model
    squares = {} if calibrate is None else _observe_inputs(linears, partial(calibrate, model))

    # Nothing is swapped until every layer has been quantised, so an error leaves the model whole.
    swaps = _stand_ins(linears, places, outliers, squares)
    for layer in swaps:
        if _is_hooked(layer):
            name = places[layer][0]
            raise ValueError(f"{name} has hooks, which would be lost; remove them, or skip it")
    for layer, swap in swaps.items():
        for name in places[layer]:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, swap.train(layer.training))
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            module.save_pretrained = _refuse_save_pretrained
    return model


def _stand_ins(
    linears: list[nn.Module],
    places: dict[nn.Module, list[str]],
    outliers: float,
    squares: dict[nn.Module, torch.Tensor],
) -> dict[nn.Module, nn.Module]:
    matrices: dict[tuple[int, bool], QuantizedMatrix] = {}
    swaps: dict[nn.Module, nn.Module] = {}
    for layer in linears:
        transposed = _is_conv1d(layer)
        if (key := (id(layer.weight), transposed)) not in matrices:
            weight = layer.weight.T if transposed else layer.weight
            try:
                matrices[key] = QuantizedMatrix(
                    weight, outliers=outliers, input_squares=squares.get(layer)
                )
            except (TypeError, ValueError) as error:
                raise type(error)(f"cannot quantise {places[layer][0]}: {error}") from None
        swaps[layer] = QuantizedLinear(matrices[key], layer.bias)
    for layer in places:
        is_lookup = type(layer) is nn.Embedding and layer.max_norm is None
        if is_lookup and (matrix := matrices.get((id(layer.weight), False))):
            swaps[layer] = QuantizedEmbedding(matrix, layer.padding_idx)
    return swaps


def _refuse_save_pretrained(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "from_pretrained() would replace quantised layers with random ones; save "
        "model.state_dict(), and load it into a model that has been through quantize_model()"
    )


def _is_hooked(layer: nn.Module) -> bool:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return "forward" in vars(layer) or any(getattr(layer, kind) for kind in kinds)


def _outputs_of(layer: nn.Module) -> int:
    """0 for what is not a plain linear layer."""
    if _is_conv1d(layer):
        return int(layer.nf)
    return int(layer.out_features) if type(layer) is nn.Linear else 0


def _is_conv1d(layer: nn.Module) -> bool:
    """GPT-2's linear layer in transformers, whose weight is [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _places(model: nn.Module, skip: Collection[str]) -> dict[nn.Module, list[str]]:
    """Each module that is not skipped, with all its names."""
    named = dict(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for name in [skip] if isinstance(skip, str) else skip:
        if as_text("skip", name) not in named:
            raise ValueError(f"skip names {name!r}, which is not in model.named_modules()")
        skipped.update(named[name].modules())
    places = defaultdict(list)
    for name, module in named.items():
        if module not in skipped:
            places[module].append(name)
    return places


def _observe_inputs(
    layers: Iterable[nn.Module], run: Callable[[], object]
) -> dict[nn.Module, torch.Tensor]:
    """The sum of squares in each input channel, for the layers that ran."""
    squares: dict[nn.Module, torch.Tensor] = {}

    def observe(
        layer: nn.Module, args: tuple[torch.Tensor], kwargs: dict[str, torch.Tensor]
    ) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        squares[layer] = squares.get(layer, 0) + x.reshape(-1, x.shape[-1]).float().square().sum(0)

    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in layers]
    try:
        with torch.no_grad():
            run()
    finally:
        for hook in hooks:
            hook.remove()
    return squares
