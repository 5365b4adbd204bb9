"""All that differs between array libraries. None is imported here but NumPy."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # anything with __dlpack__
Context: TypeAlias = Any  # for a `with` statement

# As DLPack numbers them.
_NO_WAIT = -1
_DEFAULT_STREAM = 1


def _torch_of(array: Array) -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(array, torch.Tensor) else None


def _cupy_of(array: Array) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else None


def current_stream(array: Array) -> int | None:
    """On the GPU that holds it, if its library has such a thing."""
    if torch := _torch_of(array):
        return int(torch.cuda.current_stream(array.device).cuda_stream)
    if cupy := _cupy_of(array):
        return int(cupy.cuda.get_current_stream(array.device.id).ptr)
    return None


def on_its_device(array: Array) -> Context:
    """PyTorch and CuPy share and allocate only on their current GPU."""
    if (torch := _torch_of(array)) and array.is_cuda:
        return torch.cuda.device(array.device)
    return array.device if _cupy_of(array) else nullcontext()


def in_stream(array: Array, stream: int) -> Context:
    """Makes it current, so that the library reuses new memory only in that stream's order."""
    if current_stream(array) in (None, stream):
        return nullcontext()
    if torch := _torch_of(array):
        cuda = torch.cuda
        return cuda.stream(cuda.ExternalStream(stream) if stream else cuda.default_stream())
    cuda = _cupy_of(array).cuda
    if not hasattr(cuda.Stream, "from_external"):  # before CuPy 14
        return cuda.ExternalStream(stream)
    return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


def to_numpy(array: Array) -> NDArray[Any]:
    """From any device."""
    if _torch_of(array) or _cupy_of(array):
        array = array.cpu() if _torch_of(array) else array.get()
    return np.asarray(array)


def needs_gradient(array: Array) -> bool:
    torch = _torch_of(array)
    return bool(torch and array.requires_grad and torch.is_grad_enabled())


def detached(array: Array) -> Array:
    return array.detach() if _torch_of(array) and array.requires_grad else array


def export(array: Array, stream: int | None) -> object:
    """A DLPack capsule, whose data is ready for work in a GPU's `stream`.

    Only the versioned kind can mark an array as read-only.
    """
    if isinstance(array, np.ndarray) and is_immutable(array):
        # NumPy before 2.1 lacks that kind, and shares only arrays that it takes for writable.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    if _torch_of(array) and array.is_neg():
        raise BufferError("its sign is not in its memory; call resolve_neg()")
    order = {}
    if stream is not None:
        order["stream"] = _NO_WAIT if stream == current_stream(array) else stream or _DEFAULT_STREAM
    with on_its_device(array):
        try:
            return array.__dlpack__(max_version=(1, 0), **order)
        except TypeError:
            return array.__dlpack__(**order)


def is_immutable(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return not array.flags.writeable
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
    if cupy := _cupy_of(like):
        with like.device:
            return cupy.empty(shape, dtype)
    if not isinstance(like, np.ndarray) and hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
        return library.empty(shape, dtype=getattr(library, dtype), device=like.device)
    return np.empty(shape, dtype)
