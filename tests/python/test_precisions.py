"""Weights quantised at load, on tiny random models, against transformers."""

import copy
import json
import subprocess

import pytest
import torch

from tiny_models import random_model, random_tokens, reference_logits, rms_error
from warpfuse import InferenceEngine, ModelError

PRECISIONS = ("int8", "fp8", "int4")
GROUP = 64
# 64 divides neither width of the Qwen2.
FAMILIES = {
    "gpt2": {},
    "llama": {"stored": "bf16"},
    "mistral": {"sliding_window": 20},
    "phi3": {"head_dim": 96, "sliding_window": 20, "intermediate_size": 200},
    "qwen2": {"hidden_size": 144, "intermediate_size": 200},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "smollm3": {"no_rope_layer_interval": 2},
}
TOKENS = random_tokens(70, 256)


@pytest.fixture(scope="module", params=FAMILIES)
def folder_and_model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = random_model(request.param, **FAMILIES[request.param])
    model.save_pretrained(folder)
    return folder, model.float()


def round_group(group, precision):
    """The textbook's rounding to nearest, with one scale for each row."""
    if precision == "fp8":
        scale = group.abs().amax(1, keepdim=True) / 448
        return (group / scale).to(torch.float8_e4m3fn).float() * scale
    lowest, highest = group.aminmax(dim=1, keepdim=True)
    scale = (highest - lowest) / (255 if precision == "int8" else 15)
    return ((group - lowest) / scale).round() * scale + lowest


def rounded_plainly(model, precision):
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "wpe" in name:
            continue
        matrix = parameter.data.T if ".c_" in name else parameter.data
        in_layer = ".layers." in name or ".h." in name
        for group in matrix.split(GROUP, dim=1):
            group.copy_(round_group(group, precision if in_layer else "int8"))
    return model


@pytest.mark.parametrize("precision", PRECISIONS)
def test_logits_suffer_no_more_than_from_plain_rounding(folder_and_model, device, precision):
    folder, model = folder_and_model
    exact = reference_logits(model, TOKENS)
    plain = rms_error(reference_logits(rounded_plainly(model, precision), TOKENS), exact)
    with InferenceEngine(folder, device=device, precision=precision, group_size=GROUP) as engine:
        info = engine.info
        dtype = "bf16" if model.config.model_type == "llama" else "fp16"  # as it is stored
        assert (info.precision, info.dtype, info.group_size) == (precision, dtype, GROUP)
        for path in ("prefill", "decode"):
            # The two make different errors of the same size. Far less would mean no quantisation.
            assert 0.5 < rms_error(engine.logits(TOKENS, path=path), exact) / plain < 1.25, path


def test_weights_shrink_as_promised(gpt2_folder, cli, device):
    def info(precision):
        words = [cli, "info", gpt2_folder, "--precision", precision, "--device", device, "--json"]
        return json.loads(subprocess.check_output(words))

    fp16, int8, fp8, int4 = (info(precision) for precision in ("fp16", *PRECISIONS))
    assert int8["weight_bytes"] <= 0.536 * fp16["weight_bytes"]
    assert fp8["weight_bytes"] <= 0.536 * fp16["weight_bytes"]
    assert 4 < int4["bits_per_weight"] <= 4.6
    saved = 12 * 12 * 768**2 * (int8["bits_per_weight"] - int4["bits_per_weight"]) / 8
    assert int8["weight_bytes"] - int4["weight_bytes"] == pytest.approx(saved, rel=0.02)


@pytest.mark.parametrize("stored", ["bf16", "fp32"])
def test_activations_beyond_fp16_run_by_default(tmp_path, device, stored):
    model = random_model("llama", stored=stored)
    model.model.layers[0].self_attn.v_proj.weight.data *= 2**20
    model.model.layers[0].self_attn.o_proj.weight.data /= 2**20
    model.save_pretrained(tmp_path)
    exact = reference_logits(model.float(), TOKENS)
    for precision in ("auto", "int8"):
        with InferenceEngine(tmp_path, device=device, precision=precision) as engine:
            assert rms_error(engine.logits(TOKENS), exact) < 0.05 * exact.std(), precision
    with (
        InferenceEngine(tmp_path, device=device, precision="int8", dtype="float16") as engine,
        pytest.raises(ModelError, match='dtype="bf16"'),
    ):
        engine.logits(TOKENS)
