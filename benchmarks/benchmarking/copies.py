"""Writes the files that the engines read: a shape's checkpoint, and its copies for the peers."""

import ctypes
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

# llama.cpp's name for each `model_type` that is converted.
_ARCHITECTURES = {
    "gpt2": "gpt2",
    "granitemoe": "granitemoe",
    "llama": "llama",
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
}

_KEPT_IN_FP32 = ("position_embd.weight", "conv1d.weight", "ffn_gate_inp.weight")


def save_shape(shape: str, folder: Path) -> None:
    saver = Path(__file__).parents[1] / "save_random_model.py"
    subprocess.run([sys.executable, saver, shape, folder], check=True)


def gguf_type(precision: str) -> str:
    return {"int8": "Q8_0", "fp8": "Q8_0", "int4": "Q4_0"}.get(precision, "F16")


def family_of(model: Path) -> str:
    return str(json.loads((model / "config.json").read_bytes())["model_type"])


def has_gpu_code() -> bool:
    import llama_cpp

    return bool(llama_cpp.llama_supports_gpu_offload())


def write_ggufs(model: Path, folder: Path, types: Iterable[str]) -> str | None:
    """Writes TYPE.gguf for each of `types`, such as F16 and Q4_0, or says why it cannot."""
    import llama_cpp

    if (family := family_of(model)) not in _ARCHITECTURES:
        return f"only {', '.join(_ARCHITECTURES)} models are converted, and this is a {family}"
    llama_cpp._logger.set_verbose(False)
    if not (source := folder / "F16.gguf").exists():
        _write_gguf(model, folder / "partial.gguf")
        (folder / "partial.gguf").rename(source)
    for name in set(types) - {"F16"}:
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
        target = folder / f"{name}.gguf"
        if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
            return f"llama.cpp could not write {target}"
    return None


def write_ctranslate2(model: Path, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(model)).convert(str(folder), quantization="int8")


def _write_gguf(model: Path, target: Path) -> None:
    """Writes the weights with no tokenizer, since the benchmark passes token ids."""
    import gguf
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model)
    config = network.config
    architecture = _ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(target, architecture)
    _describe(config, writer)

    [kind] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    tensors = {"qwen35": _qwen35_tensors, "granitemoe": _granite_tensors}.get(
        architecture, _tensors
    )
    for name, values in tensors(network):
        known_as = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        narrow = values.ndim > 1 and not known_as.endswith(_KEPT_IN_FP32)
        writer.add_tensor(known_as, (values.half() if narrow else values).contiguous().numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(network: Any) -> Iterator[tuple[str, Any]]:
    for name, parameter in network.named_parameters():
        values = parameter.detach().float()
        if name.startswith("transformer.h.") and values.ndim == 2:
            values = values.T  # GPT-2 stores its layers transposed
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where transformers pairs the halves of a head.
            halves = values.reshape(-1, 2, _head_size(network.config) // 2, values.shape[1])
            values = halves.transpose(1, 2).reshape(values.shape)
        yield name, values


def _granite_tensors(network: Any) -> Iterator[tuple[str, Any]]:
    for name, values in _tensors(network):
        if ".block_sparse_moe." not in name:
            yield name, values
            continue
        prefix = f"blk.{name.split('.')[2]}.ffn"
        if name.endswith("gate_up_proj"):
            gate, up = values.chunk(2, dim=1)
            yield f"{prefix}_gate_exps.weight", gate
            yield f"{prefix}_up_exps.weight", up
        else:
            yield f"{prefix}_{'down_exps' if values.ndim == 3 else 'gate_inp'}.weight", values


def _qwen35_tensors(network: Any) -> Iterator[tuple[str, Any]]:
    for name, parameter in network.named_parameters():
        if ".linear_attn." not in name:
            values = parameter.detach().float()
            if name.endswith("post_attention_layernorm.weight"):  # which gguf maps to Llama's name
                name = f"blk.{name.split('.')[2]}.post_attention_norm.weight"
            yield name, values + 1 if name.endswith("norm.weight") else values
    for index, layer in enumerate(network.model.layers):
        if hasattr(layer, "linear_attn"):
            for name, values in _delta_tensors(layer.linear_attn, network.config).items():
                yield f"blk.{index}.{name}", values


def _delta_tensors(module: Any, config: Any) -> dict[str, Any]:
    """With the projections merged as llama.cpp's own converter merges them."""
    import torch

    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys_end = 2 * key_heads * config.linear_key_head_dim
    stored = {name: values.detach().float() for name, values in module.named_parameters()}

    def dealt(values: Any, first: int = 0) -> Any:
        """In llama.cpp, consecutive value heads read consecutive key heads."""
        heads = values[first:].unflatten(0, (key_heads, value_heads // key_heads, -1))
        return torch.cat([values[:first], heads.transpose(0, 1).flatten(0, 2)])

    def projection(name: str, first: int = 0) -> Any:
        return dealt(stored[f"in_proj_{name}.weight"], first)

    return {
        "attn_qkv_gate.weight": torch.cat([projection("qkv", keys_end), projection("z")]),
        "ssm_beta_alpha.weight": torch.cat([projection("b"), projection("a")]),
        "ssm_conv1d.weight": dealt(stored["conv1d.weight"].squeeze(1), keys_end),
        "ssm_a": -dealt(stored["A_log"]).exp(),
        "ssm_dt.bias": dealt(stored["dt_bias"]),
        "ssm_norm.weight": stored["norm.weight"],
        "ssm_out.weight": dealt(stored["out_proj.weight"].T).T,
    }


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", config.hidden_size // config.num_attention_heads))


def _describe(config: Any, writer: Any) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    rope = config.rope_parameters
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(int(_head_size(config) * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if not config.model_type.startswith("qwen3_5"):
        return
    writer.add_rope_dimension_sections([*rope.get("mrope_section", [11, 11, 10]), 0])
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
