"""From a source model to the finished folder."""

import math
from functools import partial
from pathlib import Path

from warpfuse import _native
from warpfuse.progress import progress_bar
from warpfuse.quantization.calibrator import Calibrator
from warpfuse.quantization.destination import Destination
from warpfuse.quantization.model_writer import ModelWriter
from warpfuse.quantization.settings import GROUP_SIZES, Settings
from warpfuse.quantization.source_files import SourceFiles
from warpfuse.quantization.tensors import BF16, FP16, HalfType, read_narrowed
from warpfuse.quantization.text import cut_text, sample_text

_WIDE_MODEL = 4096  # from this hidden size on, the default group is larger


def write_quantized(
    source: Path, text: str | None, destination: Destination, settings: Settings
) -> None:
    model = _native.SourceModel(source)
    folder = _native.model_folder(source)
    files = SourceFiles(source)
    destination.protect([folder, *files.paths(), *filter(None, [settings.calibration])])
    half = BF16 if model.half_type(settings.threads) == "bf16" else FP16
    wanted = settings.group_size or (128 if model.hidden_size >= _WIDE_MODEL else 64)

    carried = files.tensors_besides(_names_in(model))
    size = _output_bytes(model, wanted) + sum(tensor.size for tensor in carried)
    with destination.draft(size) as draft:
        writer = ModelWriter(folder, draft, half)
        if text is None:
            sequences = sample_text(source, model, settings)
        else:
            sequences = cut_text(text, source, model, settings)
        group_size_for = partial(_group_size, wanted)
        calibrator = Calibrator(model, sequences, group_size_for, half, settings.threads)
        _write_tensors(model, calibrator, writer, half, settings.progress)
        for tensor in carried:
            writer.add_tensor(tensor.name, tensor.read())
        writer.finish()


def _names_in(model: _native.SourceModel) -> set[str]:
    linears = [linear for each in model.sublayers for linear in (each.first, each.last)]
    matrices = [matrix for linear in linears for matrix in linear.matrices + linear.kept]
    return {tensor.name for tensor in matrices + model.other_tensors()}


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
            for name, values in sublayer.floats.items():
                writer.add_floats(name, values)
                unchanged.pop(name, None)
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
