"""The weights of GGUF files, against the gguf package's dequantiser and transformers."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from gguf_files import HALVES, random_blocks, replace_weights, write_gguf
from gguf_models import MODELS, convert, tiny_model
from tiny_models import largest_error, random_tokens, reference_logits
from warpfuse import InferenceEngine

TOKENS = random_tokens(70, 256)
FP32_TOLERANCE = 2e-4  # the two kinds of GELU move these logits by less than 1e-3
# llama.cpp quantises none of these.
FLOATS = ("ffn_gate_inp", "ssm_conv1d", "position_embd", ".bias")
WIDE = {"hidden_size": 256, "intermediate_size": 512}


def quantise(model, tensors, choose):
    """Gives `tensors` random blocks of the type that `choose` picks, and `model` their weights."""
    rng = np.random.default_rng(0)
    blocks = {
        name: random_blocks(choose(name), values.shape, rng)
        for name, values in tensors.items()
        if values.ndim > 1 and not any(part in name for part in FLOATS)
    }
    replace_weights(model, [(tensors[name], gguf.dequantize(*blocks[name])) for name in blocks])
    return tensors | blocks


def check_logits(path, model, device):
    """Both dequantised and, where FP32 activations allow it, as the back end holds the codes."""
    expected = reference_logits(model, TOKENS)
    for options in [{"precision": "fp32"}, *[{"dtype": "fp32"}] * (device == "cpu")]:
        with InferenceEngine(path, device=device, threads=1, **options) as engine:
            assert largest_error(engine.logits(TOKENS), expected) < FP32_TOLERANCE, options


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_matches_transformers(tmp_path, device, name):
    model = tiny_model(name)
    architecture, keys, tensors = convert(model)
    check_logits(write_gguf(tmp_path / "floats.gguf", architecture, keys, tensors), model, device)
    # Parts that are multiplied as one differ in type, as they do in published files.
    tensors = quantise(model, tensors, lambda name: Type.Q8_0 if "_v." in name else Type.Q4_0)
    check_logits(write_gguf(tmp_path / "blocks.gguf", architecture, keys, tensors), model, device)


@pytest.mark.parametrize("kind", HALVES, ids=lambda kind: kind.name)
def test_each_type_of_block_is_read_exactly(tmp_path, device, kind):
    # This family has both its rows and its columns reordered, the latter within a block of 256.
    model = tiny_model("qwen3_5", **WIDE, head_dim=64, linear_value_head_dim=64)
    architecture, keys, tensors = convert(model)
    tensors = quantise(model, tensors, lambda _: kind)
    check_logits(write_gguf(tmp_path / "model.gguf", architecture, keys, tensors), model, device)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "MXFP4"])
def test_the_common_types_are_held_near_their_stored_size(tmp_path, device, kind):
    model = tiny_model("llama3", **WIDE)
    architecture, keys, tensors = convert(model)
    tensors = quantise(model, tensors, lambda _: Type[kind])
    path = write_gguf(tmp_path / "model.gguf", architecture, keys, tensors)
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    with InferenceEngine(path, device=device) as engine:
        assert engine.info.bits_per_weight <= 1.12 * 8 * size / weights
        assert engine.info.dtype == "bf16"


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_16_bit_files_run_in_their_own_type(tmp_path, device, kind):
    model = tiny_model("llama3")
    architecture, keys, tensors = convert(model)
    narrow = {name: (gguf.quantize(x, kind), kind) for name, x in tensors.items() if x.ndim > 1}
    replace_weights(model, [(tensors[name], gguf.dequantize(*narrow[name])) for name in narrow])
    path = write_gguf(tmp_path / "model.gguf", architecture, keys, tensors | narrow)
    check_logits(path, model, device)
    with InferenceEngine(path, device=device) as engine:
        assert engine.info.precision == {Type.F16: "fp16", Type.BF16: "bf16"}[kind]


@pytest.mark.parametrize(
    ("name", "joined", "parts"),
    [
        ("llama", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen3_5", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen3_5", "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        ("qwen3_5", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ("qwen3_moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
    ],
)
def test_matrices_that_the_converter_may_join_are_split(tmp_path, device, name, joined, parts):
    model = tiny_model(name)
    architecture, keys, tensors = convert(model)
    for first in [each for each in tensors if f".{parts[0]}." in each]:
        values = [tensors.pop(first.replace(parts[0], part)) for part in parts]
        tensors[first.replace(parts[0], joined)] = np.concatenate(values, values[0].ndim // 3)
    check_logits(write_gguf(tmp_path / "model.gguf", architecture, keys, tensors), model, device)


def test_what_ollama_and_multi_token_prediction_add_is_left_out(tmp_path, device):
    model = tiny_model("qwen3_5")
    architecture, keys, tensors = convert(model)
    keys |= {".block_count": 3, ".nextn_predict_layers": 1, ".attention.head_count_kv": [0, 2, 2]}
    tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")
    for name in ("blk.2.nextn.enorm.weight", "v.blk.0.ln1.weight", "mtp.norm.weight"):
        tensors[name] = np.ones(8, np.float32)
    check_logits(write_gguf(tmp_path / "model.gguf", architecture, keys, tensors), model, device)


def test_longrope_has_its_long_table_too(tmp_path, device):
    model = tiny_model("phi3")
    path = write_gguf(tmp_path / "model.gguf", *convert(model))
    tokens = random_tokens(140, 256)
    with InferenceEngine(path, device=device, precision="fp32", max_context=256) as engine:
        error = largest_error(engine.logits(tokens), reference_logits(model, tokens))
    assert error < FP32_TOLERANCE
