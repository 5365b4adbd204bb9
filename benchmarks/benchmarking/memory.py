"""The memory that this process and the GPUs have in use."""

import ctypes
import gc
import re
import subprocess
from pathlib import Path


def _status_bytes(fields: str) -> int:
    status = Path("/proc/self/status").read_text()
    return max(map(int, re.findall(rf"(?:{fields}):\s*(\d+) kB", status))) << 10


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def peak_bytes() -> int:
    """Of the resident set. Some sandboxes keep no peak, and there this is its present size."""
    return _status_bytes("VmHWM|VmRSS")


def reset_peak() -> int:
    """Gives the new peak, which is what is still in use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def ask_gpus(field: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).splitlines()


def used_gpu_bytes() -> int:
    return sum(map(int, ask_gpus("memory.used"))) << 20
