"""Writes a tiny GPT-2 that always predicts "b" into a folder, with the standard library alone."""

import json
import math
import struct
import sys
from pathlib import Path

WIDTH = 64
VOCABULARY = {"a": 0, "b": 1}
CONFIG = {"n_embd": WIDTH, "n_head": 1, "n_layer": 1, "n_positions": WIDTH, "vocab_size": 2}

SHAPES = {"wte.weight": [len(VOCABULARY), WIDTH], "wpe.weight": [WIDTH, WIDTH]}
for module, shape in {
    "h.0.ln_1": [WIDTH],
    "h.0.attn.c_attn": [WIDTH, 3 * WIDTH],
    "h.0.attn.c_proj": [WIDTH, WIDTH],
    "h.0.ln_2": [WIDTH],
    "h.0.mlp.c_fc": [WIDTH, 4 * WIDTH],
    "h.0.mlp.c_proj": [4 * WIDTH, WIDTH],
    "ln_f": [WIDTH],
}.items():
    SHAPES |= {f"{module}.weight": shape, f"{module}.bias": shape[-1:]}

# All else is zero, so the logits are 0 for "a" and WIDTH for "b".
VALUES = {"wte.weight": [0] * WIDTH + [1] * WIDTH, "ln_f.bias": [1] * WIDTH}


def safetensors():
    entries, data = {}, b""
    for name, shape in SHAPES.items():
        count, start = math.prod(shape), len(data)
        data += struct.pack(f"<{count}f", *VALUES.get(name, [0] * count))
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header + data


folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
(folder / "model.safetensors").write_bytes(safetensors())
(folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **CONFIG}))
tokenizer = {
    "model": {"type": "BPE", "vocab": VOCABULARY, "merges": []},
    "decoder": {"type": "Fuse"},
}
(folder / "tokenizer.json").write_text(json.dumps(tokenizer))
