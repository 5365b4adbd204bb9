"""Gemma 4. Keys are bare and sorted, and a string lies between quote tokens, with no escapes.

<|channel>thought
Hm.<channel|><|tool_call>call:f{n:42,s:<|"|>text<|"|>}<tool_call|>
"""

from typing import Any

from warpfuse.chat import schemas
from warpfuse.chat.formats import json_calls
from warpfuse.chat.formats.base import Format, Reasoning
from warpfuse.chat.lark import Lark, quote, text_of_length
from warpfuse.chat.parser import ReplyParser
from warpfuse.chat.scanner import Parse
from warpfuse.chat.schemas import Schema
from warpfuse.chat.values import BARE_KEY, GEMMA_QUOTE, read_items, to_json

_OPENER, _CLOSER = "<|tool_call>", "<tool_call|>"


class Gemma4(Format):
    name = "gemma4"
    signature = r"<\|tool_call>"
    markers = (_OPENER, _CLOSER, GEMMA_QUOTE, "<|channel>")
    openers = (_OPENER,)
    reasoning = Reasoning("<|channel>thought", "<channel|>")
    stops = ("<turn|>", "<|tool_response>")

    def read_calls(self, reply: ReplyParser, opener: str) -> Parse[None]:
        yield from reply.accept("call:", ":")
        yield from reply.skip_space()
        name = yield from reply.span(json_calls.NAME)
        opening = yield from reply.expect("{", "(")
        # It may put a namespace of its own before the name.
        reply.start_call(name if name in reply.rules.tools else name.rpartition(":")[2])
        yield from read_items(reply, reply.write_arguments, "}" if opening == "{" else ")")
        reply.end_call()
        yield from reply.accept(_CLOSER)

    def rule_after(self, lark: Lark, opener: str) -> str:
        calls = (
            f"{quote('call:' + name)} {_Values(lark, schema).rule(schema)} {lark.literal(_CLOSER)}"
            for name, schema in lark.parameters.items()
        )
        return lark.calls(lark.either(calls), _OPENER)


class _Values:
    """The grammar of a schema. What it cannot express is written in JSON, which parses too."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root

    def rule(self, schema: Any) -> str:
        name, is_new = self._lark.declare((id(self._root), to_json(schema)))
        if is_new:
            options = schemas.branches(schema, self._root)
            if any(isinstance(each, dict) and not schemas.keywords(each) for each in options):
                options = [{"type": kind} for kind in schemas.TYPES]
            own = [self._own_rule(each) for each in options]
            if rest := [each for each, rule in zip(options, own, strict=True) if not rule]:
                own.append(self._lark.json(schemas.standalone({"anyOf": rest}, self._root)))
            self._lark.define(name, " | ".join(filter(None, own)))
        return name

    def _own_rule(self, schema: Any) -> str | None:
        values = schemas.constants(schema)
        if values and all(isinstance(x, str) and GEMMA_QUOTE not in x for x in values):
            mark = self._lark.literal(GEMMA_QUOTE)
            return f"{mark} ({' | '.join(map(quote, values))}) {mark}"
        if schemas.is_plain(schema, "string", "minLength", "maxLength"):
            return self._lark.text_until(GEMMA_QUOTE, text_of_length(schema), start=GEMMA_QUOTE)
        if schemas.is_plain(schema, "array", "items", "minItems", "maxItems"):
            return self._array(schema)
        if schemas.is_plain(schema, "object", "properties", "required", "additionalProperties"):
            return self._object(schema)
        return None

    def _array(self, schema: Schema) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not isinstance(least, int) or not (most is None or (isinstance(most, int) and most > 1)):
            return None
        item = self.rule(schema.get("items", True))
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        lark = self._lark
        named = sorted(schemas.properties(schema), key=lambda each: each[0].lower())
        if not named and (others := schema.get("additionalProperties", True)) is not False:
            member = rf"/[\w$.-]+:/ {self.rule(others)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        first = later = '"}"'  # what may follow if no member, or some member, has been written
        for name, value, is_required in reversed(named):
            is_bare = name == name.strip() and name and BARE_KEY.fullmatch(name)
            member = (
                f"{quote((name if is_bare else to_json(name)) + ':')} {self.rule(value)} {later}"
            )
            first = lark.either([member] if is_required else [member, first])
            later = lark.either([f'"," {member}'] if is_required else [f'"," {member}', later])
        return f'"{{" {first}'
