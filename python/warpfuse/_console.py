"""The standard streams of the commands that run in Python, treated as warpfuse-cli treats them."""

import codecs
import io
import locale
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from warpfuse.errors import Error

_UTF16_STARTS = (b"\xfe", b"\xff")  # of the two byte-order marks; UTF-8 has neither byte


class OutputClosed(Exception):
    """Whoever read the output has left, as `head` does. That is no failure."""


def use_utf8() -> None:
    """Where the locale knows only ASCII, takes text to be UTF-8, as terminals and files are."""
    if _is_ascii(locale.nl_langinfo(locale.CODESET)):
        with suppress(locale.Error):
            # readline looks at the environment, and would take such bytes for keys with Alt.
            os.environ["LC_ALL"] = locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and _is_ascii(stream.encoding):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")


def text_argument(word: str) -> str:
    """Recovers the UTF-8 in an argument that an ASCII locale could not decode."""
    return word.encode(errors="surrogateescape").decode(errors="surrogateescape")


def piped_lines() -> Iterator[str]:
    """Each line of standard input as it arrives, in the encodings that a text file may have."""
    with open(sys.stdin.fileno(), "rb", closefd=False) as pipe:
        is_wide = pipe.peek(1).startswith(_UTF16_STARTS)
        try:
            for line in io.TextIOWrapper(pipe, "utf-16" if is_wide else "utf-8-sig", newline="\n"):
                if "\0" in line:  # the sign of UTF-16 without its mark
                    raise UnicodeError
                yield line.removesuffix("\n").removesuffix("\r")
        except UnicodeError:
            name = "UTF-16" if is_wide else "UTF-8"
            raise Error(f"standard input is not {name} text; save it as UTF-8") from None


def write(text: str) -> None:
    """Writes and flushes. What the locale's encoding lacks shows as "?"."""
    try:
        try:
            print(text, end="", flush=True)
        except UnicodeEncodeError:
            encoding = sys.stdout.encoding
            print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    except OSError as error:
        # Python would try the rest of its buffer again at exit, and complain.
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise OutputClosed from None
        raise Error(
            f"cannot write to standard output: {error.strerror}; make room, or send it elsewhere"
        ) from None


def _is_ascii(encoding: str) -> bool:
    with suppress(LookupError):
        return codecs.lookup(encoding).name == "ascii"
    return False
