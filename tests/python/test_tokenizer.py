"""Token ids in each family's style and from each kind of BPE model, against `tokenizers`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tokenizer_pairs import assigned_characters
from tokenizer_styles import FRAGMENTS, PROSE


def test_random_texts(pair):
    pair.assert_agree(count=1500)


def test_whitespace_contractions_and_numbers_follow_the_files_own_patterns(pair):
    runs = [unit * count for unit in [" ", "\t", "\n", " \n", "7"] for count in range(1, 40)]
    pair.assert_same_ids(["", PROSE, *FRAGMENTS, *runs])
    pair.assert_same_ids(f"a{run}{end}" for run in runs for end in ["b", "1", "'s", "."])


def test_characters_of_every_script(pair):
    characters = random.Random(2).sample(assigned_characters(), 3000)
    pair.assert_same_ids(f"a{c}{c} {c}1{c}." for c in characters)


@pytest.mark.parametrize("unit", ["a", " ", "\n", "7", "\u0301", "\u0301\u0323", "😀", PROSE])
def test_long_runs(pair, unit):
    pair.assert_same_ids(["x" + unit * (20_000 // len(unit)) + "x"])


def test_special_tokens_can_be_left_out(pair):
    for text in pair.texts(100):
        expected = pair.reference.encode(text, add_special_tokens=False).ids
        assert pair.ours.encode(text, add_special_tokens=False) == expected


def test_threads_share_a_tokenizer(pair):
    texts = [text * 50 for text in pair.texts(40)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(pair.ours.encode, texts)) == [pair.ours.encode(t) for t in texts]


def test_merges_as_strings_and_a_model_without_a_type(variant):
    def edit(file):
        del file["model"]["type"]
        file["model"]["merges"] = ["#version: 0.2", *map(" ".join, file["model"]["merges"])]

    variant("qwen", edit=edit).assert_agree()


def test_ignore_merges(variant):
    off = variant("llama3", edit=lambda file: file["model"].update(ignore_merges=False))
    off.assert_agree()
    on = variant("llama3")
    assert any(len(on.ours.encode(text)) < len(off.ours.encode(text)) for text in on.texts(100))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["<0xD5>", "<0xA1>", "<0xD5>", "<0xA1>"]),
        ({"byte_fallback": False}, ["<unk>"]),
        ({"byte_fallback": False, "fuse_unk": False}, ["<unk>", "<unk>"]),
        ({"byte_fallback": False, "unk_token": None}, []),
    ],
)
def test_characters_outside_the_vocabulary(variant, settings, expected):
    pair = variant("mistral", edit=lambda file: file["model"].update(settings))
    assert pair.tokens("աա") == ["<s>", "▁", *expected]
    pair.assert_agree()


def test_byte_fallback_that_lacks_a_byte(variant):
    def edit(file):
        file["model"]["vocab"]["<spare>"] = file["model"]["vocab"].pop("<0xE2>")

    variant("mistral", edit=edit).assert_agree()


@pytest.mark.parametrize("pair", ["smollm2"], indirect=True)
def test_smollm2_drops_the_bytes_that_it_lacks(pair):
    assert pair.ours.decode(pair.ours.encode("a\x04b")) == "ab"
    pair.assert_same_ids(f"a{chr(code)}b" for code in [*range(256), 0x40000, 0x80000, 0x100000])


def test_saved_truncation_and_padding_are_ignored(variant):
    def edit(file):
        tokenizer = Tokenizer.from_str(json.dumps(file))
        tokenizer.enable_truncation(4)
        tokenizer.enable_padding(length=4)
        file.update(json.loads(tokenizer.to_str()))

    plain, saved = variant("qwen"), variant("qwen", edit=edit)
    for text in ["a", PROSE]:
        assert len(saved.reference.encode(text).ids) == 4
        assert saved.ours.encode(text) == plain.reference.encode(text).ids
