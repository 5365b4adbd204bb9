"""Reads a file that the user names, or standard input."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from warpfuse.errors import Error

STANDARD_INPUT = Path("-")


def name_of(path: Path | None) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_input(path: Path) -> str:
    """A whole file or pipe, or standard input for "-"."""
    return "".join(read_lines(path))


def read_lines(path: Path) -> Iterator[str]:
    """Each line of `read_input`, as it arrives."""
    try:
        with _reading(path, "r", "utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError:
        raise Error(
            f"{name_of(path)} is not UTF-8 text; convert it with `iconv -f ENCODING -t UTF-8`"
        ) from None


def read_bytes(path: Path) -> bytes:
    """As `read_input`, for a reader that decodes each line by itself."""
    with _reading(path, "rb") as file:
        return bytes(file.read())


@contextmanager
def _reading(path: Path, mode: str, encoding: str | None = None) -> Iterator[IO[Any]]:
    if path == STANDARD_INPUT and sys.stdin is None:
        raise Error("standard input is closed; pipe the text in, or name a file")
    try:
        source = sys.stdin.fileno() if path == STANDARD_INPUT else path
        with open(source, mode, encoding=encoding, closefd=source is path) as file:
            yield file
    except OSError as error:
        raise Error(f"cannot read {name_of(path)}: {error.strerror}; {cure_for(error)}") from error


def cure_for(error: OSError) -> str:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return "close some, or raise the limit with `ulimit -n`"
    return "get permission" if isinstance(error, PermissionError) else "check the path"
