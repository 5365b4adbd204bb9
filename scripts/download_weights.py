#!/usr/bin/env python3
"""Downloads a model into weights/NAME/, and prints that path."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

SHORT_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
}


def warpfuse_command() -> list[str]:
    """The installed package, or else this checkout, which run.sh sets up."""
    package = importlib.util.find_spec("warpfuse")
    if package is not None and package.origin is not None:
        return [sys.executable, "-m", "warpfuse"]
    return [str(Path(__file__).with_name("run.sh"))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="gpt2", help=f"a Hugging Face id, or one of {', '.join(SHORT_NAMES)}"
    )
    parser.add_argument("--revision", default="main", help="a branch, tag or commit")
    options = parser.parse_args()

    model = SHORT_NAMES.get(options.model, options.model)
    folder = f"weights/{Path(model).name}/"
    arguments = ["download", f"--to={folder}", f"--revision={options.revision}", "--", model]
    status = subprocess.call([*warpfuse_command(), *arguments], stdout=subprocess.DEVNULL)
    if status == 0:
        print(folder)
    return status


if __name__ == "__main__":
    sys.exit(main())
