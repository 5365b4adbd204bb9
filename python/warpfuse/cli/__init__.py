"""The `warpfuse` command: picks a command, and turns what it raises into a message and a status."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence

from warpfuse import _native
from warpfuse._text_files import cure_for
from warpfuse.cli import batch, chat, console, download, native, quantize, serve
from warpfuse.cli.flags import add_option_flags, join_values
from warpfuse.cli.vllm_flags import refuse_vllm_flags
from warpfuse.errors import Error

NATIVE_COMMANDS = _native.COMMANDS
_PYTHON_COMMANDS = {
    "download": download,
    "quantize": quantize,
    "chat": chat,
    "batch": batch,
    "serve": serve,
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    console.hold_closed_streams()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: console.note(f"warpfuse: {message}")
            refuse_vllm_flags(list(join_values(words)))
            if words and words[0] in NATIVE_COMMANDS:
                native.run(NATIVE_COMMANDS[words[0]], words)
            else:
                flags = vars(_parser().parse_args(join_values(words)))
                flags.pop("run")(**flags)
    except _native.OutputClosed:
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
    for name, native_command in NATIVE_COMMANDS.items():
        commands.add_parser(name, help=native_command.summary)
    for name, module in _PYTHON_COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=f"{module.SUMMARY}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        module.add_flags(command)
        add_option_flags(command, "Hugging Face", "hub")
        command.set_defaults(run=module.run)
    return parser
