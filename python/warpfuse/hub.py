"""Turns a Hugging Face id into a local folder, fetching only the files that warpfuse reads.

huggingface_hub is imported late, because that takes longer than loading a small model.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from warpfuse import _hub_cache, _native
from warpfuse._arguments import as_bool, as_text, wrong_type
from warpfuse._model_files import read_text
from warpfuse.errors import ModelError

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_QUANTIZE_CONFIG = "quantize_config.json"
_OPTIONAL = (
    _QUANTIZE_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_LICENCE = re.compile(r"LICENSE[\w.-]*")  # which `quantize` copies to its result
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LISTING_TIMEOUT_SECONDS = 15  # a dead network must not keep a cached model waiting for long


def resolve(
    model: str | os.PathLike[str], *, revision: str | None = None, local_files_only: bool = False
) -> Path:
    """The local path that `model` means. A path that exists wins over a hub id."""
    if not isinstance(model, str | os.PathLike):
        wrong_type("model", "a Hugging Face id or a path", model)
    name = os.fsdecode(model)
    if not name or "\0" in name:
        raise ValueError(f"model must be a Hugging Face id or a path, not {name!r}")
    is_hub_id = (
        isinstance(model, str)
        and _HUB_ID.fullmatch(name)
        and not name.endswith(".safetensors")
        and not os.path.lexists(name)
    )
    if is_hub_id:
        return download(name, revision=revision, local_files_only=local_files_only)
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)


def download(
    model: str,
    *,
    to: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    local_files_only: bool = False,
) -> Path:
    """Fetches a model into the Hugging Face cache, or into the folder `to`, and returns its folder.

    Files that are there already are kept, but for weights that are cut off. If the hub cannot be
    reached, the cached copy is used.
    """
    if not _HUB_ID.fullmatch(as_text("model", model)):
        raise ModelError(f"{model!r} is not a Hugging Face id, which looks like owner/name")
    if revision is not None:
        as_text("revision", revision)
    target = None if to is None else Path(to)
    asks = not as_bool("local_files_only", local_files_only)
    if target is None and revision is None and (folder := _without_the_client(model, asks)):
        return folder

    problem = f"{model} is not in the cache, or not all of it; run `warpfuse download {model}`"
    cause = None
    if asks:
        from huggingface_hub.utils import httpx

        try:
            return _from_hub(model, revision, target)
        # The hub's Xet transfers report some failures as a RuntimeError.
        except (OSError, RuntimeError, ValueError, httpx.HTTPError) as error:
            problem, cause = _explain(error, model, revision, target), error
    try:
        folder = _from_cache(model, revision, target)
    except OSError as error:
        raise ModelError(_explain(error, model, revision, target)) from error
    if folder is None:
        raise ModelError(problem) from cause
    return folder


def _without_the_client(model: str, asks: bool) -> Path | None:
    """The cached copy, if there is plainly nothing to fetch."""
    if "huggingface_hub" in sys.modules:  # it costs little then, and may have been given settings
        return None
    snapshot = _hub_cache.main_snapshot(model)
    if snapshot is None or not (files := _complete_files(model, snapshot)):
        return None
    if not asks or _hub_cache.is_offline():
        return snapshot
    sizes = _hub_cache.listed_sizes(model, snapshot.name)
    if sizes is None or {*_small_files(sizes), *sizes.keys() & {_INDEX}} - set(files):
        return None
    if any(_is_cut_off(snapshot / name, sizes.get(name, 0)) for name in files):
        return None
    return snapshot


def _is_cut_off(file: Path, listed_size: int) -> bool:
    """Other files than weights may be edited on purpose."""
    return file.suffix == ".safetensors" and file.stat().st_size < listed_size


def _from_hub(model: str, revision: str | None, target: Path | None) -> Path:
    import huggingface_hub

    info = huggingface_hub.model_info(
        model, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS, files_metadata=True
    )
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    available = sizes.keys()
    _check_usable(model, available)

    # Asking for one file by branch or tag records the commit that it means, for use offline.
    # The others are asked for by that commit, so that they all belong together.
    config = Path(huggingface_hub.hf_hub_download(model, _CONFIG, revision=revision))
    commit = config.parent.name
    if _QUANTIZE_CONFIG in available:
        huggingface_hub.hf_hub_download(model, _QUANTIZE_CONFIG, revision=commit)
    _native.check_config(config)  # before gigabytes of weights
    _check_target(target, config)

    def fetch(name: str, *, again: bool = False) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(
                model, name, revision=commit, local_dir=target, force_download=again
            )
        )

    for name in _needed_files(model, available, fetch):
        if _is_cut_off(fetch(name), sizes[name]):  # the client trusts a file that it has
            fetch(name, again=True)
    return target or config.parent


def _from_cache(model: str, revision: str | None, target: Path | None) -> Path | None:
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    try:
        config = huggingface_hub.try_to_load_from_cache(model, _CONFIG, revision=revision)
    except HFValidationError:
        return None
    if not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    _check_target(target, Path(config))
    if target is not None and _complete_files(model, target):
        return target
    files = _complete_files(model, snapshot)
    if not files:
        return None
    if target is not None:
        _copy(files, snapshot, target)
    return target or snapshot


def _check_usable(model: str, available: Collection[str]) -> None:
    if _CONFIG in available and (_WEIGHTS in available or _INDEX in available):
        return
    suffixes = {Path(name).suffix for name in available}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        problem = "has only GGUF weights; use the id of the model that it was converted from"
    elif suffixes & {".bin", ".pt", ".pth"} and ".safetensors" not in suffixes:
        problem = (
            "has only pickled PyTorch weights, which can run code when read; use a copy with "
            "safetensors weights, or convert it with transformers' save_pretrained"
        )
    else:
        missing = _WEIGHTS if _CONFIG in available else _CONFIG
        problem = f"has no {missing}; use the id of a whole model, as transformers saves it"
    raise ModelError(f"{model} {problem}")


def _small_files(available: Collection[str]) -> list[str]:
    licences = sorted(filter(_LICENCE.fullmatch, available))
    return [_CONFIG, *(name for name in _OPTIONAL if name in available), *licences]


def _needed_files(
    model: str, available: Collection[str], fetch: Callable[[str], Path]
) -> list[str]:
    """The weights come last, so a folder that has them all has the other files too."""
    small = _small_files(available)
    if _INDEX not in available:
        return [*small, _WEIGHTS]
    index = _native.read_json_text(fetch(_INDEX))
    try:
        shards = sorted(set(json.loads(index)["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ModelError(f"{_INDEX} of {model} is damaged; try another revision") from None
    for shard in shards:
        if shard not in available:
            raise ModelError(f"{model} lacks {shard}, which {_INDEX} names; try another revision")
    return [*small, _INDEX, *shards]


def _complete_files(model: str, folder: Path) -> list[str]:
    """The needed files of a local folder, or none if its download did not finish."""
    available = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    try:
        _check_usable(model, available)
        return _needed_files(model, available, folder.joinpath)
    except ModelError:
        return []


def _check_target(target: Path | None, config: Path) -> None:
    if target is None or not (target / _CONFIG).exists():
        return
    if read_text(target / _CONFIG) != read_text(config):
        raise ModelError(f"{target} holds another model; remove it, or choose another folder")


def _copy(files: Iterable[str], source: Path, target: Path) -> None:
    for name in files:
        unfinished = target / f"{name}.incomplete"
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, unfinished)
        unfinished.replace(target / name)


def _explain(error: Exception, model: str, revision: str | None, target: Path | None) -> str:
    from huggingface_hub import constants, errors

    match error:
        case errors.GatedRepoError():
            return (
                f"{model} is gated; accept its terms at https://huggingface.co/{model}, then log "
                "in with `hf auth login` or set HF_TOKEN"
            )
        case errors.RevisionNotFoundError():
            return (
                f"{model} has no revision {revision!r}; give one of its branches, tags or commits"
            )
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{model} is neither a local path nor a model on the Hugging Face hub; check the "
                "spelling, or log in with `hf auth login` if it is private"
            )
        case errors.OfflineModeIsEnabled():
            return f"{model} is not in the cache, or not all of it; unset HF_HUB_OFFLINE to get it"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            refused = status in (401, 403, 404)
            cure = "check the spelling and your access to it" if refused else "try again later"
            return f"the Hugging Face hub answered HTTP {status} for {model}; {cure}"
        case errors.LocalEntryNotFoundError(__cause__=Exception() as cause):
            return _explain(cause, model, revision, target)
        case json.JSONDecodeError():
            return (
                f"cannot download {model} (a web page answered in place of the hub); sign in to "
                "the network, or check the proxy and HF_ENDPOINT"
            )
        case OSError(strerror=str(reason)) if not isinstance(error, ConnectionError | TimeoutError):
            place = target or constants.HF_HUB_CACHE
            return (
                f"cannot save {model} in {place} ({reason}); make room or get access there, or "
                "choose another place with HF_HOME or `warpfuse download --to`"
            )
        case _:
            reason = str(error).partition("\n")[0] or type(error).__name__
            return f"cannot download {model} ({reason}); check the network and the disk, and retry"
