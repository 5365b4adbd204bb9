"""The choices of one run."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from warpfuse import _native
from warpfuse.errors import Error

DEFAULT_TOKENS = 32768
FEWEST_TOKENS = 1024
GROUP_SIZES = (32, 64, 128)
STANDARD_INPUT = Path("-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    precision: str
    calibration: Path | None
    tokens: int
    group_size: int | None
    seed: int
    device: str
    threads: int

    def __post_init__(self) -> None:
        if self.precision != "int4":
            raise ValueError(
                f'quantize writes only the precision "int4", not "{self.precision}"; int8 and fp8 '
                "need no calibration, so ask for them when you load the model"
            )
        if self.tokens < FEWEST_TOKENS:
            raise ValueError(
                f"calibration_tokens must be {FEWEST_TOKENS} or more, but is {self.tokens}"
            )
        if self.group_size not in (None, *GROUP_SIZES):
            raise ValueError(f"group_size must be 32, 64 or 128, but is {self.group_size}")
        options = _native.EngineOptions()
        options.device, options.threads = self.device, self.threads
        _native.check_options(options)

    @property
    def calibration_name(self) -> str:
        return "standard input" if self.calibration == STANDARD_INPUT else str(self.calibration)

    def read_calibration(self) -> str | None:
        if self.calibration is None:
            return None
        try:
            piped = self.calibration == STANDARD_INPUT
            contents = sys.stdin.buffer.read() if piped else self.calibration.read_bytes()
        except OSError as error:
            raise Error(
                f"cannot read {self.calibration_name}: {error.strerror}; check the path"
            ) from error
        return _native.decode_text(contents, os.fsencode(self.calibration_name))
