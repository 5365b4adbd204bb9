"""The flags that several commands take."""

import argparse
from typing import Any

from warpfuse.cli.console import note
from warpfuse.engine import InferenceEngine

_ENGINE_FLAGS: dict[str, tuple[type, str]] = {
    "device": (str, "auto, cpu, cuda or cuda:N"),
    "precision": (str, "of the weights: auto, fp32, fp16, bf16, int8, fp8 or int4"),
    "dtype": (str, "of the activations: auto, fp16, bf16 or fp32"),
    "group_size": (int, "quantised weights per scale: 32, 64 or 128"),
    "prefill": (str, "auto, exact, fp8 or int8"),
    "kv_cache_dtype": (str, "auto, which follows the activations, or fp8"),
    "max_context": (int, "prompt plus output tokens of one request"),
    "max_batch": (int, "requests decoded together (32)"),
    "kv_cache_tokens": (int, "the size of the cache that all requests share"),
    "speculate": (int, "the most tokens to draft in a step (0)"),
    "threads": (int, "(the cores that this process may use)"),
}
_SAMPLING_FLAGS: dict[str, tuple[type, str]] = {
    "max_tokens": (int, "of a reply (up to the context's end)"),
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "keep this many of the likeliest tokens"),
    "top_p": (float, "keep the likeliest tokens that hold this share"),
    "min_p": (float, "keep the tokens at least this many times as likely as the best"),
    "repetition_penalty": (float, "above 1, lowers the tokens that were seen"),
    "presence_penalty": (float, "subtracted once from a token in the reply"),
    "frequency_penalty": (float, "subtracted for each time"),
    "seed": (int, "makes the replies repeatable"),
    "regex": (str, "that each reply must match"),
}


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser.add_argument_group("Sampling"), _SAMPLING_FLAGS)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id or a folder")
    group = parser.add_argument_group("Engine")
    _add_flags(group, _ENGINE_FLAGS)
    group.add_argument(
        "--no-prefix-cache", dest="prefix_cache", action="store_false", help="reuse no prompt"
    )


def _add_flags(group: argparse._ArgumentGroup, flags: dict[str, tuple[type, str]]) -> None:
    for name, (kind, summary) in flags.items():
        metavar = {int: "N", float: "X", str: "TEXT"}[kind]
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=summary)


def take_sampling(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags.pop(name) for name in _SAMPLING_FLAGS if name in flags}


def load_engine(flags: dict[str, Any]) -> InferenceEngine:
    engine = InferenceEngine(**flags)
    info = engine.info
    note(f"{info.family} in {info.precision} on {info.device}: {info.device_description}")
    return engine
