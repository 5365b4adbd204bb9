#!/usr/bin/env python3
"""Saves a Llama with random BF16 weights and a tokenizer, for benchmarks that need a checkpoint."""

import argparse
import itertools
import json
import math
import string
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

VOCABULARY = 128_256
KV_HEADS, HEADS = 8, 32
# Width, hidden units, layers, and whether the head is tied.
SHAPES = {"llama-3.2-1b": (2048, 8192, 16, True), "llama-3.1-8b": (4096, 14336, 32, False)}
POOL = 1 << 24  # of random values, which each tensor reads from a place of its own


def tensor_shapes(width: int, units: int, layers: int, tied: bool) -> dict[str, list[int]]:
    keys = width // HEADS * KV_HEADS
    layer = {
        "input_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, width],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [units, width],
        "mlp.up_proj": [units, width],
        "mlp.down_proj": [width, units],
    }
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(layers) for name in layer}
    shapes |= {"model.embed_tokens": [VOCABULARY, width], "model.norm": [width]}
    shapes |= {} if tied else {"lm_head": [VOCABULARY, width]}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def save_weights(path: Path, shapes: dict[str, list[int]]) -> None:
    random = np.random.default_rng(0)
    largest = max(map(math.prod, shapes.values()))
    noise = random.standard_normal(POOL, np.float32) * 0.02
    weights = np.resize(noise.astype(ml_dtypes.bfloat16), POOL + largest)
    gains = (noise + 1).astype(ml_dtypes.bfloat16)

    def view(shape: list[int]) -> NDArray[Any]:
        pool = (gains if len(shape) == 1 else weights)[random.integers(POOL // 2) :]
        return pool[: math.prod(shape)].reshape(shape)

    save_file({name: view(shape) for name, shape in shapes.items()}, path)


def tokenizer() -> dict[str, Any]:
    """Byte-level BPE without merges. The tokens after the bytes are words of four letters."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    single = map(chr, [*printable, *range(256, 512 - len(printable))])
    words = ("Ġ" + "".join(each) for each in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.islice(itertools.chain(single, words), VOCABULARY)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": []}
    return {"added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path, help="which must not exist yet")
    arguments = parser.parse_args()
    if (folder := arguments.folder).exists():
        parser.error(f"{folder} exists already")

    width, units, layers, tied = SHAPES[arguments.shape]
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": units,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": tied,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer()))
    save_weights(folder / "model.safetensors", tensor_shapes(width, units, layers, tied))


if __name__ == "__main__":
    main()
