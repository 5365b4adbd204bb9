"""`warpfuse chat`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from warpfuse._text_files import STANDARD_INPUT, read_input, read_lines
from warpfuse.chat.conversation import EFFORTS
from warpfuse.cli.console import aside, note, write
from warpfuse.cli.flags import (
    add_chat_flags,
    add_option_flags,
    load_engine,
    sampling_params,
    take_flags,
)
from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error

SUMMARY = "Ask a model a question, or talk with it in the terminal"

_TABLES = ("stopping", "sampling", "constraint")
_HELP = """\
/reset   forget the conversation
/exit    leave, as Ctrl-D does
/help    show this
Ctrl-C stops a reply."""

_Message = dict[str, str]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_chat_flags(parser)
    add = parser.add_argument
    # With nargs="?", argparse would not find it after a flag.
    question = add("question", metavar="[QUESTION]", help="gets one reply; piped text is added")
    question.required = False
    add("--system", metavar="TEXT", help="a system message")
    add("--reasoning-effort", metavar="EFFORT", choices=EFFORTS, help=", ".join(EFFORTS))
    add_option_flags(parser, "Sampling", *_TABLES)


def run(
    question: str | None = None,
    system: str | None = None,
    reasoning_effort: str | None = None,
    **flags: Any,
) -> None:
    if sys.stdin is None and question is None:
        raise Error("standard input is closed; chat from a terminal, or pipe the messages in")
    if "logprobs" in flags:
        raise ValueError("log-probabilities show only in JSON; use `warpfuse generate --json`")
    params = sampling_params(**take_flags(flags, *_TABLES))
    options = {"params": params, "reasoning_effort": reasoning_effort}
    opening = [] if system is None else [{"role": "system", "content": system}]
    asked = None if question is None else {"role": "user", "content": _with_piped_text(question)}
    with load_engine(flags) as engine:
        if asked is None:
            _converse(engine, opening, options)
        else:
            _reply(engine, [*opening, asked], options, is_interactive=False)


def _with_piped_text(question: str) -> str:
    texts = [] if question == "-" else [question]
    if question == "-" or not (sys.stdin is None or sys.stdin.isatty()):
        texts.append(read_input(STANDARD_INPUT).removesuffix("\n"))
    if not (text := "\n\n".join(filter(None, texts))).strip():
        raise ValueError("the question is empty; give one, or leave it out to talk")
    return text


def _converse(engine: InferenceEngine, opening: list[_Message], options: dict[str, Any]) -> None:
    # A missing template or a bad option is reported before anything is typed.
    engine.chat([*opening, {"role": "user", "content": ""}], **options, max_tokens=0)

    messages, is_interactive = opening, sys.stdin.isatty()
    for line in _typed_lines() if is_interactive else _piped_lines():
        match line.strip():
            case "/exit":
                break
            case "/reset":
                messages = opening
            case "/help":
                note(_HELP)
            case "":
                pass
            case _:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    messages = [*asked, _reply(engine, asked, options, is_interactive)]
                except ValueError as error:
                    if not is_interactive:
                        raise
                    note(f"warpfuse: {error}\n/reset forgets the conversation.")


def _piped_lines() -> Iterator[str]:
    return (line.removesuffix("\n") for line in read_lines(STANDARD_INPUT))


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() editing and history)
    note("/help lists the commands, and Ctrl-D leaves.")
    while True:
        try:
            yield input("> ")
        except EOFError:
            note("")
            return
        except KeyboardInterrupt:
            note("")


def _reply(
    engine: InferenceEngine, messages: list[_Message], options: dict[str, Any], is_interactive: bool
) -> _Message:
    """Prints the reply as it comes, and gives as much as was printed."""
    text = reasoning = ""
    try:
        with engine.chat_stream(messages, **options) as stream:
            for event in stream.events():
                aside(event.reasoning)
                reasoning += event.reasoning
                if reasoning and event.text and not text:
                    aside("\n\n")
                write(event.text)
                text += event.text
        write("\n")
        if stream.completion.finish_reason == "length":
            note("(the reply reached --max-tokens or the end of the context)")
    except KeyboardInterrupt:
        if not is_interactive:
            raise
        write("\n")
    reply = {"role": "assistant", "content": text}
    return {**reply, "reasoning_content": reasoning} if reasoning else reply
