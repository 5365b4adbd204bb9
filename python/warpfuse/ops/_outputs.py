"""Where a result goes: a new array, or the caller's `out`."""

from collections.abc import Iterable

from warpfuse.ops import _libraries
from warpfuse.ops._libraries import Array
from warpfuse.ops._operand import Operand


def new_output(like: Operand, shape: tuple[int, ...], dtype: str) -> Operand:
    return Operand("the result", like.place.empty(like.array, shape, dtype), like.place)


def output(
    out: Array | None,
    like: Operand,
    shape: tuple[int, ...],
    *,
    apart_from: Iterable[Operand | None],
    in_place: bool = False,
    name: str = "out",
) -> Operand:
    """Has `like`'s type. With `in_place` it may be `like` itself."""
    if out is None:
        return new_output(like, shape, like.dtype)
    result = Operand(name, out, like.place)
    result.require_dtype(like.dtype)
    result.require_shape(shape, "that of the result")
    if not result.writable:
        raise ValueError(f"{name} is read-only; pass an array that can be written, or None")
    if _repeats_elements(result):
        raise result.wrong_strides("its elements must not share memory")
    is_like = in_place and (result.address, result.steps) == (like.address, like.steps)
    for other in apart_from if is_like else (like, *apart_from):
        if other is not None and _overlap(result.extent(), other.extent()):
            raise ValueError(f"{name} may overlap {other.name}; give it memory of its own")
    _libraries.mark_written(out)
    return result


def _repeats_elements(operand: Operand) -> bool:
    reach = 0
    for axis, stride in sorted(operand.steps.items(), key=lambda step: step[1]):
        if stride <= reach:
            return True
        reach += stride * (operand.shape[axis] - 1)
    return False


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)
