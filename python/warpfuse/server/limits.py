"""Refuses a request that this server cannot or should not do, before the work."""

from collections.abc import Sequence

from warpfuse.engine import InferenceEngine
from warpfuse.server.errors import ApiError, prompt_too_long
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json

MAX_BIASES = 1 << 18  # over all choices, each of which gets a copy: the largest vocabulary once
MAX_VALUES = 100_000  # that a template is given, each of which the guard copies several times
MAX_COUNTED = 1 << 18  # tokens of a text that is only counted, unless the context is longer

_LONG_TEXT = 1 << 17  # characters; a shorter text is quick to tokenise whole
_PIECE = 1 << 15
_CUTTING_MARGIN = 1.25  # pieces have a few tokens more than their whole


def check_model(name: str | None, settings: ServerSettings) -> None:
    if name is not None and name != settings.model_name:
        raise ApiError(
            f"the model {name[:200]!r} does not exist; this server has {settings.model_name!r}",
            status=404,
            param="model",
            code="model_not_found",
        )


def context_of(engine: InferenceEngine) -> int:
    """The most tokens of a prompt and its reply."""
    return min(engine.info.max_context, engine.info.kv_cache_tokens)


def most_counted(engine: InferenceEngine) -> int:
    return max(context_of(engine), MAX_COUNTED)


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


def check_text(
    text: str,
    engine: InferenceEngine,
    *,
    only_counted: bool = False,
    split_special_tokens: bool = False,
) -> None:
    """Tokenises a long text piece by piece, and only until it clearly cannot fit."""
    if len(text) < _LONG_TEXT:
        return
    tokens, most = 0, most_counted(engine) if only_counted else context_of(engine)
    for start in range(0, len(text), _PIECE):
        ids = engine.tokenize(
            text[start : start + _PIECE],
            add_special_tokens=False,
            split_special_tokens=split_special_tokens,
        )
        tokens += len(ids)
        if tokens > most * _CUTTING_MARGIN:
            raise prompt_too_long(f"more than {most}", context_of(engine))


def check_length(tokens: int, engine: InferenceEngine, max_tokens: int | None) -> None:
    """A prompt must leave room for one token, unless it is only to be scored."""
    if tokens + (max_tokens != 0) > context_of(engine):
        raise prompt_too_long(tokens, context_of(engine))


def reply_limit(
    prompt_tokens: int, options: Json, engine: InferenceEngine, settings: ServerSettings
) -> int:
    """What `max_tokens` becomes. With none, a reply also ends at the limit on log-probabilities."""
    # The engine stops at the context's end by itself, but refuses to outgrow the cache.
    info = engine.info
    limits = [info.max_context]
    if info.kv_cache_tokens < info.max_context:
        limits.append(info.kv_cache_tokens - prompt_tokens)
    if options["max_tokens"] is not None:
        return min(int(options["max_tokens"]), *limits)
    if settings.default_max_tokens is not None:
        limits.append(settings.default_max_tokens)
    if options["logprobs"] is not None:
        per_token = max(options["n"] * (1 + options["logprobs"]), 1)
        limits.append(max(settings.max_logprobs // per_token, 1))
    return min(limits)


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
