"""The token sequences to calibrate on, all of one length: from a file, or from the model itself."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from warpfuse import _native
from warpfuse.engine import InferenceEngine
from warpfuse.errors import DeviceError, Error, ModelError
from warpfuse.progress import progress_bar
from warpfuse.quantization.settings import FEWEST_TOKENS, Settings
from warpfuse.sampling import SamplingParams

_LONGEST_SEQUENCE = 1024
_BATCH = 32
# The model's own distribution, whatever its generation_config.json prefers.
_UNSHAPED = SamplingParams(
    temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1, ignore_eos=True
)


def cut_text(
    text: str, source: Path, model: _native.SourceModel, settings: Settings
) -> list[list[int]]:
    """Windows that do not overlap, drawn from the whole text."""
    tokenizer = _tokenizer(source)
    if tokenizer is None:
        raise ModelError(
            f"{source} has no tokenizer.json to read {settings.calibration_name} with; add one, "
            "or leave the calibration file out"
        )
    tokens = tokenizer.encode(text, add_special_tokens=False)
    if len(tokens) < FEWEST_TOKENS:
        raise Error(
            f"{settings.calibration_name} has {len(tokens)} tokens, but calibration needs "
            f"{FEWEST_TOKENS} and would use {settings.tokens}; give a longer text, or none"
        )
    length, opening = _length(model), _opening(tokenizer)
    size = length - len(opening)
    starts = range(0, len(tokens) - size + 1, size)
    count = min(settings.tokens // length, len(starts))
    chosen = random.Random(settings.seed).sample(starts, count)
    return [opening + tokens[start : start + size] for start in chosen]


def sample_text(source: Path, model: _native.SourceModel, settings: Settings) -> list[list[int]]:
    """Each sequence continues a random token, which spreads them over topics and styles."""
    length, opening = _length(model), _opening(_tokenizer(source))
    draws = random.Random(settings.seed)
    count = settings.tokens // length
    sequences = [[*opening, draws.randrange(model.vocab_size)] for _ in range(count)]
    with (
        _load(source, length, min(count, _BATCH), settings) as engine,
        progress_bar("sampling text", count * length, "token", wanted=settings.progress) as show,
    ):
        for first in range(0, count, _BATCH):
            batch = sequences[first : first + _BATCH]
            for made in _extend(engine, batch, length, draws):
                show(first * length + len(batch) * made)
    return sequences


def _extend(
    engine: InferenceEngine, batch: list[list[int]], length: int, draws: random.Random
) -> Iterator[int]:
    """Completes the sequences in place, and meanwhile yields the length of the last one."""
    made = len(batch[0])
    params = replace(_UNSHAPED, max_tokens=length - made)
    with ExitStack() as running:
        streams = [
            running.enter_context(engine.stream(prompt, params=params, seed=draws.getrandbits(64)))
            for prompt in batch
        ]
        for event in streams[-1].events():
            made += len(event.token_ids)
            yield made
        for sequence, stream in zip(batch, streams, strict=True):
            sequence += stream.completion.token_ids


def _load(source: Path, length: int, batch: int, settings: Settings) -> InferenceEngine:
    try:
        return InferenceEngine(
            source,
            device=settings.device,
            max_context=length,
            max_batch=batch,
            threads=settings.threads,
        )
    except DeviceError as error:
        raise DeviceError(
            f"cannot load the model to sample text, which a calibration file would spare: {error}"
        ) from error


def _length(model: _native.SourceModel) -> int:
    return min(_LONGEST_SEQUENCE, model.positions)


def _tokenizer(source: Path) -> _native.Tokenizer | None:
    file = _native.model_folder(source) / "tokenizer.json"
    return _native.Tokenizer(file) if os.path.lexists(file) else None


def _opening(tokenizer: _native.Tokenizer | None) -> list[int]:
    """The token that starts every prompt, if there is one."""
    if tokenizer is None:
        return []
    start = tokenizer.encode("a")[:1]
    return start if start == tokenizer.encode("")[:1] else []
