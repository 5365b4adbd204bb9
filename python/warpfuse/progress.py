"""A progress bar on a terminal's standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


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


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is None, a logger's stand-in, or closed
        return False
