"""Turns a caller's values into the plain ones that the native module takes.

The engine checks the ranges of its own options, so that all its front ends agree.
"""

import numbers
import operator
import os
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from warpfuse import _native

INT32 = range(-(2**31), 2**31)
INT64 = range(-(2**63), 2**63)
UINT64 = range(2**64)
FLOAT32_MAX = float.fromhex("0x1.fffffep127")


def wrong_type(name: str, expected: str, value: object) -> NoReturn:
    raise TypeError(f"{name} must be {expected}, not {type(value).__name__} {reprlib.repr(value)}")


def as_int(name: str, value: object, limits: range = INT32) -> int:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        wrong_type(name, "an integer", value)
    number = operator.index(value)
    if number not in limits:
        fault = "small" if number < 0 else "large"
        raise ValueError(f"{name} is too {fault}; its type holds from {limits[0]} to {limits[-1]}")
    return number


def as_float(name: str, value: object) -> float:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def as_bool(name: str, value: object) -> bool:
    value = _plain(value)
    if not isinstance(value, bool):
        wrong_type(name, "True or False", value)
    return value


def as_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        wrong_type(name, "a str", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} has a lone surrogate, U+{ord(value[error.start]):04X}, at index "
            f"{error.start}; decode its source with the right encoding, or with errors='replace'"
        ) from None
    return value


def as_path(name: str, value: object) -> Path:
    text = _path_text(name, value, "a path")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown user)


def as_path_or_id(name: str, value: object) -> str:
    return _path_text(name, value, "a Hugging Face id or a path")


def _path_text(name: str, value: object, expected: str) -> str:
    if not isinstance(value, str | os.PathLike):
        wrong_type(name, expected, value)
    text = os.fsdecode(value)
    if not text or "\0" in text:
        raise ValueError(f"{name} must be {expected}, not {text!r}")
    return text


def as_count(name: str, value: object, most: int) -> int:
    number = as_int(name, value)
    if not 1 <= number <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {number}")
    return number


def as_choice(name: str, value: object, choices: Collection[str]) -> str:
    text = as_text(name, value)
    if text not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {text!r}")
    return text


def as_token_ids(name: str, value: object) -> list[int]:
    ids = _plain(value)
    if not _is_sequence(ids):
        wrong_type(name, "a sequence of token ids", value)
    return [
        token if type(token) is int and token in INT32 else as_int(f"{name}[{index}]", token)
        for index, token in enumerate(ids)
    ]


def as_prompt(name: str, value: object) -> str | list[int]:
    if isinstance(value, str):
        return as_text(name, value)
    items = _plain(value)
    if not _is_sequence(items):
        wrong_type(name, "a str or a sequence of token ids", value)
    if items and _is_prompt(items[0]):
        wrong_type(name, "one prompt (a str or a flat sequence of token ids)", value)
    return as_token_ids(name, items)


def as_prompts(value: object) -> tuple[list[str | list[int]], bool]:
    """The prompts in `value`, and whether it is a list of them and not a single one."""
    items = _plain(value)
    is_id_array = getattr(value, "ndim", None) == 1 and not items
    if _is_sequence(items) and not is_id_array and (not items or _is_prompt(items[0])):
        return [as_prompt(f"prompts[{index}]", item) for index, item in enumerate(items)], True
    return [as_prompt("prompt", value)], False


def _as_biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        wrong_type(name, "a mapping from token id to bias", value)
    return {
        as_int(f"a key of {name}", token): as_float(f"{name}[{token}]", bias)
        for token, bias in value.items()
    }


def _as_texts(name: str, value: object) -> list[str]:
    if isinstance(value, str):
        return [as_text(name, value)]
    if not isinstance(value, Sequence) or isinstance(value, bytes):
        wrong_type(name, "a str or a list of str", value)
    return [as_text(f"{name}[{index}]", text) for index, text in enumerate(value)]


def _as_int_or_auto(name: str, value: object) -> int | None:
    if not isinstance(value, str):
        return as_int(name, value)
    if value != "auto":
        raise ValueError(f'{name} must be an integer or "auto", but is {value!r}')
    return None


# By the types that the engine's tables of options give.
_CONVERSIONS: dict[str, Callable[[str, object], object]] = {
    "bool": as_bool,
    "int32": as_int,
    "int32_or_auto": _as_int_or_auto,
    "int64": partial(as_int, limits=INT64),
    "uint64": partial(as_int, limits=UINT64),
    "float": as_float,
    "text": as_text,
    "texts": _as_texts,
    "token_ids": as_token_ids,
    "biases": _as_biases,
}


def set_options(
    native: _native.EngineOptions | _native.SamplingParams, values: Mapping[str, object]
) -> None:
    """Gives a new struct those of the values that are its options. None leaves one unset."""
    for option in native.options:
        name = option.name
        if name in values and not (values[name] is None and native[name] is None):
            native[name] = _CONVERSIONS[option.type](name, values[name])


def _plain(value: object) -> Any:
    """Python's own form of an array or scalar of NumPy, PyTorch and their kind."""
    if isinstance(value, memoryview) or not hasattr(value, "tolist"):
        return value
    return value.tolist()


def _is_sequence(value: object) -> bool:
    # Bytes are a sequence of integers, but nobody means them as token ids.
    text_or_bytes = (str, bytes, bytearray, memoryview)
    return isinstance(value, Sequence) and not isinstance(value, text_or_bytes)


def _is_prompt(value: object) -> bool:
    return isinstance(_plain(value), Sequence)
