"""A tiny model of each architecture, and its keys and tensors as llama.cpp's converter makes them.

test_gguf_llama_cpp.py gives the same models to that converter itself.
"""

import gguf
import numpy as np

from tiny_models import GEMMA4_EXPERTS, random_model

ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "muse_glimmer_text": "muse-glimmer",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
}
INTERLEAVED = {"llama", "granite", "granitemoe", "mistral3", "muse-glimmer", "smollm3"}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 32}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.25,
    "logits_scaling": 2.0,
}
SHARED_CACHES = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MODELS = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True} | rope("linear", factor=2.0)),
    "llama3": (
        "llama",
        {"tie_word_embeddings": True}
        | rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED),
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 64}),
    "ministral3": (
        "ministral3",
        {"head_dim": 32, "max_position_embeddings": 256}
        | rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **STRETCHED),
    ),
    "granite": ("granite", GRANITE),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "phi3": (
        "phi3",
        {"sliding_window": 40, "original_max_position_embeddings": 128}
        | rope(
            "longrope",
            partial_rotary_factor=0.75,
            short_factor=np.linspace(1, 2, 12).tolist(),
            long_factor=np.linspace(1, 9, 12).tolist(),
        ),
    ),
    "qwen2": ("qwen2", {"max_position_embeddings": 256} | rope("yarn", **STRETCHED)),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3_5": ("qwen3_5_text", {}),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
            "query_pre_attn_scalar": 32,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
    "gemma4": ("gemma4_text", SHARED_CACHES),
    "gemma4_moe": ("gemma4_text", GEMMA4_EXPERTS | KEYS_AS_VALUES),
    "muse_glimmer": (
        "muse_glimmer_text",
        {"wrapper": "muse_glimmer", "num_hidden_layers": 4, "qk_scale_factor": 1.5}
        | {"output_multiplier": 0.5, "final_logit_softcapping": 9.0}
        | rope("default"),
    ),
    "granitemoe": ("granitemoe", GRANITE),
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"linear_value_head_dim": 16}),
    "qwen3_next": ("qwen3_next", {}),
    "gpt_oss": ("gpt_oss", {}),
}

# The keys that hold a setting as it is.
KEYS = {
    ".block_count": "num_hidden_layers",
    ".context_length": "max_position_embeddings",
    ".embedding_length": "hidden_size",
    ".attention.head_count": "num_attention_heads",
    ".attention.head_count_kv": "num_key_value_heads",
    ".attention.key_length": "head_dim",
    ".attention.layer_norm_rms_epsilon": "rms_norm_eps",
    ".attention.layer_norm_epsilon": "layer_norm_epsilon",
    ".attention.sliding_window": "sliding_window",
    ".attention.scale": "attention_multiplier",
    ".attention.temperature_scale": "llama_4_scaling_beta",
    ".attention.shared_kv_layers": "num_kv_shared_layers",
    ".embedding_scale": "embedding_multiplier",
    ".residual_scale": "residual_multiplier",
    ".logit_scale": "logits_scaling",
    ".final_logit_softcapping": "final_logit_softcapping",
    ".embedding_length_per_layer_input": "hidden_size_per_layer_input",
    ".expert_count": "num_local_experts",
    ".expert_used_count": "num_experts_per_tok",
    ".rope.freq_base": "rope_theta",
    ".rope.scaling.original_context_length": "original_max_position_embeddings",
    ".rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    ".ssm.conv_kernel": "linear_conv_kernel_dim",
    ".ssm.state_size": "linear_key_head_dim",
    ".ssm.group_count": "linear_num_key_heads",
    ".ssm.time_step_rank": "linear_num_value_heads",
}
SYNONYMS = {
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "num_experts": "num_local_experts",
    "top_k_experts": "num_experts_per_tok",
}


def tiny_model(name, **sizes):
    model_type, settings = MODELS[name]
    return random_model(model_type, **settings | sizes)


def convert(model):
    """Gives the architecture, the keys and the tensors in FP32."""
    config = model.config.get_text_config().to_dict()
    settings = {SYNONYMS.get(key, key): value for key, value in config.items()}
    architecture = ARCHITECTURES.get(settings["model_type"], settings["model_type"])
    ropes = settings.get("rope_parameters", {})
    settings |= ropes.get("full_attention", ropes)
    keys = {key: settings.get(setting) for key, setting in KEYS.items()}
    keys[".rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")
    tensors = dict(renamed_tensors(model, architecture, settings))
    add_rope(model, settings, keys, tensors)
    if architecture in INTERLEAVED:
        size = settings.get("head_dim") or settings["hidden_size"] // keys[".attention.head_count"]
        change(tensors, ("attn_q.", "attn_k."), lambda values: swapped(values, (-1, 2, size // 2)))
    if architecture.startswith(("gemma3", "qwen35", "qwen3next")):
        norms = [name for name in tensors if "norm" in name and "ssm" not in name]
        tensors |= {name: tensors[name] + 1 for name in norms}
    if architecture.startswith(("qwen35", "qwen3next")):
        convert_linear_attention(settings, keys, tensors)
    if architecture == "gemma4":
        describe_gemma4(model, keys)
    if architecture == "muse-glimmer":
        convert_muse_glimmer(settings, keys, tensors)
    return architecture, keys, tensors


def renamed_tensors(model, architecture, settings):
    # The gguf package does not know Muse Glimmer, whose tensors are named as AFMoE's are.
    architecture = architecture.replace("muse-glimmer", "afmoe")
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, settings["num_hidden_layers"])
    own = {
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
        "layer_scalar": "layer_output_scale.weight",
        "self_attn.sinks": "attn_sinks.weight",
        "linear_attn.dt_bias": "ssm_dt.bias",
    }
    if architecture == "afmoe":
        own |= {
            "post_attention_layernorm.weight": "post_attention_norm.weight",
            "pre_feedforward_layernorm.weight": "ffn_norm.weight",
        }
    for name, tensor in model.state_dict().items():
        if name.startswith("model.vision_"):
            continue
        name, values = name.replace(".language_model.", "."), tensor.numpy().copy()
        layer, _, rest = name.removeprefix("model.layers.").partition(".")
        if name == "lm_head.weight" and settings["tie_word_embeddings"]:
            continue
        if "experts." in rest:
            yield from stacked_experts(f"blk.{layer}.", rest, values, architecture == "gpt-oss")
        elif rest in own:
            yield f"blk.{layer}.{own[rest]}", values
        else:
            stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
            is_squeezed = "conv1d" in name or "shared_expert_gate" in name
            yield stored, values.T if ".c_" in name else values.squeeze() if is_squeezed else values


def stacked_experts(layer, name, values, is_gpt_oss):
    suffix = ".bias" if name.endswith("bias") else ".weight"
    if is_gpt_oss and suffix == ".weight":
        values = values.swapaxes(1, 2)
    if "down_proj" in name:
        return [(f"{layer}ffn_down_exps{suffix}", values)]
    gate, up = (values[:, 0::2], values[:, 1::2]) if is_gpt_oss else np.split(values, 2, axis=1)
    return [(f"{layer}ffn_gate_exps{suffix}", gate), (f"{layer}ffn_up_exps{suffix}", up)]


def add_rope(model, settings, keys, tensors):
    kind = settings.get("rope_type")
    if kind in ("linear", "yarn"):
        keys |= {".rope.scaling.type": kind, ".rope.scaling.factor": float(settings["factor"])}
    elif kind == "llama3":
        slowed = model.model.rotary_emb.inv_freq.numpy()
        usual = settings["rope_theta"] ** -(np.arange(len(slowed)) / len(slowed))
        tensors["rope_freqs.weight"] = np.float32(usual / slowed)
    elif kind == "proportional":
        turning = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
        tensors["rope_freqs.weight"] = np.float32(np.where(turning, 1, 1e30))
    elif kind == "longrope":
        keys[".rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        for table in ("short", "long"):
            tensors[f"rope_factors_{table}.weight"] = np.float32(settings[f"{table}_factor"])
    if kind != "proportional" and "partial_rotary_factor" in settings:
        keys[".rope.dimension_count"] = 2 * len(model.model.rotary_emb.inv_freq)


def swapped(values, shape, first=0):
    """Reads the rows from `first` on as having `shape`, and swaps its second and third axes."""
    rest = values[first:]
    moved = rest.reshape(*shape, *rest.shape[1:]).swapaxes(1, 2).reshape(rest.shape)
    return np.concatenate([values[:first], moved])


def change(tensors, starts, how):
    for name in [name for name in tensors if name.split(".", 2)[-1].startswith(starts)]:
        tensors[name] = how(tensors[name])


def convert_linear_attention(settings, keys, tensors):
    key_heads, value_heads = keys[".ssm.group_count"], keys[".ssm.time_step_rank"]
    key_size, group = keys[".ssm.state_size"], value_heads // key_heads
    keys[".ssm.inner_size"] = value_heads * settings["linear_value_head_dim"]
    keys[".attention.recurrent_layers"] = [x != "full_attention" for x in settings["layer_types"]]
    tensors["blk.0.ssm_a"] = -np.exp(tensors["blk.0.ssm_a"])
    if settings["model_type"] == "qwen3_next":  # as it was first converted, with "ssm_in" unsplit
        return

    def dealt(values, first=0):
        return swapped(values, (1, key_heads, group, -1), first)

    change(tensors, ("attn_qkv", "ssm_conv1d"), lambda x: dealt(x, 2 * key_heads * key_size))
    change(tensors, ("attn_gate", "ssm_a", "ssm_beta", "ssm_dt"), dealt)  # and ssm_alpha
    change(tensors, ("ssm_out",), lambda values: dealt(values.T).T)


def convert_muse_glimmer(settings, keys, tensors):
    keys[".logit_scale"] = settings["output_multiplier"]
    keys[".attention.sliding_window_pattern"] = 4
    change(tensors, ("attn_norm", "post_", "ffn_norm"), lambda gains: gains + 1)
    ones = np.ones(settings["head_dim"], np.float32)
    for layer in range(settings["num_hidden_layers"]):
        tensors[f"blk.{layer}.attn_q_norm.weight"] = ones * settings["qk_scale_factor"]
        tensors[f"blk.{layer}.attn_k_norm.weight"] = ones


def describe_gemma4(model, keys):
    layers = model.model.layers
    attention = [layer.self_attn for layer in layers]
    heads = keys[".attention.head_count"]
    keys |= {
        ".attention.sliding_window_pattern": [each.is_sliding for each in attention],
        ".attention.head_count_kv": [heads // each.num_key_value_groups for each in attention],
        ".attention.key_length_swa": attention[0].head_dim,
        ".attention.key_length": attention[-1].head_dim,
        ".feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
    }
