"""A look at the Hugging Face cache and at the hub's listing, in less time than importing their
client takes. It follows the client's settings, and gives None wherever the client should decide.
"""

import json
import os
from pathlib import Path

_TIMEOUT_SECONDS = 2


def is_offline() -> bool:
    setting = os.getenv("HF_HUB_OFFLINE") or os.getenv("TRANSFORMERS_OFFLINE") or ""
    return setting.upper() in ("1", "ON", "YES", "TRUE")


def main_snapshot(model: str) -> Path | None:
    """The folder of the commit that the main branch meant when it was last fetched."""
    home = os.getenv("HF_HOME", f"{os.getenv('XDG_CACHE_HOME', '~/.cache')}/huggingface")
    cache = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", f"{home}/hub"))
    try:
        entry = Path(os.path.expandvars(cache)).expanduser() / f"models--{model.replace('/', '--')}"
        return entry / "snapshots" / (entry / "refs" / "main").read_text()
    except (OSError, RuntimeError, ValueError):
        return None


def listed_sizes(model: str, commit: str) -> dict[str, int] | None:
    """Of a public model's files, if its main branch is still at that commit."""
    from http.client import HTTPException
    from urllib.request import urlopen

    endpoint = os.getenv("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    try:
        with urlopen(
            f"{endpoint}/api/models/{model}?blobs=true", timeout=_TIMEOUT_SECONDS
        ) as reply:
            listing = json.load(reply)
        sizes = {file["rfilename"]: int(file.get("size") or 0) for file in listing["siblings"]}
        return sizes if listing["sha"] == commit else None
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        return None
