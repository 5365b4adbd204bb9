"""Every family and option against transformers, on tiny random models."""

import json
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tiny_models import (
    GEMMA4_EXPERTS,
    SIZES,
    TORCH_DTYPES,
    assert_as_close,
    edit_json,
    experts_of,
    largest_error,
    load_reference,
    random_model,
    random_tokens,
    reference_choices,
    reference_logits,
    widen_routing_margins,
)
from warpfuse import InferenceEngine

PATHS = ("prefill", "decode")
FP32_TOLERANCE = 2e-4  # the two kinds of GELU move these logits by less than 1e-3
GREEDY_TOKENS = 16
SHORT = 150  # crosses a page of the cache and several passes of decode, and ends on no boundary
LONG = 1100


@dataclass
class Case:
    model_type: str
    settings: dict = field(default_factory=dict)
    tokens: int = SHORT
    stored: str = "fp32"
    shard_size: str = "1GB"
    # Edits that turn the saved config.json into one that transformers 4 wrote.
    old_keys: dict = field(default_factory=dict)
    dropped_keys: tuple = ()
    original_format: bool = True  # if not, experts keep the stacks and names of transformers 5


def heads(queries, kv, size):
    return {"num_attention_heads": queries, "num_key_value_heads": kv, "head_dim": size}


def long_rope(model_type, size, tokens=LONG, **rope):
    return Case(model_type, heads(2, 1, size) | {"rope_parameters": rope}, tokens)


def old_rope(model_type, size, **keys):
    return Case(model_type, heads(2, 1, size), LONG, old_keys=keys, dropped_keys=NEW_KEYS)


def delta_heads(keys, values, key_size, value_size):
    counts = {"linear_num_key_heads": keys, "linear_num_value_heads": values}
    return counts | {"linear_key_head_dim": key_size, "linear_value_head_dim": value_size}


def factors(pairs):
    return {
        "short_factor": [1 + pair / 10 for pair in range(pairs)],
        "long_factor": [1.5 + pair for pair in range(pairs)],
    }


def longrope(trained, share):
    rope = {"rope_type": "longrope", "partial_rotary_factor": share, **factors(int(16 * share))}
    return {"rope_parameters": rope, TRAINED: trained}


NEW_KEYS = ("rope_parameters", "layer_types", "dtype")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = "original_max_position_embeddings"
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 256.0, TRAINED: 32}
MINISTRAL3_ROPE = {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
QWEN3_5_ROPE = {"rope_theta": 1e7, "mrope_section": [2, 2, 1], "mrope_interleaved": True}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,
    "tie_word_embeddings": True,
}
GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 64.0, "truncate": False, TRAINED: 2048}
GLIMMER = {"wrapper": "muse_glimmer"}  # transformers has no head for its text model alone
PHI3_CODE = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}

CASES = {
    "gpt2": Case("gpt2"),
    "gpt2-odd-sizes-untied": Case(
        "gpt2",
        {
            "vocab_size": 251,
            "n_embd": 240,
            "n_head": 3,
            "n_inner": 203,
            "tie_word_embeddings": False,
        },
    ),
    "gpt2-erf-scaled-by-layer": Case(
        "gpt2",
        {
            "n_head": 4,
            "activation_function": "gelu",
            "scale_attn_by_inverse_layer_idx": True,
            "layer_norm_epsilon": 0.01,
        },
        stored="fp16",
    ),
    "gpt2-unscaled": Case("gpt2", {"n_embd": 32, "n_head": 1, "scale_attn_weights": False}),
    "llama-2": Case("llama", {"num_key_value_heads": 4}, stored="fp16", shard_size="100KB"),
    "llama-tied-three-to-one": Case(
        "llama",
        heads(9, 3, 64) | {"hidden_size": 144, "tie_word_embeddings": True, "rms_norm_eps": 0.01},
        stored="bf16",
    ),
    "llama-biases-head-96": Case(
        "llama", heads(2, 2, 96) | {"attention_bias": True, "mlp_bias": True}
    ),
    "llama-odd-sizes-head-80": Case(
        "llama", heads(3, 1, 80) | {"vocab_size": 1003, "hidden_size": 105, "intermediate_size": 77}
    ),
    "llama-gated-gelu-sixteen-to-one": Case(
        "llama", heads(16, 1, 32) | {"hidden_act": "gelu_pytorch_tanh"}
    ),
    "mistral-window": Case("mistral", heads(4, 1, 128) | {"sliding_window": 33}, stored="bf16"),
    "mistral-long-window": Case("mistral", heads(2, 1, 64) | {"sliding_window": 300}, LONG),
    "mistral-null-window": Case("mistral", {"sliding_window": None}, old_keys={"head_dim": None}),
    "mistral-window-by-layer": Case(
        "mistral",
        {"sliding_window": 64},
        old_keys={"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi3-head-96-window": Case(
        "phi3",
        {"hidden_size": 192, "num_attention_heads": 2, "sliding_window": 47},
        stored="bf16",
        old_keys={"auto_map": PHI3_CODE, "rope_theta": 1e4, "rope_scaling": None},
        dropped_keys=NEW_KEYS,
    ),
    "phi3-grouped-odd-sizes-defaults": Case(
        "phi3",
        heads(6, 2, 20) | {"intermediate_size": 77},
        dropped_keys=("rms_norm_eps", "rope_parameters", "sliding_window", "tie_word_embeddings"),
    ),
    "qwen2-seven-to-one": Case(
        "qwen2",
        {"hidden_size": 224, "num_attention_heads": 7, "num_key_value_heads": 1},
        shard_size="200KB",
    ),
    "qwen2-window": Case("qwen2", QWEN_WINDOW),
    "qwen2-window-v4": Case("qwen2", QWEN_WINDOW, dropped_keys=NEW_KEYS),
    "qwen2-window-switched-off-v4": Case(
        "qwen2", old_keys=QWEN_WINDOW | {"use_sliding_window": False}, dropped_keys=NEW_KEYS
    ),
    "qwen3-head-128": Case("qwen3", {"tie_word_embeddings": True}, stored="bf16"),
    "qwen3-biases-window-head-80": Case(
        "qwen3", heads(4, 2, 80) | QWEN_WINDOW | {"attention_bias": True}
    ),
    "smollm3-defaults": Case(
        "smollm3",
        {"num_hidden_layers": 4},
        stored="bf16",
        old_keys={"sliding_window": 40},
        dropped_keys=(*NEW_KEYS, "no_rope_layers", "no_rope_layer_interval", "tie_word_embeddings"),
    ),
    "smollm3-listed-layers-biases": Case(
        "smollm3",
        {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True},
        old_keys={"sliding_window": 40, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "smollm3-window-without-rope": Case(
        "smollm3",
        heads(2, 1, 128)
        | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 40},
        dropped_keys=("layer_types", "no_rope_layers"),
    ),
    "qwen3.5-head-256-several-chunks": Case(
        "qwen3_5_text",
        heads(2, 1, 256)
        | delta_heads(1, 3, 128, 128)
        | {"rope_parameters": QWEN3_5_ROPE, "tie_word_embeddings": True},
        tokens=300,
        stored="bf16",
    ),
    "qwen3.5-wrapped-odd-sizes-yarn": Case(
        "qwen3_5_text",
        heads(3, 3, 40)
        | delta_heads(3, 3, 24, 40)
        | {"wrapper": "qwen3_5", "attention_bias": True, "rms_norm_eps": 0.01}
        | {"rope_parameters": QWEN3_5_ROPE | YARN},
        shard_size="200KB",
    ),
    "qwen3.5-defaults": Case(
        "qwen3_5_text",
        {"num_hidden_layers": 5, "layer_types": None},
        dropped_keys=(*NEW_KEYS, "partial_rotary_factor", "rms_norm_eps", "hidden_act"),
    ),
    "gemma3-wrapped": Case(
        "gemma3_text",
        {"wrapper": "gemma3", "query_pre_attn_scalar": 21, "rope_scaling": LINEAR},
        stored="bf16",
        shard_size="200KB",
    ),
    "gemma3-head-256-cap-v4": Case(
        "gemma3_text",
        heads(2, 1, 256) | {"hidden_size": 96, "final_logit_softcapping": 4.0},
        old_keys={"sliding_window_pattern": 2, "rope_local_base_freq": 300, "rope_scaling": LINEAR},
        dropped_keys=(*NEW_KEYS, "head_dim", "query_pre_attn_scalar", "tie_word_embeddings"),
    ),
    "gemma4-head-512-keys-as-values": Case(
        "gemma4_text",
        heads(2, 2, 256) | KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0},
        stored="bf16",
        old_keys=KEYS_AS_VALUES,  # as published
        dropped_keys=("per_layer_config", "rope_parameters", "head_dim"),
    ),
    "gemma4-wrapped-shared-caches-layer-inputs": Case(
        "gemma4_text",
        {
            "wrapper": "gemma4",
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 24,
            "rms_norm_eps": 0.01,
        },
        tokens=300,
    ),
    "gemma4-unified-wrapped-eleven-layers": Case(
        "gemma4_unified_text",
        KEYS_AS_VALUES
        | {"wrapper": "gemma4_unified", "num_hidden_layers": 11, "layer_types": None}
        | {"global_head_dim": 64, "hidden_size": 48, "intermediate_size": 32}
        | {"attention_bias": True},
    ),
    "granite": Case("granite", GRANITE | {"mlp_bias": True}, stored="bf16"),
    "mistral3-around-mistral": Case("mistral", {"wrapper": "mistral3", "sliding_window": None}),
    "mistral3-around-ministral3": Case(
        "ministral3",
        heads(4, 2, 32)
        | {"wrapper": "mistral3", "tie_word_embeddings": True, "sliding_window": 70}
        | {"rope_parameters": YARN | MINISTRAL3_ROPE},
    ),
    "muse-glimmer-sixteen-to-one": Case(
        "muse_glimmer_text", GLIMMER | heads(16, 1, 128), stored="bf16", shard_size="500KB"
    ),
    "muse-glimmer-listed-layers-tied-odd-sizes": Case(
        "muse_glimmer_text",
        GLIMMER
        | heads(3, 3, 40)
        | {"hidden_size": 105, "tie_word_embeddings": True, "hidden_activation": "gelu"}
        | {"layer_types": ["full_attention", "sliding_attention"], "layer_rope_theta": [1e4, 0]}
        | {"rope_parameters": YARN, "rms_norm_eps": 0.01, "post_norm_eps": 0.3}
        | {"qk_scale_factor": 1.5, "output_multiplier": 1.3, "final_logit_softcapping": 4.0},
    ),
    "phi4-mini-short-table": Case("phi3", longrope(trained=256, share=0.75)),
    "phi3.5-long-table-v4": Case(
        "phi3",
        old_keys={"rope_scaling": {"type": "longrope", **factors(16)}, TRAINED: 64},
        dropped_keys=NEW_KEYS,
    ),
    "granitemoe": Case("granitemoe", GRANITE | {"attention_bias": True}, stored="bf16"),
    "mixtral-window-defaults": Case(
        "mixtral",
        {"num_local_experts": 8, "sliding_window": 33, "rms_norm_eps": 1e-5},
        shard_size="200KB",
        dropped_keys=(*NEW_KEYS, "num_local_experts", "num_experts_per_tok", "rms_norm_eps"),
    ),
    "mixtral-stacks-one-chosen": Case("mixtral", {"num_experts_per_tok": 1}, original_format=False),
    "qwen3-moe-as-published": Case(
        "qwen3_moe",
        heads(4, 1, 128) | {"num_experts": 24, "num_experts_per_tok": 8, "norm_topk_prob": True},
        stored="bf16",
        old_keys={"num_experts": 24},
        dropped_keys=("num_local_experts",),
    ),
    "qwen3-moe-stacks-odd-sizes-dense-layers-window": Case(
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"hidden_size": 72, "moe_intermediate_size": 40, "attention_bias": True}
        | {"use_sliding_window": True, "sliding_window": 40},
        dropped_keys=("norm_topk_prob",),
        original_format=False,
    ),
    "qwen3.5-moe-wrapped-stacks": Case(
        "qwen3_5_moe_text", {"wrapper": "qwen3_5_moe"}, stored="bf16", original_format=False
    ),
    "qwen3-next-dense-layer": Case(
        "qwen3_next",
        delta_heads(2, 6, 16, 24) | {"mlp_only_layers": [1]},
        stored="bf16",
        dropped_keys=("norm_topk_prob", "rope_parameters", "partial_rotary_factor"),
    ),
    "gemma4-experts": Case(
        "gemma4_text",
        GEMMA4_EXPERTS | KEYS_AS_VALUES | {"wrapper": "gemma4", "global_head_dim": 64},
        stored="bf16",
    ),
    "gpt-oss-defaults": Case(
        "gpt_oss",
        dropped_keys=(*NEW_KEYS, "attention_bias", "swiglu_limit", "rms_norm_eps"),
    ),
    "gpt-oss-low-limit-v4": Case(
        "gpt_oss",
        heads(8, 1, 64) | {"swiglu_limit": 1.5, "intermediate_size": 56},
        stored="bf16",
        old_keys={"rope_theta": 150000, "rope_scaling": GPT_OSS_ROPE},
        dropped_keys=("rope_parameters",),
    ),
    "rope-default": long_rope("llama", 32, tokens=4200, rope_type="default", rope_theta=1e5),
    "rope-linear": long_rope("llama", 32, rope_type="linear", rope_theta=1e4, factor=3.0),
    "rope-llama3": long_rope(
        "llama", 128, rope_type="llama3", rope_theta=5e5, **LLAMA3, **{TRAINED: 1024}
    ),
    "rope-yarn": long_rope(
        "qwen3", 64, rope_type="yarn", rope_theta=1e6, factor=8.0, **{TRAINED: 1024}
    ),
    "rope-yarn-every-option": long_rope(
        "mistral",
        32,
        rope_type="yarn",
        rope_theta=1e4,
        factor=16.0,
        beta_fast=16.0,
        beta_slow=2.0,
        mscale=1.0,
        mscale_all_dim=0.5,
        truncate=False,
        **{TRAINED: 512},
    ),
    "rope-theta-v4": old_rope("llama", 32, rope_theta=500000, rope_scaling=None),
    "rope-linear-v4": old_rope("llama", 32, rope_scaling={"type": "linear", "factor": 4.0}),
    "rope-llama3-v4": old_rope(
        "llama", 64, rope_theta=5e5, rope_scaling={"rope_type": "llama3", **LLAMA3, TRAINED: 512}
    ),
    "rope-yarn-v4": old_rope(
        "qwen2",
        32,
        rope_theta=1e6,
        rope_scaling={"type": "yarn", "factor": 4.0, "attention_factor": 1.25, TRAINED: 2048},
    ),
}


class SavedModel:
    """A case on disk. transformers reads the same files back, edits included."""

    def __init__(self, case, folder, adjust=lambda model: model):
        model = adjust(random_model(case.model_type, case.stored, **case.settings))
        model.save_pretrained(
            folder, max_shard_size=case.shard_size, save_original_format=case.original_format
        )
        edit_json(folder / "config.json", drop=case.dropped_keys, **case.old_keys)
        self.case = case
        self.folder = folder
        self.tokens = random_tokens(case.tokens, model.config.get_text_config().vocab_size)
        self.reference = load_reference(folder)
        self.logits = reference_logits(self.reference, self.tokens)

    @cached_property
    def without_near_ties(self):
        if not experts_of(self.reference):
            return self
        return SavedModel(self.case, self.folder / "wide", widen_routing_margins)

    def engine(self, device, precision):
        context = len(self.tokens) + GREEDY_TOKENS
        return InferenceEngine(
            self.folder,
            device=device,
            precision=precision,
            max_context=context,
            kv_cache_tokens=context,
        )


@pytest.fixture(scope="module", params=CASES)
def saved(request, tmp_path_factory):
    return SavedModel(CASES[request.param], tmp_path_factory.mktemp(request.param))


def test_fp32_logits_and_greedy_tokens_match(saved, device):
    with saved.engine(device, "fp32") as engine:
        for path in PATHS:
            error = largest_error(engine.logits(saved.tokens, path=path), saved.logits)
            assert error <= FP32_TOLERANCE, path
        greedy = engine.complete(saved.tokens, max_tokens=GREEDY_TOKENS, temperature=0).token_ids
    assert len(greedy) == GREEDY_TOKENS
    assert greedy == reference_choices(saved.reference, saved.tokens, greedy)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_16_bit_logits_are_as_near_fp32_as_those_of_transformers(saved, device, precision):
    saved = saved.without_near_ties
    theirs = reference_logits(load_reference(saved.folder, TORCH_DTYPES[precision]), saved.tokens)
    with saved.engine(device, precision) as engine:
        for path in PATHS:
            assert_as_close(engine.logits(saved.tokens, path=path), theirs, saved.logits, path)


def test_muse_glimmer_saved_as_a_text_model_that_states_only_its_sizes(tmp_path, device):
    case = Case("muse_glimmer_text", GLIMMER | {"num_hidden_layers": 6}, tokens=40)
    saved = SavedModel(case, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    stated = {key: config[key] for key in ("model_type", *SIZES[case.model_type])}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    tensors = load_file(weights := tmp_path / "model.safetensors")
    text = [name for name in tensors if "vision" not in name]
    save_file(
        {name.replace("language_model.", ""): tensors[name].clone() for name in text}, weights
    )
    with saved.engine(device, "fp32") as engine:
        assert largest_error(engine.logits(saved.tokens), saved.logits) <= FP32_TOLERANCE


def test_longrope_takes_its_long_table_only_for_a_context_that_needs_it(tmp_path):
    saved = SavedModel(Case("phi3", longrope(trained=64, share=0.75), tokens=65), tmp_path)
    short_tokens = saved.tokens[:64]
    with InferenceEngine(tmp_path, device="cpu") as engine:
        assert engine.info.max_context == 64
        short_table = reference_logits(saved.reference, short_tokens)
        assert largest_error(engine.logits(short_tokens), short_table) <= FP32_TOLERANCE
    with InferenceEngine(tmp_path, device="cpu", max_context=65) as engine:
        assert largest_error(engine.logits(short_tokens), saved.logits[:64]) <= FP32_TOLERANCE
    with pytest.raises(ValueError, match="the model has 8192 positions"):
        InferenceEngine(tmp_path, device="cpu", max_context=8193)


@pytest.mark.parametrize("stored", TORCH_DTYPES)
def test_gemma_computes_in_fp16_only_when_asked_to(tmp_path, device, stored):
    model = random_model("gemma3_text", stored)
    for layer in model.model.layers:  # hidden units beyond FP16's range, as the real ones are
        layer.pre_feedforward_layernorm.weight.data += 400
    model.save_pretrained(tmp_path)
    for precision in ("auto", "int8", "fp8", "int4"):
        with InferenceEngine(tmp_path, device=device, precision=precision, max_context=8) as engine:
            assert engine.info.dtype != "fp16"
            assert np.isfinite(engine.logits([1, 2, 3])).all()
    with InferenceEngine(tmp_path, device=device, precision="fp16", max_context=8) as engine:
        assert engine.info.dtype == "fp16"
