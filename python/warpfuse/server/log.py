"""The server's log. Clients' text reaches it only with its control characters spelled out."""

import logging
import traceback

from warpfuse._text_files import escape_controls

_LOGGER = logging.getLogger("warpfuse")
_MAX_IGNORED_NAMES = 200  # or a client could fill the log by inventing names
_ignored: set[str] = set()


def warn(message: str) -> None:
    _LOGGER.warning("warpfuse: %s", message)


def ignored_field(name: str) -> None:
    name = name[:100]
    if name not in _ignored and len(_ignored) < _MAX_IGNORED_NAMES:
        _ignored.add(name)
        warn(f"ignoring the field {name!r} in requests")


def failure(error: Exception) -> None:
    report = "".join(traceback.format_exception(error)).rstrip()
    _LOGGER.error("warpfuse: a request failed\n%s", escape_controls(report))
