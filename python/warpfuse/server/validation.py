"""Reads a request's body into a pydantic model, and words its first fault as an ApiError."""

import re
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, NoReturn, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError, from_json

from warpfuse.server import log
from warpfuse.server.errors import ApiError

MAX_ITEMS = 10_000
MAX_CONTAINERS = 50_000  # objects and arrays

T = TypeVar("T")
M = TypeVar("M", bound="Model")

Json = dict[str, Any]

_MEDIA = re.compile("image|audio|video|file|document|media")

# By pydantic's type of error, where its own message speaks of Python.
_PROBLEMS = {
    "missing": "is required",
    "too_short": "is empty; give at least one",
    "greater_than_equal": "must be {ge} or more",
    "literal_error": "must be one of {expected}; {given} is not supported",
    "bool_type": "must be true or false, not {given}",
    "int_type": "must be an integer, not {given}",
    "float_type": "must be a number, not {given}",
    "string_type": "must be a string, not {given}",
    "list_type": "must be an array, not {given}",
    "dict_type": "must be a JSON object, not {given}",
    "model_type": "must be a JSON object, not {given}",
}


class Model(BaseModel):
    """A JSON object of a request. A null is a missing field, and an unknown field is ignored."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    # Fields that would change the reply and are not implemented, each with the value that changes
    # nothing, or None. A field that the model declares is implemented.
    unsupported: ClassVar[Mapping[str, object]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        present = {name: value for name, value in given.items() if value is not None}
        for name in present.keys() - _field_names(cls):
            if name not in cls.unsupported:
                log.ignored("field", name)
            elif present[name] != cls.unsupported[name]:
                refuse("is not supported; leave it out", field=name)
        return present


class Tagged(Model):
    """A part or an item, whose `type` says which of its other fields it needs."""

    type: str
    needs: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_media(cls, given: object) -> object:
        if isinstance(given, str) and _MEDIA.search(given):
            refuse(f"is {given[:100]!r}, which is not supported: this server takes only text")
        return given

    @model_validator(mode="after")
    def _check_fields(self) -> "Tagged":
        for name in self.needs.get(self.type, ()):
            if getattr(self, name) is None:
                refuse("is required", field=type(self).model_fields[name].alias or name)
        return self


@cache
def _field_names(model: type[Model]) -> set[str]:
    return {field.alias or name for name, field in model.model_fields.items()}


def refuse(problem: str, field: str | None = None) -> NoReturn:
    """For validators: blames the value that is being validated, or one of its fields."""
    raise PydanticCustomError("refused", "{problem}", {"problem": problem, "field": field})


def or_else(problem: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def check(value: object, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            refuse(problem)

    return WrapValidator(check)


def _check_count(items: object) -> object:
    """pydantic's own max_length would first validate that many."""
    if isinstance(items, list) and len(items) > MAX_ITEMS:
        refuse(f"has {len(items)} items, and the limit is {MAX_ITEMS}")
    return items


Items = Annotated[list[T], Field(fail_fast=True), BeforeValidator(_check_count)]

# A string stands for one part of the type "text".
Parts = Annotated[
    Items[T], BeforeValidator(lambda given: [{"text": given}] if isinstance(given, str) else given)
]


def read_json(text: str) -> Any:
    """Counts containers first, since no other thread runs while the parser makes them."""
    if text.count("[") + text.count("{") > MAX_CONTAINERS:
        structure = re.sub('"[^"]*"', "", text.replace("\\\\", "").replace('\\"', ""))
        if (count := structure.count("[") + structure.count("{")) > MAX_CONTAINERS:
            raise ApiError(
                f"the request has {count} objects and arrays, and the limit is {MAX_CONTAINERS}"
            )
    return from_json(text, allow_inf_nan=False)


def decode(body: bytes | bytearray, name: str = "the body") -> Any:
    try:
        return read_json(body.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(f"{name} is not valid JSON in UTF-8: {error}") from None


def validate(model: type[M], value: object, name: str = "the body") -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _as_api_error(error.errors()[0], name) from None


def _as_api_error(fault: ErrorDetails, name: str) -> ApiError:
    context = fault.get("ctx", {})
    steps = [step for step in (*fault["loc"], context.get("field")) if step is not None]
    path = "".join(f"[{x}]" if isinstance(x, int) else f".{x[:100]}" for x in steps)[1:]
    problem = fault["msg"].replace("Input should", "must")
    if wording := _PROBLEMS.get(fault["type"]):
        problem = wording.format(given=reprlib.repr(fault["input"]), **context)
    return ApiError(f"{path or name} {problem}", param=path or None)
