"""An OpenAI-compatible HTTP server over an InferenceEngine. It needs the `serve` extra."""

from warpfuse.server.app import create_app
from warpfuse.server.settings import ServerSettings

__all__ = ["ServerSettings", "create_app"]
