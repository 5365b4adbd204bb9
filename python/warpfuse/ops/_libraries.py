"""All that differs between array libraries. None is imported here but NumPy."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # anything with __dlpack__


def _torch_of(array: Array) -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(array, torch.Tensor) else None


def needs_gradient(array: Array) -> bool:
    torch = _torch_of(array)
    return bool(torch and array.requires_grad and torch.is_grad_enabled())


def detached(array: Array) -> Array:
    return array.detach() if _torch_of(array) and array.requires_grad else array


def export(array: Array) -> object:
    """A DLPack capsule. Only the versioned kind can mark an array as read-only."""
    if _torch_of(array) and array.is_neg():
        raise BufferError("its sign is not in its memory; call resolve_neg()")
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:
        return array.__dlpack__()


def is_immutable(array: Array) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(array, jax.Array)


def mark_written(array: Array) -> None:
    """Lets autograd notice that a tensor which it saved has changed."""
    if torch := _torch_of(array):
        torch.autograd.graph.increment_version(array)


def empty(like: Array, shape: tuple[int, ...], dtype: str) -> Array:
    """A new array of `like`'s library and device, or NumPy's if that library has no usual way."""
    if torch := _torch_of(like):
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
    if not isinstance(like, np.ndarray) and hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
        return library.empty(shape, dtype=getattr(library, dtype), device=like.device)
    return np.empty(shape, dtype)
