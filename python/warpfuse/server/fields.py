"""Reads a JSON object of a request, so that no field is misread or ignored."""

from __future__ import annotations

import reprlib
from typing import Any, NoReturn

from warpfuse.server.errors import ApiError

_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}


class Fields:
    """A null is a missing field."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'the body'} must be a JSON object", param=path or None)
        self._left = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            wanted = " or ".join(_KINDS[kind] for kind in kinds)
            self.refuse(name, f"must be {wanted}, not {reprlib.repr(value)}")
        return value

    def require(self, name: str, *kinds: type) -> Any:
        if name not in self._left:
            self.refuse(name, "is required")
        return self.take(name, *kinds)

    def within(self, name: str) -> Fields:
        """An object that may be missing."""
        return Fields(self.take(name, dict, default={}), self._prefix + name)

    def each(self, name: str, items: list[Any]) -> list[Fields]:
        return [Fields(item, f"{self._prefix}{name}[{index}]") for index, item in enumerate(items)]

    def one_of(self, name: str, *supported: Any) -> Any:
        """The first is the default."""
        value = self._left.pop(name, supported[0])
        if value not in supported:
            self.refuse(
                name, f"{reprlib.repr(value)} is not supported; use one of {list(supported)}"
            )
        return value

    def ignore(self, *names: str) -> None:
        for name in names:
            self._left.pop(name, None)

    def finish(self) -> None:
        for name in self._left:
            self.refuse(name[:100], "is not supported; leave it out")

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise ApiError(f"{self._prefix}{name} {problem}", param=self._prefix + name)
