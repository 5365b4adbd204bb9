"""The README's figures: each engine on random weights at the shapes of `warpfuse bench`."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarking import copies, runners, vllm_peer
from benchmarking.worker import Worker, new_process
from benchmarking.workloads import Agents, Stopwatch

ROWS = """
    gpt2 gpt2:int8 gpt2:int4 llama-3.2-1b llama-3.2-1b:int8 llama-3.2-1b:int4
    llama-3.1-8b llama-3.1-8b:int8 llama-3.1-8b:fp8:fp8 llama-3.1-8b:int4
    qwen3.5-9b:int4 qwen3.5-27b:int4 gemma-3-27b:int4 gemma-4-31b:int4
    qwen3-30b-a3b:int4 qwen3.5-35b-a3b:int4 gpt-oss-20b
"""

# llama.cpp, and agents in warpfuse, need a checkpoint. These can be converted, in under 20 GB.
SAVED_SHAPES = """
    gpt2 smollm2-135m llama-3.2-1b llama-3.1-8b qwen3.5-0.8b qwen3.5-9b granite-3.1-1b-a400m
"""
LARGEST_BATCH = {"gemma-4-31b": 64}  # whose cache for 128 requests would not fit in 80 GB
LONG_PROMPT_TOKENS = 2048

# The names of the figures that are no batch's step.
FIRST_TOKEN = "first_token_ms"
AGENTS = "agents_seconds"

Figures = Iterator[tuple[str, float]]


def step_of(batch: int) -> str:
    return f"step_ms_at_{batch}"


class Row(NamedTuple):
    shape: str
    precision: str = "auto"
    prefill: str = "auto"

    def __str__(self) -> str:
        return ":".join(self).removesuffix(":auto").removesuffix(":auto")


class Work(NamedTuple):
    batches: list[int]
    has_long_prompt: bool
    agents: Agents | None

    def lacking(self, figures: dict[str, float]) -> "Work | None":
        rest = Work(
            [batch for batch in self.batches if step_of(batch) not in figures],
            self.has_long_prompt and FIRST_TOKEN not in figures,
            None if AGENTS in figures else self.agents,
        )
        return rest if any(rest) else None


@dataclass(frozen=True)
class Settings:
    device: str
    threads: int
    seconds: float
    batches: list[int]
    agents: Agents | None
    vllm_options: dict[str, Any]
    vllm_folder: Path


class Shape:
    """Gives each engine's figures as they come. What it saves lies in `folder`."""

    def __init__(self, name: str, folder: Path, settings: Settings) -> None:
        from warpfuse import _native

        self._name, self._folder, self._settings = name, folder, settings
        self._config = json.loads(_native.shape_config(name))
        self._on_gpu = settings.device == "cuda"
        self._is_saved = name in SAVED_SHAPES.split()
        positions = self._config.get("n_positions") or self._config.get("max_position_embeddings")
        agents, most = settings.agents, positions or sys.maxsize
        self.work = Work(
            [batch for batch in settings.batches if batch <= LARGEST_BATCH.get(name, batch)],
            most > LONG_PROMPT_TOKENS,
            agents if agents and self._is_saved and agents.context <= most else None,
        )
        self._context = max(
            2 * LONG_PROMPT_TOKENS if self.work.has_long_prompt else runners.CONTEXT,
            self.work.agents.context if self.work.agents else 0,
        )

    def engines(self, peers: list[str]) -> dict[str, Callable[[Row, Work], Figures]]:
        engines: dict[str, Callable[[Row, Work], Figures]] = {"warpfuse": self._warpfuse}
        if "vllm" in peers:
            engines["vLLM"] = self._vllm
        if "llama.cpp" in peers and self._is_saved:
            engines["llama.cpp"] = self._llama_cpp
        return engines

    def _warpfuse(self, row: Row, work: Work) -> Figures:
        """Python cannot load a shape, so all that `warpfuse bench` can time is left to it."""
        settings = self._settings
        options = {"precision": row.precision, "prefill": row.prefill}
        options |= {"device": settings.device, "threads": str(settings.threads)}
        if work.batches:
            for result in self._bench(options, batch=",".join(map(str, work.batches)), runs=2):
                yield step_of(result["batch"]), result["step_ms"]
        if work.has_long_prompt:
            [result] = self._bench(options, prompt=LONG_PROMPT_TOKENS, steps=1, runs=10)
            yield FIRST_TOKEN, result["first_token_ms"]
        if work.agents:
            keywords = options | {"threads": settings.threads, "prefix_cache": True}
            make = partial(runners.Warpfuse, self._checkpoint(), keywords)
            yield from self._time(make, Work([], False, work.agents))

    def _bench(self, options: dict[str, str], runs: int, **sizes: int | str) -> Any:
        runs = max(1, round(runs * self._settings.seconds))
        flags = options | sizes | {"shape": self._name, "runs": runs}
        words = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
        command = [sys.executable, "-m", "warpfuse", "bench", "--json", *words]
        return json.loads(subprocess.check_output(command))["results"]

    def _vllm(self, row: Row, work: Work) -> Figures:
        folder = self._settings.vllm_folder / f"{self._name}-{row.precision}"
        model = vllm_peer.dummy_model(
            vllm_peer.config_of_shape(self._config), row.precision, folder
        )
        parts = [work]
        if not vllm_peer.has_prefix_cache(self._config):  # the agents' would slow the rest
            parts = [work._replace(agents=None), Work([], False, work.agents)]
        for part in filter(any, parts):
            limits = vllm_peer.limits(self.work.batches, self._context, part.agents)
            options = model | limits | self._settings.vllm_options
            yield from self._time(partial(vllm_peer.Vllm, options), part)

    def _llama_cpp(self, row: Row, work: Work) -> Figures:
        kind = copies.gguf_type(row.precision)
        with new_process() as converter:
            if self._on_gpu and not converter.submit(copies.has_gpu_code).result():
                raise RuntimeError("llama.cpp has no GPU code; install it again, or see --peers")
            conversion = partial(copies.write_ggufs, self._checkpoint(), self._folder, [kind])
            if refusal := converter.submit(conversion).result():
                raise RuntimeError(refusal)
        file, gpu = self._folder / f"{kind}.gguf", self._on_gpu
        make = partial(runners.LlamaCpp, file, self._settings.threads, gpu, gpu, 1, self._context)
        return self._time(make, work)

    def _checkpoint(self) -> Path:
        if not (model := self._folder / "model").exists():
            copies.save_shape(self._name, self._folder / "partial")
            (self._folder / "partial").rename(model)
        return model

    def _time(self, make: Callable[[], runners.Runner], work: Work) -> Figures:
        with closing(Worker(make)) as worker:
            watch = Stopwatch(worker, self._on_gpu, self._settings.seconds)
            for batch in work.batches:
                yield step_of(batch), watch.decode_test(batch)[1] * 1e3
            if work.has_long_prompt:
                yield FIRST_TOKEN, watch.call_seconds(1, LONG_PROMPT_TOKENS, 1) * 1e3
            if work.agents:
                yield AGENTS, watch.agents_seconds(work.agents)
