#!/usr/bin/env python3
"""Measures a load on GPU 0: the time from process start to the first token, and the peak memory.

Nothing else may be using that GPU, since memory is read from the driver's count of free bytes.
"""

import argparse
import ctypes
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from warpfuse import InferenceEngine

RUNS = 3
CHILD = """
from warpfuse import InferenceEngine
InferenceEngine(**{options!r}).complete([1, 2, 3], max_tokens=1)
print(flush=True)
"""


def seconds_to_first_token(options: dict[str, Any]) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-c", CHILD.format(options=options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        if not (child.stdout and child.stdout.readline()):
            sys.exit(1)
        return time.perf_counter() - start


class Gpu:
    """The CUDA context that the engine will share."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {status}")

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--max-batch", type=int, default=32)
    options: dict[str, Any] = {**vars(parser.parse_args()), "device": "cuda"}

    seconds_to_first_token(options)  # brings the files into the page cache
    seconds = statistics.median(seconds_to_first_token(options) for _ in range(RUNS))
    print(f"first token: {seconds:.2f} s from process start")

    def load_and_generate() -> int:
        with InferenceEngine(**options) as engine:
            engine.complete([1] * 448, max_tokens=128, ignore_eos=True)
            return engine.info.weight_bytes

    gpu = Gpu()
    before = lowest = gpu.free_bytes()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(load_and_generate)
        while not run.done():
            lowest = min(lowest, gpu.free_bytes())
            time.sleep(0.001)
    print(f"weights:     {run.result() / 1e6:.1f} MB")
    print(f"peak:        {(before - lowest) / 1e6:.1f} MB beyond the CUDA context")


if __name__ == "__main__":
    main()
