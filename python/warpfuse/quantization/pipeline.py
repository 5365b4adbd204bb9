"""From a source model to the finished folder."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path

from warpfuse import _native
from warpfuse._model_files import read_object
from warpfuse.errors import ModelError
from warpfuse.progress import Progress
from warpfuse.quantization.calibrator import Calibrator
from warpfuse.quantization.destination import Destination
from warpfuse.quantization.model_writer import ModelWriter
from warpfuse.quantization.settings import GROUP_SIZES, Settings
from warpfuse.quantization.tensors import BF16, FP16, HalfType, read_narrowed
from warpfuse.quantization.text import cut_text, sample_text

_WIDE_MODEL = 4096  # from this hidden size on, the default group is larger


def write_quantized(
    source: Path, text: str | None, destination: Destination, settings: Settings, progress: Progress
) -> None:
    model = _native.SourceModel(source)
    folder = _native.model_folder(source)
    destination.protect([folder, *_source_files(folder), *filter(None, [settings.calibration])])
    half = BF16 if model.dtype == "bf16" else FP16
    wanted = settings.group_size or (128 if model.hidden_size >= _WIDE_MODEL else 64)

    with destination.draft(_output_bytes(model, wanted)) as draft:
        writer = ModelWriter(folder, draft, half)
        if text is None:
            sequences = sample_text(source, model, settings, progress)
        else:
            sequences = cut_text(text, source, model, settings)
        progress.start("quantising")
        group_size_for = partial(_group_size, wanted)
        calibrator = Calibrator(model, sequences, group_size_for, half, settings.threads)
        _write_tensors(model, calibrator, writer, half, progress)
        writer.finish()


def _source_files(folder: Path) -> set[Path]:
    """Those in the folder itself, and the shards, which its index may place further down."""
    files = {path for path in folder.iterdir() if path.is_file()}
    # An index that is absent or damaged is not one that the model was opened with.
    with suppress(ModelError, LookupError, TypeError, AttributeError):
        index = read_object(folder / "model.safetensors.index.json")
        files |= {folder / shard for shard in index["weight_map"].values()}
    return files


def _write_tensors(
    model: _native.SourceModel,
    calibrator: Calibrator,
    writer: ModelWriter,
    half: HalfType,
    progress: Progress,
) -> None:
    unchanged = {tensor.name: tensor for tensor in model.other_tensors()}
    sizes = [_weights_in(sublayer) for sublayer in model.sublayers]
    for index in range(len(sizes)):
        sublayer = calibrator.quantize(index)
        for name, matrix in sublayer.matrices.items():
            writer.add_matrix(name, matrix)
        for name, vector in sublayer.vectors.items():
            writer.add_floats(name, half.narrow(vector))
            del unchanged[name]
        progress.show(sum(sizes[: index + 1]) / sum(sizes))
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
