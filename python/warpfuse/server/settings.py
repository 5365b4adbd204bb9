"""What an operator decides. Each setting is also a flag of `warpfuse serve`."""

import os
import re
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from warpfuse._arguments import as_int, as_text, wrong_type

_NAME_LISTS = {
    "allow_host": (r"[^:/]*", "a name with no scheme or port"),
    "allow_origin": (
        r"\*|[a-z][a-z0-9+.-]*://[^/*A-Z\s]+",
        "an origin as browsers send it, such as http://localhost:3000 with no last slash, or *",
    ),
}


def _setting(default: object, metavar: str, summary: str, **flag: object) -> Any:
    metadata = {"metavar": metavar, "help": summary, **flag}
    return field(default=default, repr=metavar != "KEY", metadata=metadata)


def _limit(default: int, summary: str) -> Any:
    return _setting(default, "N", f"{summary} ({default})", type=int)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_name: str = _setting(MISSING, "NAME", "what clients must ask for (MODEL)")
    api_key: str | None = _setting(
        None, "KEY", "what clients must send ($WARPFUSE_API_KEY, or nothing)"
    )
    allow_host: Sequence[str] = _setting(
        (), "HOST", "a further name of a loopback server with no key; repeatable", action="append"
    )
    allow_origin: Sequence[str] = _setting(
        (), "ORIGIN", "of web pages that may call it, by CORS; repeatable", action="append"
    )
    max_body_bytes: int = _limit(4 << 20, "of a request")
    max_choices: int = _limit(64, "n times the prompts of a request")
    max_logprobs: int = _limit(1 << 20, "in a reply, over all its choices, tokens and alternatives")
    max_queue: int = _limit(256, "choices that may wait beyond --max-batch")
    default_max_tokens: int | None = _setting(
        None, "N", "of a reply whose request sets no limit (none)", type=int
    )
    timeout_seconds: int = _limit(60, "for a client to send its request, or to go on reading")

    def __post_init__(self) -> None:
        as_text("model_name", self.model_name)
        if self.api_key is None:
            object.__setattr__(self, "api_key", os.environ.get("WARPFUSE_API_KEY"))
        if self.api_key is not None and not as_text("api_key", self.api_key).strip():
            raise ValueError("api_key is empty; give a secret, or leave it unset to need none")
        for name, (pattern, wanted) in _NAME_LISTS.items():
            if not isinstance(entries := getattr(self, name), list | tuple):
                wrong_type(name, "a list of strings", entries)
            for entry in entries:
                if not re.fullmatch(pattern, as_text(name, entry)):
                    raise ValueError(f"{name} takes {wanted}, not {entry!r}")
        for name in (each.name for each in fields(self) if each.metadata.get("type") is int):
            if name == "default_max_tokens" and self.default_max_tokens is None:
                continue
            least = 0 if name == "max_queue" else 1
            if (value := as_int(name, getattr(self, name))) < least:
                raise ValueError(f"{name} must be {least} or more, but is {value}")

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        for each in fields(cls):
            parser.add_argument(f"--{each.name.replace('_', '-')}", **each.metadata)

    @classmethod
    def take_flags(cls, flags: dict[str, Any]) -> "ServerSettings":
        """Removes its own from the flags that were given, among which is `model`."""
        given = {each.name: flags.pop(each.name) for each in fields(cls) if each.name in flags}
        return cls(**{"model_name": flags["model"], **given})
