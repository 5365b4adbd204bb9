"""`warpfuse download`."""

import argparse
from typing import Any

from warpfuse import hub
from warpfuse.cli.console import write

SUMMARY = "Fetch the files of a model that warpfuse reads, and print their folder"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an id such as openai-community/gpt2, or its URL")
    add("--to", metavar="DIR", help="a folder to fill, in place of the cache")


def run(**flags: Any) -> None:
    write(f"{hub.download(**flags)}\n")
