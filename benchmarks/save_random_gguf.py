#!/usr/bin/env python3
"""Saves a Llama shape of `warpfuse bench` as a Q4_K_M file of random blocks, with a tokenizer.

llama.cpp loads it too. Each tensor has the type that llama.cpp's quantiser would give it.
"""

import argparse
import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from warpfuse import _native

POOL = 1 << 16  # of random blocks, which each tensor repeats from a place of its own
LLAMA_3_MERGES = 280_147
LAYERS_OF_70B = 80


def random_blocks(kind: Any) -> NDArray[np.uint8]:
    """Their weights are centred, and spread by about 0.02."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks: NDArray[np.uint8] = np.random.default_rng(0).integers(0, 256, (POOL, size), np.uint8)
    if kind == Type.Q6_K:
        blocks[:, -2:] = np.array([1.5e-5], np.float16).view(np.uint8)
    else:
        middle_code = 7.5 if kind == Type.Q4_K else 15.5
        blocks[:, :4] = np.array([6e-4 / middle_code, 6e-4], np.float16).view(np.uint8)
    return blocks


def list_tensors(config: dict[str, Any]) -> Iterator[tuple[str, Any, int, int]]:
    """The name, type, rows and columns of each matrix."""
    width, units = config["hidden_size"], config["intermediate_size"]
    layers, vocabulary = config["num_hidden_layers"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    is_tied = config.get("tie_word_embeddings", False)
    yield "token_embd", Type.Q6_K if is_tied else Type.Q4_K, vocabulary, width
    if not is_tied:
        yield "output", Type.Q6_K, vocabulary, width
    for layer in range(layers):
        has_more = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        values = Type.Q5_K if layers == LAYERS_OF_70B else Type.Q4_K
        yield f"blk.{layer}.attn_q", Type.Q4_K, width, width
        yield f"blk.{layer}.attn_k", Type.Q4_K, keys, width
        yield f"blk.{layer}.attn_v", Type.Q6_K if has_more else values, keys, width
        yield f"blk.{layer}.attn_output", Type.Q4_K, width, width
        yield f"blk.{layer}.ffn_gate", Type.Q4_K, units, width
        yield f"blk.{layer}.ffn_up", Type.Q4_K, units, width
        yield f"blk.{layer}.ffn_down", Type.Q6_K if has_more else Type.Q4_K, width, units


def describe_model(writer: Any, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])


def describe_tokenizer(writer: Any, size: int) -> None:
    """With as many merges as Llama 3's, so that it takes as long to load."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    single = map(chr, [*printable, *range(256, 512 - len(printable))])
    spellings = (itertools.product(string.ascii_lowercase, repeat=count) for count in (2, 3, 4))
    words = map("".join, itertools.chain.from_iterable(spellings))
    tokens = list(itertools.islice(itertools.chain(single, words), size - 2))
    merges = [f"{word[:cut]} {word[cut:]}" for word in tokens for cut in range(1, len(word))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*tokens, "<|begin_of_text|>", "<|end_of_text|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges(merges[:LLAMA_3_MERGES])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)


def save(config: dict[str, Any], path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    describe_model(writer, config)
    describe_tokenizer(writer, config["vocab_size"])

    matrices = list(list_tensors(config))
    largest = max(rows * columns for *_, rows, columns in matrices) // gguf.QK_K
    pools = {kind: random_blocks(kind) for kind in {kind for _, kind, *_ in matrices}}
    pools = {kind: np.tile(pool, (largest // POOL + 2, 1)) for kind, pool in pools.items()}
    random = np.random.default_rng(0)
    for name, kind, rows, columns in matrices:
        blocks = pools[kind][random.integers(POOL) :][: rows * columns // gguf.QK_K]
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)
    layers = range(config["num_hidden_layers"])
    for norm in [
        "output",
        *(f"blk.{layer}.{part}" for layer in layers for part in ("attn", "ffn")),
    ]:
        writer.add_tensor(f"{norm}_norm.weight", np.ones(config["hidden_size"], np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["llama-3.2-1b", "llama-3.1-8b", "llama-3.1-70b"])
    parser.add_argument("file", type=Path, help="which must not exist yet")
    arguments = parser.parse_args()
    if arguments.file.exists():
        parser.error(f"{arguments.file} exists already")
    save(json.loads(_native.shape_config(arguments.shape)), arguments.file)


if __name__ == "__main__":
    main()
