"""What chat keeps for one loaded model."""

from dataclasses import replace
from functools import cache, partial

from warpfuse import _native
from warpfuse.chat.files import TemplateFiles
from warpfuse.chat.grammar import masks_of
from warpfuse.chat.prompt import ChatPrompt, Prompter, id_of
from warpfuse.chat.reader import Reply
from warpfuse.chat.rules import ReplyRules
from warpfuse.constraints import Constraints
from warpfuse.results import EngineInfo
from warpfuse.sampling import SamplingParams, constraint_of, to_native


class ChatModel:
    def __init__(
        self, files: TemplateFiles, tokenizer: _native.Tokenizer, info: EngineInfo
    ) -> None:
        self._files = files
        self._tokenizer = tokenizer
        self._info = info
        self._prompters = cache(partial(Prompter, files, tokenizer))
        self._constraints = cache(partial(Constraints, tokenizer, info))
        self._added_tokens = cache(tokenizer.added_tokens)
        self._token_bytes = cache(partial(tokenizer.token_bytes, info.vocab_size))

    def prompter(self, with_tools: bool) -> Prompter:
        return self._prompters(self._files.source(with_tools))

    def reply(self, prompt: ChatPrompt, params: SamplingParams) -> Reply:
        """One with no `max_tokens` runs to its end or the context's."""
        rules = replace(prompt.rules, answer=constraint_of(params))
        native = to_native(params)
        if params.max_tokens is None:
            room = min(self._info.max_context, self._info.kv_cache_tokens) - len(prompt.token_ids)
            native["max_tokens"] = max(room, params.min_tokens, 1)
        if prompt.stop_tokens and not params.ignore_eos:
            native["stop_token_ids"] = [*native["stop_token_ids"], *prompt.stop_tokens]
        if rules.answer or rules.constrains_calls:
            constraints = self._constraints(tuple(rules.markers.surrogates), prompt.stop_tokens)
            native.set_mask(masks_of(rules, constraints))
        stops = native["stop"]
        if stops and _spare_reasoning(stops, rules):
            native["stop"] = []
            native["stop_token_ids"] = [*native["stop_token_ids"], *self._special_tokens(stops)]
        return Reply(native, stops, rules, prompt.token_ids, self._tokenizer, self._token_bytes)

    def _special_tokens(self, texts: list[str]) -> list[int]:
        """Those that the texts spell. They give no text, and so must be met as tokens."""
        special = filter(self._added_tokens().get, texts)
        return [id_of(text, self._tokenizer) for text in special]


def _spare_reasoning(stops: list[str], rules: ReplyRules) -> bool:
    """Not if one is meant for the reasoning's end, or is empty, which the engine refuses."""
    may_reason = rules.start in ("turn", "reasoning")
    return may_reason and all(stop and rules.reasoning.closing not in stop for stop in stops)
