"""The standard streams of the commands that run in Python, treated as warpfuse-cli treats them."""

import os
import sys

from warpfuse import _native
from warpfuse._terminal import escape_controls
from warpfuse.errors import Error


def hold_closed_streams() -> None:
    """Keeps a file or socket from taking a closed stream's number. Using the stream still fails."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if stream is None:
            os.open(os.devnull, os.O_PATH)


def write(text: str) -> None:
    """Writes a result in UTF-8, and flushes. A terminal is shown control characters as text."""
    if sys.stdout is None:
        raise Error("standard output is closed; send it to a terminal, pipe or file")
    shown = escape_controls(text) if sys.stdout.isatty() else text
    try:
        sys.stdout.buffer.write(shown.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python would try the rest of its buffer again at exit, and complain.
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise _native.OutputClosed from None
        raise Error(
            f"cannot write to standard output: {error.strerror}; make room, or send it elsewhere"
        ) from None


def note(line: str) -> None:
    """To standard error, with control characters as text."""
    if sys.stderr is not None:
        print(escape_controls(line), file=sys.stderr)


def aside(text: str) -> None:
    """As `note`, but with no line end, and faint on a terminal."""
    if text and sys.stderr is not None:
        is_faint = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        shown = escape_controls(text)
        print(f"\x1b[2m{shown}\x1b[0m" if is_faint else shown, end="", file=sys.stderr, flush=True)
