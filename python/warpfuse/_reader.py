"""Makes Events and a Completion of what a native request gives."""

from collections.abc import Mapping, Sequence
from typing import Any

from warpfuse import _native
from warpfuse.chat.tool_calls import ToolCallParser
from warpfuse.results import Completion, Event

Tools = Sequence[Mapping[str, Any]]


class Reader:
    """With tools, their calls are taken out of the text. Its methods may block."""

    def __init__(self, request: _native.Stream, tools: Tools | None) -> None:
        self._request = request
        self._tools = tools
        self._parser = ToolCallParser(tools) if tools else None

    def next_event(self, merge: bool) -> Event | None:
        fields = self._request.next(merge)
        if self._parser is None:
            return None if fields is None else Event(**fields)
        if fields is not None:
            fields["text"], fields["tool_calls"] = self._parser.push(fields["text"])
            return Event(**fields)
        text, calls = self._parser.push("", last=True)
        if not text and not calls:
            return None
        return Event(text=text, tool_calls=calls, token_ids=[], logprobs=[], top_logprobs=[])

    def completion(self) -> Completion:
        fields = self._request.completion()
        if self._tools:
            parser = ToolCallParser(self._tools)
            fields["text"], fields["tool_calls"] = parser.push(fields["text"], last=True)
            if fields["tool_calls"] and fields["finish_reason"] == "stop":
                fields["finish_reason"] = "tool_calls"
        return Completion(**fields)
