"""Calls in JSON, which several formats share: `{"name": "f", "arguments": {"x": 1}}`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from warpfuse.chat.lark import Lark, quote
from warpfuse.chat.scanner import SPACE, MalformedError, Parse
from warpfuse.chat.values import from_json, read_items, read_key, read_whole, to_json

if TYPE_CHECKING:
    from warpfuse.chat.parser import ReplyParser
    from warpfuse.results import ToolCall

NAME = re.compile(r"[^\s<>(){}\[\]\ud800-\udfff]*")  # of a tool, where it has no quotes

_ARGUMENTS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "function", "type", "id")
# How a call without markers starts, as far as a grammar can tell it from other text.
_BARE_START = rf'{SPACE}\{{{SPACE}("type": ?"function",{SPACE})?"name": ?'
_LIST_START = rf"{SPACE}\["


def write(call: ToolCall, key: str = "arguments") -> str:
    return to_json({"name": call.name, key: call.arguments})


def write_list(calls: Sequence[ToolCall]) -> str:
    return f"[{', '.join(map(write, calls))}]"


def read(reply: ReplyParser, *closers: str, in_list: bool = False) -> Parse[None]:
    """Reads calls, singly or in a list, and then a closer if one follows."""
    in_list = in_list or bool((yield from reply.accept("[")))
    while True:
        yield from _read_call(reply, closers)
        reply.end_call()
        if not (yield from _continues(reply)):
            break
    if in_list:
        yield from reply.accept("]")
    yield from reply.close(*closers)


def read_bare(reply: ReplyParser) -> Parse[None]:
    """Reads calls that have no markers, which count only if nothing else follows them."""
    start = reply.position
    in_list = yield from reply.accept("[")
    if reply.rules.constrains_calls and not (yield from _is_bound(reply, start)):
        raise MalformedError
    yield from _read_call(reply, (), is_bare=True)

    # The first call streams, but ends only once the rest of the reply is known.
    second = reply.position
    while (yield from _continues(reply)):
        yield from read_whole(reply)
    yield from reply.accept("]" if in_list else ";")
    if not (yield from reply.sees_end()):
        raise MalformedError
    end, reply.position = reply.position, second
    reply.end_call()
    while (yield from _continues(reply)):
        yield from _read_call(reply, (), is_bare=True)
        reply.end_call()
    reply.position = end


def read_arguments(reply: ReplyParser, name: str) -> Parse[None]:
    """Starts a call, and reads its object."""
    yield from reply.expect("{")
    reply.start_call(name)
    yield from read_items(reply, reply.write_arguments, "}")


def rule(lark: Lark, key: str = "arguments", more: str = "") -> str:
    """`more` may follow the arguments."""

    def call(name: str) -> str:
        start = quote(f'{{"name": {to_json(name)}, "{key}": ')
        return f'{start} {lark.json(lark.parameters[name])} {more} "}}"'

    return lark.either(map(call, lark.parameters))


def list_rule(lark: Lark, more: str = "") -> str:
    """Without its opening bracket."""
    return f'{lark.calls(rule(lark, more=more), ", ")} "]"'


def bare_start(lark: Lark) -> str:
    """A part of a terminal."""
    names = " | ".join(quote(to_json(name)) for name in lark.parameters)
    return f"/({_LIST_START})?{_BARE_START}/ ({names})"


def bare_rule(lark: Lark) -> str:
    def call(before: str) -> str:
        return lark.either(
            f"{lark.terminal(f'/{before}{_BARE_START}/ {quote(to_json(name))}')} "
            f'/,{SPACE}"({"|".join(_ARGUMENTS)})": ?/ {lark.json(schema)} /{SPACE}\\}}/'
            for name, schema in lark.parameters.items()
        )

    more = "" if lark.one_call else f"(/[,;]/ {call('')})*"
    return f"{call('')} {more} | {call(_LIST_START)} {more} /{SPACE}\\]/"


def _is_bound(reply: ReplyParser, start: int) -> Parse[bool]:
    """Whether the grammar took this for a call too, and so binds its arguments."""
    here = reply.position
    yield from reply.until(lambda _: None, *map(to_json, reply.rules.tools), "}")
    opening, reply.position = reply.text[start : reply.position], here
    return bool(re.fullmatch(f"({_LIST_START})?{_BARE_START}", opening))


def _continues(reply: ReplyParser) -> Parse[bool]:
    start = reply.position
    yield from reply.accept(",", ";")
    if (yield from reply.sees("{")):
        return True
    reply.position = start
    return False


def _read_call(reply: ReplyParser, closers: Sequence[str], is_bare: bool = False) -> Parse[None]:
    """Starts a call and writes its arguments, as they come if its name came first."""
    fields: dict[str, Any] = {}
    has_started = False
    yield from reply.expect("{")
    while not (yield from reply.accept("}")):
        key = yield from read_key(reply)
        if (is_bare and key not in (*_ARGUMENTS, *_OTHER_KEYS)) or key in fields:
            raise MalformedError
        name = fields.get("name")
        if key in _ARGUMENTS and has_started:
            raise MalformedError
        if key in _ARGUMENTS and isinstance(name, str) and (yield from reply.sees("{")):
            yield from read_arguments(reply, name)
            has_started = True
        else:
            fields[key] = yield from read_whole(reply)
        if is_bare and key == "name" and str(fields[key]) not in reply.rules.tools:
            raise MalformedError
        if has_started and (yield from reply.sees(*closers)):  # the last brace is missing
            return
        if (yield from reply.expect(",", "}")) == "}":
            break
    if not has_started:
        _start_whole(reply, fields, is_bare)


def _start_whole(reply: ReplyParser, fields: dict[str, Any], is_bare: bool) -> None:
    if isinstance(fields.get("function"), dict):  # as in OpenAI's API
        fields = fields["function"]
    name = fields.get("name", fields.get("function"))
    arguments = fields.get("arguments", fields.get("parameters", None if is_bare else {}))
    if isinstance(arguments, str):
        arguments = from_json(arguments.strip() or "{}")
    is_description = "description" in fields
    if not isinstance(name, str) or not isinstance(arguments, dict) or is_description:
        raise MalformedError
    reply.start_call(name)
    reply.write_arguments(to_json(arguments)[1:-1])
