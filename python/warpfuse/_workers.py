"""Runs a stranger's template or grammar in a process with limits on its time and memory.

Nothing else can stop `9 ** 9 ** 9`, or a compiler that is deep in native code.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar, cast

from warpfuse.errors import Error

T = TypeVar("T")

_MAX_WORKERS = 8
_MAX_BYTES = 512 << 20  # of a worker's address space

# A worker finds modules where its parent does. It skips warpfuse/__init__.py, and so the engine.
_MAIN = """
import sys
package, *sys.path = sys.argv[1:]
sys.modules["warpfuse"] = type(sys)("warpfuse")
sys.modules["warpfuse"].__path__ = [package]
from warpfuse._workers import serve
serve()
"""


class OverBudgetError(Exception):
    """A call needed more time or memory than it was given."""


class Workers:
    """Processes that start when they are needed, and are kept. Any thread may call them."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop_idle)

    def call(self, seconds: float, function: Callable[[], T]) -> T:
        """Gives or raises what `function` does, if it takes at most `seconds` of processor time."""
        request = pickle.dumps((seconds, function))
        with self._places:
            worker = self._take()
            try:
                result, error = worker.ask(request)
            except BaseException:
                worker.stop()
                raise
            self._idle.append(worker)
        if error is not None:
            raise error
        return cast(T, result)

    def _take(self) -> "_Worker":
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                worker.stop()
            return worker
        return _Worker()

    def _reset(self) -> None:
        self._places = threading.Semaphore(_MAX_WORKERS)
        self._idle: list[_Worker] = []

    def _stop_idle(self) -> None:
        while self._idle:
            self._idle.pop().stop()


class _Worker(subprocess.Popen[bytes]):
    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(self) -> None:
        arguments = ["-S", "-c", _MAIN, Path(__file__).parent, *sys.path]
        try:
            super().__init__(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        except OSError as error:
            raise Error(f"cannot start {sys.executable} as a worker: {error.strerror}") from None

    def ask(self, request: bytes) -> tuple[object, Exception | None]:
        with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            self.stdin.write(request)
            self.stdin.flush()
            return cast("tuple[object, Exception | None]", pickle.load(self.stdout))
        # Native code aborts when it runs out of memory, and faults when it runs out of stack.
        if -self.wait() in (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV):
            raise OverBudgetError
        raise Error(f"the worker {sys.executable} ended with status {self.returncode}")

    def stop(self) -> None:
        with suppress(BrokenPipeError), self:  # closes the pipes and waits
            self.kill()


def serve() -> None:
    """A worker's main loop. It ends with its parent's end of the pipe."""
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if not 0 <= inherited <= _MAX_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    reply: tuple[object, Exception | None]
    while True:
        seconds, function = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = function(), None
        except MemoryError:
            os.abort()
        except Exception as error:
            reply = None, error
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()
