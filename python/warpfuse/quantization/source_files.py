"""The source's files, and those of their tensors that go into the result as they are."""

import math
import re
import warnings
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from warpfuse import _native
from warpfuse._model_files import read_object
from warpfuse.errors import ModelError

_FLOAT_BYTES = {"F16": 2, "BF16": 2, "F32": 4}  # any other type is a mask or a list of positions
# Buffers that transformers computes again, and a head that only repeats the embedding.
_REDUNDANT = re.compile(r"(attn\.(masked_)?bias|rotary_emb\.inv_freq|lm_head\.weight)$")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    size: int  # in bytes

    def read(self) -> NDArray[Any]:
        with _open(self.file) as tensors:
            values: NDArray[Any] = tensors.get_tensor(self.name)
        return values


class SourceFiles:
    def __init__(self, source: Path) -> None:
        folder = _native.model_folder(source)
        self._beside = [path for path in folder.iterdir() if path.is_file()]
        source = _native.find_weights(source)
        self._weights = [source]
        if source.suffix == ".json":
            self._beside.append(source)
            names = set(read_object(source)["weight_map"].values())
            self._weights = [source.parent / name for name in sorted(names)]

    def paths(self) -> list[Path]:
        """Those in its folder, and the weights, which may lie further down."""
        return self._beside + self._weights

    def tensors_besides(self, names: Container[str]) -> list[StoredTensor]:
        """Such as a recurrence's convolution, a vision encoder or a head for drafts."""
        found: dict[str, StoredTensor] = {}
        for file in self._weights:
            if not file.exists():
                warnings.warn(
                    f"{file} is absent, as a shard of only vision or audio is after a download, "
                    "so the result is fit only for text; to keep them, download the whole model",
                    RuntimeWarning,
                    stacklevel=4,
                )
                continue
            with _open(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118 (it is no dict)
                    part = tensors.get_slice(name)
                    width = _FLOAT_BYTES.get(part.get_dtype())
                    if width and name not in names and not _REDUNDANT.search(name):
                        found[name] = StoredTensor(file, name, width * math.prod(part.get_shape()))
        return list(found.values())


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "numpy")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"cannot read {file} ({error}); download the model again") from None
