"""`warpfuse quantize`."""

import argparse
import os
import signal
import sys
from typing import Any

from warpfuse import _native
from warpfuse.cli.console import write
from warpfuse.quantization import quantize
from warpfuse.quantization.settings import DEFAULT_TOKENS

SUMMARY = "Write a model with calibrated 4-bit weights"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face id or URL, a folder or a .safetensors file")
    add("out", metavar="OUT", help="the folder to create")
    add("--precision", help="int4")
    add("--calibration", metavar="FILE", help="a text file (text that the model samples itself)")
    add("--calibration-tokens", metavar="N", type=int, help=f"tokens to use ({DEFAULT_TOKENS})")
    add("--group-size", metavar="N", type=int, help="32, 64 or 128 (64, or 128 in a wide model)")
    add("--seed", metavar="N", type=int, help="decides the calibration tokens (0)")
    add("--device", help="where to sample the text: auto, cpu, cuda or cuda:N")
    add("--threads", metavar="N", type=int, help="(the cores that this process may use)")
    add("--overwrite", action="store_true", help="replace the model that OUT holds")


def run(**flags: Any) -> None:
    # NumPy's BLAS reads this when it is first imported, and by itself ignores a container's quota.
    threads = flags.get("threads")
    if threads is not None or "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(threads or _native.usable_cores())
    # An exception unwinds the run, which removes its unfinished folder.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    write(f"{quantize(**flags)}\n")
