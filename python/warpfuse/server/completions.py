"""/v1/completions."""

import codecs
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import Field, model_validator

from warpfuse._arguments import as_token_ids
from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event
from warpfuse.server import limits
from warpfuse.server.call import Call
from warpfuse.server.sampling import GenerationRequest
from warpfuse.server.settings import ServerSettings
from warpfuse.server.tokens import spelling_of
from warpfuse.server.validation import Items, Json, or_else, refuse

_Prompt = str | Annotated[list[int], Field(fail_fast=True)]

# A token, its log-probability and its alternatives. A prompt's first token has neither.
_Scored = tuple[int, float | None, dict[int, float] | None]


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


class CompletionCall(Call):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, request: CompletionRequest, engine: InferenceEngine, settings: ServerSettings
    ) -> None:
        super().__init__(request, engine, settings, len(request.prompts))
        self._scores = request.logprobs is not None
        self.prompts = [self._tokenize(prompt) for prompt in request.prompts]
        limits.check_logprobs(self.prompts, self.options, engine, settings)
        self._choices: list[_Choice] = []
        for prompt, ids in zip(request.prompts, self.prompts, strict=True):
            text = prompt if isinstance(prompt, str) else ""
            if (request.echo or self._scores) and not isinstance(prompt, str):
                text = engine.detokenize(ids, skip_special_tokens=False)
            self._choices += [
                _Choice(self.token_bytes, text, ids, request.echo, self._scores)
                for _ in range(self.n)
            ]

    def whole_choice(self, index: int, completion: Completion) -> Json:
        shown = self._choices[index].show(completion)
        return {"index": index, **shown, "finish_reason": completion.finish_reason}

    def chunk_choice(self, index: int, event: Event) -> Json | None:
        shown = self._choices[index].show(event)
        if not shown["text"] and not self._scores:
            return None
        return {"index": index, **shown, "finish_reason": None}

    def last_choice(self, index: int, completion: Completion) -> Json:
        nothing = Event(text="", token_ids=[], logprobs=[], top_logprobs=[])
        shown = self._choices[index].show(nothing)  # the echo, if no event came
        return {"index": index, **shown, "finish_reason": completion.finish_reason}

    def _tokenize(self, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            limits.check_length(len(prompt), self.engine)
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
    ) -> None:
        self._token_bytes = token_bytes
        self._echo = (text, ids) if echoes else None
        self._scores = scores
        self._offset = len(text)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show(self, part: Event | Completion) -> Json:
        (text, ids), self._echo = self._echo or ("", []), None
        if not self._scores:
            return {"text": text + part.text, "logprobs": None}

        # Counted back from its end, since the prompt's text lacks the tokens that were added.
        spelled = b"".join(map(self._token_bytes, ids))
        self._offset -= len(spelled.decode(errors="replace"))
        scores = [None, *part.prompt_logprobs], [None, *part.prompt_top_logprobs]
        tokens: list[_Scored] = [
            *zip(ids, *scores, strict=False),
            *zip(part.token_ids, part.logprobs, part.top_logprobs, strict=True),
        ]
        return {"text": text + part.text, "logprobs": self._table(tokens)}

    def _table(self, tokens: Sequence[_Scored]) -> Json:
        return {
            "tokens": [self._spell(token) for token, _, _ in tokens],
            "token_logprobs": [logprob for _, logprob, _ in tokens],
            "top_logprobs": [self._alternatives(*each) for each in tokens],
            "text_offset": [self._advance(token) for token, _, _ in tokens],
        }

    def _alternatives(
        self, token: int, logprob: float | None, top: dict[int, float] | None
    ) -> dict[str, float] | None:
        if logprob is None or top is None:
            return None
        spelled: dict[str, float] = {}
        for each, value in {**top, token: logprob}.items():
            spelled.setdefault(self._spell(each), value)
        return spelled

    def _spell(self, token: int) -> str:
        return spelling_of(self._token_bytes(token))

    def _advance(self, token: int) -> int:
        offset = self._offset
        self._offset += len(self._decoder.decode(self._token_bytes(token)))
        return max(offset, 0)
