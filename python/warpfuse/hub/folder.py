"""Fills a folder of the user's with a commit's files, and changes none that is there."""

import filecmp
import os
import re
import shutil
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils.sha import sha_fileobj

from warpfuse._model_files import BESIDE_WEIGHTS, INDEX, WEIGHTS
from warpfuse.errors import ModelError
from warpfuse.hub.commit import Commit

_SHA256 = re.compile(r"[0-9a-f]{64}")  # the hub's ETag of a large file


def fill(folder: Path, commit: Commit, small: list[str], weights: list[str]) -> None:
    """The weights come last, so a folder that loads has the other files too.

    A GGUF model has no `small` files, and no other file changes what it loads as.
    """
    loaded = (*BESIDE_WEIGHTS, WEIGHTS, INDEX)
    strays = [name for name in loaded if name not in commit.sizes] if small else []
    for name in (*small, *strays, *weights):
        file = folder / name
        if os.path.lexists(file) and (name in strays or not _matches(folder, name, commit, small)):
            raise ModelError(
                f"{file} is not a file of {commit.model} at commit {commit.sha[:7]}"
                f"{'' if commit.online else ', as far as the cache can tell'}; move it away, or "
                "choose another folder"
            )
    for name in (*small, *weights):
        if commit.online and name in weights:
            commit.fetch(name, folder)  # for a file that is there, this only notes the commit
        elif not (folder / name).exists():
            _copy(commit.fetch(name), folder / name)


def _matches(folder: Path, name: str, commit: Commit, small: list[str]) -> bool:
    file = folder / name
    if not file.is_file():
        return False
    if name not in small and commit.online:
        etag = get_hf_file_metadata(hf_hub_url(commit.model, name, revision=commit.sha)).etag
        if etag and _SHA256.fullmatch(etag):
            return _sha256(file) == etag
    elif not isinstance(try_to_load_from_cache(commit.model, name, revision=commit.sha), str):
        return _is_as_downloaded(folder, name, commit)
    return filecmp.cmp(file, commit.fetch(name), shallow=False)


def _is_as_downloaded(folder: Path, name: str, commit: Commit) -> bool:
    """By the note that the client keeps in the folder, which no public call reads."""
    from huggingface_hub._local_folder import read_download_metadata

    note = read_download_metadata(folder, name)
    if note is None or note.commit_hash != commit.sha:
        return False
    return not _SHA256.fullmatch(note.etag) or _sha256(folder / name) == note.etag


def _sha256(file: Path) -> str:
    with file.open("rb") as contents:
        return sha_fileobj(contents).hex()


def _copy(source: Path, target: Path) -> None:
    unfinished = target.with_name(f".{target.name}.{os.getpid()}.incomplete")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copyfile(source, unfinished).replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
