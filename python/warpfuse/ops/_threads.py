"""The threads that the operations share."""

from warpfuse import _native
from warpfuse._arguments import as_count

_MOST_THREADS = 1024


def set_threads(threads: int | None) -> None:
    """None means the cores that this process may use. No result depends on the number."""
    _native.set_op_threads(0 if threads is None else as_count("threads", threads, _MOST_THREADS))
