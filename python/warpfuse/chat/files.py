"""What a checkpoint says about its chat template."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warpfuse._model_files import read_object, read_text
from warpfuse.errors import ModelError

_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class TemplateFiles:
    """Read as the model loads, since its folder may change. A fault waits for the first chat."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sources: dict[str, str] = {}
        self.named_tokens: dict[str, str] = {}
        self.fault: str | None = None
        try:
            config = read_object(folder / "tokenizer_config.json")
            self.sources = _read_sources(folder, config)
            self.named_tokens = _read_named_tokens(folder, config)
        except ModelError as error:
            self.fault = str(error)


def _read_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """By name. Files win over tokenizer_config.json."""
    files = {
        "default": read_text(folder / "chat_template.jinja"),
        "tool_use": read_text(folder / "additional_chat_templates" / "tool_use.jinja"),
    }
    if any(files.values()):
        return {name: source for name, source in files.items() if source}
    match config.get("chat_template"):
        case None | "":
            return {}
        case str(source):
            return {"default": source}
        case list(entries) if all(map(_is_named_template, entries)):
            return {entry["name"]: entry["template"] for entry in entries}
    raise ModelError(
        f"chat_template in {folder / 'tokenizer_config.json'} must be a string, or a list of "
        "objects with a name and a template"
    )


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(key), str) for key in ("name", "template")
    )


def _read_named_tokens(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """As in transformers, special_tokens_map.json counts only beside an old kind of config."""
    if "added_tokens_decoder" not in config:
        config = {**config, **read_object(folder / "special_tokens_map.json")}
    tokens = {name: config.get(name) for name in _NAMED_TOKENS}
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in tokens.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
