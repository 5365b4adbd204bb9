"""Qwen3-Coder, and Qwen3.5 and later. A string is bare text, so the tool's schema gives the types.

<tool_call>
<function=f>
<parameter=x>
1
</parameter>
</function>
</tool_call>

Models often leave out `<tool_call>`, and sometimes `</parameter>`.
"""

import re
from contextlib import suppress
from typing import Any

from warpfuse.chat import schemas
from warpfuse.chat.formats import json_calls
from warpfuse.chat.formats.base import Format
from warpfuse.chat.formats.hermes import CLOSER, OPENER
from warpfuse.chat.lark import Lark, quote, text_of_length
from warpfuse.chat.parser import ReplyParser
from warpfuse.chat.scanner import MalformedError, Parse, Scanner
from warpfuse.chat.schemas import Schema
from warpfuse.chat.values import Write, read_value, read_whole, text_writer, to_json

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_AFTER_VALUE = (_PARAMETER, _FUNCTION_END, CLOSER)
_VALUE_ENDS = (f"\n{_PARAMETER_END}", _PARAMETER_END, f"\n{_PARAMETER}", f"\n{_FUNCTION_END}")
_KEY = re.compile(r"[^>\n\ud800-\udfff]*")


class QwenXml(Format):
    name = "qwen_xml"
    signature = _PARAMETER
    markers = (OPENER, CLOSER)
    openers = (OPENER, _FUNCTION)

    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        if opener == OPENER and not (yield from reply.accept(_FUNCTION)):
            yield from json_calls.read(reply, CLOSER)
            return
        name = yield from reply.span(json_calls.NAME)
        yield from reply.expect(">")
        reply.start_call(name)
        root = reply.rules.tools[name].parameters if name in reply.rules.tools else {}
        unseen, others = _properties(root), root.get("additionalProperties")
        separator = ""
        while (tag := (yield from reply.expect(*_AFTER_VALUE))) == _PARAMETER:
            key = (yield from reply.span(_KEY)).strip()
            yield from reply.take(">")
            reply.write_arguments(f"{separator}{to_json(key)}: ")
            schema = unseen.pop(key, others if isinstance(others, dict) else None)
            opening = yield from reply.sees('"', "{", "[")
            if opening and _is_json(schema, root, opening, reply.rules.binds(name)):
                yield from read_value(reply, reply.write_arguments)
                yield from reply.accept(_PARAMETER_END)
            else:
                yield from _read_bare(reply, schemas.types_of(schema, root), unseen)
            separator = ", "
        reply.end_call()
        if tag != CLOSER:
            yield from reply.close(CLOSER)

    def rule_after(self, lark: Lark, opener: str) -> str:
        calls = (f"{quote(f'{name}>')} {_rule(lark, x)}" for name, x in lark.parameters.items())
        call = lark.rule(lark.either(calls) + " " + lark.literal(f"\n{_FUNCTION_END}\n{CLOSER}"))
        start = lark.literal(f"\n{_FUNCTION}") if opener == OPENER else ""
        return start + " " + lark.calls(call, f"\n{OPENER}\n{_FUNCTION}") + r' "\n"?'


def _properties(root: Schema) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in [root, *schemas.branches({k: v for k, v in root.items() if k != "type"}, root)]:
        if isinstance(each, dict) and isinstance(each.get("properties"), dict):
            found |= each["properties"]
    return found


def _is_json(schema: Any, root: Schema, opening: str, is_bound: bool) -> bool:
    """A grammar has a value in JSON unless it is a string that can be bare."""
    if is_bound and schema is not None:
        return _bare_text(schema, root) is None
    types = schemas.types_of(schema, root)
    return opening != '"' and bool(types) and str not in types


def _read_bare(reply: ReplyParser, types: set[type], unseen: Schema) -> Parse[None]:
    write = reply.write_arguments
    yield from reply.take("\n")
    if types - {type(None)} == {str}:
        nulls = [word + end for word in ("null", "None") for end in _VALUE_ENDS[:2]]
        if type(None) in types and (yield from reply.take(*nulls)):
            write("null")
            return
        write('"')
        yield from _read_text(reply, text_writer(reply, write), unseen)
        write('"')
    else:
        pieces: list[str] = []
        yield from _read_text(reply, pieces.append, unseen)
        write(to_json((yield from _typed(reply, "".join(pieces), types))))


def _read_text(reply: ReplyParser, write: Write, unseen: Schema) -> Parse[None]:
    """A value may spell the tags itself, so one ends it only if the call goes on from there."""
    is_exact = reply.rules.constrains_calls  # then the grammar's end is the only one
    while tag := (yield from reply.until(write, *_VALUE_ENDS[: 1 if is_exact else None])):
        start = reply.position
        yield from reply.take(tag)
        if tag.endswith(_PARAMETER_END):
            if (yield from reply.sees(*_AFTER_VALUE)):
                return
        elif (yield from _goes_on(reply, tag, unseen)):
            reply.position = start
            return
        write(tag)
    raise MalformedError


def _goes_on(reply: ReplyParser, tag: str, unseen: Schema) -> Parse[bool]:
    if tag.endswith(_PARAMETER):
        return bool((yield from reply.sees(*(f"{key}>" for key in unseen))))
    return bool((yield from reply.sees(CLOSER)) or (yield from reply.sees_end()))


def _typed(reply: ReplyParser, text: str, types: set[type]) -> Parse[Any]:
    scanner = Scanner(reply.markers, text, has_ended=True)
    with suppress(MalformedError):
        value = yield from read_whole(scanner)
        fits = type(value) in types or str not in types
        if fits and not isinstance(value, str) and (yield from scanner.sees_end()):
            return value
    return text.translate(reply.markers.spelled)


def _rule(lark: Lark, root: Schema) -> str:
    """The parameters of a call."""
    is_reference = schemas.keywords(root) == {"type", "$ref"}
    options = schemas.branches({"$ref": root["$ref"]}, root) if is_reference else [root]
    schema = options[0] if len(options) == 1 else {}
    if not schemas.is_plain(schema, "object", "properties", "required", "additionalProperties"):
        raise ValueError(
            "this model writes each parameter by itself, so a tool's schema may have only "
            "properties, required and additionalProperties at its top"
        )
    if named := list(schemas.properties(schema)):
        rules = []
        for name, value, is_required in named:
            tag = quote(f"\n{_PARAMETER}{name}>")
            rules.append(f"({tag} {_value(lark, value, root)}){'' if is_required else '?'}")
        return " ".join(rules)
    if (others := schema.get("additionalProperties", True)) is False:
        return ""
    value = _value(lark, {"type": "string"} if others is True else others, root)
    return rf"(/\n{_PARAMETER}[\w$.-]+>/ {value})*"


def _value(lark: Lark, schema: Any, root: Schema) -> str:
    end = quote(f"\n{_PARAMETER_END}")
    if text := _bare_text(schema, root):
        return lark.shortest(rf'"\n" ({text}) {end}')
    return rf'"\n" {lark.json(schemas.standalone(schema, root))} {end}'


def _bare_text(schema: Any, root: Schema) -> str | None:
    """A part of a terminal, if its values are strings or null and can be told without quotes."""
    options: list[str] = []
    for each in schemas.branches(schema, root):
        values = schemas.constants(each)
        if values and all(isinstance(x, str) and "<" not in x for x in values):
            options += map(quote, values)
        elif schemas.is_plain(each, "string", "minLength", "maxLength"):
            # Or the end tag could pass for some of the characters that are required.
            options.append(text_of_length(each, start=r"[^\n]"))
        elif schemas.is_plain(each, "null"):
            options.append('"null"')
        else:
            return None
    return " | ".join(options) or None
