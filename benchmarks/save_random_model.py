#!/usr/bin/env python3
"""Saves a shape of `warpfuse bench` with random BF16 weights and a tokenizer.

It is for benchmarks that need a checkpoint, such as those against other engines.
"""

import argparse
import itertools
import json
import math
import string
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.numpy import save_file

from warpfuse import _native

POOL = 1 << 24  # of random values, which each tensor reads from a place of its own
NO_SPECIAL_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])


def save_config(settings: dict[str, Any], folder: Path) -> dict[str, list[int]]:
    """Gives the shape of each tensor that the config calls for."""
    config = transformers.AutoConfig.for_model(**settings | NO_SPECIAL_TOKENS)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    return shapes


def spread_routing(tensors: dict[str, NDArray[Any]], noise: NDArray[Any]) -> None:
    """Has each token choose its own experts, in the way that `warpfuse bench` does."""
    embedding = tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight"] = (embedding * 1024).astype(embedding.dtype)
    if "lm_head.weight" not in tensors:
        tensors["model.norm.weight"] = (noise * (50 / 1024)).astype(noise.dtype)


def save_weights(path: Path, shapes: dict[str, list[int]]) -> None:
    random = np.random.default_rng(0)
    largest = max(map(math.prod, shapes.values()))
    noise = random.standard_normal(POOL, np.float32) * 0.02
    weights = np.resize(noise.astype(ml_dtypes.bfloat16), POOL + largest)
    gains = (noise + 1).astype(ml_dtypes.bfloat16)

    def view(name: str, shape: list[int]) -> NDArray[Any]:
        pool = gains if len(shape) == 1 and not name.endswith("bias") else weights
        return pool[random.integers(POOL // 2) :][: math.prod(shape)].reshape(shape)

    tensors = {name: view(name, shape) for name, shape in shapes.items()}
    if any(".experts." in name for name in shapes):
        spread_routing(tensors, view("bias", shapes["model.norm.weight"]))
    save_file(tensors, path)


def tokenizer(size: int) -> dict[str, Any]:
    """Byte-level BPE without merges. The tokens after the bytes are words of four letters."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    single = map(chr, [*printable, *range(256, 512 - len(printable))])
    words = ("Ġ" + "".join(each) for each in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.islice(itertools.chain(single, words), size)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": []}
    return {"added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="one of those that `warpfuse info` lists")
    parser.add_argument("folder", type=Path, help="which must not exist yet")
    arguments = parser.parse_args()
    if (folder := arguments.folder).exists():
        parser.error(f"{folder} exists already")
    try:
        settings = json.loads(_native.shape_config(arguments.shape))
    except ValueError as error:
        parser.error(str(error))

    shapes = save_config(settings, folder)
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(vocabulary)))
    save_weights(folder / "model.safetensors", shapes)


if __name__ == "__main__":
    main()
