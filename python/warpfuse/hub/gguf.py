"""Which files of a repository a tag such as Q4_K_M means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from warpfuse import _native

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf\Z", re.ASCII)


def models(names: Iterable[str]) -> list[str]:
    """Each model among the files `names`, as its one file or its first part."""
    found = (name for name in names if _native.is_gguf_model_name(PurePosixPath(name)))
    return sorted({_PART.sub(r"-00001-of-\1.gguf", name) for name in found})


def parts(model: str) -> list[str]:
    if not (match := _PART.search(model)):
        return [model]
    stem, count = model[: match.start()], match[1]
    return [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, max(int(count), 1) + 1)]


def tagged(candidates: list[str], tag: str) -> list[str]:
    """Those that `tag` names, as a file or as a whole word of its path in any case."""
    if tag.endswith(".gguf"):
        return [name for name in candidates if tag in parts(name)]
    word = rf"(^|[-._/]){re.escape(tag)}[-./]"
    found = [name for name in candidates if re.search(word, name, re.IGNORECASE)]
    # Unsloth publishes UD-Q4_K_M beside Q4_K_M.
    return [name for name in found if f"ud-{tag.lower()}" not in name.lower()] or found
