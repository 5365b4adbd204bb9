"""The `warpfuse` command: it downloads, quantises, chats and serves; warpfuse-cli does the rest."""

import argparse
import os
import re
import signal
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from warpfuse import _native, hub
from warpfuse._text_files import cure_for
from warpfuse.cli import chat, console, quantize, serve
from warpfuse.errors import Error

NATIVE_EXECUTABLE = Path(_native.__file__).with_name("warpfuse-cli")
NATIVE_COMMANDS = {
    "generate": "continue a prompt",
    "perplexity": "measure how well a model predicts a text",
    "bench": "time a model, or random weights at a named shape",
    "tokenize": "print the token ids of a text",
    "info": "describe this machine, or a model",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: console.note(f"warpfuse: {message}")
            if arguments and arguments[0] in NATIVE_COMMANDS:
                return _run_native(arguments[0], arguments[1:])
            flags = vars(_parser().parse_args(arguments))
            flags.pop("run")(**flags)
    except console.OutputClosed:
        return 0
    except (Error, ValueError) as error:
        console.note(f"warpfuse: {error}")
        return 1 if isinstance(error, Error) else 2
    except OSError as error:
        console.note(f"warpfuse: {error}; {cure_for(error)}")
        return 1
    except MemoryError:
        console.note("warpfuse: out of memory; free some, or use a smaller model or input")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="warpfuse",
        description="Runs a language model from the Hugging Face hub or from a folder.",
        epilog="`warpfuse COMMAND --help` lists a command's flags.",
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
    download.set_defaults(run=lambda **flags: console.write(f"{hub.download(**flags)}\n"))
    for name, summary, module in (
        ("quantize", "write a model with calibrated 4-bit weights", quantize),
        ("chat", "talk with a model in the terminal", chat),
        ("serve", "answer OpenAI's HTTP protocol", serve),
    ):
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        module.add_flags(command)
        command.set_defaults(run=module.run)
        _add_hub_options(command)
    return parser


def _add_hub_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("When MODEL is a Hugging Face id")
    group.add_argument("--revision", metavar="NAME", help="a branch, tag or commit")
    group.add_argument(
        "--local-files-only", action="store_true", help="use the cache, without asking the hub"
    )


def _run_native(command: str, arguments: Sequence[str]) -> int:
    """Replaces this process with the native executable, unless only help is wanted."""
    hub_parser = argparse.ArgumentParser(
        f"warpfuse {command}", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False
    )
    _add_hub_options(hub_parser)
    help_text = f"{_native_help(command)}\n{hub_parser.format_help()}"
    flags, operands = _split(arguments, help_text)
    if "--help" in flags:
        console.write(help_text)
        return 0

    hub_options, native_flags = hub_parser.parse_known_args(flags)
    if operands:
        operands[0] = str(hub.resolve(operands[0], **vars(hub_options)))
    native_flags = [_resolve_reference(flag, hub_options.local_files_only) for flag in native_flags]
    os.execv(NATIVE_EXECUTABLE, [NATIVE_EXECUTABLE.name, command, *native_flags, "--", *operands])


def _resolve_reference(flag: str, local_files_only: bool) -> str:
    """--against-model takes a hub id too. --revision is MODEL's alone."""
    name, _, model = flag.partition("=")
    if name != "--against-model":
        return flag
    return f"{name}={hub.resolve(model, local_files_only=local_files_only)}"


def _native_help(command: str) -> str:
    text = subprocess.check_output([NATIVE_EXECUTABLE, command, "--help"], text=True)
    return text.replace(NATIVE_EXECUTABLE.name, "warpfuse")


def _split(arguments: Sequence[str], help_text: str) -> tuple[list[str], list[str]]:
    """Parts the flags, each joined to its value, from the operands, the first of which is MODEL.

    The help tells which flags exist and which take a value, so no second list is kept here. An
    unknown flag is refused now, before a download that would be in vain.
    """
    value_names = dict(re.findall(r"^  (--[\w-]+)( \S)?", help_text, re.MULTILINE))
    flags: list[str] = []
    operands: list[str] = []
    words = iter(arguments)
    for word in words:
        name = word.partition("=")[0]
        if word == "--":
            operands += words
        elif word == "-" or not word.startswith("-"):
            operands.append(word)
        elif word == "-h":
            flags.append("--help")
        elif name not in value_names:
            raise ValueError(
                f"there is no flag {name} here; see --help, or put -- before text that starts "
                "with a hyphen"
            )
        elif word != name or not value_names[name]:
            flags.append(word)
        elif (value := next(words, None)) is not None:
            flags.append(f"{name}={value}")
        else:
            raise ValueError(f"{name} needs a value")
    return flags, operands
