"""scripts/run_benchmark.py: every engine does the same work, and all of it is reported."""

import json
import subprocess
import sys
from pathlib import Path

from tiny_models import random_model

SCRIPT = Path(__file__).parents[2] / "scripts" / "run_benchmark.py"


def test_the_report_has_every_engine_and_they_agree(device, tmp_path):
    random_model("llama", vocab_size=10_000).save_pretrained(tmp_path / "model")
    flags = f"--device {device} --precision fp32 int8 --compare-pytorch --threads 1"
    flags += " --tokens 5,20 --batch 1,2 --seconds 0"
    command = [sys.executable, SCRIPT, "model", *flags.split()]
    table = subprocess.check_output(command, cwd=tmp_path, text=True)

    folder = tmp_path / "benchmark-results"
    engines = json.loads((folder / "results.json").read_text())["engines"]
    expected = {"warpfuse fp32", "warpfuse int8", "transformers"}
    if device == "cuda":
        expected |= {"transformers, compiled", "PyTorch, CUDA graph", "warpfuse fp32, CPU"}
    assert {name for name in engines if not name.startswith("llama.cpp")} == expected
    for name in expected:
        assert f"| {name} |" in table
        assert list(engines[name]["ms_per_token"]) == ["5", "20"]
        assert list(engines[name]["tokens_per_second"]) == ["1", "2"]
        if "int8" not in name:
            assert engines[name]["tokens"][:8] == engines["warpfuse fp32"]["tokens"][:8]
    for plot in ("speed.png", "costs.png"):
        assert (folder / plot).read_bytes().startswith(b"\x89PNG")
