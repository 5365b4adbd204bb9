"""The commands of warpfuse-cli, with what they need of Python: the hub, and constraints."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from warpfuse import _native
from warpfuse._adapters import resolve_paths
from warpfuse.cli.console import note, write
from warpfuse.cli.flags import sampling_params
from warpfuse.errors import Error, ModelError
from warpfuse.results import EngineInfo
from warpfuse.sampling import SamplingParams, native_params

if TYPE_CHECKING:
    from warpfuse.constraints import Constraints


def run(command: _native.Command, words: Sequence[str]) -> None:
    arguments = command.parse([os.fsencode(word) for word in words])
    if arguments.help:
        write(command.help())
        return
    options = arguments.python
    constraint = sampling_params(regex=options["regex"], json_schema=options["json_schema"])
    arguments.resolve_models(partial(_resolve, options, words[0] == "generate"))
    with _ended_by_ctrl_c():
        try:
            command.run(arguments, partial(_constrain, constraint))
        except RuntimeError as error:  # any other exception of C++, such as a thread that failed
            raise Error(error) from None


def _resolve(
    options: _native.PythonOptions,
    generates: bool,
    model: bytes,
    adapter: bytes | None,
    is_operand: bool,
) -> tuple[bytes, bytes | None]:
    """--against-model and --draft-model take a hub id too, but --revision is MODEL's alone."""
    paths = resolve_paths(
        os.fsdecode(model),
        None if adapter is None else os.fsdecode(adapter),
        revision=options["revision"] if is_operand else None,
        local_files_only=options["local_files_only"],
    )
    if generates and is_operand and paths.template_files().sources:
        note(
            "warpfuse: generate continues the text as it is, without this model's chat template; "
            'for an answer, use `warpfuse chat MODEL "question"`'
        )
    return bytes(paths.base), bytes(paths.adapter) if paths.adapter else None


def _constrain(
    constraint: SamplingParams, tokenizer: _native.Tokenizer | None, info: dict[str, Any]
) -> _native.SamplingParams:
    def constraints() -> Constraints:
        from warpfuse.constraints import Constraints

        if tokenizer is None:
            raise ModelError("--regex and --json-schema need a model with a tokenizer.json")
        return Constraints(tokenizer, EngineInfo(**info))

    return native_params(constraint, constraints)


@contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """Python's own handler would wait for the command to return."""
    handler = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL if callable(handler) else handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
