"""transformers' models, run in three ways. They import PyTorch only when they are made."""

import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarking.runners import CONTEXT, Prompts, Run


class _Clock:
    """A streamer for `generate`. It is handed the prompts, and then each step's tokens."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.times: list[float] = []

    def put(self, _tokens: object = None) -> None:
        self.times.append(time.perf_counter() - self._start)

    end = put


class Eager:
    """In FP32 on the CPU. On a GPU in the 16-bit type that warpfuse would choose."""

    def __init__(self, model: Path, device: str, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        stored = transformers.AutoConfig.from_pretrained(model).dtype
        half = torch.bfloat16 if stored == torch.bfloat16 else torch.float16
        dtype = torch.float32 if device == "cpu" else half
        network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        network.generation_config = transformers.GenerationConfig()  # greedy, and without an end
        self._torch, self._network, self._device = torch, network.to(device), device

    def generate(self, prompts: Prompts, count: int) -> Run:
        clock = _Clock()
        ids = self._torch.tensor(prompts, device=self._device)
        tokens = self._continue(ids, count, clock)[0, -count:].tolist()
        clock.end()
        return Run(tokens, clock.times[1], clock.times[-1])

    def _continue(self, ids: Any, count: int, clock: _Clock, **options: Any) -> Any:
        return self._network.generate(ids, max_new_tokens=count, streamer=clock, **options)


class Compiled(Eager):
    """Given a static cache, `generate` compiles the steps after the first on a GPU."""

    def __init__(self, model: Path, device: str, threads: int) -> None:
        super().__init__(model, device, threads)
        self._torch._dynamo.config.automatic_dynamic_shapes = False
        self._caches: dict[int, Any] = {}  # by batch
        renamed = "cache" in inspect.signature(self._network.forward).parameters
        self._keyword = "cache" if renamed else "past_key_values"

    def _empty_cache(self, batch: int) -> dict[str, Any]:
        """As a keyword argument."""
        from transformers import StaticCache

        if batch not in self._caches:
            self._caches[batch] = StaticCache(self._network.config, CONTEXT)
        self._caches[batch].reset()
        return {self._keyword: self._caches[batch]}

    def _continue(self, ids: Any, count: int, clock: _Clock, **options: Any) -> Any:
        return super()._continue(ids, count, clock, **self._empty_cache(len(ids)))


class Graph(Compiled):
    """Each step, with its choice of token, is compiled and then replayed as one CUDA graph."""

    def __init__(self, model: Path, device: str, threads: int) -> None:
        super().__init__(model, device, threads)
        self._places = self._torch.arange(CONTEXT, device=device)  # which the graphs read
        self._graphs: dict[int, tuple[Any, Any, Callable[[], None]]] = {}  # by batch

    def _continue(self, ids: Any, count: int, clock: _Clock, **options: Any) -> Any:
        batch, length = ids.shape
        clock.put()
        cache = self._empty_cache(batch)
        first = self._network(ids, logits_to_keep=1, **cache).logits.argmax(-1)
        clock.put(first.cpu())
        if count == 1:
            return first
        if batch not in self._graphs:
            self._graphs[batch] = self._capture(batch, cache)
            return self._continue(ids, count, clock)
        tokens, position, replay = self._graphs[batch]
        tokens[:, length : length + 1] = first
        position.fill_(length)
        for _ in range(count - 1):
            replay()
        return tokens[:, : length + count]

    def _capture(self, batch: int, cache: Any) -> tuple[Any, Any, Callable[[], None]]:
        torch, places = self._torch, self._places
        tokens, position = places.new_zeros(batch, CONTEXT), places.new_zeros(1)

        def step() -> None:
            logits = self._network(
                tokens.index_select(1, position),
                position_ids=position[None],
                attention_mask=(places <= position).expand(batch, 1, 1, -1),
                **cache,
            ).logits
            tokens.index_copy_(1, position.add_(1), logits.argmax(-1))

        compiled = torch.compile(step)
        compiled()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            compiled()
        return tokens, position, graph.replay
