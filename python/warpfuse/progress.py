"""A progress bar on a terminal's standard error."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_BAR_WIDTH = 24
_ERASE_LINE = "\r\033[K"
_REDRAW_SECONDS = 0.2


@contextmanager
def progress_bar(
    task: str, total: int, unit: str, *, wanted: bool, delay: float = 0
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with the count so far. Nothing is left on the screen.

    The bar first appears after `delay` seconds.
    """
    if not (wanted and _has_terminal()):
        yield lambda _: None
        return

    from tqdm import tqdm  # late, since it takes as long to import as warpfuse

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # or it starts a thread that outlives the bar

    # tqdm's own lock would settle the program's multiprocessing start method.
    Bar.set_lock(threading.RLock())
    with Bar(
        desc=task,
        total=total,
        unit=unit,
        leave=False,
        delay=delay,
        miniters=0,  # the count advances in bursts, so redraw by time alone
        smoothing=0,  # and take the time left from the mean rate
        nrows=2,  # or a terminal that gives no size gets no bar
    ) as bar:
        yield lambda count: bar.update(max(count - bar.n, 0))


class Progress:
    """Shows one task at a time, and leaves nothing on the screen."""

    def __init__(self, wanted: bool) -> None:
        self._visible = wanted and _has_terminal()
        self._drawn = False
        self._task = ""
        self._start = 0.0
        self._due = 0.0

    def start(self, task: str, *, delay: float = 0) -> None:
        """With a delay in seconds, nothing is drawn yet, and `is_due` says when to begin."""
        self._task, self._start = task, time.monotonic()
        self._due = self._start + delay
        if not delay:
            self.show(0)

    def is_due(self) -> bool:
        """Whether the bar wants redrawing, for callers who could do so all the time."""
        return self._visible and time.monotonic() >= self._due

    def show(self, fraction: float, detail: str = "") -> None:
        self._due = time.monotonic() + _REDRAW_SECONDS
        bar = "#" * int(fraction * _BAR_WIDTH)
        line = f"{self._task} [{bar:<{_BAR_WIDTH}}] {fraction:4.0%}"
        if detail:
            line += f", {detail}"
        if fraction > 0:
            left = round((time.monotonic() - self._start) * (1 - fraction) / fraction)
            line += f", {left // 60}:{left % 60:02} left"
        self._draw(line)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._drawn:
            self._draw("")

    def _draw(self, line: str) -> None:
        if not self._visible:
            return
        self._drawn = True
        with suppress(OSError):  # a terminal that has gone is no reason to lose the work
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(_ERASE_LINE + line[: columns - 1], end="", file=sys.stderr, flush=True)


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is None, a logger's stand-in, or closed
        return False
