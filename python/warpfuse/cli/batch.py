"""`warpfuse batch`."""

import argparse
from pathlib import Path
from typing import Any

from warpfuse._adapters import resolve_paths
from warpfuse._fingerprint import fingerprint
from warpfuse._text_files import STANDARD_INPUT
from warpfuse.cli.console import note
from warpfuse.cli.flags import add_chat_flags, load_engine
from warpfuse.cli.serve import needing_the_extra
from warpfuse.errors import Error
from warpfuse.progress import progress_bar
from warpfuse.server import ServerSettings

SUMMARY = "Answer a file of requests in OpenAI's batch format"

# With any of these or the model's files changed, earlier replies are another model's.
_MODEL_FLAGS = (
    "model",
    "chat_template",
    "precision",
    "group_size",
    "dtype",
    "prefill",
    "kv_cache_dtype",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_chat_flags(parser)
    add = parser.add_argument
    add("source", metavar="IN", type=Path, help="a request on each line, or - for standard input")
    add("out", metavar="OUT", type=Path, help="the results; a run goes on from those it finds")


def run(source: Path, out: Path, **flags: Any) -> None:
    import asyncio  # late, since it would slow every other command

    with needing_the_extra("batch"):
        from warpfuse.server.batch import run_batch
        from warpfuse.server.batch.requests import read_requests
        from warpfuse.server.batch.results import Results

    if out == STANDARD_INPUT or (out.exists() and not out.is_file()):
        raise ValueError(f"OUT must be a file, from which a run can resume, and {out} is not")
    settings = ServerSettings(model_name=flags["model"])
    requests = read_requests(source)
    try:
        with out.open("a+b") as file:
            paths = resolve_paths(
                flags["model"],
                flags.get("adapter"),
                revision=flags.get("revision"),
                local_files_only=flags.get("local_files_only", False),
            )
            model = [*(str(flags.get(name)) for name in _MODEL_FLAGS), *fingerprint(paths)]
            results = Results(file, [request.asked_of(model) for request in requests])
            if earlier := len(results):
                note(f"resuming: {out} has {earlier} of the {len(requests)} results")
            if missing := results.missing():
                with (
                    load_engine(flags | {"model": paths.base, "adapter": paths.adapter}) as engine,
                    progress_bar("batch", len(missing), "request", wanted=True) as report,
                ):
                    asyncio.run(run_batch(missing, results, engine, settings, report))
            results.finish()
    except KeyboardInterrupt:
        note(f"interrupted; {out} has the results so far, and the same command resumes")
        raise
    except OSError as error:
        raise Error(
            f"cannot write {out}: {error.strerror}; correct that, and the same command resumes"
        ) from None

    note(f"{out} has {len(requests)} results, and {len(results.errors)} of them are errors")
    if results.errors:
        number, message = min(results.errors.items())
        note(f"the first is on line {number}: {message}")
