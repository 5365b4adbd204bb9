"""Makes the Events and the Completion of a chat, by parsing the tokens of its reply."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

from warpfuse import _native
from warpfuse.chat.parser import ReplyParser, call_ids
from warpfuse.chat.rules import ReplyRules
from warpfuse.chat.stops import Fields, StopWatcher
from warpfuse.results import Completion, Event, TextLogprob

# A token's text depends on those before it only through an unfinished character or a first space.
_CONTEXT_TOKENS = 8
_FIELD_OF = {"reasoning": "reasoning", "text": "text", "broken_call": "text"}  # by a delta's kind


@dataclass(frozen=True)
class Reply:
    """What the replies to one prompt share."""

    params: _native.SamplingParams
    stops: Sequence[str]  # which `params` has too, if the engine is to match them
    rules: ReplyRules
    prompt: Sequence[int]
    tokenizer: _native.Tokenizer
    token_bytes: Callable[[], Sequence[bytes]]  # by id; a special token has none

    def reader(self, request: _native.Stream) -> ChatReader:
        if self.stops and not self.params["stop"]:
            watcher = StopWatcher(request, self.rules, self.stops, self.params["min_tokens"])
            return ChatReader(watcher, self)
        return ChatReader(request, self)


class ChatReader:
    """Its methods may block."""

    def __init__(self, request: _native.Stream | StopWatcher, reply: Reply) -> None:
        self.request = request
        self._reply = reply
        self._call_id = call_ids()
        self._decoder = _Decoder(reply, self._call_id)

    def next_event(self, merge: bool) -> Event | None:
        if (fields := self.request.next(merge)) is not None:
            self._decoder.parse(fields, last=False)
            return Event(**fields)
        if self._decoder.parser.has_ended:
            return None
        fields = {"text": "", "token_ids": [], "logprobs": [], "top_logprobs": []}
        self._decoder.parse(fields, last=True)
        return Event(**fields) if fields["deltas"] or fields["text_logprobs"] else None

    def completion(self) -> Completion:
        return self._completion

    @cached_property
    def _completion(self) -> Completion:
        decoder = _Decoder(self._reply, self._call_id)
        fields = self.request.completion()
        decoder.parse(fields, last=True)
        del fields["deltas"]
        if fields["finish_reason"] == "stop":
            fields["stop_string"] = decoder.stop_string()
            fields["finish_reason"] = "tool_calls" if decoder.parser.calls else "stop"
        return Completion(**fields, reasoning_tokens=decoder.reasoning_tokens())


class _Token(NamedTuple):
    id: int
    text: str
    logprob: float | None
    top_logprobs: dict[int, float]


class _Decoder:
    """The engine's text has no special tokens, and ends before a stop string. So a token goes to
    the parser only once the engine has let its text out.
    """

    def __init__(self, reply: Reply, call_id: Callable[[int], str]) -> None:
        self.parser = ReplyParser(reply.rules, call_id)
        self._reply = reply
        self._context = deque(reply.prompt[-_CONTEXT_TOKENS:], _CONTEXT_TOKENS)
        self._held: deque[_Token] = deque()
        self._released = ""  # the engine's text, from the first held token on
        self._starts: list[int] = []  # of the tokens in the parser's text
        self._scored: deque[tuple[_Token, int, int]] = deque()  # with their starts and ends
        self._spans_passed = 0

    def parse(self, fields: Fields, last: bool) -> None:
        """Changes the fields to those of a chat."""
        calls_before = len(self.parser.calls)
        ids = fields["token_ids"]
        is_plain = not (last or self._reply.stops or fields["logprobs"])
        if is_plain and self.parser.markers.surrogates.keys().isdisjoint(ids):
            text = fields["text"]  # as for most events, it matters not which token wrote what
        else:
            self._hold(fields)
            text = "".join(self._release(last))
        self._context += ids
        deltas = fields["deltas"] = self.parser.push(text, last=last)
        fields["text"] = fields["reasoning"] = ""
        for kind, piece, _ in deltas:
            if kind in _FIELD_OF:
                fields[_FIELD_OF[kind]] += piece
        fields["tool_calls"] = self.parser.calls[calls_before:]
        fields["text_logprobs"] = list(self._text_logprobs(last)) if self._scored else []

    def reasoning_tokens(self) -> int:
        spans = self.parser.spans["reasoning"]
        firsts = (max(bisect_left(self._starts, span.start + 1) - 1, 0) for span in spans)
        return sum(bisect_left(self._starts, span.end) for span in spans) - sum(firsts)

    def stop_string(self) -> str | None:
        unsent = "".join(token.text for token in self._held)[len(self._released) :]
        return min(filter(unsent.startswith, self._reply.stops), key=len, default=None)

    def _hold(self, fields: Fields) -> None:
        ids = fields["token_ids"]
        texts = self._reply.tokenizer.stream(list(self._context), ids)
        scores = fields["logprobs"] or repeat(None), fields["top_logprobs"] or repeat({})
        self._held += map(_Token, ids, texts, *scores)
        self._released += fields["text"]

    def _release(self, last: bool) -> Iterator[str]:
        markers = self.parser.markers
        place, used = len(self.parser.text), 0
        while self._held and used + len(self._held[0].text) <= len(self._released):
            token = self._held.popleft()
            text = self._released[used : used + len(token.text)]
            used += len(text)
            if surrogate := markers.surrogates.get(token.id):
                text = text.removesuffix(markers.tokens[surrogate].text) + surrogate
            self._starts.append(place)
            if token.logprob is not None:
                self._scored.append((token, place, place + len(text)))
            place += len(text)
            yield text
        self._released = self._released[used:]
        if last and self._released:  # what came before the stop string, in its first token
            if self._held and self._held[0].logprob is not None:
                self._scored.append((self._held[0], place, place + len(self._held[0].text)))
            yield self._released

    def _text_logprobs(self, last: bool) -> Iterator[TextLogprob]:
        """Of the tokens whose share of the text is now known."""
        spans = self.parser.spans["text"]
        while self._scored:
            token, start, end = self._scored[0]
            end = max(end, start + 1)  # the start of a character goes with the rest of it
            if not last and (not spans or spans[-1].end < end):
                return
            self._scored.popleft()
            while self._spans_passed < len(spans) and spans[self._spans_passed].end <= start:
                self._spans_passed += 1
            share = ""
            for index in range(self._spans_passed, len(spans)):
                if (span := spans[index]).start >= end:
                    break
                part = self.parser.text[max(start, span.start) : min(end, span.end)]
                share += part.translate(span.spellings)
            is_marker = token.id in self.parser.markers.surrogates
            is_whole = share and len(share) >= len(token.text) and not is_marker
            if data := self._reply.token_bytes()[token.id] if is_whole else share.encode():
                yield TextLogprob(data, token.logprob or 0.0, token.top_logprobs)
