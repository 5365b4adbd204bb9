"""Each published quantised layout against transformers, which runs on the dequantised weights."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest
import torch
from safetensors.torch import load, load_file, save_file

import published_layouts as layouts
from published_layouts import WHOLE
from tiny_models import (
    GEMMA4_EXPERTS,
    TORCH_DTYPES,
    assert_as_close,
    edit_json,
    largest_error,
    random_model,
    random_tokens,
    reference_logits,
    widen_routing_margins,
)
from warpfuse import InferenceEngine, ModelError

PATHS = ("prefill", "decode")
FP32_TOLERANCE = 2e-4  # as for unquantised models
TOKENS = 40

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # each layout is kept as it is


@dataclass
class Case:
    config: dict
    layout: Callable
    held_as: tuple  # EngineInfo's precision and group_size
    settings: dict = field(default_factory=dict)  # of `layouts.quantize`
    # By the end of a module's name. None leaves the module unquantised.
    exceptions: dict = field(default_factory=lambda: {"lm_head": None})
    model_type: str = "llama"
    sizes: dict = field(default_factory=dict)
    stored: str = "fp16"
    experts_as: Callable = layouts.separate_experts
    renames: dict = field(default_factory=dict)  # patterns, from the names of transformers 5

    def settings_of(self, name):
        special = (settings for end, settings in self.exceptions.items() if name.endswith(end))
        return next(special, self.settings)

    def save(self, folder):
        model = widen_routing_margins(random_model(self.model_type, self.stored, **self.sizes))
        return layouts.save_quantized(
            model, folder, self.config, self.layout, self.settings_of, self.experts_as, self.renames
        )


def gptq(bits=4, group_size=64, **keys):
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False} | keys


def awq(group_size):
    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}


def compressed(layout, **weights):
    group = {"targets": ["Linear", "Conv1D"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def packed(bits, group_size, **weights):
    return compressed(
        "pack-quantized", num_bits=bits, strategy="group", group_size=group_size, **weights
    )


LONG_ROWS = {"intermediate_size": 1088}  # which repeat a scale that serves a whole row
ODD_GPT2 = {"n_embd": 108, "n_head": 3, "n_inner": 203}  # splits c_attn inside words
ODD_PHI3 = {"head_dim": 18, "intermediate_size": 204}  # likewise, and inside blocks
KEPT = ["lm_head", *(f"model.language_model.layers.0.linear_attn.in_proj_{x}" for x in "ab")]
NVFP4 = {"quantizer": layouts.quantize_nvfp4}
MIXED_PRECISION = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
        "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    },
}
ONLY_EXPERTS = dict.fromkeys(["lm_head", "q_proj", "k_proj", "v_proj", "o_proj"])
MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
GRANITE_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router": "router.layer",
}

CASES = {
    "gptq-v1": Case(gptq(), layouts.gptq_v1, ("int4", 64)),
    "gptq-v1-desc-act-short-group": Case(
        gptq(group_size=128, desc_act=True),
        layouts.gptq_v1,
        ("int4", 128),
        {"group": 128, "scattered": True},
        model_type="qwen2",
        sizes={"hidden_size": 256},
    ),
    "gptq-v2-desc-act-head": Case(
        gptq(group_size=32, desc_act=True, lm_head=True, checkpoint_format="gptq_v2"),
        layouts.gptq_v2,
        ("int4", 32),
        {"group": 32, "scattered": True},
        exceptions={},
    ),
    "gptq-8-bits-whole-rows-tied-head": Case(
        gptq(8, -1, lm_head=True),
        layouts.gptq_v1,
        ("int8", 512),
        {"bits": 8, "group": WHOLE},
        exceptions={},
        sizes=LONG_ROWS | {"tie_word_embeddings": True},
    ),
    "gptq-dynamic": Case(
        gptq(
            dynamic={
                r"-:.*\.0\.self_attn\.k_proj": {},
                r"+:.*down_proj": {"bits": 8, "group_size": 96},
                r".*o_proj": {"group_size": 32},
            }
        ),
        layouts.gptq_v1,
        ("int4", 64),
        exceptions={
            "lm_head": None,
            "0.self_attn.k_proj": None,
            "down_proj": {"bits": 8, "group": 96},
            "o_proj": {"group": 32},
        },
    ),
    "gptq-gpt2-8-bits-desc-act": Case(
        gptq(8, desc_act=True),
        layouts.gptq_v1,
        ("int8", 64),
        {"bits": 8, "scattered": True},
        model_type="gpt2",
    ),
    "gptq-phi3-desc-act": Case(
        gptq(desc_act=True),
        layouts.gptq_v1,
        ("int4", 64),
        {"scattered": True},
        model_type="phi3",
        sizes=ODD_PHI3,
    ),
    "awq-phi3": Case(awq(64), layouts.awq, ("int4", 64), model_type="phi3", sizes=ODD_PHI3),
    "awq": Case(awq(64), layouts.awq, ("int4", 64), model_type="qwen3"),
    "awq-gpt2": Case(
        awq(32), layouts.awq, ("int4", 32), {"group": 32}, model_type="gpt2", sizes=ODD_GPT2
    ),
    "w4a16-actorder": Case(
        packed(4, 64, actorder="group"),
        layouts.pack_quantized,
        ("int4", 64),
        {"symmetric": True, "scattered": True},
        stored="bf16",
    ),
    "w4a16-asymmetric-gpt2": Case(
        packed(4, 64, symmetric=False),
        layouts.pack_quantized,
        ("int4", 64),
        model_type="gpt2",
        sizes=ODD_GPT2,
    ),
    "w8a16-asymmetric": Case(
        packed(8, 128, symmetric=False),
        layouts.pack_quantized,
        ("int8", 128),
        {"bits": 8, "group": 128},
        model_type="mistral",
    ),
    "w8a8": Case(
        compressed("int-quantized", num_bits=8, strategy="channel"),
        layouts.int_quantized,
        ("int8", 512),
        {"bits": 8, "group": WHOLE, "symmetric": True},
        stored="bf16",
    ),
    "w8a8-smollm3": Case(
        compressed("int-quantized", num_bits=8, strategy="channel"),
        layouts.int_quantized,
        ("int8", 512),
        {"bits": 8, "group": WHOLE, "symmetric": True},
        model_type="smollm3",
        sizes={"no_rope_layer_interval": 2},
    ),
    "float-quantized-by-channel": Case(
        compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
        layouts.float_quantized,
        ("fp8", 512),
        {"fp8": True, "group": WHOLE},
        sizes=LONG_ROWS,
        stored="bf16",
    ),
    "fp8-by-block": Case(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        layouts.fp8_by_block,
        ("fp8", 128),
        {"fp8": True, "group": 128, "block_rows": 128},
        model_type="qwen3",
        stored="bf16",
    ),
    "fp8-by-block-phi3": Case(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        layouts.fp8_by_block,
        ("fp8", 128),
        {"fp8": True, "group": 128, "block_rows": 128},
        model_type="phi3",
        sizes=ODD_PHI3,
        stored="bf16",
    ),
    "fp8-by-tensor": Case(
        {"quant_method": "fp8", "activation_scheme": "static"},
        layouts.fp8_by_tensor,
        ("fp8", 512),
        {"fp8": True, "group": WHOLE, "block_rows": WHOLE},
        stored="bf16",
    ),
    "fp8-by-block-qwen3.5": Case(
        {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": KEPT},
        layouts.fp8_by_block,
        ("fp8", 128),
        {"fp8": True, "group": 128, "block_rows": 128},
        exceptions=dict.fromkeys(KEPT),
        model_type="qwen3_5_text",
        sizes={"wrapper": "qwen3_5"},
        stored="bf16",
    ),
    "gptq-qwen3.5-only-the-mlp-and-one-gate": Case(
        gptq(dynamic={"lm_head": {}, r"-:.*attn\.(?!in_proj_a).*": {}, "-:.*visual.*": {}}),
        layouts.gptq_v1,
        ("int4", 64),
        exceptions={f"{part}_proj": {} for part in ("gate", "up", "down")}
        | {"in_proj_a": {}, "": None},
        model_type="qwen3_5_text",
        sizes={"linear_num_value_heads": 8},
    ),
    "awq-gemma3": Case(
        awq(32),
        layouts.awq,
        ("int4", 32),
        {"group": 32},
        model_type="gemma3_text",
        sizes={"hidden_size": 64},
    ),
    "w4a16-gemma4": Case(
        packed(4, 32),
        layouts.pack_quantized,
        ("int4", 32),
        {"group": 32, "symmetric": True},
        exceptions={"lm_head": None, "1.self_attn.q_proj": None},
        model_type="gemma4_text",
        sizes={"wrapper": "gemma4", "hidden_size": 64, "attention_k_eq_v": True},
        stored="bf16",
    ),
    "fp8-by-tensor-ministral3": Case(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        layouts.fp8_of_mistral,
        ("fp8", 512),
        {"fp8": True, "group": WHOLE, "block_rows": WHOLE},
        model_type="ministral3",
        sizes={"wrapper": "mistral3", "head_dim": 32},
        stored="bf16",
    ),
    "gptq-desc-act-muse-glimmer-with-one-gate-kept": Case(
        gptq(desc_act=True),
        layouts.gptq_v1,
        ("int4", 64),
        {"scattered": True},
        exceptions={"lm_head": None, "1.self_attn.gate_proj": None},
        model_type="muse_glimmer_text",
        sizes={"wrapper": "muse_glimmer"},
    ),
    "awq-mixtral": Case(
        awq(64), layouts.awq, ("int4", 64), model_type="mixtral", renames=MIXTRAL_NAMES
    ),
    "gptq-qwen3-next-with-the-shared-gate": Case(
        gptq(group_size=32), layouts.gptq_v1, ("int4", 32), {"group": 32}, model_type="qwen3_next"
    ),
    "fp8-by-block-qwen3.5-moe": Case(
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        layouts.fp8_by_block,
        ("fp8", 128),
        {"fp8": True, "group": 128, "block_rows": 128},
        exceptions=dict.fromkeys([*KEPT, "shared_expert_gate"]),
        model_type="qwen3_5_moe_text",
        sizes={"wrapper": "qwen3_5_moe"},
        stored="bf16",
    ),
    "fp8-by-block-stacks-qwen3-moe": Case(
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        layouts.fp8_by_block,
        ("fp8", 128),
        {"fp8": True, "group": 128, "block_rows": 128},
        model_type="qwen3_moe",
        sizes={"moe_intermediate_size": 192},
        stored="bf16",
        experts_as=layouts.stacked_experts,
    ),
    "float-quantized-stacks-granitemoe": Case(
        compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
        layouts.float_quantized,
        ("fp8", 512),
        {"fp8": True, "group": WHOLE},
        model_type="granitemoe",
        sizes={"attention_multiplier": 0.2},
        stored="bf16",
        experts_as=layouts.stacked_experts,
        renames=GRANITE_NAMES,
    ),
    "w4a16-asymmetric-stacks-gemma4-with-the-router": Case(
        packed(4, 32, symmetric=False),
        layouts.pack_quantized,
        ("int4", 32),
        {"group": 32},
        model_type="gemma4_text",
        sizes=GEMMA4_EXPERTS | {"hidden_size": 64},
        stored="bf16",
        experts_as=layouts.stacked_experts,
    ),
    "w8a16-only-experts-gpt-oss": Case(
        packed(8, 64),
        layouts.pack_quantized,
        ("int8", 64),
        {"bits": 8, "symmetric": True},
        exceptions=ONLY_EXPERTS,
        model_type="gpt_oss",
        stored="bf16",
        renames={"experts": "experts.experts"},  # as llm-compressor has them
    ),
    "nvfp4-modelopt-mixed-with-fp8": Case(
        {"quant_method": "modelopt"} | MIXED_PRECISION,
        layouts.modelopt,
        ("nvfp4", 512),
        {"fp8": True, "group": WHOLE, "block_rows": WHOLE},
        dict.fromkeys(["gate_proj", "up_proj", "down_proj", "lm_head"], NVFP4),
        sizes={"intermediate_size": 528},
    ),
    "nvfp4-modelopt-experts": Case(
        {"quant_algo": "NVFP4"},  # as early versions write it
        layouts.modelopt,
        ("nvfp4", 512),
        NVFP4,
        ONLY_EXPERTS | {"mlp.gate": None},
        model_type="qwen3_moe",
        sizes={"moe_intermediate_size": 48},
        stored="bf16",
    ),
    "nvfp4-compressed-tensors-experts": Case(
        compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16),
        layouts.packed_nvfp4,
        ("nvfp4", 512),
        NVFP4,
        {"lm_head": None, "mlp.gate": None},
        model_type="qwen3_moe",
        sizes={"moe_intermediate_size": 48},
        stored="bf16",
    ),
    "mxfp4-gpt-oss": Case(
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        layouts.mxfp4,
        ("mxfp4", 32),
        exceptions=ONLY_EXPERTS,
        model_type="gpt_oss",
        sizes={"intermediate_size": 96},
        stored="bf16",
        experts_as=layouts.stacked_experts,
    ),
}


class SavedModel:
    def __init__(self, case, folder):
        self.case = case
        self.folder = folder
        self.reference = case.save(folder)
        self.tokens = random_tokens(TOKENS, self.reference.config.get_text_config().vocab_size)
        self.logits = reference_logits(self.reference, self.tokens)

    def engine(self, device, **options):
        return InferenceEngine(
            self.folder, device=device, max_context=TOKENS, kv_cache_tokens=TOKENS, **options
        )

    def check_fp32(self, engine):
        for path in PATHS:
            error = largest_error(engine.logits(self.tokens, path=path), self.logits)
            assert error <= FP32_TOLERANCE, path


@pytest.fixture(scope="module", params=CASES)
def saved(request, tmp_path_factory):
    return SavedModel(CASES[request.param], tmp_path_factory.mktemp(request.param))


def test_dequantised_weights_give_the_same_logits(saved, device):
    with saved.engine(device, precision="fp32") as engine:
        assert engine.info.precision == "fp32"
        saved.check_fp32(engine)


def test_stored_codes_give_the_same_logits(saved):
    with saved.engine("cpu", dtype="fp32") as engine:
        assert (engine.info.precision, engine.info.group_size) == saved.case.held_as
        saved.check_fp32(engine)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_16_bit_logits_are_as_near_fp32_as_those_of_transformers(saved, device, dtype):
    narrow = copy.deepcopy(saved.reference)
    for parameter in narrow.parameters():  # `narrow.to` would round RoPE's frequencies too
        parameter.data = parameter.data.to(TORCH_DTYPES[dtype])
    theirs = reference_logits(narrow, saved.tokens)
    with saved.engine(device, dtype=dtype, prefill="exact") as engine:
        assert (engine.info.precision, engine.info.group_size) == saved.case.held_as
        for path in PATHS:
            assert_as_close(engine.logits(saved.tokens, path=path), theirs, saved.logits, path)


def test_block_fp8_prompts_are_exact_unless_fp8_is_asked_for(tmp_path):
    saved = SavedModel(CASES["fp8-by-block"], tmp_path)
    with (
        saved.engine("cpu") as default,
        saved.engine("cpu", prefill="exact") as exact,
        saved.engine("cpu", prefill="fp8") as fp8,
    ):
        assert (default.info.prefill, fp8.info.prefill) == ("exact", "fp8")
        logits = default.logits(saved.tokens)
        assert (logits == exact.logits(saved.tokens)).all()
        assert (logits != fp8.logits(saved.tokens)).any()


def test_a_multimodal_models_settings_may_stand_beside_those_of_its_text_model(tmp_path):
    saved = SavedModel(CASES["fp8-by-tensor-ministral3"], tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with saved.engine("cpu") as engine:
        assert (engine.info.precision, engine.info.prefill) == ("fp8", "fp8")


def test_modelopt_may_keep_its_settings_in_a_file_of_their_own(tmp_path):
    saved = SavedModel(CASES["nvfp4-modelopt-mixed-with-fp8"], tmp_path)
    edit_json(tmp_path / "config.json", drop=["quantization_config"])
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": MIXED_PRECISION}))
    with saved.engine("cpu", dtype="fp32") as engine:
        saved.check_fp32(engine)


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        ("weight_scale", torch.nan, "holds a NaN"),
        ("weight_global_scale", 0, "holds 0, which cannot be a scale"),
        ("weight_global_scale", torch.inf, "holds inf, which cannot be a scale"),
    ],
)
def test_a_damaged_nvfp4_scale_is_refused_by_name(tensor, value, message, tmp_path):
    CASES["nvfp4-compressed-tensors-experts"].save(tmp_path)
    tensors = load((tmp_path / "model.safetensors").read_bytes())
    name = f"model.layers.0.mlp.experts.1.up_proj.{tensor}"
    tensors[name].view(-1)[-1] = value
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f'{name}" {message}'):
        InferenceEngine(tmp_path, device="cpu")


def test_auto_gptq_may_keep_its_settings_in_a_file_of_their_own(tmp_path):
    saved = SavedModel(CASES["gptq-v1"], tmp_path)
    edit_json(tmp_path / "config.json", drop=["quantization_config"])
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    with saved.engine("cpu", dtype="fp32") as engine:
        saved.check_fp32(engine)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("down_proj_scales", lambda scales: scales.fill_(255), "holds inf at element 0"),
        ("down_proj_scales", lambda scales: scales.float(), "type F32, but .* calls for U8"),
        ("gate_up_proj_blocks", lambda blocks: blocks[1:], r"\[5, 192, 4, 16\], but .* \[6, 192,"),
        ("gate_up_proj_bias", lambda biases: biases[1:], r"\[5, 192\], but .* \[6, 192\]"),
    ],
)
def test_a_damaged_stack_of_experts_is_named(tmp_path, name, damage, message):
    CASES["mxfp4-gpt-oss"].save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    name = f"model.layers.1.mlp.experts.{name}"
    save_file(tensors | {name: damage(tensors[name].clone())}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f'"{name}".*{message}'):
        InferenceEngine(tmp_path, device="cpu")


def test_transposed_stacks_of_other_codes_than_mxfp4_are_refused(tmp_path):
    case = CASES["w8a16-only-experts-gpt-oss"]
    replace(case, experts_as=layouts.stacked_experts, renames={}).save(tmp_path)
    with pytest.raises(ModelError, match='gate_up_proj" are quantised in a transposed stack'):
        InferenceEngine(tmp_path, device="cpu")


@pytest.mark.parametrize("settings", [{"scattered": True}, {"bits": 8}, None], ids=str)
def test_experts_without_a_common_layout_run_only_if_a_precision_is_given(tmp_path, settings):
    config = gptq(desc_act=True, dynamic={r".*experts\.1\..*": {"bits": 8}})
    exceptions = {"lm_head": None, "experts.1.up_proj": settings}
    case = Case(config, layouts.gptq_v1, (), exceptions=exceptions, model_type="qwen3_moe")
    saved = SavedModel(case, tmp_path)
    with pytest.raises(ModelError, match=r'cannot run as they are stored.*precision "int8"'):
        saved.engine("cpu")
    with saved.engine("cpu", precision="fp32") as engine:
        saved.check_fp32(engine)
