"""transformers' models, run in three ways. They import PyTorch only when they are made."""

import gc
import inspect
import time
from collections.abc import Callable
from functools import partial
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

    _HAS_FIXED_SHAPES = False  # cuDNN's attention makes a slow plan for each new length

    def __init__(self, model: Path, device: str, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        torch.backends.cuda.enable_cudnn_sdp(self._HAS_FIXED_SHAPES)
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
        replies = self._continue(ids, count, clock)[:, -count:].tolist()
        clock.end()
        return Run(replies, clock.times[1], clock.times[-1])

    def _continue(self, ids: Any, count: int, clock: _Clock, **options: Any) -> Any:
        return self._network.generate(ids, max_new_tokens=count, streamer=clock, **options)


class _FixedShapes(Eager):
    """Compiles for each batch, and keeps the memory of the latest only.

    Attention reads all places of the cache, however few are filled. A start leaves out compiling.
    """

    _HAS_FIXED_SHAPES = True

    def __init__(self, model: Path, device: str, threads: int) -> None:
        super().__init__(model, device, threads)
        self._torch._dynamo.config.automatic_dynamic_shapes = False
        self._torch._dynamo.config.fail_on_recompile_limit_hit = True
        if window := getattr(self._network.config, "sliding_window", None):
            if window < CONTEXT:
                raise ValueError(f"a sliding window of {window} tokens is not compiled")
            self._network.config.sliding_window = None
        self._batch = 0

    def generate(self, prompts: Prompts, count: int) -> Run:
        if len(prompts) != self._batch:
            self._batch = len(prompts)
            self._start_batch()
            gc.collect()
            self._torch.cuda.empty_cache()
        return super().generate(prompts, count)

    def _start_batch(self) -> None:
        raise NotImplementedError


class Compiled(_FixedShapes):
    """Given a static cache, `generate` compiles the steps after the first on a GPU."""

    def _start_batch(self) -> None:
        from transformers import StaticCache

        self._cache = StaticCache(self._network.config, CONTEXT)

    def _continue(self, ids: Any, count: int, clock: _Clock, **options: Any) -> Any:
        self._cache.reset()
        renamed = "cache" in inspect.signature(self._network.forward).parameters
        keyword = "cache" if renamed else "past_key_values"
        return super()._continue(ids, count, clock, **{keyword: self._cache})


class Graph(_FixedShapes):
    """The prompt is one CUDA graph, and a compiled step with its choice of token is another.

    It has an attention of its own, since that of transformers copies grouped heads under a mask.
    """

    def __init__(self, model: Path, device: str, threads: int) -> None:
        from transformers import AttentionInterface

        super().__init__(model, device, threads)
        AttentionInterface.register("static_cache", _attend)
        self._network.config._attn_implementation = "static_cache"
        self._places = self._torch.arange(CONTEXT, device=device)
        self._position = self._places.new_zeros(1)  # of the latest token

    def _start_batch(self) -> None:
        self._tokens = self._places.new_zeros(self._batch, CONTEXT)
        self._cache: dict[int, list[Any]] = {}  # keys and values, by layer
        self._graphs: dict[int | str, Callable[[], None]] = {}  # "step", and prompts by length

    def _continue(self, ids: Any, count: int, clock: _Clock, **options: Any) -> Any:
        length = ids.shape[1]
        clock.put()
        self._tokens[:, :length] = ids
        if length not in self._graphs:
            self._graphs[length] = self._capture(partial(self._read_prompt, length))
        if count > 1 and "step" not in self._graphs:
            self._graphs["step"] = self._capture(self._torch.compile(self._step))
        self._graphs[length]()
        clock.put(self._tokens[:, length].cpu())
        for _ in range(count - 1):
            self._graphs["step"]()
        return self._tokens[:, : length + count]

    def _read_prompt(self, length: int) -> None:
        self._position.fill_(length - 1)
        self._choose(self._tokens[:, :length], self._places[:length], None)

    def _step(self) -> None:
        visible = (self._places <= self._position)[None, None, None]
        self._choose(self._tokens.index_select(1, self._position), self._position, visible)

    def _choose(self, ids: Any, positions: Any, visible: Any) -> None:
        logits = self._network(
            ids,
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=1,
            static=(self._cache, positions, visible),
        ).logits
        self._tokens.index_copy_(1, self._position.add_(1), logits.argmax(-1))

    def _capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Also does the work once. It may touch only tensors that outlive the graph."""
        work()
        with self._torch.cuda.graph(graph := self._torch.cuda.CUDAGraph()):
            work()
        replay: Callable[[], None] = graph.replay
        return replay


def _attend(
    layer: Any, query: Any, key: Any, value: Any, _mask: None, *, static: Any, **options: Any
) -> tuple[Any, None]:
    """Heads are [batch, head, token, element]. A prompt comes whole, and has no `visible`."""
    from torch.nn.functional import scaled_dot_product_attention

    attend = partial(scaled_dot_product_attention, scale=options.get("scaling"))
    cache, positions, visible = static
    batch, kv_heads, _, size = key.shape
    if layer.layer_idx not in cache:
        cache[layer.layer_idx] = [key.new_zeros(batch, kv_heads, CONTEXT, size) for _ in "kv"]
    keys, values = cache[layer.layer_idx]
    keys.index_copy_(2, positions, key)
    values.index_copy_(2, positions, value)
    if visible is None:
        return attend(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2), None
    groups = attend(query.reshape(batch, kv_heads, -1, size), keys, values, visible)
    return groups.reshape(batch, 1, -1, size), None
