#!/usr/bin/env python3
"""Measures loading: the times of a new process, the peak memory, and what closing gives back.

Nothing else may be using GPU 0, since its memory is read from the driver's count of free bytes.
"""

import argparse
import ctypes
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarking.memory import resident_bytes
from benchmarking.worker import PROMPT_TOKENS, STEPS
from warpfuse import InferenceEngine

RUNS = 5
IMPORT = "import warpfuse; print(flush=True)"
FIRST_TOKEN = """
from warpfuse import InferenceEngine
print(InferenceEngine(**{options!r}).generate("Once upon a time", max_tokens=1), flush=True)
"""


def seconds_to_print(source: str) -> float:
    """From the start of a Python process. The first run brings the files into the page cache."""

    def run() -> float:
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as child:
            if not (child.stdout and child.stdout.readline()):
                sys.exit(1)
            return time.perf_counter() - start

    return statistics.median([run() for _ in range(1 + RUNS)][1:])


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


def generate(options: dict[str, Any], prompt_tokens: int, steps: int) -> int:
    with InferenceEngine(**options) as engine:
        engine.complete([1] * prompt_tokens, max_tokens=steps, ignore_eos=True)
        return engine.info.weight_bytes


def report_peak(gpu: Gpu, options: dict[str, Any]) -> None:
    before = lowest = gpu.free_bytes()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(generate, options, PROMPT_TOKENS, STEPS)
        while not run.done():
            lowest = min(lowest, gpu.free_bytes())
            time.sleep(0.001)
    print(f"weights:     {run.result() / 1e6:.1f} MB")
    print(f"peak:        {(before - lowest) / 1e6:.1f} MB beyond the CUDA context")


def report_cycles(gpu: Gpu | None, options: dict[str, Any], cycles: int) -> None:
    print("after closing: resident MB, free MB of the GPU")
    for cycle in range(1, cycles + 1):
        generate(options, 8, 4)
        if cycle in (1, 10, cycles // 2, cycles):
            free = f"{gpu.free_bytes() / 1e6:.1f}" if gpu else ""
            print(f"  cycle {cycle:<5}{resident_bytes() / 1e6:9.1f}  {free}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--max-batch", type=int, default=32)
    parser.add_argument("--cycles", type=int, default=0, help="of loading, generating and closing")
    options = vars(parser.parse_args())
    cycles = options.pop("cycles")

    print(f"import:      {seconds_to_print(IMPORT):.3f} s from process start")
    print(f"first token: {seconds_to_print(FIRST_TOKEN.format(options=options)):.3f} s")
    if gpu := Gpu() if options["device"] == "cuda" else None:
        report_peak(gpu, options)
    if cycles:
        report_cycles(gpu, options, cycles)


if __name__ == "__main__":
    main()
