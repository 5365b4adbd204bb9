"""Writes a model in compressed-tensors' pack-quantized format."""

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfuse._model_files import CONFIG, OPTIONAL, read_object, read_text
from warpfuse.quantization.experts import QuantizedExpert
from warpfuse.quantization.gptq import Int4Matrix
from warpfuse.quantization.shards import ShardWriter
from warpfuse.quantization.tensors import HalfType

_FORMAT = "pack-quantized"
# transformers passes over GPT-2's quantised Conv1D modules and some families' quantised experts,
# and would give them random weights. It refuses a status that it does not know, and quotes it.
_CONV1D_STATUS = "compressed Conv1D layers: use warpfuse"
_EXPERTS_STATUS = "compressed experts: use warpfuse"
_EXPERTS_IN_TRANSFORMERS = ("mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text")
_NUMBERED_EXPERTS = ("mixtral", "granitemoe")
_STACK = re.compile(r"\.(experts\.(gate_up|down)_proj|(input|output)_linear\.weight)$")
_EXPERTS_TARGET = r"re:.*\.experts\.\d+\..*"
_PREFIX = re.compile(r"^((model|language_model|transformer)\.)+")
_ENDS = re.compile(r"(embed_tokens|wte|wpe|lm_head)$")
_COPIED = (
    *OPTIONAL,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "LICENSE*",
)


class ModelWriter:
    def __init__(self, source: Path, folder: Path, half: HalfType) -> None:
        self._folder = folder
        self._half = half
        self._config = read_object(source / CONFIG)
        self._shards = ShardWriter(folder)
        self._modules: dict[int, list[str]] = defaultdict(list)  # by group size
        self._experts_group_size: int | None = None
        self._ignored = {"lm_head"}
        for file in {file for name in _COPIED for file in source.glob(name) if file.is_file()}:
            _copy(file, folder / file.relative_to(source))

    def add_floats(self, name: str, values: NDArray[Any]) -> None:
        self.add_tensor(name, values.astype(self._half, copy=False))

    def add_tensor(self, name: str, values: NDArray[Any]) -> None:
        module, _, part = name.rpartition(".")
        if part == "weight" and values.ndim == 2 and not _ENDS.search(module):
            self._ignored.add(_unquantized(module))
        self._shards.add(name, values)

    def add_matrix(self, name: str, matrix: Int4Matrix) -> None:
        module = name.removesuffix(".weight")
        self._modules[matrix.group_size].append(module)
        self._add_codes(module, matrix)

    def add_expert(self, expert: QuantizedExpert) -> None:
        """Each gets modules of its own, also where the source stacks them."""
        numbered = self._config["model_type"] in _NUMBERED_EXPERTS
        parts = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        for place, matrix in enumerate(expert.matrices):
            stored = expert.spec.matrices[place].name
            module = _STACK.sub(f".experts.{expert.index}.{parts[place]}", stored)
            module = module.removesuffix(".weight")
            if expert.index is None:
                self.add_matrix(module, matrix)
            else:
                self._experts_group_size = matrix.group_size
                self._add_codes(module, matrix)
            if expert.biases:
                self.add_floats(f"{module}.bias", expert.biases[place])

    def _add_codes(self, module: str, matrix: Int4Matrix) -> None:
        self._shards.add(f"{module}.weight_packed", _pack(matrix.codes))
        if not matrix.symmetric:
            self._shards.add(f"{module}.weight_zero_point", _pack(matrix.zeros.T).T)
        self._shards.add(f"{module}.weight_shape", np.array(matrix.codes.shape, np.int64))
        self.add_floats(f"{module}.weight_scale", matrix.scales)

    def finish(self) -> None:
        self._shards.finish()
        config = self._config | {"quantization_config": self._quantization_config()}
        config.pop("transformers_weights", None)  # the source's file
        for level in (config, config.get("text_config") or {}):
            level["dtype"] = self._half.name
            level["torch_dtype"] = self._half.name  # its name before transformers 4.56
        (self._folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")

    def _quantization_config(self) -> dict[str, Any]:
        status = _CONV1D_STATUS if self._config["model_type"] == "gpt2" else "compressed"
        uniform = len(self._modules) == 1
        schemes = [
            _scheme(size, ["Linear"] if uniform else [_target(name) for name in names])
            for size, names in self._modules.items()
        ]
        if self._experts_group_size:
            schemes.append(_scheme(self._experts_group_size, [_EXPERTS_TARGET], symmetric=True))
            if self._config["model_type"] not in _EXPERTS_IN_TRANSFORMERS:
                status = _EXPERTS_STATUS
        return {
            "quant_method": "compressed-tensors",
            "format": _FORMAT,
            "quantization_status": status,
            "config_groups": {f"group_{index}": scheme for index, scheme in enumerate(schemes)},
            "ignore": sorted(self._ignored),
        }


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    if source.suffix in (".json", ".jinja") and (text := read_text(source)) is not None:
        target.write_text(text, encoding="utf-8")  # transformers reads no byte-order mark
    else:
        shutil.copyfile(source, target)


def _target(module: str) -> str:
    """Matches the module with or without the prefix, which transformers adds or drops on load."""
    return rf"re:(.*\.)?{re.escape(_PREFIX.sub('', module))}$"


def _unquantized(module: str) -> str:
    """Outside the layers, matches the whole part, within which transformers may rename modules."""
    part = _PREFIX.sub("", module).partition(".")[0]
    return _target(module) if part == "layers" else rf"re:(.*\.)?{re.escape(part)}(\..*)?$"


def _scheme(group_size: int, targets: list[str], symmetric: bool = False) -> dict[str, Any]:
    weights = {
        "num_bits": 4,
        "type": "int",
        "symmetric": symmetric,
        "strategy": "group",
        "group_size": group_size,
        "dynamic": False,
    }
    return {"targets": targets, "format": _FORMAT, "weights": weights}


def _pack(codes: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Eight of a row's codes to a word, the first in the lowest bits."""
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % 8)])
    return np.ascontiguousarray(padded[:, 0::2] | padded[:, 1::2] << 4).view(np.int32)
