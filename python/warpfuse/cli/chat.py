"""`warpfuse chat`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from warpfuse._text_files import STANDARD_INPUT, read_lines
from warpfuse.cli.console import note, write
from warpfuse.cli.flags import (
    add_engine_flags,
    add_option_flags,
    load_engine,
    sampling_params,
    take_flags,
)
from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error
from warpfuse.sampling import SamplingParams

SUMMARY = "Talk with a model in the terminal"

_TABLES = ("stopping", "sampling", "constraint")
_HELP = "/reset forgets the conversation, Ctrl-C stops a reply, and Ctrl-D or /exit leaves."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_option_flags(parser, "Sampling", *_TABLES)
    add_engine_flags(parser)


def run(system: str | None = None, **flags: Any) -> None:
    if sys.stdin is None:
        raise Error("standard input is closed; chat from a terminal, or pipe the messages in")
    if "logprobs" in flags:
        raise ValueError("log-probabilities show only in JSON; use `warpfuse generate --json`")
    params = sampling_params(**take_flags(flags, *_TABLES))
    with load_engine(flags) as engine:
        _converse(engine, system, params)


def _converse(engine: InferenceEngine, system: str | None, params: SamplingParams) -> None:
    opening = [] if system is None else [{"role": "system", "content": system}]
    # A missing template or a bad option is reported before anything is typed.
    engine.chat([*opening, {"role": "user", "content": ""}], params=params, max_tokens=0)

    messages = opening
    for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
        if line == "/exit":
            break
        if line == "/reset":
            messages = opening
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _reply(engine, asked, params)}]
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                note(f"warpfuse: {error}\n{_HELP}")


def _piped_lines() -> Iterator[str]:
    return (line.removesuffix("\n") for line in read_lines(STANDARD_INPUT))


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() editing and history)
    note(_HELP)
    while True:
        try:
            yield input("> ")
        except EOFError:
            note("")
            return
        except KeyboardInterrupt:
            note("")


def _reply(engine: InferenceEngine, messages: list[dict[str, str]], params: SamplingParams) -> str:
    """Prints the reply as it comes, and gives as much as was printed."""
    shown = ""
    try:
        prompt = engine.chat_prompt(messages)
        room = max(engine.info.kv_cache_tokens - len(prompt), 1)
        limit = room if params.max_tokens is None else params.max_tokens
        with engine.stream(prompt, params=params, max_tokens=limit) as stream:
            for piece in stream:
                shown += piece
                write(piece)
        write("\n")
        if stream.completion.finish_reason == "length":
            note("(the reply reached --max-tokens or the end of the context)")
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        write("\n")
    return shown
