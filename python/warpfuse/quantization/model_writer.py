"""Writes a model in compressed-tensors' pack-quantized format."""

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfuse._model_files import read_object, read_text
from warpfuse.quantization.gptq import Int4Matrix
from warpfuse.quantization.shards import ShardWriter
from warpfuse.quantization.tensors import HalfType

_FORMAT = "pack-quantized"
# As plain UTF-8, since transformers reads no other form.
_REWRITTEN = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_COPIED = (
    "tokenizer.model",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "LICENSE*",
)


class ModelWriter:
    def __init__(self, source: Path, folder: Path, half: HalfType) -> None:
        self._folder = folder
        self._half = half
        self._config = read_object(source / "config.json")
        self._shards = ShardWriter(folder)
        self._modules: dict[int, list[str]] = defaultdict(list)  # by group size
        for file in (file for name in _COPIED for file in source.glob(name) if file.is_file()):
            shutil.copyfile(file, folder / file.name)
        templates = (str(file.relative_to(source)) for file in source.glob(_NAMED_TEMPLATES))
        for name in (*_REWRITTEN, *templates):
            if (text := read_text(source / name)) is not None:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(text.encode())

    def add_floats(self, name: str, bits: NDArray[np.uint16]) -> None:
        self._shards.add(name, self._half.stored_name, bits)

    def add_matrix(self, name: str, matrix: Int4Matrix) -> None:
        module = name.removesuffix(".weight")
        self._modules[matrix.group_size].append(module)
        self._shards.add(f"{module}.weight_packed", "I32", _pack(matrix.codes))
        self._shards.add(f"{module}.weight_zero_point", "I32", _pack(matrix.zeros.T).T)
        self._shards.add(f"{module}.weight_shape", "I64", np.array(matrix.codes.shape, np.int64))
        self.add_floats(f"{module}.weight_scale", self._half.narrow(matrix.scales))

    def finish(self) -> None:
        self._shards.finish()
        config = self._config | {"quantization_config": self._quantization_config()}
        config["dtype"] = self._half.config_name
        config["torch_dtype"] = self._half.config_name  # its name before transformers 4.56
        (self._folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _quantization_config(self) -> dict[str, Any]:
        uniform = len(self._modules) == 1
        schemes = [
            _scheme(size, ["Linear"] if uniform else [_target(name) for name in names])
            for size, names in self._modules.items()
        ]
        return {
            "quant_method": "compressed-tensors",
            "format": _FORMAT,
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": scheme for index, scheme in enumerate(schemes)},
            "ignore": ["lm_head"],
        }


def _target(module: str) -> str:
    """Matches the module with or without the prefix, which transformers adds or drops on load."""
    bare = re.sub(r"^(model|transformer)\.", "", module)
    return rf"re:(.*\.)?{re.escape(bare)}$"


def _scheme(group_size: int, targets: list[str]) -> dict[str, Any]:
    weights = {
        "num_bits": 4,
        "type": "int",
        "symmetric": False,
        "strategy": "group",
        "group_size": group_size,
        "dynamic": False,
    }
    return {"targets": targets, "format": _FORMAT, "weights": weights}


def _pack(codes: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Eight of a row's codes to a word, the first in the lowest bits."""
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % 8)])
    return np.ascontiguousarray(padded[:, 0::2] | padded[:, 1::2] << 4).view(np.int32)
