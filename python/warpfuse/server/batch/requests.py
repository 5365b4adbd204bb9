"""The input of a batch: a request on each line."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from warpfuse._text_files import name_of, read_bytes
from warpfuse.errors import Error
from warpfuse.server.errors import ApiError
from warpfuse.server.protocols import POST_ROUTES
from warpfuse.server.validation import Json, Model, decode, validate

ID_PREFIX = "batch_req_"


class _Line(Model):
    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: Json


@dataclass(frozen=True, slots=True)
class Request:
    id: str  # the same in every run of this request on this model, and so how a run resumes
    number: int  # of its line
    line: bytes  # which takes a fraction of the memory of its JSON's objects
    custom_id: str | None = None
    url: str = ""
    fault: str = ""  # why the line is no request

    def body(self) -> Json:
        body: Json = decode(self.line)["body"]
        return body

    def asked_of(self, model: list[str]) -> "Request":
        """`model` is whatever tells the model that answers it from another."""
        return replace(self, id=_id_of(model, self.id))


def read_requests(path: Path) -> list[Request]:
    """One for each line that is not blank. A file without a good one is an error."""
    requests = list(_requests_in(read_bytes(path).splitlines()))
    if not requests:
        raise Error(f"{name_of(path)} is empty; give a request on each line")
    if all(request.fault for request in requests):
        raise Error(
            f"{name_of(path)} has no request; on line {requests[0].number}, {requests[0].fault}. "
            'Each line needs "custom_id", "url" and "body", as JSON in UTF-8'
        )
    return requests


def _requests_in(lines: list[bytes]) -> Iterator[Request]:
    numbers: dict[str, int] = {}  # of the line that has each custom_id
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        custom_id = None
        try:
            value = decode(line, "the line")
            if isinstance(value, dict) and isinstance(value.get("custom_id"), str):
                custom_id = value["custom_id"]
            given = validate(_Line, value, "the line")
            if given.url not in POST_ROUTES:
                raise ApiError(f"url must be one of {', '.join(POST_ROUTES)}")
            if (first := numbers.setdefault(given.custom_id, number)) != number:
                raise ApiError(f"custom_id is that of line {first}; give each its own")
        except ApiError as error:
            yield Request(_id_of(number), number, line, custom_id, fault=str(error))
        else:
            identity = _id_of(custom_id, given.url, given.body)
            yield Request(identity, number, line, custom_id, given.url)


def _id_of(*values: object) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
