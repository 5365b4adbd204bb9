from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

def version() -> str: ...
def nvidia_gpu_present() -> bool: ...
def check_config(config_json: PathLike[str], /) -> None: ...
def check_options(options: EngineOptions, /) -> None: ...
def model_folder(model: PathLike[str], /) -> Path: ...
def usable_cores() -> int: ...
def decode_text(contents: bytes, source: bytes, /) -> str: ...
def load(model: PathLike[str], options: EngineOptions, /) -> tuple[Engine, list[str]]: ...

class EngineOptions:
    device: str
    precision: str
    dtype: str
    group_size: int | None
    prefill: str
    kv_cache_dtype: str
    max_context: int | None
    max_batch: int
    kv_cache_tokens: int | None
    prefix_cache: bool
    speculate: int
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
    prompt_logprobs: bool
    def set_mask(self, next: Callable[[int | None], bytes], /) -> None: ...

class Floats:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Stream:
    def wait_for_event(self, seconds: float, /) -> bool: ...
    def wait_for_end(self, seconds: float, /) -> bool: ...
    def next(self, all: bool, /) -> dict[str, Any] | None: ...
    def completion(self) -> dict[str, Any]: ...
    def cancel(self) -> None: ...

class Doorbell:
    def fileno(self) -> int: ...
    def expect(self, stream: Stream, key: int, /) -> None: ...
    def forget(self, key: int, /) -> None: ...
    def answer(self) -> set[int]: ...

class Engine:
    def stream_all(
        self, prompts: Sequence[str | list[int]], params: Sequence[SamplingParams], /
    ) -> list[Stream]: ...
    def tokenize(self, text: str, add_special: bool, split_special: bool, /) -> list[int]: ...
    def tokenize_mixed(self, text: str, plain: list[tuple[int, int]], /) -> list[int]: ...
    def token_bytes(self, token: int, /) -> bytes: ...
    def stats(self) -> dict[str, int]: ...
    def detokenize(self, ids: list[int], skip_special: bool, /) -> str: ...
    def logits(self, prompt: str | list[int], decode_path: bool, /) -> Floats: ...
    def score(self, prompt: str | list[int], decode_path: bool, /) -> Floats: ...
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

class NamedTensor:
    name: str
    shape: list[int]
    def read_rows(self, first: int, count: int, to: NDArray[np.float32], /) -> None: ...

class LinearSpec:
    matrices: list[NamedTensor]
    producers: list[NamedTensor]

class SublayerSpec:
    first: LinearSpec
    last: LinearSpec

class SourceModel:
    vocab_size: int
    hidden_size: int
    positions: int
    dtype: str
    sublayers: list[SublayerSpec]
    def __init__(self, model: PathLike[str], /) -> None: ...
    def other_tensors(self) -> list[NamedTensor]: ...
    def embed(self, tokens: list[int], to: NDArray[np.float32], /) -> None: ...

class Sublayer:
    def __init__(
        self,
        model: SourceModel,
        index: int,
        first_weights: NDArray[np.float32],
        last_weights: NDArray[np.float32],
        length: int,
        threads: int,
        /,
    ) -> None: ...
    def run(
        self,
        residual: NDArray[np.float32],
        *,
        first_inputs: NDArray[np.float32] | None = None,
        last_inputs: NDArray[np.float32] | None = None,
    ) -> None: ...
