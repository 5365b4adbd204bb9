"""Reads a text file that the user names, however an editor saved it."""

import os
import sys
from pathlib import Path

from warpfuse import _native
from warpfuse.errors import Error

_STANDARD_INPUT = Path("-")


def name_of(path: Path | None) -> str:
    return "standard input" if path == _STANDARD_INPUT else str(path)


def read_input(path: Path) -> str:
    """A whole file or pipe, or standard input for "-"."""
    try:
        contents = sys.stdin.buffer.read() if path == _STANDARD_INPUT else path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {name_of(path)}: {error.strerror}; check the path") from error
    return _native.decode_text(contents, os.fsencode(name_of(path)))
