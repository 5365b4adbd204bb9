"""The fields that every generating route takes. The engine checks the ranges of its own options."""

import hashlib
import json
import re
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from warpfuse.server.errors import ApiError
from warpfuse.server.protocols.unsupported import UNSUPPORTED_FIELDS
from warpfuse.server.validation import Items, Json, Model, or_else, refuse

MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1000

_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[
    _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)],
    or_else(f"takes up to {MAX_STOPS} strings of up to {MAX_STOP_CHARACTERS} characters"),
]
_Schema = Annotated[Json | str, or_else("must be a JSON schema, or its text")]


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


class StructuredOutputs(Model):
    """vLLM's."""

    definition: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] = Field(default=[])

    unsupported: ClassVar = dict.fromkeys(("grammar", "structural_tag", "whitespace_pattern"))


class StreamOptions(Model):
    include_usage: bool = False


class GenerationRequest(Model):
    model: str | None = None
    n: int = Field(1, ge=1)
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json = Field({})  # the engine checks the values, and stops at the first fault
    stop: Stops = Field([])
    stop_token_ids: Items[int] = Field([])
    ignore_eos: bool = False

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: _Schema | None = None
    regex: str | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] = Field([])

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
        limit = self.token_limit()
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return {
            "n": self.n,
            "seed": None if self.seed is None else self.seed % 2**64,
            "max_tokens": None if limit == -1 else limit,  # as llama.cpp turns it off
            "min_tokens": self.min_tokens,
            "temperature": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # as other servers turn it off
            "top_p": self.top_p,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "stop": [each for each in stops if each],
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "logprobs": None,
            "cache_salt": self._salt(),
            **self._constraint(),
        }

    # These three are named differently in each protocol.

    def token_limit(self) -> int | None:
        return self.max_tokens

    def reply_schema(self) -> Json | None:
        return self.response_format.reply_schema()

    def end_user(self) -> str:
        return self.user

    def _constraint(self) -> Json:
        """From whichever server's spelling the request uses."""
        outputs = self.structured_outputs
        any_object = {"type": "object"} if outputs.json_object else None
        schemas = self.reply_schema(), self.json_schema, self.guided_json, outputs.definition
        patterns = [self.regex, self.guided_regex, outputs.regex]
        patterns += ["|".join(map(re.escape, x)) for x in (self.guided_choice, outputs.choice) if x]
        given = [{"json_schema": _as_text(x)} for x in (*schemas, any_object) if x is not None]
        given += [{"regex": each} for each in patterns if each is not None]
        if len(given) > 1:
            raise ApiError("the request has more than one schema, regex or choice; give one")
        return given[0] if given else {}

    def _salt(self) -> str | None:
        """No `cache_salt` gives the salt of a `user`, whom a gateway may have vouched for."""
        owner = [self.cache_salt] if self.cache_salt else [self.end_user(), self.safety_identifier]
        return hashlib.sha256(json.dumps(owner).encode()).hexdigest() if any(owner) else None


def _as_text(schema: Json | str) -> str:
    return schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
