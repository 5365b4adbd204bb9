"""Python in a process of its own."""

import os
import subprocess
import sys
import textwrap


def run_python(source, *arguments, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
