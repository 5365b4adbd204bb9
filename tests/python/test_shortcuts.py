"""The prefix cache and speculation: each reports the work that it saved, and changes no result."""

import pytest

from tiny_models import random_tokens
from warpfuse import InferenceEngine
from warpfuse.server.metrics import Metrics

PAGE = 128
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 0.7, "seed": 5}
PASSAGE = "The pilots used to mark the channel with willow branches, which they cut in March."


def output_of(completion):
    return completion.token_ids, completion.logprobs, completion.top_logprobs


@pytest.mark.parametrize(
    ("shared", "own", "cached"),
    [
        (PAGE - 1, 5, 0),
        (PAGE, 5, PAGE),
        (PAGE + 1, 5, PAGE),
        (PAGE, 0, 0),  # the last token is always computed
        (PAGE + 1, 0, PAGE),
        (2 * PAGE, 0, PAGE),
        (2 * PAGE, 1, 2 * PAGE),
    ],
)
def test_whole_pages_of_an_earlier_prompt_are_reused(
    tiny_llama_folder, device, shared, own, cached
):
    earlier = random_tokens(2 * PAGE + 10, 256)
    prompt = earlier[:shared] + [earlier[shared] ^ 1] * own
    completions = []
    for options in ({}, {"prefix_cache": False}):
        with InferenceEngine(tiny_llama_folder, device=device, threads=1, **options) as engine:
            assert engine.complete(earlier, max_tokens=1).cached_tokens == 0
            completions.append(engine.complete(prompt, max_tokens=4, logprobs=2, **SEEDED))
    warm, cold = completions
    assert (warm.cached_tokens, cold.cached_tokens) == (cached, 0)
    assert output_of(warm) == output_of(cold)


def test_generated_tokens_are_not_reused(tiny_llama_folder, device):
    prompt = random_tokens(PAGE + 100, 256)
    with InferenceEngine(tiny_llama_folder, device=device, threads=1) as engine:
        reply = engine.complete(prompt, max_tokens=50).token_ids
        assert engine.complete(prompt + reply, max_tokens=1).cached_tokens == PAGE


def test_a_copied_passage_is_speculated_and_comes_out_the_same(smollm2_folder, device):
    prompt = f"{PASSAGE}\n{PASSAGE}\nThe pilots used"

    def copies(**options):
        with InferenceEngine(smollm2_folder, device=device, max_context=128, **options) as engine:
            return [
                engine.complete(prompt, max_tokens=10, logprobs=2, **sampling)
                for sampling in (GREEDY, SEEDED)
            ]

    for plain, speculated in zip(copies(speculate=0), copies(speculate=4), strict=True):
        assert plain.speculated_tokens == 0 < speculated.speculated_tokens
        assert output_of(speculated) == output_of(plain)


def test_the_servers_metrics_count_drafted_and_accepted_tokens(tiny_llama_folder):
    with InferenceEngine(tiny_llama_folder, device="cpu", speculate=4) as engine:
        reply = engine.complete(
            [1, 2], max_tokens=100, temperature=1, seed=0, logit_bias={1: 30, 2: 30}
        )
        metrics = Metrics(engine)
        metrics.count_end(reply)
        lines = metrics.text(in_flight=0).decode().splitlines()
    assert 0 < reply.speculated_tokens < reply.drafted_tokens
    assert f"warpfuse_drafted_tokens_total {reply.drafted_tokens}.0" in lines
    assert f"warpfuse_speculated_tokens_total {reply.speculated_tokens}.0" in lines
