"""Turns a Hugging Face id or URL into a local folder or GGUF file."""

import os
import re
from pathlib import Path

from warpfuse._arguments import as_bool, as_path, as_path_or_id, as_text
from warpfuse.errors import ModelError

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TAGGED_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*):([^:\s][^:]*)", re.ASCII)
_URL = re.compile(r"(https?://|hf://|huggingface\.co/|hf\.co/).*")
# Any other file or folder in a URL may mean another model than the repository's own.
_URL_PATHS = ("", "README.md", "config.json", "model.safetensors")


def resolve(
    model: str | os.PathLike[str], *, revision: str | None = None, local_files_only: bool = False
) -> Path:
    """The local path that `model` means. A path that exists wins over a hub id."""
    name = as_path_or_id("model", model)
    names_repository = (
        _URL.fullmatch(name)
        or _TAGGED_ID.fullmatch(name)
        or (_ID.fullmatch(name) and not name.endswith((".safetensors", ".gguf")))
    )
    if isinstance(model, str) and names_repository and not os.path.lexists(name):
        return download(name, revision=revision, local_files_only=local_files_only)
    return as_path("model", name)


def download(
    model: str,
    *,
    to: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    local_files_only: bool = False,
) -> Path:
    """Fetches a model into the Hugging Face cache, or into the folder `to`, and returns its folder.

    For GGUF weights, which `owner/name:Q4_K_M` chooses among, it returns their file instead.
    A file in `to` that differs from the model's is an error, and is never replaced. If the hub
    fails, the last complete copy in the cache is used, with a warning.
    """
    if revision is not None:
        as_text("revision", revision)
    tag = None
    if _URL.fullmatch(as_text("model", model)):
        model, tag, revision = _parse_url(model, revision)
    elif tagged := _TAGGED_ID.fullmatch(model):
        model, tag = tagged.groups()
    if not _ID.fullmatch(model):
        raise ModelError(f"{model!r} is not a Hugging Face id, which looks like owner/name")
    folder = None if to is None else as_path("to", to)

    # Late, since huggingface_hub takes longer to import than a small model does to load.
    from warpfuse.hub.snapshots import fetch_model

    return fetch_model(model, tag, revision, folder, as_bool("local_files_only", local_files_only))


def _parse_url(url: str, revision: str | None) -> tuple[str, str | None, str | None]:
    """The id, any tag or GGUF file, and the revision."""
    from huggingface_hub import constants, errors, parse_hf_uri

    # ollama names a model as hf.co/owner/name:Q4_K_M.
    tagged = re.fullmatch(r"(.*/[\w.-]+/[\w.-]+):([\w.-]+)", url)
    page, tag = tagged.groups() if tagged else (url, None)
    try:
        uri = parse_hf_uri(page, endpoint=constants.ENDPOINT)
    except errors.HfUriError:
        uri = None
    path = uri.path_in_repo if uri else ""
    if uri is None or uri.type != "model" or not (path in _URL_PATHS or path.endswith(".gguf")):
        raise ModelError(
            f"{url} is not the page of a model on the Hugging Face hub; give its id, owner/name"
        )
    if revision and uri.revision and revision != uri.revision:
        raise ValueError(f"revision is {revision!r}, but the URL names {uri.revision!r}; give one")
    return uri.id, path if path.endswith(".gguf") else tag, revision or uri.revision
