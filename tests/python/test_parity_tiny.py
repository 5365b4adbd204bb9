"""Every family and option against transformers, on tiny random models."""

from dataclasses import dataclass, field

import pytest

from tiny_models import (
    TORCH_DTYPES,
    edit_json,
    largest_error,
    load_reference,
    random_model,
    random_tokens,
    reference_choices,
    reference_logits,
    rms_error,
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


def heads(queries, kv, size):
    return {"num_attention_heads": queries, "num_key_value_heads": kv, "head_dim": size}


def long_rope(model_type, size, tokens=LONG, **rope):
    return Case(model_type, heads(2, 1, size) | {"rope_parameters": rope}, tokens)


def old_rope(model_type, size, **keys):
    return Case(model_type, heads(2, 1, size), LONG, old_keys=keys, dropped_keys=NEW_KEYS)


NEW_KEYS = ("rope_parameters", "layer_types", "dtype")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = "original_max_position_embeddings"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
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

    def __init__(self, case, folder):
        model = random_model(case.model_type, case.stored, **case.settings)
        model.save_pretrained(folder, max_shard_size=case.shard_size)
        edit_json(folder / "config.json", drop=case.dropped_keys, **case.old_keys)
        self.folder = folder
        self.tokens = random_tokens(case.tokens, model.config.vocab_size)
        self.reference = load_reference(folder)
        self.logits = reference_logits(self.reference, self.tokens)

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
    theirs = reference_logits(load_reference(saved.folder, TORCH_DTYPES[precision]), saved.tokens)
    with saved.engine(device, precision) as engine:
        for path in PATHS:
            ours = engine.logits(saved.tokens, path=path)
            # Both round the same weights, which is most of the error. A maximum is noisier.
            assert rms_error(ours, saved.logits) <= 1.25 * rms_error(theirs, saved.logits), path
            assert largest_error(ours, saved.logits) <= 2 * largest_error(theirs, saved.logits), (
                path
            )
