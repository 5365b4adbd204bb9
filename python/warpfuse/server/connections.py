"""Accepts connections while there are files to spare, and drops those whose clients stall.

uvicorn has no timeout for a request's head or for a write. Its accepting would also take the last
file descriptors, which running requests need, and then log every further attempt.
"""

import asyncio
import errno
import os
import resource
import socket
import time
from typing import Any

import uvicorn

from warpfuse.server import log

_SPARE_FILES = 16
_CROWDED_SECONDS = 1  # for a connection with no request, while others wait to be accepted


class Connections:
    def __init__(self, server: uvicorn.Server, listener: socket.socket, timeout: float) -> None:
        listener.setblocking(False)
        self._server = server
        self._open: set[Any] = server.server_state.connections  # uvicorn's HTTP protocols
        self._listener = listener
        self._timeout = timeout
        self._opening: set[asyncio.Task[Any]] = set()
        self._progress: dict[object, tuple[object, float]] = {}  # of each connection, since when
        self._accepts = self._has_warned = False

    def tend(self) -> None:
        """To be called often, from the start."""
        self._drop_stalled()
        if not self._accepts:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)
            self._accepts = True

    def stop_accepting(self) -> None:
        self._pause()
        self._listener.close()

    def drop_all(self) -> None:
        for connection in list(self._open):
            connection.transport.abort()

    def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while True:
                self._check_spare_files()
                client, _ = self._listener.accept()
                task = loop.create_task(loop.connect_accepted_socket(self._protocol, client))
                self._opening.add(task)
                task.add_done_callback(self._opening.remove)
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:
            self._pause()
            if not self._has_warned:
                log.warn(f"new connections must wait ({error.strerror}); raise `ulimit -n`")
                self._has_warned = True

    def _check_spare_files(self) -> None:
        with self._listener.dup() as probe:  # it gets the lowest number that is free
            if probe.fileno() + _SPARE_FILES >= resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    def _pause(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._accepts = False

    def _protocol(self) -> asyncio.Protocol:
        server = self._server
        return server.config.http_protocol_class(  # type: ignore[call-arg]
            config=server.config, server_state=server.server_state, app_state=server.lifespan.state
        )

    def _drop_stalled(self) -> None:
        now, before, self._progress = time.monotonic(), self._progress, {}
        for connection in list(self._open):
            request, unsent = connection.cycle, connection.transport.get_write_buffer_size()
            if unsent:
                timeout = self._timeout
            elif request is not None and not request.response_complete:
                continue  # the app has it
            elif not self._accepts:
                timeout = _CROWDED_SECONDS
            elif connection.timeout_keep_alive_task is None:
                timeout = self._timeout
            else:
                continue  # between requests, which uvicorn times
            progress, since = before.get(connection, (None, now))
            if progress != (request, unsent):
                since = now
            self._progress[connection] = (request, unsent), since
            if now - since >= timeout:
                connection.transport.abort()
