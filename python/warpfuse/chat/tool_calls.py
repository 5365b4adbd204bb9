"""Takes tool calls out of a reply. The result does not depend on how the reply arrives in pieces.

Hermes and Qwen write `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` anywhere. Llama 3
replies with nothing but `{"name": ..., "parameters": {...}}`, or several of those. Whatever is not
a well-formed call stays text.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from warpfuse import _strict_json
from warpfuse.results import ToolCall

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_SEPARATOR = re.compile(r"[\s;,]*")
# Up to the first closing tag that is not within a JSON string.
_BODY = re.compile(r'(?:[^"<]|"(?:[^"\\]|\\.)*"|<(?!/tool_call>))*(?=</tool_call>)', re.DOTALL)


class ToolCallParser:
    def __init__(self, tools: Iterable[Mapping[str, Any]]) -> None:
        functions = (tool.get("function", tool) for tool in tools)
        self._names = [each.get("name") for each in functions if isinstance(each, Mapping)]
        self._held = ""
        self._at_start = True
        self._in_call = False
        self._after_call = False
        self._has_text = False

    def push(self, piece: str, *, last: bool = False) -> tuple[str, list[ToolCall]]:
        """The text and the calls that are now certain. Spaces before a call are dropped, and
        those after it unless they part two texts.
        """
        self._held += piece
        if self._in_call and not last and _CLOSE not in self._held[-len(piece) - len(_CLOSE) :]:
            return "", []
        if self._at_start:
            if self._held.lstrip()[:1] in ("", "{") and not last:
                return "", []
            self._at_start = False
            calls = _read_calls(self._held) if self._held.lstrip().startswith("{") else []
            if calls and all(call.name in self._names for call in calls):
                self._held = ""
                return "", calls
        return self._take_tagged(last)

    def _take_tagged(self, last: bool) -> tuple[str, list[ToolCall]]:
        text = ""
        calls: list[ToolCall] = []
        while (start := self._held.find(_OPEN)) >= 0:
            text += self._release(len(self._held[:start].rstrip()))
            inside = self._held.index(_OPEN) + len(_OPEN)
            body = _BODY.match(self._held, inside) if _CLOSE in self._held else None
            self._in_call = not body and not last
            if self._in_call:
                return text, calls
            end = body.end() if body else len(self._held)
            if found := _read_calls(self._held[inside:end]):
                calls += found
                self._held = self._held[end + len(_CLOSE) :]
                self._after_call = True
            else:
                text += self._release(inside)
        certain = self._held if last else _without_start_of_tag(self._held).rstrip()
        return text + self._release(len(certain)), calls

    def _release(self, size: int) -> str:
        text, self._held = self._held[:size], self._held[size:]
        if self._after_call:
            text = text if self._has_text and text.strip() else text.lstrip()
            self._after_call = not text
        self._has_text |= bool(text)
        return text


def _without_start_of_tag(text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and _OPEN.startswith(text[start:]) else text


def _read_calls(text: str) -> list[ToolCall]:
    """Empty unless `text` is nothing but calls, singly or in lists."""
    values: list[Any] = []
    place = len(text) - len(text.lstrip())
    while place < len(text):
        try:
            value, place = _strict_json.read_prefix(text, place)
        except ValueError:
            return []
        values += value if isinstance(value, list) else [value]
        if separator := _SEPARATOR.match(text, place):
            place = separator.end()

    calls = []
    for value in values:
        match value:
            case {"name": str(name), "arguments": dict(given)} | {
                "name": str(name),
                "parameters": dict(given),
            }:
                calls.append(ToolCall(name=name, arguments=given))
            case _:
                return []
    return calls
