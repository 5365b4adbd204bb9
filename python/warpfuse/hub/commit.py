"""One commit of a repository, and which of its files make up the model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download

from warpfuse import _model_files, _native
from warpfuse._model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from warpfuse.errors import ModelError
from warpfuse.hub import gguf

_LICENCE = re.compile(r"LICENSE[\w.-]*")  # which `quantize` copies to its result


class MissingFileError(ModelError):
    """The commit's listing lacks a file that the model needs."""


@dataclass(frozen=True)
class Commit:
    model: str
    sha: str
    sizes: Mapping[str, int]  # of all its files, in bytes, or 0 where that is not known
    online: bool
    tag: str | None = None  # which of its GGUF models is meant

    @property
    def config(self) -> str:
        """As in transformers, a repository that has an adapter means that adapter."""
        return ADAPTER_CONFIG if ADAPTER_CONFIG in self.sizes else CONFIG

    def fetch(self, name: str, folder: Path | None = None) -> Path:
        """Into the cache, or into `folder`, where it replaces any file of that name."""
        file = self._download(name, folder, again=False)
        # The client trusts a file that it has cached.
        if file.suffix in (".safetensors", ".gguf") and file.stat().st_size < self.sizes[name]:
            return self._download(name, folder, again=True)
        return file

    def gguf_files(self) -> list[str]:
        """The parts of the GGUF model that is meant, or none if safetensors are."""
        models = gguf.models(self.sizes)
        if not self.tag and (not models or any(".safetensors" in name for name in self.sizes)):
            return []
        found = gguf.tagged(models, self.tag) if self.tag else models
        if len(found) > 1:
            raise ModelError(
                f"{self.model} has several GGUF models; name one by its type or its file, as in "
                f"{self.model}:{found[0]}. They are {', '.join(found)}"
            )
        if not found:
            others = f"it has {', '.join(models)}" if models else "give its id without a tag"
            raise MissingFileError(f"{self.model} has no GGUF model {self.tag}; {others}")
        for name in gguf.parts(found[0]):
            self._require(name)
        return gguf.parts(found[0])

    def fetch_small_files(self) -> list[str]:
        """Caches all but the weights and gives their names. Refuses a model that cannot run."""
        self._require(self.config)
        config = self.fetch(self.config)
        for name in self.sizes.keys() & _model_files.QUANTIZATION:
            self.fetch(name)
        if self.config == ADAPTER_CONFIG:
            _native.check_adapter(config.parent)
        else:
            _native.check_config(config)
        names = [
            name for name in self.sizes if name in _model_files.EXTRAS or _LICENCE.fullmatch(name)
        ]
        if (weights := self._weights()).endswith(".json"):
            names.append(weights)
        for name in names:
            self.fetch(name)
        return [self.config, *names]

    def weight_files(self) -> list[str]:
        weights = self._weights()
        names = _model_files.shards(self.fetch(weights)) if weights.endswith(".json") else [weights]
        for name in names:
            self._require(name)
        return names

    def _weights(self) -> str:
        name = ADAPTER_WEIGHTS
        if self.config == CONFIG:
            name = _model_files.weights_name(self.fetch(CONFIG), self.sizes)
        self._require(name)
        return name

    def _require(self, name: str) -> None:
        if name in self.sizes:
            return
        suffixes = {Path(file).suffix for file in self.sizes}
        if suffixes & {".bin", ".pt", ".pth"} and ".safetensors" not in suffixes:
            problem = (
                "has only pickled PyTorch weights, which can run code when read; use a copy with "
                "safetensors weights, or convert it with transformers' save_pretrained"
            )
        else:
            problem = f"has no {name}; use the id of a whole model, or another revision"
        raise MissingFileError(f"{self.model} {problem}")

    def _download(self, name: str, folder: Path | None, *, again: bool) -> Path:
        return Path(
            hf_hub_download(
                self.model,
                name,
                revision=self.sha,
                local_dir=folder,
                force_download=again,
                local_files_only=not self.online,
            )
        )
