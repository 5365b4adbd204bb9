"""Where a call runs: on the CPU, or in one stream of one GPU."""

from typing import Any

from warpfuse import _native
from warpfuse._arguments import wrong_type
from warpfuse.errors import DeviceError
from warpfuse.ops import _libraries
from warpfuse.ops._libraries import Array

# DLPack's codes: of plain and pinned memory, and of a GPU's own and managed memory.
_HOST_TYPES = (1, 3)
_CUDA_TYPES = (2, 13)


class Place:
    """That of a call's first array. `stream` and `gpu` are None on the CPU."""

    def __init__(self, name: str, array: Array, stream: object = None) -> None:
        self.name = name
        self.device = device_of(name, array)
        self.stream: int | None = None
        self.gpu: _native.Gpu | None = None
        if self.device != "cpu":
            current = _libraries.current_stream(array)
            self.stream = (current or 0) if stream is None else _handle_of(stream)
            self.gpu = _native.Gpu(gpu_index(self.device), self.stream, current is None)
        elif stream is not None:
            raise ValueError("stream is given, but the arrays are on the CPU; leave it at None")

    @property
    def kernels(self) -> Any:
        """A GPU has the CPU's functions as its methods."""
        return self.gpu or _native

    def require(self, name: str, device: str) -> None:
        if device != self.device:
            raise DeviceError(
                f"{name} is on the device {device}, but {self.name} is on {self.device}; move one"
            )

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        if self.stream is None:
            return _libraries.empty(like, shape, dtype)
        with _libraries.on_its_device(like), _libraries.in_stream(like, self.stream):
            array = _libraries.empty(like, shape, dtype)
        if device_of("the result", array) != self.device:
            raise TypeError(
                f"{self.name} is of a library whose arrays warpfuse cannot make; pass out"
            )
        return array


def device_of(name: str, array: Array) -> str:
    if not hasattr(array, "__dlpack__"):
        wrong_type(name, "an array of NumPy, PyTorch, JAX or another library with DLPack", array)
    try:
        kind, index = getattr(array, "__dlpack_device__", lambda: (_HOST_TYPES[0], 0))()
    except (BufferError, RuntimeError, ValueError) as error:
        raise ValueError(f"{name} cannot be shared by DLPack: {error}") from None
    return device_named(name, kind, index)


def device_named(name: str, kind: int, index: int) -> str:
    if kind not in _HOST_TYPES + _CUDA_TYPES:
        raise DeviceError(f"{name} is on a device of DLPack type {kind}; use the CPU or CUDA")
    return "cpu" if kind in _HOST_TYPES else f"cuda:{index}"


def gpu_index(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**64:
        wrong_type(
            "stream", "a stream of PyTorch or CuPy, or the address of a cudaStream_t", stream
        )
    return handle
