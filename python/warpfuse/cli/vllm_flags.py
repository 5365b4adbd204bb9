"""Tells someone who types a flag of vLLM's what to type here."""

from collections.abc import Sequence
from itertools import takewhile

_RENAMED = {
    "--max-model-len": "--max-context",
    "--max-num-seqs": "--max-batch",
    "--served-model-name": "--model-name",
    "--quantization": "--precision",
    "-q": "--precision",
    "--gpu-memory-utilization": "--kv-cache-tokens",
    "--kv-cache-memory-bytes": "--kv-cache-tokens",
    "--enable-prefix-caching": "--prefix-cache",
    "--no-enable-prefix-caching": "--no-prefix-cache",
    "--speculative-config": "--draft-model",
    "--speculative-model": "--draft-model",
    "--num-speculative-tokens": "--speculate",
    "--allowed-origins": "--allow-origin",
    "--lora-modules": "--adapter",
    "--enable-lora": "--adapter",
    "--system-prompt": "--system",
}
_NEEDLESS = {
    "--enable-auto-tool-choice": "tools are always on",
    "--tool-call-parser": "the model's template says how it calls tools",
    "--reasoning-parser": "the model's template says how it reasons",
    "--trust-remote-code": "no code from a checkpoint is ever run",
    "--enforce-eager": "nothing is compiled or captured at start-up",
    "--enable-chunked-prefill": "prompts are always read in chunks",
    "--max-num-batched-tokens": "the engine sizes its chunks itself",
}
_ONE_GPU = "a model runs on one GPU, so use --precision to fit it, or Ray for replicas"
_ADVICE = {
    **{flag: f"use {ours}" for flag, ours in _RENAMED.items()},
    **{flag: f"leave it out, since {reason}" for flag, reason in _NEEDLESS.items()},
    **dict.fromkeys(["--tensor-parallel-size", "--pipeline-parallel-size", "-tp", "-pp"], _ONE_GPU),
    **dict.fromkeys(["--input-file", "--output-file", "-i", "-o"], "give MODEL IN OUT to batch"),
    "--model": "give the model as the first argument",
    "--quick": "give the question after the model",
}


def refuse_vllm_flags(words: Sequence[str]) -> None:
    """Each option of `words` is joined to its value, which is thus never taken for a flag."""
    for word in takewhile(lambda word: word != "--", words):
        flag = word.partition("=")[0]
        if advice := _ADVICE.get(flag.replace("_", "-")):
            raise ValueError(f"{flag} is a flag of vLLM's; {advice}")
