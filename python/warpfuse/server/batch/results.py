"""The output of a batch, which is also its record of what is done."""

import fcntl
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from warpfuse.errors import Error
from warpfuse.server.batch.requests import ID_PREFIX, Request
from warpfuse.server.encoding import encode
from warpfuse.server.errors import ApiError
from warpfuse.server.validation import Json

_START = b'{"id":"' + ID_PREFIX.encode()  # of every line


class Results:
    """Each result is appended as it comes. An earlier run's replies stay, and its errors do not."""

    def __init__(self, file: BinaryIO, requests: Sequence[Request]) -> None:
        """`file` is open for reading and appending."""
        self.errors: dict[int, str] = {}  # by the number of the request's line
        self._file = file
        self._requests = requests
        self._offsets: dict[str, int] = {}  # by the request's id
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another batch is writing {file.name}; wait, or name another") from None
        self._resume()

    def __len__(self) -> int:
        return len(self._offsets)

    def missing(self) -> list[Request]:
        return [request for request in self._requests if request.id not in self._offsets]

    def add(self, request: Request, outcome: Json | ApiError) -> None:
        error = None
        response: Json | None = {"status_code": 200, "request_id": request.id, "body": outcome}
        if isinstance(outcome, ApiError):
            self.errors[request.number] = str(outcome)
            code = outcome.code or outcome.for_openai()["type"]
            error = {"code": code, "message": f"line {request.number}: {outcome}"}
            refusal = {"status_code": outcome.status, "body": outcome.body(request.url)}
            response = None if request.fault else {"request_id": request.id, **refusal}
        record = {"id": request.id, "custom_id": request.custom_id, "response": response}
        line = encode(record | {"error": error}) + b"\n"
        self._offsets[request.id] = self._file.seek(0, os.SEEK_END)
        self._file.write(line)
        self._file.flush()

    def finish(self) -> None:
        """Leaves one line for each request, in their order, or else the file as it was."""
        path = Path(self._file.name).resolve()
        with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            ordered = Path(folder, path.name)
            with ordered.open("wb") as file:
                for request in self._requests:
                    self._file.seek(self._offsets[request.id])
                    file.write(self._file.readline())
                file.flush()
                os.fsync(file)
            shutil.copymode(path, ordered)
            ordered.replace(path)

    def _resume(self) -> None:
        wanted, offset = {request.id for request in self._requests}, self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            match _read(line):
                case {"id": str(name), "error": None} if name in wanted:
                    self._offsets[name] = offset
                case {"id": str(name), "error": {}} if name.startswith(ID_PREFIX):
                    pass
                case None if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                    self._file.truncate(offset)  # the run ended in the middle of it
                    return
                case None if not line.strip():
                    pass
                case _:
                    raise Error(
                        f"line {number} of {self._file.name} is no result of these requests on "
                        "this model, and would be lost; move the file, or name another"
                    )
            offset += len(line)
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
                return


def _read(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
