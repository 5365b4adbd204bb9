"""Tells a model from another of the same name, such as a later fine-tune in the same folder."""

import hashlib
from pathlib import Path

from warpfuse import _model_files, _native
from warpfuse._adapters import ModelPaths
from warpfuse.errors import ModelError
from warpfuse.hub import gguf

_SAMPLES = 4096
_SAMPLE_BYTES = 4096


def fingerprint(paths: ModelPaths) -> list[str]:
    """Of the files that a load reads. A copy of them has the same one."""
    folders = filter(None, [_native.model_folder(paths.base), paths.adapter])
    beside = [folder / name for folder in folders for name in _model_files.BESIDE_WEIGHTS]
    return [_digest(file) for file in [*_weights_of(paths.base), *filter(Path.exists, beside)]]


def _weights_of(model: Path) -> list[Path]:
    if first := _native.find_gguf(model):
        return [first.parent / name for name in gguf.parts(first.name)]
    weights = _native.find_weights(model)
    if weights.suffix != ".json":
        return [weights]
    return [weights.parent / name for name in _model_files.shards(weights)]


def _digest(path: Path) -> str:
    """Of the whole file up to 16 MiB, and of evenly spaced samples of a larger one."""
    try:
        size = path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise ModelError(
            f"cannot read {path}: {error.strerror}; correct that, or download the model again"
        ) from None
    return digest.hexdigest()
