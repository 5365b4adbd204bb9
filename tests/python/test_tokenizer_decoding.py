"""Decoded and streamed text, against the `tokenizers` library."""

import random

import pytest
from tokenizers import decoders

BYTE_LEVEL = ["gpt2", "smollm2", "granite", "llama3", "qwen"]
BYTE_FALLBACK = ["llama2", "mistral"]


def random_ids(pair, seed, count):
    """Lists of any ids at all, half of them among the first, where the lone bytes are."""
    rng, size = random.Random(seed), pair.reference.get_vocab_size()
    for _ in range(count):
        yield [rng.randrange(rng.choice([300, size + 20])) for _ in range(rng.randrange(12))]


@pytest.mark.parametrize("pair", BYTE_LEVEL, indirect=True)
def test_any_ids_decode_as_in_the_reference(pair):
    for ids in random_ids(pair, seed=5, count=2000):
        pair.assert_same_text(ids)
    pair.assert_same_text(list(range(pair.reference.get_vocab_size())))


@pytest.mark.parametrize("pair", BYTE_FALLBACK, indirect=True)
def test_broken_bytes_spoil_no_more_than_in_the_reference(pair):
    for ids in random_ids(pair, seed=5, count=2000):
        if "\ufffd" not in pair.reference.decode(ids) + pair.reference.decode(ids, False):
            pair.assert_same_text(ids)
    cut = pair.ours.encode("the ա𐍈")[:-1]
    assert pair.reference.decode(cut) == "the " + "\ufffd" * 5
    assert pair.ours.decode(cut) == "the ա" + "\ufffd" * 3


@pytest.mark.parametrize("decoder", [None, decoders.Fuse(), decoders.ByteFallback()], ids=str)
def test_other_decoders(variant, decoder):
    variant("llama2", decoder=decoder).assert_agree(count=100)


def test_streamed_pieces_join_to_the_whole_text(pair):
    # A piece that was not valid UTF-8 would fail to become a str.
    for ids in random_ids(pair, seed=6, count=500):
        assert "".join(pair.ours.stream([], ids)) == pair.ours.decode(ids)


def test_a_stream_continues_its_prompt_from_any_token(pair):
    for text in pair.texts(300):
        ids = pair.ours.encode(text)
        whole = pair.reference.decode(ids)
        for cut in range(len(ids) + 1):
            sent_before = pair.ours.stream([], ids[:cut])[:-1]
            assert "".join(sent_before + pair.ours.stream(ids[:cut], ids[cut:])) == whole


@pytest.mark.parametrize("pair", BYTE_FALLBACK, indirect=True)
def test_the_first_space_is_neither_lost_nor_doubled(pair):
    the = [pair.reference.token_to_id("▁the")]
    assert pair.ours.stream(pair.ours.encode("of"), the) == [" the", ""]
    assert pair.ours.stream(pair.ours.encode("of</s>"), the) == [" the", ""]
    assert pair.ours.stream(pair.ours.encode(""), the) == ["the", ""]
