"""Turns a value into JSON while the model is still writing it.

Besides JSON it reads what models write in its place: Python's quotes and constants, Gemma's bare
keys and quote token, line breaks and stray backslashes in strings, and trailing commas.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from warpfuse.chat.scanner import MalformedError, Parse, Scanner

Write = Callable[[str], object]

GEMMA_QUOTE = '<|"|>'
BARE_KEY = re.compile(r"""[^:,"'<>(){}\[\]\ud800-\udfff]*""")
_QUOTES = ('"', "'", GEMMA_QUOTE)
_WORD = re.compile(r"[\w+.-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_CONSTANTS = {word: word for word in ("true", "false", "null")}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_MAX_DEPTH = 100


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise MalformedError
    return number


# Python's own also takes NaN and infinities, which no other program could read back.
_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str) -> Any:
    try:
        value, end = _DECODER.raw_decode(text)
        to_json(value).encode()  # an escape may name half of a surrogate pair
    except (ValueError, RecursionError):
        raise MalformedError from None
    if text[end:].strip():
        raise MalformedError
    return value


def text_writer(scanner: Scanner, write: Write) -> Write:
    """Writes plain text as the inside of a JSON string."""
    return lambda text: write(to_json(text.translate(scanner.markers.spelled))[1:-1])


def read_whole(scanner: Scanner) -> Parse[Any]:
    pieces: list[str] = []
    yield from read_value(scanner, pieces.append)
    return from_json("".join(pieces))


def read_value(scanner: Scanner, write: Write, depth: int = 0) -> Parse[None]:
    if depth > _MAX_DEPTH:
        raise MalformedError
    opening = yield from scanner.accept("{", "[", *_QUOTES)
    if opening in _QUOTES:
        yield from _read_string(scanner, write, opening)
    elif opening:
        closing = "}" if opening == "{" else "]"
        write(opening)
        yield from read_items(scanner, write, closing, depth + 1)
        write(closing)
    else:
        yield from scanner.skip_space()
        word = yield from scanner.span(_WORD)
        if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
            raise MalformedError
        write(_CONSTANTS.get(word, word))


def read_items(scanner: Scanner, write: Write, closing: str, depth: int = 0) -> Parse[None]:
    """The inside of an array if `closing` is "]", or else of an object. Takes `closing` too."""
    separator = ""
    while not (yield from scanner.accept(closing)):
        write(separator)
        if closing != "]":
            write(to_json((yield from read_key(scanner))) + ": ")
        yield from read_value(scanner, write, depth)
        if (yield from scanner.expect(",", closing)) == closing:
            return
        separator = ", "


def read_key(scanner: Scanner) -> Parse[str]:
    """Takes the colon too."""
    if (yield from scanner.sees(*_QUOTES)):
        key: str = yield from read_whole(scanner)
    elif not (key := (yield from scanner.span(BARE_KEY)).strip()):
        raise MalformedError
    yield from scanner.expect(":")
    return key


def _read_string(scanner: Scanner, write: Write, quote: str) -> Parse[None]:
    write('"')
    write_text = text_writer(scanner, write)
    stops = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while (stop := (yield from scanner.until(write_text, *stops))) == "\\":
        pair = yield from scanner.peek(2)
        if escape := _ESCAPE.match((yield from scanner.peek(6)) if pair == r"\u" else pair):
            write(escape[0])
            scanner.position += escape.end()
        else:
            write_text((yield from scanner.take(r"\'", "\\"))[-1])
    if not stop:
        raise MalformedError
    yield from scanner.take(quote)
    write('"')
