"""Finds a model and its adapter, of which either may have to be downloaded."""

import os
from dataclasses import dataclass
from pathlib import Path

from warpfuse import _native, hub
from warpfuse._arguments import as_path_or_id
from warpfuse._model_files import ADAPTER_CONFIG, read_object
from warpfuse.chat.files import TemplateFiles
from warpfuse.errors import ModelError


@dataclass(frozen=True)
class ModelPaths:
    base: Path
    adapter: Path | None

    def template_files(self, source: str | None = None) -> TemplateFiles:
        adapter = self.adapter and self.adapter.absolute()
        return TemplateFiles(_native.model_folder(self.base).absolute(), source, adapter)


def resolve_paths(
    model: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | None,
    *,
    revision: str | None,
    local_files_only: bool,
) -> ModelPaths:
    """`revision` is the model's. A model that is an adapter means the base that it names."""
    folder = None
    if adapter is not None:
        as_path_or_id("adapter", adapter)
        folder = hub.resolve(adapter, local_files_only=local_files_only)
        _native.check_adapter(folder)  # before a download that would be in vain
    path = hub.resolve(model, revision=revision, local_files_only=local_files_only)
    if folder is None and _native.is_adapter(path):
        _native.check_adapter(path)
        return ModelPaths(_base_of(path, local_files_only), path)
    return ModelPaths(path, folder)


def _base_of(adapter: Path, local_files_only: bool) -> Path:
    config = read_object(adapter / ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    problem = "that is no folder of a model on this machine"
    try:
        base = hub.resolve(name or "", revision=revision, local_files_only=local_files_only)
        if base.is_dir() and not _native.is_adapter(base):
            return base
    except ModelError as error:
        problem = str(error)
    except (TypeError, ValueError):
        problem = "that or its revision is no name"
    raise ModelError(
        f'{adapter / ADAPTER_CONFIG}: "base_model_name_or_path" is {name!r}, but {problem}. You '
        "can give its base as the model, and its folder as the adapter"
    )
