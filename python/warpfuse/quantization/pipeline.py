"""From a source model to the finished folder."""

import math
from functools import partial
from pathlib import Path

from warpfuse import _native
from warpfuse._model_files import CONFIG, shards, weights_name
from warpfuse.progress import progress_bar
from warpfuse.quantization.calibrator import Calibrator
from warpfuse.quantization.destination import Destination
from warpfuse.quantization.model_writer import ModelWriter
from warpfuse.quantization.settings import GROUP_SIZES, Settings
from warpfuse.quantization.tensors import BF16, FP16, HalfType, read_narrowed
from warpfuse.quantization.text import cut_text, sample_text

_WIDE_MODEL = 4096  # from this hidden size on, the default group is larger


def write_quantized(
    source: Path, text: str | None, destination: Destination, settings: Settings
) -> None:
    model = _native.SourceModel(source)
    folder = _native.model_folder(source)
    destination.protect([folder, *_source_files(source), *filter(None, [settings.calibration])])
    half = BF16 if model.half_type(settings.threads) == "bf16" else FP16
    wanted = settings.group_size or (128 if model.hidden_size >= _WIDE_MODEL else 64)

    with destination.draft(_output_bytes(model, wanted)) as draft:
        writer = ModelWriter(folder, draft, half)
        if text is None:
            sequences = sample_text(source, model, settings)
        else:
            sequences = cut_text(text, source, model, settings)
        group_size_for = partial(_group_size, wanted)
        calibrator = Calibrator(model, sequences, group_size_for, half, settings.threads)
        _write_tensors(model, calibrator, writer, half, settings.progress)
        writer.finish()


def _source_files(source: Path) -> list[Path]:
    """Those in its folder, and the weights, which may lie further down."""
    folder = _native.model_folder(source)
    names = {path.name for path in folder.iterdir() if path.is_file()}
    if source == folder:
        weights = weights_name(folder / CONFIG, names)
        names.update([weights], shards(folder / weights) if weights.endswith(".json") else [])
    return [folder / name for name in names]


def _write_tensors(
    model: _native.SourceModel,
    calibrator: Calibrator,
    writer: ModelWriter,
    half: HalfType,
    progress: bool,
) -> None:
    unchanged = {tensor.name: tensor for tensor in model.other_tensors()}
    count = len(model.sublayers)
    with progress_bar("quantising", count, "block", wanted=progress) as show:
        for index in range(count):
            sublayer = calibrator.quantize(index)
            for name, matrix in sublayer.matrices.items():
                writer.add_matrix(name, matrix)
            for name, vector in sublayer.vectors.items():
                writer.add_floats(name, vector)
                del unchanged[name]
            show(index + 1)
    for name, tensor in unchanged.items():
        writer.add_floats(name, read_narrowed(tensor, half))


def _group_size(wanted: int, inputs: int) -> int:
    """A smaller group is preferred to a short last one, which transformers does not load."""
    return max(
        (size for size in GROUP_SIZES if wanted % size == inputs % size == 0), default=wanted
    )


def _weights_in(sublayer: _native.SublayerSpec) -> int:
    return sum(math.prod(each.shape) for each in sublayer.first.matrices + sublayer.last.matrices)


def _output_bytes(model: _native.SourceModel, group_size: int) -> int:
    layer_bits = sum(map(_weights_in, model.sublayers)) * (4 + (16 + 4) / group_size)
    other_bits = sum(math.prod(tensor.shape) for tensor in model.other_tensors()) * 16
    return math.ceil((layer_bits + other_bits) / 8)
