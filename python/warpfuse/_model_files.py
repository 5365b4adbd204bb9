"""Reads the small files of a checkpoint that only Python needs."""

import json
import os
from pathlib import Path
from typing import Any

from warpfuse import _native
from warpfuse.errors import ModelError


def read_text(path: Path) -> str | None:
    """None if there is no such file. A link that leads nowhere is a broken download."""
    return _native.read_model_text(path) if os.path.lexists(path) else None


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    text = _native.read_json_text(path) if os.path.lexists(path) else "{}"
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ModelError(
            f"{path} is not JSON ({error}); correct it, or download the model again"
        ) from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} is not a JSON object; download the model again")
    return value
