"""The commands that keep an engine in Python: `chat` and `serve`."""

import argparse
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from warpfuse._console import text_argument
from warpfuse._text_files import read_input
from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error
from warpfuse.sampling import SamplingParams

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
_LIMIT_FLAGS: dict[str, tuple[type, str]] = {
    "max_body_bytes": (int, "of a request (4194304)"),
    "max_choices": (int, "n times the prompts of a request (64)"),
    "max_queue": (int, "choices that may wait beyond --max-batch (256)"),
    "default_max_tokens": (int, "of a chat reply whose request sets no limit (1024)"),
}


def add_chat_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", type=text_argument, help="a system message")
    parser.add_argument("--json-schema", metavar="FILE", type=Path, help="that each reply obeys")
    _add_flags(parser.add_argument_group("Sampling"), _SAMPLING_FLAGS)
    _add_engine_options(parser)
    parser.set_defaults(run=_chat)


def add_serve_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", help="(127.0.0.1)")
    add("--port", metavar="N", type=int, help="0 takes a free one (8000)")
    add("--api-key", metavar="KEY", help="what clients must send ($WARPFUSE_API_KEY, or nothing)")
    add("--model-name", metavar="NAME", help="what clients must ask for (MODEL)")
    add("--drain-seconds", metavar="N", type=int, help="for requests to end after SIGTERM (60)")
    _add_flags(parser.add_argument_group("Limits"), _LIMIT_FLAGS)
    _add_engine_options(parser)
    parser.set_defaults(run=_serve)


def _add_engine_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id or a folder")
    group = parser.add_argument_group("Engine")
    _add_flags(group, _ENGINE_FLAGS)
    group.add_argument(
        "--no-prefix-cache", dest="prefix_cache", action="store_false", help="reuse no prompt"
    )


def _add_flags(group: argparse._ArgumentGroup, flags: dict[str, tuple[type, str]]) -> None:
    for name, (kind, summary) in flags.items():
        metavar = {int: "N", float: "X", str: "TEXT"}[kind]
        parse = text_argument if kind is str else kind
        group.add_argument(f"--{name.replace('_', '-')}", type=parse, metavar=metavar, help=summary)


def _chat(system: str | None = None, json_schema: Path | None = None, **options: Any) -> None:
    from warpfuse.chat.terminal import converse

    schema = None if json_schema is None else read_input(json_schema)
    params = SamplingParams(json_schema=schema, **_take(options, _SAMPLING_FLAGS))
    with _load(options) as engine:
        converse(engine, system, params)


def _serve(
    host: str = "127.0.0.1", port: int = 8000, drain_seconds: int = 60, **options: Any
) -> None:
    try:
        from warpfuse.server import ServerSettings, listener
    except ModuleNotFoundError as error:
        raise Error(
            f'the server needs {error.name}; install it with `pip install "warpfuse[serve]"`'
        ) from None

    if drain_seconds < 0:
        raise ValueError(f"--drain-seconds must be 0 or more, but is {drain_seconds}")
    settings = ServerSettings(
        model_name=options.pop("model_name", options["model"]),
        api_key=options.pop("api_key", os.environ.get("WARPFUSE_API_KEY")),
        **_take(options, _LIMIT_FLAGS),
    )
    with listener.bind(host, port) as socket, _load(options) as engine:
        listener.serve(engine, settings, socket, drain_seconds)


def _take(options: dict[str, Any], flags: dict[str, tuple[type, str]]) -> dict[str, Any]:
    return {name: options.pop(name) for name in flags if name in options}


def _load(options: dict[str, Any]) -> InferenceEngine:
    warnings.showwarning = lambda message, *_: print(f"warpfuse: {message}", file=sys.stderr)
    engine = InferenceEngine(**options)
    info = engine.info
    print(
        f"{info.family} in {info.precision} on {info.device}: {info.device_description}",
        file=sys.stderr,
    )
    return engine
