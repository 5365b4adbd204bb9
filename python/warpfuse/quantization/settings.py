"""The choices of one run."""

from dataclasses import dataclass
from pathlib import Path

from warpfuse import _native
from warpfuse._arguments import set_options
from warpfuse._text_files import name_of, read_input

DEFAULT_TOKENS = 32768
FEWEST_TOKENS = 1024
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True, kw_only=True)
class Settings:
    precision: str
    calibration: Path | None
    tokens: int
    group_size: int | None
    seed: int
    device: str
    threads: int
    progress: bool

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
        set_options(options, {"device": self.device, "threads": self.threads})
        _native.check_options(options)

    @property
    def calibration_name(self) -> str:
        return name_of(self.calibration)

    def read_calibration(self) -> str | None:
        return None if self.calibration is None else read_input(self.calibration)
