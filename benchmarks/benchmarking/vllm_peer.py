"""Greedy generation in vLLM, on a checkpoint or on dummy weights of its own making."""

import json
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarking.runners import Prompts, Run
from benchmarking.workloads import Agents

Config = dict[str, Any]

# It sends no usage statistics, stays on this machine, and leaves the standard output to the table.
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
}

_ARCHITECTURES = {
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_oss": "GptOssForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForConditionalGeneration",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def _compressed(layout: str, weights: Config, activations: Config | None = None) -> Config:
    """As in published checkpoints, the head, the routers and the small gates stay in 16 bits."""
    kept = ["mlp.gate", "router.*", "shared_expert_gate", "in_proj_(a|b|ba)", "visual.*"]
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *(f"re:.*{name}$" for name in kept)],
    }


_INTEGERS = {"type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_FP8 = {"type": "float", "symmetric": True, "num_bits": 8}
QUANTIZATIONS = {
    "int4": _compressed("pack-quantized", _INTEGERS | {"num_bits": 4}),
    "int8": _compressed("pack-quantized", _INTEGERS | {"num_bits": 8}),
    "fp8": _compressed(
        "float-quantized",
        _FP8 | {"strategy": "channel"},
        _FP8 | {"strategy": "token", "dynamic": True},
    ),
}
_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def config_of_shape(settings: Config) -> Config:
    """Completes a shape of `warpfuse bench` to what vLLM needs of a config.json."""
    family = settings["model_type"]
    if family not in _ARCHITECTURES:
        raise ValueError(f"vLLM has no text model for {family}; leave it out with --peers")
    config = settings | {"dtype": "bfloat16"}
    if family == "gpt_oss":
        config["quantization_config"] = _MXFP4
    if family.startswith("qwen3_5"):  # which vLLM knows only inside its multimodal wrapper
        rope = {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_interleaved": True}
        config["mamba_ssm_dtype"] = "float32"  # as published, or vLLM's states would be in BF16
        text = config | {"rope_parameters": settings["rope_parameters"] | rope}
        wrapper = {"model_type": family.removesuffix("_text"), "text_config": text}
        tied = {"tie_word_embeddings": settings.get("tie_word_embeddings", False)}
        config = wrapper | tied | {"dtype": "bfloat16"}
    return config | {"architectures": [_ARCHITECTURES[family]]}


def dummy_model(config: Config, precision: str, folder: Path) -> Config:
    """Writes the config, and gives vLLM's options for it.

    The folder's name is in the key of vLLM's compile cache, so the same one starts sooner again.
    """
    if precision in QUANTIZATIONS:
        config = {"quantization_config": QUANTIZATIONS[precision]} | config
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return stored_model(folder, precision) | {"load_format": "dummy"}


def stored_model(folder: Path, precision: str) -> Config:
    return {"model": str(folder.absolute()), "dtype": _DTYPES.get(precision, "auto")}


def has_prefix_cache(settings: Config) -> bool:
    """By default, which a model with recurrent layers has not."""
    return not settings["model_type"].startswith("qwen3_5")


def limits(batches: Sequence[int], context: int, agents: Agents | None) -> Config:
    """Agents always get a prefix cache."""
    batch = max([*batches, agents.conversations if agents else 1])
    reuse = {"enable_prefix_caching": True} if agents else {}
    return {"max_num_seqs": batch, "max_model_len": context, **reuse}


class Vllm:
    """With its default kernels, compilation and CUDA graphs."""

    def __init__(self, options: Config) -> None:
        os.environ.update(_ENVIRONMENT)
        import vllm

        self._sampling = vllm.SamplingParams
        self._engine = vllm.LLM(skip_tokenizer_init=True, language_model_only=True, **options)

    def generate(self, prompts: Prompts, count: int) -> Run:
        greedy = self._sampling(max_tokens=count, temperature=0, ignore_eos=True, detokenize=False)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        start = time.perf_counter()
        results = self._engine.generate(requests, greedy, use_tqdm=False)
        seconds = time.perf_counter() - start
        return Run([list(each.outputs[0].token_ids) for each in results], math.nan, seconds)

    def close(self) -> None:
        """Ends its core's process, for which a worker would otherwise wait forever."""
        self._engine.llm_engine.engine_core.shutdown()
