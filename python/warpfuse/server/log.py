"""The server's log. Clients' text reaches it only with its control characters spelled out."""

import logging
import select
import sys
import traceback

from warpfuse._terminal import escape_controls

_LOGGER = logging.getLogger("warpfuse")
_MAX_IGNORED_NAMES = 200  # or a client could fill the log by inventing names
_ignored: set[str] = set()


class _StandardError(logging.StreamHandler):  # type: ignore[type-arg]
    """Drops lines while nobody reads them, since a full pipe would stop the event loop."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if not select.select([], [self.stream], [], 0)[1]:
            self._dropped += 1
            return
        if self._dropped:
            self.stream.write(
                f"warpfuse: dropped {self._dropped} lines, which nobody was reading\n"
            )
            self._dropped = 0
        super().emit(record)


def write_to_standard_error() -> None:
    """For `warpfuse serve`. A program with its own app decides for itself."""
    if sys.stderr is not None:
        _LOGGER.addHandler(_StandardError())
    _LOGGER.setLevel(logging.INFO)


def info(message: str) -> None:
    _LOGGER.info("warpfuse: %s", message)


def warn(message: str) -> None:
    _LOGGER.warning("warpfuse: %s", message)


def ignored(kind: str, name: str) -> None:
    message = f"ignoring the {kind} {name[:100]!r} in requests"
    if message not in _ignored and len(_ignored) < _MAX_IGNORED_NAMES:
        _ignored.add(message)
        warn(message)


def failure(error: Exception) -> None:
    report = "".join(traceback.format_exception(error)).rstrip()
    _LOGGER.error("warpfuse: a request failed\n%s", escape_controls(report))
