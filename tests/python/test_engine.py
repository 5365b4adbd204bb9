"""The calls of InferenceEngine, on the real GPT-2."""

import dataclasses
import gc
import math
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warpfuse
from tiny_models import log_softmax
from warpfuse import InferenceEngine, SamplingParams, _native

PROMPT = "Alan Turing theorized that computers would one day become"
PROMPT_IDS = [36235, 39141, 18765, 1143, 326, 9061, 561, 530, 1110, 1716]
CONTINUATION = " the most powerful machines on the planet."  # 8 greedy tokens, as in transformers
END_OF_TEXT = 50256
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(gpt2_folder, device):
    with InferenceEngine(gpt2_folder, device=device, precision="fp32") as loaded:
        yield loaded


def test_generate_and_complete_give_the_greedy_continuation(engine):
    assert engine.generate(prompt=PROMPT, max_tokens=8) == CONTINUATION
    completion = engine.complete(PROMPT, max_tokens=8)
    assert str(completion) == completion.text == CONTINUATION
    assert completion.token_ids == engine.tokenize(CONTINUATION)
    assert completion.finish_reason == "length"
    assert (completion.prompt_tokens, completion.cached_tokens) == (10, 0)
    assert completion.logprobs == completion.top_logprobs == []
    assert 0 < completion.time_to_first_token <= completion.total_time
    assert pickle.loads(pickle.dumps(completion)) == completion


@pytest.mark.parametrize(
    "form",
    [list, tuple, np.array, lambda ids: np.array(ids, np.uint16), lambda ids: list(np.array(ids))],
    ids=["list", "tuple", "int64 array", "uint16 array", "NumPy scalars"],
)
def test_token_ids_are_one_prompt(engine, form):
    assert engine.generate(form(PROMPT_IDS), max_tokens=1) == " the"
    assert engine.detokenize(form(PROMPT_IDS)) == PROMPT


def test_a_list_of_prompts_gives_a_list(engine):
    assert engine.generate([]) == engine.complete([]) == []
    assert engine.generate([PROMPT], max_tokens=1) == [" the"]
    mixed = [PROMPT, PROMPT_IDS, np.array(PROMPT_IDS)]
    assert engine.generate(mixed, max_tokens=2) == [" the most"] * 3
    assert engine.generate(np.array([PROMPT_IDS] * 2), max_tokens=1) == [" the"] * 2


def test_params_go_to_their_prompts_and_keywords_override_them(engine):
    short, long = SamplingParams(max_tokens=1), SamplingParams(max_tokens=3, stop=" powerful")
    assert engine.generate([PROMPT] * 2, params=short) == [" the", " the"]
    assert engine.generate([PROMPT] * 2, params=[short, long]) == [" the", " the most"]
    assert engine.generate(PROMPT, params=long, stop=None) == " the most powerful"


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_each_filter_reaches_the_sampler(engine, narrow):
    hot = {"max_tokens": 3, "temperature": 5.0, "seed": 2**64 - 1}
    assert engine.generate(PROMPT, **hot) != " the most powerful"
    assert engine.generate(PROMPT, **hot, **narrow) == " the most powerful"


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_each_penalty_reaches_the_sampler(engine, penalty):
    assert engine.complete("1 1 1 1 1 1 1 1", max_tokens=2).token_ids == [352, 352]
    assert engine.complete("1 1 1 1 1 1 1 1", max_tokens=2, **{penalty: 100}).token_ids[1] != 352


def test_a_seed_repeats_and_no_seed_draws_afresh(engine):
    seeds = [SamplingParams(seed=seed) for seed in (7, 7, 8, None, None)]
    texts = engine.generate([PROMPT] * 5, params=seeds, max_tokens=4, temperature=10)
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


@pytest.mark.parametrize("wide", [{"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.01}], ids=str)
def test_a_filter_turns_sampling_on(engine, wide):
    options = {"max_tokens": 8, "seed": 1, **wide}
    assert engine.info.default_temperature == 0
    assert engine.generate(PROMPT, **options) == engine.generate(PROMPT, **options, temperature=1)
    assert engine.generate(PROMPT, **options) != CONTINUATION
    assert engine.generate(PROMPT, **options, temperature=0) == CONTINUATION


def test_n_samples_each_prompt_with_successive_seeds(engine):
    def alone(prompt, *seeds):
        return [engine.generate(prompt, max_tokens=4, temperature=1, seed=seed) for seed in seeds]

    assert engine.generate(PROMPT, max_tokens=4, n=3, seed=2**64 - 1) == alone(
        PROMPT, 2**64 - 1, 0, 1
    )
    params = [SamplingParams(n=2, seed=5), SamplingParams(), SamplingParams(n=1)]
    greedy = engine.generate(PROMPT, max_tokens=4)
    texts = engine.generate(["A", PROMPT, PROMPT], params=params, max_tokens=4)
    assert texts == [alone("A", 5, 6), greedy, [greedy]]
    assert len(set(engine.generate(PROMPT, max_tokens=4, n=4, temperature=10))) == 4


def test_cached_pages_are_shared_only_under_equal_salts(engine):
    salts = ["a", "b", None, "a", None]
    replies = [engine.complete([13] * 129, max_tokens=1, cache_salt=salt) for salt in salts]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 0, 128, 128]


def test_the_end_of_text_token_stops_unless_ignored(engine):
    forced = {"max_tokens": 3, "logit_bias": {END_OF_TEXT: 100}}
    stopped = engine.complete(PROMPT, **forced)
    assert (stopped.text, stopped.finish_reason) == ("", "stop")
    assert engine.complete(PROMPT, **forced, ignore_eos=True).token_ids == [END_OF_TEXT] * 3


@pytest.mark.parametrize("path", ["prefill", "decode"])
def test_logits_scores_and_logprobs_agree(engine, path):
    completion = engine.complete(PROMPT, max_tokens=3, logprobs=4)
    ids = PROMPT_IDS + completion.token_ids
    logits, scores = engine.logits(ids, path=path), engine.score(ids, path=path)
    assert (logits.shape, logits.dtype) == ((13, 50257), np.float32)
    assert (scores.shape, scores.dtype) == ((12,), np.float32)
    assert logits.flags.writeable

    expected = log_softmax(logits)
    np.testing.assert_allclose(scores, expected[np.arange(12), ids[1:]], atol=1e-3)
    np.testing.assert_allclose(completion.logprobs, scores[-3:], atol=1e-3)
    for row, best in zip(expected[9:12], completion.top_logprobs, strict=True):
        assert list(best) == np.argsort(-row)[:4].tolist()
        np.testing.assert_allclose(list(best.values()), row[list(best)], atol=1e-3)


def test_one_token_has_no_score(engine):
    assert engine.score([13]).shape == (0,)


def test_special_tokens_are_matched_and_hidden_unless_told_otherwise(engine):
    text = "a<|endoftext|>"
    assert engine.tokenize(text) == [64, END_OF_TEXT]
    assert engine.detokenize(engine.tokenize(text, split_special_tokens=True)) == text
    assert engine.detokenize([64, END_OF_TEXT]) == "a"
    assert engine.detokenize([64, END_OF_TEXT], skip_special_tokens=False) == text


@pytest.mark.parametrize("text", ["", "\ufeffmark first", "nul \0 inside", "naïve 日本語 🙂"])
def test_text_crosses_into_the_engine_unchanged(engine, text):
    assert engine.detokenize(engine.tokenize(text)) == text


def test_info_describes_what_was_loaded(engine, device):
    info = engine.info
    assert info.device.startswith(device)
    assert (info.family, info.precision, info.has_tokenizer) == ("gpt2", "fp32", True)
    assert (info.vocab_size, info.max_context, info.max_batch) == (50257, 1024, 256)
    assert info.weight_bytes >= 124e6 * 4
    assert info.kv_cache_bytes >= info.kv_cache_tokens * 12 * 2 * 768 * 4
    assert "precision='fp32'" in repr(engine)


def test_options_reach_the_engine_and_a_folder_needs_no_tokenizer(gpt2_folder, device, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(gpt2_folder / name)
    sizes = {"max_context": 100, "max_batch": 2, "kv_cache_tokens": 256}
    weights = str(tmp_path / "model.safetensors")
    with InferenceEngine(weights, device=device, precision="fp16", threads=1, **sizes) as engine:
        expected = {**sizes, "precision": "fp16", "has_tokenizer": False}
        assert expected.items() <= dataclasses.asdict(engine.info).items()
        assert engine.complete(PROMPT_IDS, max_tokens=1).token_ids == [262]
        with pytest.raises(warpfuse.ModelError, match=r"tokenizer\.json"):
            engine.generate(PROMPT)


def test_the_largest_batch_with_the_most_logprobs_runs(quick_chat_folder, device):
    with InferenceEngine(quick_chat_folder, device=device, precision="fp32") as engine:
        prompts = [[token] for token in range(engine.info.max_batch + 1)]
        completions = engine.complete(prompts, max_tokens=2, logprobs=20, ignore_eos=True)
    for completion in completions:
        assert [len(best) for best in completion.top_logprobs] == [20, 20]
        assert all(map(math.isfinite, completion.logprobs))


def test_scores_from_a_start_are_the_end_of_all_scores(engine):
    for ending in ([7, 8], [9]):
        prompt = [*range(140), *ending]
        assert list(engine.score(prompt, start=140)) == list(engine.score(prompt)[139:])
    assert engine.complete(prompt, max_tokens=1).cached_tokens == 128
    with pytest.raises(ValueError, match="start must be from 1 to 141"):
        engine.score(prompt, start=0)


def test_the_cache_takes_memory_as_it_is_used(gpt2_folder, device):
    with InferenceEngine(gpt2_folder, device=device) as fresh:
        assert fresh.stats().kv_cache_tokens_allocated == 0
        stream = fresh.stream([1, 2], max_tokens=3, ignore_eos=True)
        assert len(stream.completion.token_ids) == 3
        assert 0 < fresh.stats().kv_cache_tokens_allocated < fresh.info.kv_cache_tokens / 4


def test_many_threads_each_get_their_own_result(engine):
    def run(seed):
        return engine.complete([seed], max_tokens=3, temperature=1, seed=seed, logprobs=0).logprobs

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(8))) == [run(seed) for seed in range(8)]


def test_stream_pieces_join_to_the_text(engine):
    with engine.stream(PROMPT, max_tokens=8, stop=["machines on"]) as stream:
        pieces = list(stream)
    assert len(pieces) > 1
    assert all(pieces)
    assert "".join(pieces) == stream.completion.text == " the most powerful "
    assert stream.completion.finish_reason == "stop"
    assert list(stream) == []


def test_a_character_spread_over_tokens_streams_whole(engine):
    # A face takes two tokens, so the limit cuts the second one in half.
    options = {"prompt": "🙂🙂🙂🙂🙂🙂", "max_tokens": 3}
    assert list(engine.stream(**options)) == ["🙂", "\ufffd"]
    assert engine.generate(**options) == "🙂\ufffd"


def test_events_add_up_to_the_completion(engine):
    stream = engine.stream(PROMPT, max_tokens=4, logprobs=2)
    events = list(stream.events())
    assert "".join(event.text for event in events) == stream.completion.text
    for field in ("token_ids", "logprobs", "top_logprobs"):
        joined = [item for event in events for item in getattr(event, field)]
        assert len(joined) == 4
        assert joined == getattr(stream.completion, field)


def test_cancel_and_leaving_a_with_block_end_the_request(engine):
    cancelled = engine.stream(PROMPT, **ENDLESS)
    first = next(cancelled)
    cancelled.cancel()
    assert first + "".join(cancelled) == cancelled.completion.text
    with engine.stream(PROMPT, **ENDLESS) as left:
        pass
    assert cancelled.completion.finish_reason == left.completion.finish_reason == "cancelled"


def test_dropping_a_stream_cancels_its_request(gpt2_folder, device):
    with InferenceEngine(gpt2_folder, device=device, max_batch=1) as engine:
        for _ in range(1000):  # minutes of work on any device, if it were left to run
            engine.stream(PROMPT_IDS, **ENDLESS)
        last = engine.stream(PROMPT, max_tokens=1)
        deadline = threading.Timer(60, last.cancel)
        deadline.start()
        assert last.completion.finish_reason == "length"
        deadline.cancel()


def test_a_stream_keeps_its_engine_alive(gpt2_folder, device):
    stream = InferenceEngine(gpt2_folder, device=device).stream(PROMPT, max_tokens=3)
    gc.collect()
    assert "".join(stream) == " the most powerful"


def test_closing_fails_unfinished_requests_and_refuses_new_ones(gpt2_folder, device):
    with (
        ThreadPoolExecutor(1) as pool,
        InferenceEngine(gpt2_folder, device=device, max_batch=1) as engine,
    ):
        finished = engine.stream(PROMPT, max_tokens=1)
        assert finished.completion.finish_reason == "length"
        stream = engine.stream(PROMPT, **ENDLESS)
        call = pool.submit(engine.generate, [PROMPT] * 100, **ENDLESS)
        while engine.stats().waiting < 50:
            time.sleep(0.001)
    for read in (call.result, lambda: list(stream), lambda: stream.completion):
        with pytest.raises(warpfuse.Error, match="closed before this request had ended"):
            read()
    assert list(finished) == [" the"]
    engine.close()
    assert engine.info.vocab_size == 50257
    for call in (engine.generate, engine.stream, engine.tokenize, engine.logits, engine.score):
        with pytest.raises(warpfuse.Error, match="closed"):
            call(PROMPT)


def test_what_loading_warns_of_points_at_the_caller(gpt2_folder, monkeypatch):
    load = _native.load
    monkeypatch.setattr(_native, "load", lambda *given: (*load(*given)[:2], ["a default shrank"]))
    with pytest.warns(RuntimeWarning, match="a default shrank") as caught:
        InferenceEngine(gpt2_folder, device="cpu").close()
    assert caught[0].filename == __file__
