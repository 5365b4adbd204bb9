"""Times a new process, from its start to an engine's first token."""

import importlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarking.runners import Prompts, Runner


class ColdStart(NamedTuple):
    seconds: float
    after_import: float  # leaves out starting Python and importing the engine's package


def time_cold_start(package: str, make: Callable[[], Runner], prompts: Prompts) -> ColdStart:
    start = time.monotonic()
    child = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((package, make, prompts)),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    imported, finished = map(float, child.stdout.split()[-2:])
    return ColdStart(finished - start, finished - imported)


def _run_child() -> None:
    package, make, prompts = pickle.load(sys.stdin.buffer)
    importlib.import_module(package)
    imported = time.monotonic()
    runner = make()
    runner.generate(prompts, 1)
    print(imported, time.monotonic())


if __name__ == "__main__":
    _run_child()
