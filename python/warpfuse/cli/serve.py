"""`warpfuse serve`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warpfuse.cli.flags import add_chat_flags, load_engine
from warpfuse.errors import Error
from warpfuse.server import ServerSettings

SUMMARY = "Answer OpenAI's and Anthropic's HTTP protocols"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", help="(127.0.0.1)")
    add("--port", metavar="N", type=int, help="0 takes a free one (8000)")
    add("--drain-seconds", metavar="N", type=int, help="for requests to end after SIGTERM (60)")
    ServerSettings.add_flags(parser)
    add_chat_flags(parser)


def run(host: str = "127.0.0.1", port: int = 8000, drain_seconds: int = 60, **flags: Any) -> None:
    with needing_the_extra("the server"):
        from warpfuse.server import listener

    if drain_seconds < 0:
        raise ValueError(f"--drain-seconds must be 0 or more, but is {drain_seconds}")
    settings = ServerSettings.take_flags(flags)
    with listener.bind(host, port) as socket, load_engine(flags) as engine:
        listener.serve(engine, settings, socket, drain_seconds)


@contextmanager
def needing_the_extra(purpose: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(
            f'{purpose} needs {error.name}; install it with `pip install "warpfuse[serve]"`'
        ) from None
