from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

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

class ArrayView:
    address: int
    device_type: int
    dtype: str
    shape: list[int]
    strides: list[int]
    writable: bool
    def __init__(self, capsule: object, /) -> None: ...

class DType:
    __members__: ClassVar[dict[str, DType]]

class Gelu:
    __members__: ClassVar[dict[str, Gelu]]
    tanh: ClassVar[Gelu]

class Granularity:
    __members__: ClassVar[dict[str, Granularity]]

class Rows:
    def __init__(
        self, dtype: DType, address: int, shape: Sequence[int], strides: Sequence[int], /
    ) -> None: ...
    def transposed(self) -> Rows: ...

class Heads:
    def __init__(
        self, dtype: DType, address: int, shape: Sequence[int], strides: Sequence[int], /
    ) -> None: ...

class Norm:
    def __init__(self, centred: bool, eps: float, gain: Rows, bias: Rows | None, /) -> None: ...

class AttentionCall:
    def __init__(
        self, q: Heads, k: Heads, v: Heads, o: Heads, lse: Heads, scale: float, causal: bool, /
    ) -> None: ...

class Weights:
    nbytes: int
    @staticmethod
    def plain(values: Rows, dtype: DType, /) -> Weights: ...
    @staticmethod
    def quantized(
        values: Rows, format: str, granularity: Granularity, group_size: int, /
    ) -> Weights: ...
    @staticmethod
    def from_codes(
        rows: int, columns: int, format: str, group_size: int, codes: int, scales: int, /
    ) -> Weights: ...
    def read_rows(self, rows: int, count: int, to: int, /) -> None: ...
    def read_codes(self, codes: int, scales: int, /) -> None: ...

def linear(
    x: Rows,
    weights: Weights | Rows,
    y: Rows,
    *,
    bias: Rows | None = None,
    norm: Norm | None = None,
    gelu: Gelu | None = None,
    reference: bool = False,
) -> None: ...
def softmax(x: Rows, y: Rows, /) -> None: ...
def normalize(norm: Norm, x: Rows, y: Rows, /) -> None: ...
def gelu(form: Gelu, x: Rows, y: Rows, /) -> None: ...
def attention(call: AttentionCall, /) -> None: ...
def attention_backward(
    call: AttentionCall, grad: Heads, dq: Heads, dk: Heads, dv: Heads, /
) -> None: ...
def set_op_threads(threads: int, /) -> None: ...
