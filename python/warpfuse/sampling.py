"""How a request chooses its tokens, and when it stops."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, TypedDict

from warpfuse import _native
from warpfuse._arguments import as_text, set_options, wrong_type

if TYPE_CHECKING:
    from warpfuse.constraints import Constraints


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Sampling options. One left at None comes from the model's generation_config.json, or is off.

    They apply in this order: logit_bias, repetition_penalty (over the prompt and the output),
    presence_penalty and frequency_penalty (over the output), json_schema or regex, temperature,
    top_k, top_p, min_p. Without a temperature, any of the last three or an n above 1 turns
    sampling on, at the model's temperature or else 1.
    """

    max_tokens: int | None = None  # unset: 256, or in a chat up to the context's end
    min_tokens: int = 0  # nothing but a limit ends the output sooner
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # alternatives to report for each token
    prompt_logprobs: bool = False
    json_schema: Mapping[str, Any] | str | type[Any] | None = None  # the class is pydantic's
    regex: str | None = None  # for the whole text
    cache_salt: str | None = None  # requests share cached pages only if their salts are equal
    n: int | None = None  # a list of that many results for each prompt; the ith has seed + i

    def __post_init__(self) -> None:
        to_native(self)  # so that a wrong type is reported where it was written
        constraint_of(self)


class SamplingKeywords(TypedDict, total=False):
    """The fields of SamplingParams for `**sampling`, but for `n`, which changes a call's type."""

    max_tokens: int | None
    min_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: bool
    json_schema: Mapping[str, Any] | str | type[Any] | None
    regex: str | None
    cache_salt: str | None


Params = SamplingParams | Sequence[SamplingParams] | None  # one for all prompts, or one for each


def merge_params(
    params: Params,
    keywords: Mapping[str, Any],
    prompt_count: int,
) -> list[SamplingParams]:
    """One entry, or one per prompt, with `keywords` overriding the fields of each."""
    known = [field.name for field in fields(SamplingParams)]
    for name in keywords:
        if name not in known:
            nearest = get_close_matches(name, known, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(known)}"
            raise TypeError(f"unknown sampling option {name!r}; {hint}")

    if params is None:
        params = SamplingParams()
    if isinstance(params, SamplingParams):
        params = [params]
    elif not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        wrong_type("params", "a SamplingParams, or a list with one per prompt", params)
    elif len(params) != prompt_count:
        raise ValueError(
            f"params has {len(params)} entries for {prompt_count} prompts; "
            "give one SamplingParams, or a list with one per prompt"
        )
    return [replace(entry, **keywords) if keywords else entry for entry in params]


def native_params(
    params: SamplingParams, constraints: Callable[[], "Constraints"]
) -> _native.SamplingParams:
    native = to_native(params)
    if constraint := constraint_of(params):
        native.set_mask(constraints().text(*constraint))
    return native


def constraint_of(params: SamplingParams) -> tuple[str, str] | None:
    """The option that is set, and its text."""
    schema = params.json_schema
    if params.regex is not None:
        if schema is not None:
            raise ValueError("json_schema and regex are both set; give one")
        return "regex", as_text("regex", params.regex)
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, Mapping):
        try:
            return "json_schema", json.dumps(dict(schema), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is not JSON: {error}") from None
    if schema is not None and not isinstance(schema, str):
        wrong_type("json_schema", "a dict, its JSON, or a pydantic class", schema)
    return None if schema is None else ("json_schema", as_text("json_schema", schema))


def to_native(params: SamplingParams) -> _native.SamplingParams:
    native = _native.SamplingParams()
    set_options(native, {name: value for name, value in vars(params).items() if value is not None})
    return native
