"""The fields that every generating route takes. The engine checks the ranges of its own options."""

import hashlib
import json
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from warpfuse.server.unsupported import UNSUPPORTED_FIELDS
from warpfuse.server.validation import Json, Model, or_else, refuse

MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1000

_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
_Stops = Annotated[
    _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)],
    or_else(f"takes up to {MAX_STOPS} strings of up to {MAX_STOP_CHARACTERS} characters"),
]


class NamedSchema(Model):
    definition: Json = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class ResponseFormat(Model):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    unsupported: ClassVar = {"schema": None}

    @model_validator(mode="after")
    def _check_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and self.json_schema is None:
            refuse("is required", field="json_schema.schema")
        if self.type != "json_schema" and self.json_schema is not None:
            refuse('needs the type "json_schema"', field="json_schema")
        return self

    def reply_schema(self) -> Json | None:
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Model):
    include_usage: bool = False


class GenerationRequest(Model):
    model: str | None = None
    n: int = Field(1, ge=1)
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json = Field({})  # the engine checks the values, and stops at the first fault
    stop: _Stops = Field([])
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    regex: str | None = None

    cache_salt: str = ""
    user: str = ""
    safety_identifier: str = ""

    unsupported = UNSUPPORTED_FIELDS

    @field_validator("logit_bias")
    @classmethod
    def _check_token_ids(cls, biases: Json) -> Json:
        if not all(key.isdecimal() and len(key) < 12 for key in biases):
            refuse("must have token ids as its keys")
        return biases

    def sampling_options(self) -> Json:
        """As the engine's keywords."""
        schema = self.response_format.reply_schema()
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return {
            "n": self.n,
            "seed": None if self.seed is None else self.seed % 2**64,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # as other servers turn it off
            "top_p": self.top_p,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "stop": [each for each in stops if each],
            "ignore_eos": self.ignore_eos,
            "json_schema": None if schema is None else json.dumps(schema, allow_nan=False),
            "regex": self.regex,
            "cache_salt": self._salt(),
        }

    def _salt(self) -> str | None:
        """No `cache_salt` gives the salt of a `user`, whom a gateway may have vouched for."""
        owner = [self.cache_salt] if self.cache_salt else [self.user, self.safety_identifier]
        return hashlib.sha256(json.dumps(owner).encode()).hexdigest() if any(owner) else None
