"""Calibrated 4-bit weights, written as a compressed-tensors folder."""

import os
from pathlib import Path

from warpfuse import _native, hub
from warpfuse._arguments import UINT64, as_bool, as_int, as_path, as_text
from warpfuse.errors import ModelError
from warpfuse.quantization.destination import Destination
from warpfuse.quantization.settings import DEFAULT_TOKENS, Settings


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    precision: str = "int4",
    calibration: str | os.PathLike[str] | None = None,
    calibration_tokens: int = DEFAULT_TOKENS,
    group_size: int | None = None,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    revision: str | None = None,
    local_files_only: bool = False,
) -> Path:
    """Quantises a model's layers with GPTQ into the folder `out`, and returns that folder.

    Args:
        model: A Hugging Face id or URL, a folder, or a .safetensors file with its config beside it.
        out: A new or empty folder. It appears only once the model in it is complete.
        precision: "int4".
        calibration: A text file. Without one, the model samples its own text.
        calibration_tokens: How many tokens to sample, or the most to take from the file.
        group_size: Weights that share a scale: 32, 64 or 128. Unset, it follows the model's width.
        seed: Decides the sampled text, or the parts of the file that are used.
        device: Where the text is sampled. All other work is on the CPU.
        threads: By default, the cores that this process may use. NumPy's BLAS has its own setting.
        overwrite: Replace the model that `out` holds.
        progress: Draw a progress bar, if standard error is a terminal.
        revision: A branch, tag or commit of a Hugging Face id.
        local_files_only: Take a Hugging Face id from the cache, without asking the hub.
    """
    settings = Settings(
        precision=as_text("precision", precision),
        calibration=None if calibration is None else as_path("calibration", calibration),
        tokens=as_int("calibration_tokens", calibration_tokens),
        group_size=None if group_size is None else as_int("group_size", group_size),
        seed=as_int("seed", seed, UINT64),
        device=as_text("device", device),
        threads=_native.usable_cores() if threads is None else as_int("threads", threads),
        progress=as_bool("progress", progress),
    )
    destination = Destination(as_path("out", out), overwrite=as_bool("overwrite", overwrite))

    # Late, since NumPy takes several times as long to import as warpfuse.
    from warpfuse.quantization.pipeline import write_quantized

    text = settings.read_calibration()  # before a download that would be in vain
    source = hub.resolve(model, revision=revision, local_files_only=local_files_only)
    if _native.is_adapter(source):
        raise ModelError(
            f"{source} is an adapter, which quantize does not merge; load it with precision "
            '"int4", or merge it with PEFT\'s merge_and_unload in float32 and quantize the result'
        )
    write_quantized(source, text, destination, settings)
    return destination.path
