"""`warpfuse serve`: the app on a socket, under uvicorn."""

import asyncio
import ipaddress
import signal
import socket
import sys

import uvicorn

from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error
from warpfuse.server import create_app
from warpfuse.server.settings import ServerSettings

# Longer than clients keep an idle connection, so that none sends on one that is closing.
_KEEP_ALIVE_SECONDS = 75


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
    """Returns after SIGTERM, once the requests under way have ended or had `drain_seconds`."""

    class Draining(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # What still runs then gets a proper error, before uvicorn cuts it off.
            asyncio.get_running_loop().call_later(drain_seconds, engine.close)
            await super().shutdown(sockets)

    app = create_app(engine, settings)
    config = uvicorn.Config(
        app,
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds + 2,
    )
    server = Draining(config)
    # uvicorn raises the signal again when it has drained, which would otherwise kill the process.
    signal.signal(signal.SIGTERM, server.handle_exit)

    host, port = listener.getsockname()[:2]
    if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
        print(
            "warpfuse: anyone who can reach this address may use it; see --api-key", file=sys.stderr
        )
    try:
        listener.listen(config.backlog)
    except OSError as error:
        raise Error(f"cannot listen on port {port} ({error.strerror}); choose another") from None
    address = f"[{host}]" if ":" in host else host
    print(f"serving {settings.model_name} at http://{address}:{port}/v1", file=sys.stderr)
    server.run([listener])
