"""What a quantised layer shows as its `weight`.

Models read that mostly for its dtype, and now and then for its values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_FROZEN = "a quantised weight cannot be changed; change it before quantising"


class ReadOnlyTensor(torch.Tensor):
    """Computes its values only if they are used. A write would be lost, so it is refused."""

    compute: Callable[[], torch.Tensor]

    def __new__(
        cls, shape: Sequence[int], like: torch.Tensor, compute: Callable[[], torch.Tensor]
    ) -> Any:
        tensor = cls._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        tensor.compute = compute
        return tensor

    def __repr__(self) -> str:
        return repr(self.compute())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_FROZEN)
        super().__setattr__(name, value)

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    def tolist(self) -> Any:
        return self.compute().tolist()

    # With this, PyTorch's fused layers call the layer, and do not read these values.
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise RuntimeError(_FROZEN)
        result = function(*_computed(args), **{k: _computed(v) for k, v in kwargs.items()})
        return _guarded(result) if function.is_view else result


def _computed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_computed(each) for each in value]
    return value.compute() if isinstance(value, ReadOnlyTensor) else value


def _guarded(view: Any) -> Any:
    if isinstance(view, list | tuple):
        return [_guarded(each) for each in view]
    return ReadOnlyTensor(view.shape, view, view.contiguous)
