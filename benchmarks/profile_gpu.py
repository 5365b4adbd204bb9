#!/usr/bin/env python3
"""Runs a command under Nsight Compute, and prints where each of its stages is on the roofline.

benchmarks/profile_gpu.py -- warpfuse bench --shape llama-3.2-1b --runs 1 --steps 1
"""

import argparse
import csv
import os
import re
import shutil
import subprocess
import sys
from collections import Counter, defaultdict

NANOSECONDS = "gpu__time_duration.sum"
BYTES = "dram__bytes.sum"
# Percentages of each unit's peak.
UNITS = {
    "memory": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "L2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "FP32": "sm__pipe_fma_cycles_active.avg.pct_of_peak_sustained_elapsed",
}
RANGES = ["prefill", "decode", "fused_inference", "linear", "attention", "attention_backward"]
RANGES += ["softmax", "norm", "gelu"]


def profile(options: argparse.Namespace) -> list[dict[str, str]]:
    """A row for each launch."""
    flags = ["--nvtx", *(f"--nvtx-include={name}/" for name in options.range)]
    flags += [f"--launch-count={options.launches}", "--clock-control=none", "--force-overwrite"]
    flags += [
        f"--export={options.report}",
        f"--metrics={NANOSECONDS},{BYTES},{','.join(UNITS.values())}",
    ]
    flags += ["--set=roofline"] if options.charts else []
    settings = {"WARPFUSE_LAUNCH_PER_STAGE": "1", "WARPFUSE_SPIN_SECONDS": "600"}
    command = ["ncu", *flags, *options.command]
    if subprocess.call(command, env=settings | os.environ, stdout=sys.stderr) != 0:
        sys.exit("Nsight Compute failed. Its message is above.")
    reading = ["ncu", "--import", options.report, "--page=raw", "--csv", "--print-units=base"]
    _units, *launches = csv.DictReader(subprocess.check_output(reading, text=True).splitlines())
    return launches


def stage_of(launch: dict[str, str]) -> str:
    ranges = next(value for column, value in launch.items() if "Push/Pop_Range" in column)
    return "/".join(re.findall(r"<default domain>:(\w+)", ranges))


def summarise(launches: list[dict[str, str]]) -> None:
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for launch in launches:
        value = {
            m: float(launch[m].replace(",", "")) for m in (NANOSECONDS, BYTES, *UNITS.values())
        }
        for metric, number in value.items():
            weight = value[NANOSECONDS] if metric in UNITS.values() else 1
            totals[stage_of(launch)][metric] += number * weight

    counts = Counter(map(stage_of, launches))
    print(f"{'stage':24}{'launches':>9}{'µs each':>9}{'GB/s':>7}", *(f"{u:>7}" for u in UNITS))
    for stage, total in totals.items():
        time, count = total[NANOSECONDS], counts[stage]
        shares = (f"{total[metric] / time:6.0f}%" for metric in UNITS.values())
        print(f"{stage:24}{count:9}{time / count / 1e3:9.1f}{total[BYTES] / time:7.0f}", *shares)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--range", nargs="+", default=RANGES, help="the NVTX ranges to profile")
    parser.add_argument("--launches", type=int, default=30, help="how many to profile (30)")
    parser.add_argument("--report", default="warpfuse.ncu-rep", help="the file to write")
    parser.add_argument("--charts", action="store_true", help="also gather the roofline charts")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    if shutil.which("ncu") is None:
        sys.exit("ncu was not found. Install Nsight Compute, which comes with the CUDA toolkit.")
    summarise(profile(options))


if __name__ == "__main__":
    main()
