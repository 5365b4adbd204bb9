"""Refuses a request whose work or reply would be too large, before that work."""

from collections.abc import Sequence

from warpfuse.engine import InferenceEngine
from warpfuse.server.errors import ApiError
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json

MAX_BIASES = 1 << 18  # over all choices, each of which gets a copy: the largest vocabulary once
MAX_VALUES = 100_000  # that a template is given, each of which the guard copies several times

_LONG_TEXT = 1 << 17  # characters; a shorter text is quick to tokenise whole
_PIECE = 1 << 15
_CUTTING_MARGIN = 1.25  # pieces have a few tokens more than their whole


def check_choices(
    count: int, biases: int, engine: InferenceEngine, settings: ServerSettings
) -> None:
    if count > (most := min(settings.max_choices, engine.info.max_batch + settings.max_queue)):
        raise ApiError(f"n times the number of prompts must be at most {most}", param="n")
    if biases * count > MAX_BIASES:
        raise ApiError(
            f"logit_bias has {biases} entries for each of {count} choices, and the limit is "
            f"{MAX_BIASES} in all; give fewer, or lower n",
            param="logit_bias",
        )


def check_values(*given: object) -> None:
    count, waiting = 0, list(given)
    while waiting:
        if isinstance(value := waiting.pop(), dict | list):
            if (count := count + len(value)) > MAX_VALUES:
                raise ApiError(
                    f"the messages, tools and chat_template_kwargs have over {MAX_VALUES} JSON "
                    "values, which is the limit"
                )
            waiting += value.values() if isinstance(value, dict) else value


def check_text(text: str, engine: InferenceEngine, split_special_tokens: bool = False) -> None:
    """Tokenises a long text piece by piece, and only until it clearly cannot fit."""
    if len(text) < _LONG_TEXT:
        return
    tokens, context = 0, engine.info.max_context
    for start in range(0, len(text), _PIECE):
        ids = engine.tokenize(
            text[start : start + _PIECE],
            add_special_tokens=False,
            split_special_tokens=split_special_tokens,
        )
        tokens += len(ids)
        if tokens > context * _CUTTING_MARGIN:
            raise _too_long(f"more than {context}", context)


def check_length(tokens: int, engine: InferenceEngine) -> None:
    if tokens > engine.info.max_context:
        raise _too_long(str(tokens), engine.info.max_context)


def default_max_tokens(options: Json, settings: ServerSettings) -> int:
    """Of a chat reply, which ends where its log-probabilities would pass their limit."""
    if options["logprobs"] is None:
        return settings.default_max_tokens
    per_token: int = max(options["n"] * (1 + options["logprobs"]), 1)
    return min(settings.default_max_tokens, max(settings.max_logprobs // per_token, 1))


def check_logprobs(
    prompts: Sequence[list[int]], options: Json, engine: InferenceEngine, settings: ServerSettings
) -> None:
    if options["logprobs"] is None:
        return
    rooms = (max(engine.info.max_context - len(prompt), 0) for prompt in prompts)
    tokens = sum(min(options["max_tokens"], room) for room in rooms)
    if options.get("prompt_logprobs"):
        tokens += sum(map(len, prompts))
    if (count := options["n"] * tokens * (1 + options["logprobs"])) > settings.max_logprobs:
        raise ApiError(
            f"the reply could have {count} log-probabilities, and the limit is "
            f"{settings.max_logprobs}; ask for fewer choices, tokens or alternatives",
            param="logprobs",
        )


def _too_long(tokens: str, context: int) -> ApiError:
    return ApiError(
        f"the prompt has {tokens} tokens, but max_context is {context}; shorten it, or raise "
        "max_context if the model allows",
        code="context_length_exceeded",
    )
