"""Runs Hugging Face language models on one GPU at the speed of its memory, or on the CPU."""

from warpfuse import _native
from warpfuse.async_stream import AsyncStream
from warpfuse.engine import InferenceEngine
from warpfuse.errors import DeviceError, Error, ModelError
from warpfuse.hub import download
from warpfuse.quantization import quantize
from warpfuse.results import (
    Completion,
    Delta,
    EngineInfo,
    EngineStats,
    Event,
    TextLogprob,
    ToolCall,
)
from warpfuse.sampling import SamplingParams
from warpfuse.stream import Stream

__version__ = _native.version()

__all__ = [
    "AsyncStream",
    "Completion",
    "Delta",
    "DeviceError",
    "EngineInfo",
    "EngineStats",
    "Error",
    "Event",
    "InferenceEngine",
    "ModelError",
    "SamplingParams",
    "Stream",
    "TextLogprob",
    "ToolCall",
    "download",
    "quantize",
]
