"""Chooses the commit: the hub's newest, or else the last one that the cache holds in full.

`snapshot_download` is not used. It needs the tree route, which some mirrors lack, and it points
the cached branch at a new commit before that commit's files have arrived.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import huggingface_hub as client
from huggingface_hub import constants, errors

from warpfuse._model_files import ADAPTER_CONFIG, CONFIG
from warpfuse.errors import ModelError
from warpfuse.hub import gguf
from warpfuse.hub.commit import Commit, MissingFileError
from warpfuse.hub.failures import FAILURES, explain
from warpfuse.hub.folder import fill

_TIMEOUT_SECONDS = 15  # a dead network must not keep a cached model waiting for long
# A snapshot without one of these is partial, unless its commit has none. Without one of the first
# two a model would still run, but with other end tokens or sampling defaults.
_DEFAULTS = ("generation_config.json", "tokenizer_config.json")
_EXPECTED = (*_DEFAULTS, "tokenizer.json", "chat_template.jinja")


def fetch_model(
    model: str, tag: str | None, revision: str | None, folder: Path | None, offline: bool
) -> Path:
    name = f"{model}:{tag}" if tag else model
    problem = f"{name} is not in the cache, or not all of it; run `warpfuse download {name}`"
    newest, failure = None, None
    if not offline:
        try:
            newest = replace(_newest_commit(model, revision), tag=tag)
            return _from_hub(newest, revision, folder)
        except FAILURES as error:
            problem, failure = explain(error, model, revision, folder), error
    if newest and folder:  # which may hold some files of that commit by now
        raise ModelError(problem) from failure

    try:
        for age, commit in enumerate(_cached_commits(model, revision, folder)):
            with suppress(MissingFileError, errors.LocalEntryNotFoundError):
                result = _gather(replace(commit, tag=tag), folder)
                if failure and not isinstance(failure, errors.OfflineModeIsEnabled):
                    _warn(f"using the cached commit {commit.sha[:7]}, because {problem}")
                elif age > 0:
                    _warn(f"using the older commit {commit.sha[:7]}, because {problem}")
                if result.is_dir():
                    _warn_of_unknown_files(model, commit.sha)
                return result
    except (OSError, ValueError) as error:
        raise ModelError(explain(error, model, revision, folder)) from error
    raise ModelError(problem) from failure


def _gather(commit: Commit, folder: Path | None) -> Path:
    if parts := commit.gguf_files():
        if folder:
            fill(folder, commit, [], parts)
        files = [folder / name if folder else commit.fetch(name) for name in parts]
        return files[0]
    small, weights = commit.fetch_small_files(), commit.weight_files()
    if folder:
        fill(folder, commit, small, weights)
        return folder
    for name in weights:
        commit.fetch(name)
    return commit.fetch(commit.config).parent


def _newest_commit(model: str, revision: str | None) -> Commit:
    info = client.model_info(
        model, revision=revision, timeout=_TIMEOUT_SECONDS, files_metadata=True
    )
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    commit = Commit(model, str(info.sha), sizes, online=True)
    # Anyone may list a gated repository, so only a file shows access.
    if name := commit.config if commit.config in sizes else next(iter(gguf.models(sizes)), None):
        url = client.hf_hub_url(model, name, revision=info.sha)
        client.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    return commit


def _from_hub(commit: Commit, revision: str | None, folder: Path | None) -> Path:
    if parts := commit.gguf_files():
        result = _gather(commit, folder)
        if not folder:  # asking by branch or tag points it at this commit
            client.hf_hub_download(commit.model, parts[0], revision=revision)
        return result
    before = _snapshot(commit.model, revision)
    result = _gather(commit, folder)
    if before and before.name == commit.sha and not _unknown(commit.model, commit.sha, _DEFAULTS):
        return result

    # The cache remembers a file that the hub says is absent, though some mirrors do not say so.
    with suppress(*FAILURES):
        for name in _unknown(commit.model, commit.sha, (*_EXPECTED, ADAPTER_CONFIG)):
            with suppress(errors.RemoteEntryNotFoundError):
                commit.fetch(name)
    # Asking by branch or tag points it at this commit, and so away from any weights of the last.
    if not (folder and before and any(before.rglob("*.safetensors"))):
        client.hf_hub_download(commit.model, commit.config, revision=revision)
    return result


def _cached_commits(model: str, revision: str | None, folder: Path | None) -> Iterator[Commit]:
    """The revision's own, and then those that main may have left behind, the newest first."""
    snapshot = _snapshot(model, revision) or _gguf_snapshot(model, revision)
    if snapshot is None:
        return
    yield _cached_commit(model, snapshot, folder)
    # The cache does not say which branch a commit came from, and a tag has no older commit.
    if revision not in (None, "main") or folder:
        return
    # Another program moves a branch as soon as it fetches one file of a new commit.
    for other in sorted(_cached_revisions(model), key=lambda each: -each.last_modified):
        if not other.refs:
            yield _cached_commit(model, other.snapshot_path, folder)


def _cached_commit(model: str, snapshot: Path, folder: Path | None) -> Commit:
    """Lists what is at hand, and what the cache shows to be missing."""
    names = {str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file()}
    if folder:
        names |= {str(file.relative_to(folder)) for file in folder.rglob("*.safetensors")}
    names |= _missing(model, snapshot.name) or set()
    return Commit(model, snapshot.name, dict.fromkeys(sorted(names), 0), online=False)


def _missing(model: str, sha: str) -> set[str] | None:
    """The expected files that the commit has and the cache lacks, or None if it cannot tell."""
    unknown = set(_unknown(model, sha, _EXPECTED))
    with suppress(errors.CachedRepoTreeNotFoundError):
        return unknown & {file.path for file in client.get_cached_repo_tree(model, revision=sha)}
    # Both warpfuse and transformers ask for this file, so it shows whether absences were recorded.
    record = client.try_to_load_from_cache(model, ADAPTER_CONFIG, revision=sha)
    return None if record is None or isinstance(record, str) else unknown


def _snapshot(model: str, revision: str | None) -> Path | None:
    for name in (CONFIG, ADAPTER_CONFIG):
        if isinstance(config := client.try_to_load_from_cache(model, name, revision=revision), str):
            return Path(config).parent
    return None


def _gguf_snapshot(model: str, revision: str | None) -> Path | None:
    """It has no config, nor any other file with a name to ask for."""
    for each in _cached_revisions(model):
        is_meant = (revision or "main") in (*each.refs, each.commit_hash)
        if is_meant and gguf.models(file.file_name for file in each.files):
            return each.snapshot_path
    return None


def _cached_revisions(model: str) -> list[client.CachedRevisionInfo]:
    try:
        cache = client.scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return []
    repositories = (each for each in cache.repos if each.repo_type == "model")
    return [each for repo in repositories if repo.repo_id == model for each in repo.revisions]


def _unknown(model: str, sha: str, names: Iterable[str]) -> list[str]:
    """Those that are neither cached nor recorded as absent."""
    look_up = partial(client.try_to_load_from_cache, model, revision=sha)
    return [name for name in names if look_up(name) is None]


def _warn_of_unknown_files(model: str, sha: str) -> None:
    if (unknown := _unknown(model, sha, _DEFAULTS)) and _missing(model, sha) is None:
        _warn(
            f"the cached {model} has no {' or '.join(unknown)}, and only the hub can tell "
            "whether it should"
        )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
