"""Runs a program whose standard error is a terminal."""

import os
import pty
import signal
import subprocess
from contextlib import contextmanager
from functools import partial


@contextmanager
def on_a_terminal(arguments):
    """Gives the process, and the screen that its standard error goes to."""
    screen, terminal = pty.openpty()
    # A shell's background jobs ignore SIGINT, and their children would inherit that.
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with (
        subprocess.Popen(arguments, stderr=terminal, preexec_fn=heed_interrupts) as process,
        os.fdopen(screen, "rb") as file,
    ):
        os.close(terminal)
        try:
            yield process, file
        finally:
            process.kill()
