"""Stands in for the vllm package, as far as the benchmark uses it, and logs what it is asked."""

import json
import multiprocessing
import os
import signal
from pathlib import Path
from types import SimpleNamespace

SamplingParams = SimpleNamespace


def _log(**entry):
    with Path("vllm.jsonl").open("a") as file:
        print(json.dumps(entry), file=file)


class LLM:
    def __init__(self, **options):
        config = json.loads((Path(options["model"]) / "config.json").read_text())
        is_quiet = os.environ["VLLM_NO_USAGE_STATS"] == os.environ["DO_NOT_TRACK"] == "1"
        _log(options=options, config=config, is_quiet=is_quiet)
        self._options = options
        core = multiprocessing.get_context("fork").Process(target=signal.pause)
        core.start()  # no daemon, as in vLLM
        self.llm_engine = SimpleNamespace(engine_core=SimpleNamespace(shutdown=core.terminate))

    def generate(self, requests, params, use_tqdm):
        prompts = [request["prompt_token_ids"] for request in requests]
        assert len(prompts) <= self._options["max_num_seqs"]
        assert len(prompts[0]) + params.max_tokens <= self._options["max_model_len"]
        if len(prompts) == self._options.get("fails_at_batch"):
            raise RuntimeError("out of memory")
        _log(prompts=prompts, count=params.max_tokens)
        reply = SimpleNamespace(token_ids=(7,) * params.max_tokens)
        return [SimpleNamespace(outputs=[reply]) for _ in prompts]
