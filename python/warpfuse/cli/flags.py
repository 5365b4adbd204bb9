"""Flags from the engine's tables of options, which warpfuse-cli reads too."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from warpfuse import _native
from warpfuse._text_files import read_input
from warpfuse.cli.console import note
from warpfuse.engine import InferenceEngine
from warpfuse.sampling import SamplingParams


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"it takes ID=BIAS, not {text!r}") from None


def _int_or_auto(text: str) -> int | str:
    try:
        return text if text == "auto" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"it takes a whole number or auto, not {text!r}") from None


def _text_in(file: str) -> str:
    return read_input(Path(file))


_READ_AS: dict[str, dict[str, Any]] = {
    "int32": {"type": int},
    "int32_or_auto": {"type": _int_or_auto},
    "int64": {"type": int},
    "uint64": {"type": int},
    "float": {"type": float},
    "text": {},
    "texts": {"action": "append"},
    "token_ids": {"action": "append", "type": int},
    "biases": {"action": "append", "type": _bias},
}


def add_option_flags(parser: argparse.ArgumentParser, title: str, *tables: str) -> None:
    add = parser.add_argument_group(title).add_argument
    for option in _options_in(*tables):
        flag = _flag_of(option)
        if option.is_on_by_default:
            add(flag, help=option.help, action=argparse.BooleanOptionalAction)
        elif option.type == "bool":
            add(flag, help=option.help, action="store_true")
        else:
            add(flag, help=option.help, metavar=option.value_name, **_READ_AS[option.type])


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    """Of the commands that load a model for conversations."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face id or URL, or a folder")
    add("--chat-template", metavar="FILE", type=_text_in, help="Jinja, in place of the model's own")
    add_option_flags(parser, "Engine", "engine")


def join_values(words: Sequence[str]) -> Iterator[str]:
    """Joins each option's flag to its value, or argparse would take `--stop ---` for two flags."""
    flags = {_flag_of(option) for option in _options_in(*_native.OPTIONS) if option.value_name}
    rest = iter(words)
    for word in rest:
        value = next(rest, None) if word in flags else None
        yield word if value is None else f"{word}={value}"
        if word == "--":
            yield from rest


def take_flags(flags: dict[str, Any], *tables: str) -> dict[str, Any]:
    """Removes those of the tables from the flags that were given."""
    return {each.name: flags.pop(each.name) for each in _options_in(*tables) if each.name in flags}


def sampling_params(
    json_schema: str | None = None, logit_bias: Sequence[tuple[int, float]] = (), **flags: Any
) -> SamplingParams:
    schema = None if json_schema is None else read_input(Path(json_schema))
    return SamplingParams(json_schema=schema, logit_bias=dict(logit_bias), **flags)


def load_engine(flags: dict[str, Any]) -> InferenceEngine:
    engine = InferenceEngine(**flags)
    info = engine.info
    note(f"{info.family} in {info.precision} on {info.device}: {info.device_description}")
    return engine


def _options_in(*tables: str) -> list[_native.Option]:
    return [option for table in tables for option in _native.OPTIONS[table]]


def _flag_of(option: _native.Option) -> str:
    return f"--{option.name.replace('_', '-')}"
