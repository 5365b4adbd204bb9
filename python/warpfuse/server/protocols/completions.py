"""/v1/completions."""

import codecs
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field, model_validator

from warpfuse._arguments import as_token_ids
from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event
from warpfuse.server import limits
from warpfuse.server.encoding import spelling_of
from warpfuse.server.protocols.choices import ChoicesCall
from warpfuse.server.protocols.sampling import GenerationRequest
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Items, Json, or_else, refuse

_Prompt = str | Annotated[list[int], Field(fail_fast=True)]


class _Scored(NamedTuple):
    """A prompt's first token has no log-probability, and no alternatives."""

    spelling: bytes
    logprob: float | None
    top: dict[int, float] | None


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        _Prompt | Items[_Prompt],
        or_else("must be a string, an array of integer token ids, or an array of either"),
    ]
    max_tokens: int = 16  # OpenAI's
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None

    @model_validator(mode="after")
    def _check(self) -> "CompletionRequest":
        if self.prompt == []:
            refuse("must be a string, or an array that is not empty", field="prompt")
        if self.best_of not in (None, self.n):
            refuse("is supported only where it equals n", field="best_of")
        return self

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def sampling_options(self) -> Json:
        return super().sampling_options() | {
            "logprobs": self.logprobs,
            "prompt_logprobs": self.echo and self.logprobs is not None,
        }


class CompletionCall(ChoicesCall):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, request: CompletionRequest, engine: InferenceEngine, settings: ServerSettings
    ) -> None:
        super().__init__(request, engine, settings, len(request.prompts))
        self._scores = request.logprobs is not None
        prompts = [self._tokenize(prompt) for prompt in request.prompts]
        self.take_prompts(prompts)
        stops = [each.encode() for each in self.options["stop"]]
        self._choices: list[_Choice] = []
        for prompt, ids in zip(request.prompts, prompts, strict=True):
            text = prompt if isinstance(prompt, str) else ""
            if (request.echo or self._scores) and not isinstance(prompt, str):
                text = engine.detokenize(ids, skip_special_tokens=False)
            self._choices += [
                _Choice(self.token_bytes, text, ids, request.echo, self._scores, stops)
                for _ in range(self.n)
            ]

    def whole_choice(self, index: int, completion: Completion) -> Json:
        shown = self._choices[index].show(completion, completion.finish_reason)
        return {"index": index, **shown, "finish_reason": completion.finish_reason}

    def chunk_choice(self, index: int, event: Event) -> Json | None:
        shown = self._choices[index].show(event)
        if not shown["text"] and not self._scores:
            return None
        return {"index": index, **shown, "finish_reason": None}

    def last_choice(self, index: int, completion: Completion) -> Json:
        nothing = Event(text="", token_ids=[], logprobs=[], top_logprobs=[])
        shown = self._choices[index].show(nothing, completion.finish_reason)  # what it held back
        return {"index": index, **shown, "finish_reason": completion.finish_reason}

    def _tokenize(self, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            limits.check_length(len(prompt), self.engine, self.options["max_tokens"])
            return as_token_ids("prompt", prompt)
        limits.check_text(prompt, self.engine)
        return self.engine.tokenize(prompt)


class _Choice:
    """Shows one choice, whole or piece by piece."""

    def __init__(
        self,
        token_bytes: Callable[[int], bytes],
        text: str,
        ids: list[int],
        echoes: bool,
        scores: bool,
        stops: list[bytes],
    ) -> None:
        self._token_bytes = token_bytes
        self._echo = (text, ids) if echoes else None
        self._scores = scores
        self._stops = stops
        self._held: list[_Scored] = []
        self._offset = len(text)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show(self, part: Event | Completion, finish_reason: str | None = None) -> Json:
        """The last part comes with `finish_reason`."""
        (text, ids), self._echo = self._echo or ("", []), None
        if not self._scores:
            return {"text": text + part.text, "logprobs": None}

        # Counted back from its end, since the prompt's text lacks the tokens that were added.
        spellings = list(map(self._token_bytes, ids))
        self._offset -= len(b"".join(spellings).decode(errors="replace"))
        scores = [None, *part.prompt_logprobs], [None, *part.prompt_top_logprobs]
        tokens = list(map(_Scored, spellings, *scores))
        generated = map(self._token_bytes, part.token_ids)
        self._held += map(_Scored, generated, part.logprobs, part.top_logprobs)
        if finish_reason == "stop":
            self._drop_stop_string()
        tokens += self._release() if finish_reason is None else self._held
        return {"text": text + part.text, "logprobs": self._table(tokens)}

    def _release(self) -> list[_Scored]:
        """Keeps the tokens that a stop string would cover, if it ended in the latest."""
        count = len(self._held)
        if self._stops and count:
            count, reach = count - 1, max(map(len, self._stops)) - 1
            while count and reach > 0:
                count -= 1
                reach -= len(self._held[count].spelling)
        released, self._held = self._held[:count], self._held[count:]
        return released

    def _drop_stop_string(self) -> None:
        """Cuts the tokens where the text was cut, so that they join to it."""
        spelled = b"".join(each.spelling for each in self._held)
        last = len(spelled) - len(self._held[-1].spelling) if self._held else 0
        starts = (spelled.find(stop, max(last - len(stop) + 1, 0)) for stop in self._stops)
        excess = len(spelled) - min((x for x in starts if x >= 0), default=len(spelled))
        while excess > 0:
            token = self._held.pop()
            if (excess := excess - len(token.spelling)) < 0:
                self._held.append(token._replace(spelling=token.spelling[:-excess]))

    def _table(self, tokens: Sequence[_Scored]) -> Json:
        return {
            "tokens": [spelling_of(each.spelling) for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [self._alternatives(each) for each in tokens],
            "text_offset": [self._advance(each.spelling) for each in tokens],
        }

    def _alternatives(self, token: _Scored) -> dict[str, float] | None:
        if token.logprob is None or token.top is None:
            return None
        spelled: dict[str, float] = {}
        for each, logprob in token.top.items():
            spelled.setdefault(spelling_of(self._token_bytes(each)), logprob)
        spelled.setdefault(spelling_of(token.spelling), token.logprob)
        return spelled

    def _advance(self, spelling: bytes) -> int:
        offset = self._offset
        self._offset += len(self._decoder.decode(spelling))
        return max(offset, 0)
