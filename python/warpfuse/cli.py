"""The `warpfuse` command: it resolves a hub id and hands over to the native executable."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from warpfuse import _native, hub
from warpfuse.errors import Error

NATIVE_EXECUTABLE = Path(_native.__file__).with_name("warpfuse-cli")
NATIVE_COMMANDS = {
    "generate": "continue a prompt",
    "perplexity": "measure how well a model predicts a text",
    "bench": "time a model, or random weights at a named shape",
    "tokenize": "print the token ids of a text",
    "info": "describe this machine, or a model",
}
# Every other native option takes a value. Knowing which is what finds MODEL among the arguments.
NATIVE_SWITCHES = ("--help", "--json", "--ignore-eos")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if arguments and arguments[0] in NATIVE_COMMANDS:
            _run_native(arguments[0], arguments[1:])
        options = _parser().parse_args(arguments)
        print(
            hub.download(
                options.model,
                to=options.to,
                revision=options.revision,
                local_files_only=options.local_files_only,
            )
        )
    except (Error, ValueError) as error:
        print(f"warpfuse: {error}", file=sys.stderr)
        return 1 if isinstance(error, Error) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="warpfuse",
        description="Runs a language model from the Hugging Face hub or from a folder.",
        epilog="`warpfuse COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"warpfuse {_native.version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in NATIVE_COMMANDS.items():
        commands.add_parser(name, help=summary)
    download = commands.add_parser(
        "download",
        help="fetch a model from the hub, and print its folder",
        description="Fetches the files of a model that warpfuse reads, and prints their folder.",
    )
    download.add_argument("model", metavar="MODEL", help="an id such as openai-community/gpt2")
    download.add_argument("--to", metavar="DIR", help="a folder to fill, in place of the cache")
    _add_hub_options(download)
    return parser


def _add_hub_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("When MODEL is a Hugging Face id")
    group.add_argument("--revision", metavar="NAME", help="a branch, tag or commit")
    group.add_argument(
        "--local-files-only", action="store_true", help="use the cache, without asking the hub"
    )


def _run_native(command: str, arguments: Sequence[str]) -> NoReturn:
    hub_parser = argparse.ArgumentParser(f"warpfuse {command}", argparse.SUPPRESS, add_help=False)
    _add_hub_options(hub_parser)
    hub_words, options, operands = _split(arguments)
    hub_options = hub_parser.parse_args(hub_words)

    if "--help" in options or "-h" in options:
        import subprocess

        native_help = subprocess.run([NATIVE_EXECUTABLE, command, "--help"], check=False)
        print(f"\n{hub_parser.format_help()}", end="")
        sys.exit(native_help.returncode)

    if operands:
        operands[0] = str(hub.resolve(operands[0], **vars(hub_options)))
    # Python ignores SIGPIPE, and the executable would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    words = [NATIVE_EXECUTABLE.name, command, *options, "--", *operands]
    try:
        os.execv(NATIVE_EXECUTABLE, words)
    except OSError as error:
        reason = f"cannot run {NATIVE_EXECUTABLE} ({error.strerror})"
        raise Error(f"{reason}; install warpfuse again") from error


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Parts the hub's options, the native options and the operands, as getopt_long would."""
    hub_words: list[str] = []
    options: list[str] = []
    operands: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--":
            operands += words
        elif word == "-" or not word.startswith("-"):
            operands.append(word)
        else:
            name, has_value, _ = word.partition("=")
            switches = (*NATIVE_SWITCHES, "--local-files-only")
            is_switch = not word.startswith("--") or any(s.startswith(name) for s in switches)
            if not has_value and not is_switch:
                value = next(words, None)
                if value is None:
                    raise ValueError(f"{name} is not an option, or lacks its value; see --help")
                word = f"{name}={value}"
            (hub_words if name in ("--revision", "--local-files-only") else options).append(word)
    return hub_words, options, operands
