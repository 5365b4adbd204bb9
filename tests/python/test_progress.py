"""The progress bar of a call on a list of prompts."""

import io
import os
import pty
import re
import signal
import sys
import textwrap
from contextlib import contextmanager, redirect_stderr, suppress

import pytest

from processes import run_python
from terminal import on_a_terminal
from warpfuse import InferenceEngine

ERASED = re.compile(rb"\r +\r\Z")


@pytest.fixture(scope="module")
def engine(tiny_llama_folder, device):
    with InferenceEngine(tiny_llama_folder, device=device, threads=1) as loaded:
        yield loaded


@pytest.fixture
def no_delay(monkeypatch):
    monkeypatch.setattr("warpfuse.stream._BAR_DELAY_SECONDS", 0)


def rest_of(screen):
    shown = b""
    with suppress(OSError):  # how a terminal says that its writers have gone
        while more := screen.read1():
            shown += more
    return shown


@contextmanager
def watched():
    """Puts standard error on a terminal, and gives what has been written to it by the end."""
    shown = bytearray()
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb") as reader:
        with os.fdopen(terminal, "w") as writer, redirect_stderr(writer):
            yield shown
        shown += rest_of(reader)


def test_the_bar_counts_prompts_that_end_out_of_order_and_ctrl_c_erases_it(
    tiny_llama_folder, device
):
    source = textwrap.dedent("""
        import sys, warpfuse
        engine = warpfuse.InferenceEngine(sys.argv[1], device=sys.argv[2], threads=1)
        lengths = [8000, 1, 1, 1] + [8000] * 996
        params = [warpfuse.SamplingParams(max_tokens=length) for length in lengths]
        try:
            engine.generate([[1]] * 1000, params=params)
        except KeyboardInterrupt:
            sys.exit(130)
    """)
    with on_a_terminal([sys.executable, "-c", source, tiny_llama_folder, device]) as (
        process,
        screen,
    ):
        shown = b""
        while shown.count(b" 3/1000") < 2:  # tqdm erases a bar only once its first draw is over
            shown += screen.read1()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 130
        shown += rest_of(screen)
    assert int(re.findall(rb"generating: .*? (\d+)/1000 ", shown)[-1]) >= 3
    assert ERASED.search(shown)
    assert b"\n" not in shown


def test_the_bar_is_erased_at_the_end(engine, no_delay):
    with watched() as shown:
        engine.generate([[1], [2]], max_tokens=2)
    assert b"generating: " in shown
    assert ERASED.search(shown)


def test_a_quick_call_shows_nothing(engine, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", lambda: 0.0)
    with watched() as shown:
        engine.generate([[1], [2]], max_tokens=1)
    assert shown == b""


def test_one_prompt_or_progress_off_shows_nothing(engine, no_delay):
    with watched() as shown:
        engine.generate([1], max_tokens=2)
        engine.generate([[1], [2]], max_tokens=2, progress=False)
    assert shown == b""


def test_a_bar_leaves_no_thread_and_no_multiprocessing_setting_behind():
    source = """
        import multiprocessing, os, pty, sys, threading
        from warpfuse.progress import progress_bar
        screen, terminal = pty.openpty()
        sys.stderr = os.fdopen(terminal, "w")
        with progress_bar("working", 2, "part", wanted=True) as show:
            show(1)
        print(b"working" in os.read(screen, 1000), threading.active_count())
        print(multiprocessing.get_start_method(allow_none=True))
    """
    assert run_python(source) == "True 1\nNone\n"


def test_only_a_terminal_gets_a_bar(engine, no_delay, capfd):
    (closed := io.StringIO()).close()
    for stderr in (sys.stderr, None, object(), closed):
        with redirect_stderr(stderr):
            assert len(engine.generate([[1], [2]], max_tokens=2)) == 2
    assert capfd.readouterr().err == ""
