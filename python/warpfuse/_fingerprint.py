"""Tells a model from another of the same name, such as a later fine-tune in the same folder."""

import hashlib
from pathlib import Path

from warpfuse import _model_files, _native
from warpfuse._adapters import ModelPaths

_SETTINGS = (_model_files.CONFIG, _model_files.ADAPTER_CONFIG, *_model_files.OPTIONAL)
_SAMPLES = 4096
_SAMPLE_BYTES = 4096


def fingerprint(paths: ModelPaths) -> list[str]:
    """A copy of the files has the same one."""
    places = filter(None, [paths.base, paths.adapter])
    return [_digest(file) for place in places for file in _files_of(place) if file.is_file()]


def _files_of(model: Path) -> list[Path]:
    folder = _native.model_folder(model)
    weights = sorted([*model.glob("*.safetensors"), *model.glob("*.gguf")])
    return [model, *weights, *(folder / name for name in _SETTINGS)]


def _digest(path: Path) -> str:
    """Of the whole file up to 16 MiB, and of evenly spaced samples of a larger one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
