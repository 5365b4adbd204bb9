"""Writes tensors to safetensors files as they come."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from warpfuse._model_files import INDEX, WEIGHTS

SHARD_BYTES = 500_000_000  # the most that waits in memory, unless one tensor is larger


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: dict[str, NDArray[Any]] = {}
        self._waiting_bytes = 0
        self._shards: list[list[str]] = []  # the names in each written file
        self._bytes = 0

    def add(self, name: str, values: NDArray[Any]) -> None:
        if self._waiting and self._waiting_bytes + values.nbytes > SHARD_BYTES:
            self._write_shard()
        self._waiting[name] = np.asarray(values, order="C")  # which save_file takes on trust
        self._waiting_bytes += values.nbytes
        self._bytes += values.nbytes

    def finish(self) -> None:
        """Gives the files their usual names, which tell how many there are."""
        self._write_shard()
        count = len(self._shards)
        if count == 1:
            self._unnamed(0).rename(self._folder / WEIGHTS)
            return
        file_of_tensor: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = f"model-{index + 1:05}-of-{count:05}.safetensors"
            self._unnamed(index).rename(self._folder / file)
            file_of_tensor |= dict.fromkeys(names, file)
        contents = {"metadata": {"total_size": self._bytes}, "weight_map": file_of_tensor}
        (self._folder / INDEX).write_text(json.dumps(contents, indent=2))

    def _unnamed(self, index: int) -> Path:
        return self._folder / f"shard-{index}"

    def _write_shard(self) -> None:
        file = self._unnamed(len(self._shards))
        try:
            save_file(self._waiting, file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        file.chmod(self._folder.stat().st_mode & 0o666)  # save_file disregards the umask
        self._shards.append(list(self._waiting))
        self._waiting.clear()
        self._waiting_bytes = 0
