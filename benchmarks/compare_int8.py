#!/usr/bin/env python3
"""Measures warpfuse.torch.quantize_model beside bitsandbytes' LLM.int8, on the CPU and in BF16.

Each variant runs in its own process. Needs `pip install ".[peers]"`.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarking.memory import peak_bytes, reset_peak
from warpfuse.torch import QuantizedMatrix, quantize_model

VARIANTS = ("original", "warpfuse", "calibrated", "bitsandbytes")
WINDOW = 512


def load(name: str, variant: str, calibration: torch.Tensor) -> Any:
    options = {}
    if variant == "bitsandbytes":
        config = transformers.BitsAndBytesConfig(load_in_8bit=True)
        options = {"quantization_config": config, "device_map": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **options)
    if variant == "warpfuse":
        quantize_model(model)
    if variant == "calibrated":
        quantize_model(model, calibrate=lambda model: model(calibration))
    return model


def static_bytes(model: Any) -> int:
    """A tied tensor counts once."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [each.SCB for each in tensors if getattr(each, "SCB", None) is not None]
    packed = [each.packed for each in model.modules() if isinstance(each, QuantizedMatrix)]
    return sum(each.nbytes for each in (*tensors, *packed))


def measure(name: str, variant: str, text: str, windows: int) -> dict[str, float]:
    import bitsandbytes  # noqa: F401  (so that no variant's peak includes it)

    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    *scored, calibration = ids.split(WINDOW, 1)[: windows + 1]
    transformers.AutoModelForCausalLM.from_pretrained(name)  # imports the model's code
    idle = reset_peak()
    model = load(name, variant, calibration)
    static = static_bytes(model)
    load_peak = peak_bytes() - idle

    # Any tensor that is left in the checkpoint's mapping would keep all of that resident.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    reset_peak()
    start = time.perf_counter()
    model.generate(scored[0][:, :64], min_new_tokens=64, max_new_tokens=64, do_sample=False)
    seconds = time.perf_counter() - start
    peak = peak_bytes() - idle

    loss = sum(model(window, labels=window).loss.item() for window in scored) / len(scored)
    return {
        "perplexity": math.exp(loss),
        "static MB": static / 1e6,
        "peak MB, loading": load_peak / 1e6,
        "peak MB, generating": peak / 1e6,
        "tokens/s": 64 / seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens")
    parser.add_argument("--variant", choices=VARIANTS, help="measure only this, and print JSON")
    args = parser.parse_args()
    if args.variant:
        torch.set_grad_enabled(False)
        text = args.text.read_text("utf-8-sig")[: 8 * WINDOW * (args.windows + 1)]
        print(json.dumps(measure(args.model, args.variant, text, args.windows)))
        return
    for variant in VARIANTS:
        output = subprocess.check_output([sys.executable, *sys.argv, "--variant", variant])
        figures = json.loads(output.splitlines()[-1])
        print(f"{variant:13}", "; ".join(f"{key} {value:.5g}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
