"""OpenAI's and Anthropic's HTTP protocols over an InferenceEngine. It needs the `serve` extra."""

from typing import TYPE_CHECKING

from warpfuse.engine import InferenceEngine
from warpfuse.server.settings import ServerSettings

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["ServerSettings", "create_app"]


def create_app(engine: InferenceEngine, settings: ServerSettings) -> "FastAPI":
    """An ASGI app, for one event loop. The caller closes the engine."""
    from warpfuse.server.app import Routes  # late, since every command lists the settings' flags

    return Routes(engine, settings).app()
