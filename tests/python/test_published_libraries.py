"""Checkpoints that compressed-tensors and transformers wrote, against their own dequantisation.

compressed-tensors is imported late, so that a machine without it can still run the GPU tests.
"""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tiny_models import edit_json, largest_error, random_model, random_tokens, reference_logits
from warpfuse import InferenceEngine, ModelError

FP32_TOLERANCE = 2e-4
SIZES = {"intermediate_size": 256, "num_key_value_heads": 4}  # whole groups and blocks of 128
LINEAR = ["Linear"]


def custom(targets=LINEAR, **weights):
    return {"targets": targets, "weights": weights}


def alone(**weights):
    return {"config_groups": {"group_0": custom(**weights)}}


def preset(name):
    return {"config_groups": {name: LINEAR}}


RECIPES = {
    **{name: preset(name) for name in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8")},
    **{name: preset(name) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")},
    "int8-asymmetric-by-channel": alone(num_bits=8, symmetric=False, strategy="channel"),
    "int4-asymmetric-by-tensor": alone(num_bits=4, symmetric=False, strategy="tensor"),
    "fp8-weights-in-groups": alone(type="float", group_size=64),
    "w8a8-asymmetric-static": {
        "config_groups": {
            "group_0": custom(symmetric=False, strategy="channel")
            | {"input_activations": {"symmetric": False}}
        }
    },
    "w8a8-asymmetric-dynamic": {
        "config_groups": {
            "group_0": custom(strategy="channel")
            | {"input_activations": {"symmetric": False, "dynamic": True, "strategy": "token"}}
        }
    },
    "w8a8-static": {
        "config_groups": {
            "group_0": custom(strategy="channel") | {"input_activations": {"symmetric": True}}
        }
    },
    "fp8-cache": preset("FP8") | {"kv_cache_scheme": {"type": "float"}},
    "mixed-with-head": {
        "config_groups": {
            "attention": custom([r"re:.*[qkv]_proj"], num_bits=4, group_size=32, symmetric=False),
            "output": custom([r"re:.*o_proj"], num_bits=4, group_size=32),
            "mlp": custom([r"re:.*mlp\..*_proj"], type="float", strategy="channel"),
            "head": custom(["lm_head"], num_bits=8, group_size=64),
        },
        "ignore": ["model.layers.1.mlp.down_proj"],
    },
}


def calibrate(module):
    """Sets the weight's scales from its ranges, as llm-compressor's simplest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    blocks, groups = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    tiles = module.weight.unflatten(1, (groups, -1)).unflatten(0, (blocks, -1))
    global_scale = getattr(module, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.copy_(generate_gparam(tiles.min(), tiles.max()))
    scale, zero = calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), module.quantization_scheme.weights, global_scale
    )
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zero.view_as(module.weight_scale))
    if hasattr(module, "input_scale"):
        top = 448 if module.quantization_scheme.input_activations.type == "float" else 127
        module.input_scale.fill_(module.in_features / 40 / top)  # which clips a few inputs


@torch.no_grad()
def compress(folder, recipe):
    """Returns the compressed model and its compressor."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = random_model("llama", "bf16", **SIZES)
    apply_quantization_config(model, QuantizationConfig(**{"ignore": ["lm_head"]} | recipe))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="100KB")
    compressor.update_config(folder)
    return model, compressor


def decompressed(folder, recipe):
    """Saves the compressed model, and returns it with its weights dequantised."""
    model, compressor = compress(folder, recipe)
    for name, parameter in model.named_parameters():
        if name.endswith(("weight_scale", "input_scale")):
            parameter.data = parameter.data.float()  # or the library rounds its products to BF16
    compressor.decompress_model(model)
    return model


def plain_model(weights):
    """It quantises neither its activations nor its cache."""
    model = random_model("llama", **SIZES)
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model


def check_logits(folder, weights):
    reference = plain_model(weights)
    tokens = random_tokens(24, reference.config.vocab_size)
    with InferenceEngine(folder, device="cpu", dtype="fp32", max_context=len(tokens)) as engine:
        assert engine.info.precision in ("int4", "int8", "fp8", "nvfp4")
        error = largest_error(engine.logits(tokens), reference_logits(reference, tokens))
    assert error <= FP32_TOLERANCE


@pytest.mark.parametrize("recipe", RECIPES)
def test_compressed_tensors_files_load(recipe, tmp_path):
    check_logits(tmp_path, decompressed(tmp_path, RECIPES[recipe]).state_dict())


def test_nvfp4_files_of_compressed_tensors_load(tmp_path):
    """The library's own decompression would round the weights to BF16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    model, _ = compress(tmp_path, preset("NVFP4"))
    weights = model.state_dict()
    for name, module in model.named_modules():
        if hasattr(module, "weight_packed"):
            shape = module.out_features, module.in_features
            weights[f"{name}.weight"] = dequantize(
                unpack_fp4_from_uint8(module.weight_packed, *shape, torch.float32),
                module.weight_scale.float(),
                args=module.quantization_scheme.weights,
                global_scale=module.weight_global_scale,
            )
    check_logits(tmp_path, weights)


def round_as_the_library_does(module, _, inputs):
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    arguments = module.quantization_scheme.input_activations
    return forward_quantize(module, inputs[0], "input", arguments)


def round_to_int8(_module, _, inputs):
    """The library divides by 127.5, and so clips a row's largest input."""
    scale = inputs[0].abs().amax(-1, keepdim=True) / 127
    return (inputs[0] / scale).round() * scale


@pytest.mark.parametrize(
    ("recipe", "prefill", "rounding"),
    [
        ("FP8", "fp8", round_as_the_library_does),
        ("FP8_DYNAMIC", "fp8", round_as_the_library_does),
        ("w8a8-static", "int8", round_as_the_library_does),
        ("W8A8", "int8", round_to_int8),
    ],
)
def test_prompts_quantise_the_activations_that_are_declared(recipe, prefill, rounding, tmp_path):
    model = decompressed(tmp_path, RECIPES[recipe])
    reference = plain_model(model.state_dict())
    for name, module in reference.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(partial(rounding, model.get_submodule(name)))
    with InferenceEngine(tmp_path, device="cpu", max_context=4) as engine:
        assert (engine.info.prefill, engine.info.prefill_weight_bytes) == (prefill, 0)

    prompts = [random_tokens(5, reference.config.vocab_size, seed)[1:] for seed in range(16)]
    options = {"device": "cpu", "dtype": "fp32", "prefill": prefill, "max_context": 4}
    with InferenceEngine(tmp_path, **options) as engine:
        errors = [largest_error(engine.logits(p), reference_logits(reference, p)) for p in prompts]
    # Now and then an input's last bit decides its level, which changes the rest of that prompt.
    assert sum(error <= FP32_TOLERANCE for error in errors) >= 12


@pytest.mark.parametrize("recipe", ["FP8_BLOCK", "w8a8-asymmetric-dynamic"])
def test_a_scheme_that_the_kernels_lack_leaves_prompts_exact(recipe, tmp_path):
    compress(tmp_path, RECIPES[recipe])
    with InferenceEngine(tmp_path, device="cpu", max_context=4) as engine:
        assert engine.info.prefill == "exact"


@pytest.mark.parametrize(
    ("name", "culprit"), [("W3A16", 'num_bits" is 3'), ("MXFP4A16", "mxfp4-pack-quantized")]
)
def test_other_compressed_tensors_files_are_refused_by_name(name, culprit, tmp_path):
    compress(tmp_path, preset(name))
    with pytest.raises(ModelError, match=culprit):
        InferenceEngine(tmp_path, device="cpu")


@pytest.mark.parametrize(
    "settings",
    [{}, {"weight_block_size": None}, {"weight_block_size": (32, 64), "scale_fmt": "ue8m0"}],
    ids=["blocks", "tensors", "exponents"],
)
def test_transformers_fp8_files_load(settings, tmp_path):
    # from_pretrained runs these two conversions only where there is a GPU.
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(**settings)
    quantizer = SimpleNamespace(quantization_config=config)
    model = random_model("llama", "bf16", **SIZES)
    stored, weights = model.state_dict(), model.state_dict()
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        stored |= Fp8Quantize(quantizer).convert({name: weights[name]})
        scales = stored[f"{name}_scale_inv"]
        weights[name] = Fp8Dequantize(quantizer)._dequantize_one(
            stored[name], scales, torch.float32
        )
    model.config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config.to_dict())
    save_file(stored, tmp_path / "model.safetensors")
    check_logits(tmp_path, weights)
