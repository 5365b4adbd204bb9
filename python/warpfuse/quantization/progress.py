"""A progress bar on a terminal's standard error."""

import os
import sys
import time
from contextlib import suppress

_BAR_WIDTH = 24
_ERASE_LINE = "\r\033[K"


class Progress:
    """Shows one task at a time, and leaves nothing on the screen."""

    def __init__(self, wanted: bool) -> None:
        self._visible = wanted and sys.stderr is not None and sys.stderr.isatty()
        self._task = ""
        self._start = 0.0

    def start(self, task: str) -> None:
        self._task, self._start = task, time.monotonic()
        self.show(0)

    def show(self, fraction: float) -> None:
        bar = "#" * int(fraction * _BAR_WIDTH)
        line = f"{self._task} [{bar:<{_BAR_WIDTH}}] {fraction:4.0%}"
        if fraction > 0:
            left = round((time.monotonic() - self._start) * (1 - fraction) / fraction)
            line += f", {left // 60}:{left % 60:02} left"
        self._draw(line)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self._draw("")

    def _draw(self, line: str) -> None:
        if not self._visible:
            return
        with suppress(OSError):  # a terminal that has gone is no reason to lose the work
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(_ERASE_LINE + line[: columns - 1], end="", file=sys.stderr, flush=True)
