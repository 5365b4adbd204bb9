"""What a checkpoint says about its chat template."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warpfuse import _native
from warpfuse._model_files import read_object, read_text
from warpfuse.errors import ModelError

_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class TemplateFiles:
    """Read as the model loads, since its folder may change. A fault waits for the first chat."""

    def __init__(
        self, folder: Path, source: str | None = None, adapter: Path | None = None
    ) -> None:
        """`folder` may be a GGUF file. `source`, or else any of `adapter`, is the template."""
        self.folder = folder
        self.sources: dict[str, str] = {}
        self.named_tokens: dict[str, str] = {}
        self._fault: str | None = None
        try:
            if file := _native.find_gguf(folder):
                sources, self.named_tokens = json.loads(_native.read_gguf_chat_settings(file))
                self.sources = sources if source is None else {"default": source}
                return
            for place in filter(None, [folder, adapter]):
                config = read_object(place / "tokenizer_config.json")
                sources = _read_sources(place, config) if source is None else {"default": source}
                self.sources = sources or self.sources
                self.named_tokens |= _read_named_tokens(place, config)
        except ModelError as error:
            self._fault = str(error)

    def source(self, with_tools: bool) -> str:
        if self._fault:
            raise ModelError(self._fault)
        name = "tool_use" if with_tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise ModelError(
                f"{self.folder} has no {'default ' * bool(self.sources)}chat template, so it is "
                "probably no chat model; give it plain text with generate (`warpfuse generate`, "
                "or /v1/completions), or give it one with chat_template (--chat-template)"
            )
        return self.sources[name]


def _read_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """By name. Files win over tokenizer_config.json."""
    files = {
        "default": read_text(folder / "chat_template.jinja"),
        "tool_use": read_text(folder / "additional_chat_templates" / "tool_use.jinja"),
    }
    if any(files.values()):
        return {key: source for key, source in files.items() if source}
    name = "tokenizer_config.json"
    if not config.get("chat_template"):  # a multimodal model may keep it with its processor
        name = "chat_template.json"
        config = read_object(folder / name)
    match config.get("chat_template"):
        case None | "":
            return {}
        case str(source):
            return {"default": source}
        case list(entries) if all(map(_is_named_template, entries)):
            return {entry["name"]: entry["template"] for entry in entries}
    raise ModelError(
        f"chat_template in {folder / name} must be a string, or a list of "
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
