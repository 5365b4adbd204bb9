from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

def version() -> str: ...
def nvidia_gpu_present() -> bool: ...
def load(model: PathLike[str], options: EngineOptions, /) -> tuple[Engine, list[str]]: ...

class EngineOptions:
    device: str
    precision: str
    dtype: str
    prefill: str
    kv_cache_dtype: str
    max_context: int | None
    max_batch: int
    kv_cache_tokens: int | None
    threads: int | None

class SamplingParams:
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    seed: int | None
    stop: list[str]
    ignore_eos: bool
    logprobs: int | None

class Stream:
    def wait_for_event(self, seconds: float, /) -> bool: ...
    def wait_for_end(self, seconds: float, /) -> bool: ...
    def next(self) -> dict[str, Any] | None: ...
    def completion(self) -> dict[str, Any]: ...
    def cancel(self) -> None: ...

class Engine:
    def stream_all(
        self, prompts: Sequence[str | list[int]], params: Sequence[SamplingParams], /
    ) -> list[Stream]: ...
    def tokenize(self, text: str, add_special: bool, split_special: bool, /) -> list[int]: ...
    def detokenize(self, ids: list[int], skip_special: bool, /) -> str: ...
    def logits(self, prompt: str | list[int], decode_path: bool, /) -> NDArray[np.float32]: ...
    def score(self, prompt: str | list[int], decode_path: bool, /) -> NDArray[np.float32]: ...
    def info(self) -> dict[str, Any]: ...
    def close(self) -> None: ...

class Tokenizer:
    def __init__(self, path: PathLike[str]) -> None: ...
    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        plain_ranges: Sequence[tuple[int, int]] = (),
    ) -> list[int]: ...
    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str: ...
    def stream(self, prompt: Sequence[int], ids: Sequence[int]) -> list[str]: ...
