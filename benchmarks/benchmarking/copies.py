"""Converts a Hugging Face model to the files that llama.cpp and CTranslate2 read."""

import ctypes
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def has_gpu_code() -> bool:
    import llama_cpp

    return bool(llama_cpp.llama_supports_gpu_offload())


def write_ggufs(model: Path, folder: Path, types: Iterable[str]) -> str | None:
    """Writes TYPE.gguf for each of `types`, such as F16 and Q4_0, or says why it cannot."""
    import llama_cpp

    family = json.loads((model / "config.json").read_bytes())["model_type"]
    if family not in ("gpt2", "llama"):
        return f"only gpt2 and llama models are converted, and this is a {family}"
    llama_cpp._logger.set_verbose(False)
    source = folder / "F16.gguf"
    _write_gguf(model, source)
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
    writer = gguf.GGUFWriter(target, config.model_type)
    _describe(config, writer)

    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in network.named_parameters():
        values = parameter.detach().float()
        if name.startswith("transformer.h.") and values.ndim == 2:
            values = values.T  # GPT-2 stores its layers transposed
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where transformers pairs the halves of a head.
            halves = values.reshape(-1, 2, config.head_dim // 2, values.shape[1])
            values = halves.transpose(1, 2).reshape(values.shape)
        if values.ndim == 2 and not name.endswith("wpe.weight"):
            values = values.half()
        known_as = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(known_as, values.contiguous().numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
