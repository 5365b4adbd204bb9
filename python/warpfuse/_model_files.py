"""The names of a checkpoint's files, and readers for the small ones that Python needs."""

import json
import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from warpfuse import _native
from warpfuse.errors import ModelError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
OPTIONAL = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
# What `check_config` reads beside the config.
QUANTIZATION = ("quantize_config.json", "hf_quant_config.json")
EXTRAS = (*QUANTIZATION, *OPTIONAL, "additional_chat_templates/tool_use.jinja")
# The files that change what a folder loads as, merely by being there.
BESIDE_WEIGHTS = (CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS, *EXTRAS)
# The parts of a multimodal model that its text model does not read.
_VISION_OR_AUDIO = re.compile(
    r"(model\.)?(visual|vision_\w+|embed_vision|multi_modal_projector|audio_tower|embed_audio)\."
)


def read_text(path: Path) -> str | None:
    """None if there is no such file. A link that leads nowhere is a broken download."""
    return _native.read_model_text(path) if os.path.lexists(path) else None


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    text = _native.read_json_text(path) if os.path.lexists(path) else "{}"
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ModelError(
            f"{path} is not JSON ({error}); correct it, or download the model again"
        ) from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} is not a JSON object; download the model again")
    return value


def weights_name(config: Path, files: Container[str]) -> str:
    """The weight file or shard index that transformers and the engine choose among `files`."""
    name = read_object(config).get("transformers_weights")
    if name is None:
        return INDEX if INDEX in files and WEIGHTS not in files else WEIGHTS
    if not (isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json"))):
        raise ModelError(
            f'"transformers_weights" in {config} is {name!r}, but only safetensors are read; use '
            "a copy with safetensors weights"
        )
    return name


def shards(index: Path) -> list[str]:
    """Leaves out those that hold only vision or audio."""
    match read_object(index).get("weight_map"):
        case dict(files) if files and all(isinstance(name, str) for name in files.values()):
            return sorted({files[name] for name in files if not _VISION_OR_AUDIO.match(name)})
    raise ModelError(f"{index} does not list the shards; download it again, or another revision")
