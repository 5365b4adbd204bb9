"""Stop strings that leave a reply's reasoning alone, which the engine's own cannot."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from warpfuse import _native
from warpfuse.chat.rules import ReplyRules
from warpfuse.chat.scanner import Parse, Scanner

Fields = dict[str, Any]  # of a native event or completion

_PER_TOKEN = ("token_ids", "logprobs", "top_logprobs")


class StopWatcher:
    """Stands in for a native request that was not told of its stop strings.

    Whoever waits for it reads the request, and cancels that at a match. Any tokens that came
    meanwhile are dropped, so the reply does not depend on how soon that was.
    """

    def __init__(
        self, request: _native.Stream, rules: ReplyRules, stops: Sequence[str], min_tokens: int
    ) -> None:
        self._request = request
        self._text = _StoppedText(rules, stops)
        self._min_tokens = min_tokens
        self._reading = threading.Lock()
        self._events: deque[Fields] = deque()
        self._pieces: list[str] = []
        self._tokens = 0
        self._has_ended = False

    def wait_for_event(self, seconds: float) -> bool:
        self._read(0.0 if self._events else seconds)
        return self._has_ended or bool(self._events)

    def wait_for_end(self, seconds: float) -> bool:
        """It gives up at each token, so that its caller can look at other requests."""
        self._read(seconds)
        return self._has_ended and self._request.wait_for_end(seconds)

    def next(self, merge: bool) -> Fields | None:
        while not self.wait_for_event(1.0):  # another reader took the event
            pass
        if not self._events:
            return None if self._text.has_stopped else self._request.next(merge)
        fields = self._events.popleft()
        while merge and self._events:
            more = self._events.popleft()
            for name in ("text", *_PER_TOKEN):
                fields[name] += more[name]
        return fields

    def completion(self) -> Fields:
        fields = self._request.completion()
        if self._text.has_stopped:
            fields |= {name: fields[name][: self._tokens] for name in _PER_TOKEN}
            fields["speculated_tokens"] = min(fields["speculated_tokens"], self._tokens - 1)
            fields |= {"text": "".join(self._pieces), "finish_reason": "stop"}
        return fields

    def _read(self, seconds: float) -> None:
        if not self._has_ended and self._request.wait_for_event(seconds):
            with self._reading:
                while not self._has_ended and self._request.wait_for_event(0.0):
                    self._read_token()

    def _read_token(self) -> None:
        try:
            fields = self._request.next(False)
        except Exception:  # the request raises it again, once the events before it are read
            self._has_ended = True
            return
        is_last = fields is None
        fields = fields or {"text": "", **{name: [] for name in _PER_TOKEN}}
        ids = fields["token_ids"]
        self._tokens += len(ids)
        may_stop = self._tokens > self._min_tokens
        fields["text"] = self._text.push(ids, fields["text"], may_stop, is_last)
        if fields["text"] or not is_last:
            self._pieces.append(fields["text"])
            self._events.append(fields)
        if self._text.has_stopped:
            self._request.cancel()
        self._has_ended = is_last or self._text.has_stopped


class _StoppedText:
    """Lets through the reasoning that opens a reply, and then the text before a stop string."""

    def __init__(self, rules: ReplyRules, stops: Sequence[str]) -> None:
        self.has_stopped = False
        self._stops = stops
        self._held = ""  # what may yet open reasoning, or grow into a stop string
        self._scanner = Scanner(rules.markers)
        self._is_reasoning = False
        self._steps: Parse[None] | None = self._skip_reasoning(rules)

    def push(self, ids: list[int], text: str, may_stop: bool, is_last: bool) -> str:
        """Takes the text of one token or none, and gives what is now safe to send."""
        reasoning = ""
        if self._steps:
            scanner, markers = self._scanner, self._scanner.markers
            surrogate = markers.surrogates.get(ids[0]) if ids else None
            token = markers.tokens[surrogate].text if surrogate else ""
            scanner.text += text.removesuffix(token) + (surrogate or "")
            scanner.has_ended = is_last
            text, self._held = self._held + text, ""
            if next(self._steps, "finished") is None:
                self._held = "" if self._is_reasoning else text
                return text if self._is_reasoning else ""
            self._steps = None
            answer = scanner.text[scanner.position :].translate(markers.visible)
            reasoning, text = text.removesuffix(answer), answer
        return reasoning + self._before_stop(text, may_stop, is_last)

    def _skip_reasoning(self, rules: ReplyRules) -> Parse[None]:
        scanner, (opening, closing, _) = self._scanner, rules.reasoning
        if rules.start == "reasoning" or (yield from scanner.accept(opening)):
            self._is_reasoning = True
            yield from scanner.until(lambda _: None, closing)
            yield from scanner.take(closing)
            yield from scanner.skip_space()

    def _before_stop(self, new: str, may_stop: bool, is_last: bool) -> str:
        """As in the engine, a match must end in the new text, and the first to start wins."""
        text = self._held + new
        found = (text.find(x, max(len(self._held) - len(x) + 1, 0)) for x in self._stops)
        if may_stop and (matches := [start for start in found if start >= 0]):
            self.has_stopped = True
            return text[: min(matches)]
        starts = (i for i in range(len(text)) if any(x.startswith(text[i:]) for x in self._stops))
        safe = len(text) if is_last else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
