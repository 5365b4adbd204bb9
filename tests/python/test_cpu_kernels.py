"""Each instruction set of this processor, on a real model."""

import json
import os
import re
import subprocess

import numpy as np
import pytest

import warpfuse
from processes import run_python

PROMPT = "The transformer architecture was introduced in a paper whose title says that"


def info(cli, kernels):
    environment = os.environ | {"WARPFUSE_CPU_KERNELS": kernels}
    return subprocess.run([cli, "info", "--json"], env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def names(cli):
    refusal = info(cli, "MMX")
    assert refusal.returncode == 2
    return re.search(r'"MMX", but this processor runs (.*);', refusal.stderr)[1].split(", ")


def test_info_names_the_kernels_in_use(cli, names):
    def named(kernels):
        return re.search(r"(\S+) kernels$", json.loads(info(cli, kernels).stdout)["cpu"])[1]

    assert names[-1] == "portable"
    assert named("") == names[0]
    assert [named(name.lower()) for name in names] == names


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_instruction_sets_agree_and_threads_change_no_bit(
    gpt2_folder, names, monkeypatch, precision
):
    def complete(kernels, threads):
        monkeypatch.setenv("WARPFUSE_CPU_KERNELS", kernels)
        options = {"device": "cpu", "precision": precision, "threads": threads}
        with warpfuse.InferenceEngine(gpt2_folder, **options) as engine:
            assert f"{kernels} kernels" in engine.info.device_description
            return engine.complete(PROMPT, max_tokens=8, temperature=0, logprobs=0)

    best = complete(names[0], 1)
    assert complete(names[0], 3).logprobs == best.logprobs
    for name in names[1:]:
        other = complete(name, 2)
        assert other.token_ids == best.token_ids
        np.testing.assert_allclose(other.logprobs, best.logprobs, atol=0.01)


def test_the_checkpoint_does_not_stay_in_memory_beside_its_packed_copy(gpt2_folder):
    source = (
        "import sys, warpfuse;"
        "engine = warpfuse.InferenceEngine(sys.argv[1], device='cpu', precision='int8', threads=2);"
        "engine.complete([1] * 448, max_tokens=2);"
        "print(engine.info.weight_bytes, open('/proc/self/status').read())"
    )
    output = run_python(source, gpt2_folder)
    peak = int(re.search(r"VmHWM:\s+(\d+)", output)[1]) * 1024
    assert peak < int(output.split()[0]) + 150e6
