"""Writes tensors to safetensors files as they come."""

import json
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

SHARD_BYTES = 500_000_000  # the most that waits in memory, unless one tensor is larger


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: dict[str, tuple[str, NDArray[Any]]] = {}
        self._shards: list[list[str]] = []  # the names in each written file
        self._bytes = 0

    def add(self, name: str, dtype: str, values: NDArray[Any]) -> None:
        """`dtype` is the format's name for the elements, such as "BF16"."""
        waiting = sum(array.nbytes for _, array in self._waiting.values())
        if waiting and waiting + values.nbytes > SHARD_BYTES:
            self._write_shard()
        self._waiting[name] = (dtype, values)
        self._bytes += values.nbytes

    def finish(self) -> None:
        """Gives the files their usual names, which tell how many there are."""
        self._write_shard()
        count = len(self._shards)
        if count == 1:
            self._unnamed(0).rename(self._folder / "model.safetensors")
            return
        file_of_tensor: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = f"model-{index + 1:05}-of-{count:05}.safetensors"
            self._unnamed(index).rename(self._folder / file)
            file_of_tensor |= dict.fromkeys(names, file)
        contents = {"metadata": {"total_size": self._bytes}, "weight_map": file_of_tensor}
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(contents, indent=2))

    def _unnamed(self, index: int) -> Path:
        return self._folder / f"shard-{index}"

    def _write_shard(self) -> None:
        # The widest elements come first, which aligns every tensor with no gaps.
        tensors = sorted(self._waiting.items(), key=lambda item: -item[1][1].itemsize)
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name, (dtype, values) in tensors:
            start, end = end, end + values.nbytes
            header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)

        with self._unnamed(len(self._shards)).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, (_, values) in tensors:
                file.write(values.ravel().data)
        self._shards.append(list(self._waiting))
        self._waiting.clear()
