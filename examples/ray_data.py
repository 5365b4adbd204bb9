#!/usr/bin/env python3
"""Continues each line of some text files with Ray Data, and writes the results as JSON lines."""

import argparse
from typing import Any

import ray

from warpfuse import InferenceEngine


class Generator:
    """Ray makes one for each worker, so a model is loaded once and then serves many batches."""

    def __init__(self, model: str, options: dict[str, Any], max_tokens: int) -> None:
        self._engine = InferenceEngine(model, **options)
        self._max_tokens = max_tokens

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        prompts = batch["text"].tolist()
        texts = self._engine.generate(prompts, max_tokens=self._max_tokens, progress=False)
        return {"prompt": prompts, "text": texts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, or a folder that every node has")
    parser.add_argument("prompts", help="a file or a folder, with a prompt on each line")
    parser.add_argument("out", help="a folder for the results")
    parser.add_argument("--workers", type=int, default=1, help="each takes a GPU")
    parser.add_argument("--cpu", action="store_true", help="each takes a core instead")
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()

    options = {"device": "cpu", "threads": 1} if arguments.cpu else {"device": "cuda"}
    ray.data.read_text(arguments.prompts, encoding="utf-8-sig").map_batches(
        Generator,
        fn_constructor_args=(arguments.model, options, arguments.max_tokens),
        batch_size=1024,  # several times max_batch, so that the engine's batch stays full
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        **({"num_cpus": 1} if arguments.cpu else {"num_gpus": 1}),
    ).write_json(arguments.out)


if __name__ == "__main__":
    main()
