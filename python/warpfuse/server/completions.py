"""/v1/completions."""

import codecs
from collections.abc import Callable, Iterator, Sequence

from warpfuse.async_stream import AsyncStream
from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event
from warpfuse.server.call import Call, Json
from warpfuse.server.fields import Fields
from warpfuse.server.settings import ServerSettings
from warpfuse.server.tokens import spelling_of

_DEFAULT_MAX_TOKENS = 16  # OpenAI's

# A token, its log-probability and its alternatives. A prompt's first token has neither.
_Scored = tuple[int, float | None, dict[int, float] | None]


class CompletionCall(Call):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: Fields, engine: InferenceEngine, settings: ServerSettings) -> None:
        super().__init__(fields, engine, settings)
        self._prompts = _read_prompts(fields)
        self.prompt_count = len(self._prompts)
        self._echoes: bool = fields.take("echo", bool, default=False)
        self.options["logprobs"] = fields.take("logprobs", int)
        self._scores = self.options["logprobs"] is not None
        self.options["prompt_logprobs"] = self._echoes and self._scores
        if self.options["max_tokens"] is None:
            self.options["max_tokens"] = _DEFAULT_MAX_TOKENS
        fields.one_of("best_of", self.n)
        fields.one_of("suffix", "")
        fields.finish()
        self._choices: list[_Choice] = []

    def start(self) -> Iterator[AsyncStream]:
        for prompt in self._prompts:
            ids = self.engine.tokenize(prompt) if isinstance(prompt, str) else prompt
            text = prompt if isinstance(prompt, str) else ""
            if (self._echoes or self._scores) and not isinstance(prompt, str):
                text = self.engine.detokenize(ids, skip_special_tokens=False)
            for options in self.options_of_choices():
                self._choices.append(
                    _Choice(self.token_bytes, text, ids, self._echoes, self._scores)
                )
                yield self.engine.astream(ids, **options)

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


def _read_prompts(fields: Fields) -> list[str | list[int]]:
    prompt = fields.require("prompt", str, list)
    prompts = prompt if prompt and type(prompt) is list and type(prompt[0]) is not int else [prompt]
    if prompt == [] or not all(isinstance(each, str | list) for each in prompts):
        fields.refuse("prompt", "must be a string, an array of token ids, or an array of either")
    return prompts
