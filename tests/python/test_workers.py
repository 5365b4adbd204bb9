"""The processes in which templates and grammars run."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from processes import run_python
from warpfuse import Error
from warpfuse._workers import OverBudgetError, Workers


@pytest.fixture
def workers():
    return Workers()


def test_a_worker_is_kept_after_a_result_and_after_an_error(workers):
    worker = workers.call(1, os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        workers.call(1, partial(int, "x"))
    assert workers.call(1, os.getpid) == worker != os.getpid()


@pytest.mark.parametrize(
    ("seconds", "function"), [(0.05, partial(pow, 9, 9**9)), (60, partial(bytes, 1 << 30))]
)
def test_time_and_memory_are_limited(workers, seconds, function):
    with pytest.raises(OverBudgetError):
        workers.call(seconds, function)
    assert workers.call(1, partial(pow, 2, 3)) == 8


def test_a_slow_call_holds_up_no_other(workers, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(workers.call, 10, partial(Path.read_text, pipe))
        with pipe.open("w") as writer:  # which waits until the slow call has begun
            writer.write(workers.call(1, partial(str.upper, "quick")))
        assert slow.result() == "QUICK"


def test_a_worker_that_was_killed_is_replaced(workers):
    worker = workers.call(1, os.getpid)
    os.kill(worker, signal.SIGKILL)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    assert workers.call(1, os.getpid) != worker


def test_a_python_that_cannot_start_is_named(workers, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(Error, match="cannot start /no/such/python"):
        workers.call(1, os.getpid)


def test_a_fork_has_its_own_workers_and_none_outlives_its_parent():
    source = """
        import os
        from warpfuse._workers import Workers
        workers = Workers()
        first = workers.call(1, os.getpid)
        if os.fork() == 0:
            raise SystemExit(workers.call(1, os.getppid) != os.getpid())
        assert os.wait()[1] == 0 and workers.call(1, os.getpid) == first
        print(first)
    """
    with pytest.raises(ProcessLookupError):
        os.kill(int(run_python(source)), 0)
