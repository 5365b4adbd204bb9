"""`warpfuse serve`: the app on a socket, under uvicorn."""

import asyncio
import ipaddress
import signal
import socket
import sys
import time
from dataclasses import replace
from types import FrameType

import uvicorn

from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error
from warpfuse.server import log
from warpfuse.server.app import Routes
from warpfuse.server.connections import Connections
from warpfuse.server.settings import ServerSettings

# Longer than clients keep an idle connection, so that none sends on one that is closing.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 2048
_MAX_HEAD_BYTES = 1 << 16
_LAST_WORDS_SECONDS = 2  # for clients to read the errors of cancelled requests


def bind(host: str, port: int) -> socket.socket:
    """It refuses connections until `serve` has it, so it may be bound before a model loads."""
    if not 0 <= port <= 65535:
        raise ValueError(f"port must be from 0 to 65535, but is {port}")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        # asyncio turns Nagle's algorithm off only where the protocol is named.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise Error(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port"
        ) from None
    return listener


def serve(
    engine: InferenceEngine, settings: ServerSettings, listener: socket.socket, drain_seconds: int
) -> None:
    """Returns after SIGTERM, once the requests under way have ended or had `drain_seconds`.

    If the engine fails it raises that error, so that a supervisor starts the server again.
    """
    log.write_to_standard_error()
    host, port = listener.getsockname()[:2]
    if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
        log.warn("anyone who can reach this address may use it; see --api-key")
        settings = replace(settings, allow_host=["*"])
    if settings.api_key is None and "*" in settings.allow_origin:
        log.warn("any web page that you open may use this server; name origins, or see --api-key")
    server = _Server(engine, settings, listener, drain_seconds)
    # uvicorn raises the signal again when it has drained, which would otherwise kill the process.
    signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise Error(f"cannot listen on port {port} ({error.strerror}); choose another") from None
    address = f"[{host}]" if ":" in host else host
    info = engine.info
    log.info(
        f"the context has {info.max_context} tokens, and the KV cache up to {info.kv_cache_tokens} "
        f"({info.kv_cache_bytes / 1e9:.2f} GB) for {info.max_batch} requests at a time"
    )
    print(f"serving {settings.model_name} at http://{address}:{port}/v1", file=sys.stderr)
    server.run([])
    if server.failure:
        raise server.failure


class _Server(uvicorn.Server):
    def __init__(
        self,
        engine: InferenceEngine,
        settings: ServerSettings,
        listener: socket.socket,
        drain_seconds: int,
    ) -> None:
        app = Routes(engine, settings).app()
        # uvicorn's warnings are of clients' mistakes, with which a client could fill the log.
        config = uvicorn.Config(
            app,
            http="h11",  # httptools, which it prefers, keeps a request's head of any size
            h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
            ws="none",
            log_level="error",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self.failure: Error | None = None
        self._engine = engine
        self._connections = Connections(self, listener, settings.timeout_seconds)
        self._drain_seconds = drain_seconds
        self._interrupted_again = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            self._interrupted_again = True  # uvicorn would abandon its tasks, with tracebacks
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        """Ten times a second."""
        self._connections.tend()
        try:
            self._engine.stats()
        except Error as error:
            self.failure = error
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._connections.stop_accepting()
        deadline = asyncio.create_task(self._end_drain())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_drain(self) -> None:
        end = time.monotonic() + (0 if self.failure else self._drain_seconds)
        while time.monotonic() < end and not self._interrupted_again:
            await asyncio.sleep(0.05)
        if self._interrupted_again:
            log.warn("interrupted again, so the requests under way are cancelled")
        self._engine.close()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        self._connections.drop_all()
