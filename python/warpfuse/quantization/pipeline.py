"""From a source model to the finished folder."""

import math
from collections.abc import Iterator
from pathlib import Path

from warpfuse import _native
from warpfuse.progress import progress_bar
from warpfuse.quantization.calibrator import Calibrator
from warpfuse.quantization.destination import Destination
from warpfuse.quantization.model_writer import ModelWriter
from warpfuse.quantization.settings import Settings
from warpfuse.quantization.solver import Solver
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

    carried = files.tensors_besides(
        {each.name for each in (*_layer_tensors(model), *model.other_tensors())}
    )
    size = _output_bytes(model, wanted) + sum(tensor.size for tensor in carried)
    with destination.draft(size) as draft:
        writer = ModelWriter(folder, draft, half)
        if text is None:
            sequences = sample_text(source, model, settings)
        else:
            sequences = cut_text(text, source, model, settings)
        calibrator = Calibrator(model, sequences, Solver(wanted, half, settings.threads))
        _write_tensors(model, calibrator, writer, half, settings.progress)
        for tensor in carried:
            writer.add_tensor(tensor.name, tensor.read())
        writer.finish()


def _layer_tensors(model: _native.SourceModel) -> Iterator[_native.NamedTensor]:
    for sublayer in model.sublayers:
        if isinstance(sublayer, _native.MixtureSpec):
            for expert in filter(None, [*sublayer.experts, sublayer.shared]):
                yield from expert.matrices + expert.biases
        else:
            for linear in (sublayer.first, sublayer.last):
                yield from linear.matrices + linear.kept


def _write_tensors(
    model: _native.SourceModel,
    calibrator: Calibrator,
    writer: ModelWriter,
    half: HalfType,
    progress: bool,
) -> None:
    unchanged = {tensor.name: tensor for tensor in model.other_tensors()}
    sublayers = model.sublayers
    with progress_bar("quantising", len(sublayers), "block", wanted=progress) as show:
        for index, spec in enumerate(sublayers):
            if isinstance(spec, _native.MixtureSpec):
                for expert in calibrator.quantize_mixture(spec):
                    writer.add_expert(expert)
            else:
                sublayer = calibrator.quantize(index)
                for name, matrix in sublayer.matrices.items():
                    writer.add_matrix(name, matrix)
                for name, values in sublayer.floats.items():
                    writer.add_floats(name, values)
                    unchanged.pop(name, None)
            show(index + 1)
    for name, tensor in unchanged.items():
        writer.add_floats(name, read_narrowed(tensor, half))


def _output_bytes(model: _native.SourceModel, group_size: int) -> int:
    weights = sum(math.prod(tensor.shape) for tensor in _layer_tensors(model))
    layer_bits = weights * (4 + (16 + 4) / group_size)
    other_bits = sum(math.prod(tensor.shape) for tensor in model.other_tensors()) * 16
    return math.ceil((layer_bits + other_bits) / 8)
