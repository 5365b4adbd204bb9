"""Reads the fields of a request that say how to sample."""

from typing import Any

from warpfuse.server.fields import Fields

MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1000

_NUMBERS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


def read_sampling(fields: Fields) -> dict[str, Any]:
    """Only types are checked here. The engine checks ranges."""
    top_k = fields.take("top_k", int)
    return {
        **{name: fields.take(name, float) for name in _NUMBERS},
        "top_k": 0 if top_k == -1 else top_k,  # as clients of other servers turn it off
        "max_tokens": fields.take("max_tokens", int),
        "ignore_eos": fields.take("ignore_eos", bool, default=False),
        "logit_bias": _read_logit_bias(fields),
        "stop": _read_stop(fields),
        "json_schema": _read_response_format(fields),
        "regex": fields.take("regex", str),
    }


def _read_logit_bias(fields: Fields) -> dict[int, Any]:
    biases = fields.take("logit_bias", dict, default={})
    if not all(key.isdecimal() and len(key) < 12 for key in biases):
        fields.refuse("logit_bias", "must have token ids as its keys")
    return {int(key): bias for key, bias in biases.items()}


def _read_stop(fields: Fields) -> list[str]:
    stop = fields.take("stop", str, list, default=[])
    stops = [stop] if isinstance(stop, str) else stop
    fits = (isinstance(each, str) and len(each) <= MAX_STOP_CHARACTERS for each in stops)
    if len(stops) > MAX_STOPS or not all(fits):
        fields.refuse(
            "stop", f"takes up to {MAX_STOPS} strings of up to {MAX_STOP_CHARACTERS} characters"
        )
    return [each for each in stops if each]


def _read_response_format(fields: Fields) -> dict[str, Any] | None:
    wanted = fields.within("response_format")
    kind = wanted.one_of("type", "text", "json_object", "json_schema")
    schema: dict[str, Any] | None = {"type": "object"} if kind == "json_object" else None
    if kind == "json_schema":
        schema = wanted.within("json_schema").require("schema", dict)
    wanted.finish()
    return schema
