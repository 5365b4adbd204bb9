"""Normalizers and pre-tokenizers, against the `tokenizers` library."""

import random
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from tokenizer_pairs import assigned_characters
from tokenizer_styles import PATTERNS, PROSE

BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]


def test_accents_are_composed_only_where_the_file_declares_nfc(variant):
    qwen, llama3 = variant("qwen"), variant("llama3")
    assert qwen.ours.encode("cafe\u0301") == qwen.ours.encode("café")
    assert llama3.ours.encode("cafe\u0301") != llama3.ours.encode("café")


def test_nfc_of_every_character_that_it_concerns(variant):
    pair, rng = variant("qwen"), random.Random(3)
    characters = assigned_characters()
    composed = [c for c in characters if unicodedata.normalize("NFD", c) != c]
    marks = [c for c in characters if unicodedata.combining(c)]
    decomposed = [unicodedata.normalize("NFD", c) for c in composed]
    accented = [c for c in composed if c < "\u3400"]
    parts = sorted(set("".join(decomposed)) - {c for c in characters if c >= "\u3400"})
    mixed = [rng.choice(rng.choice([accented, marks, parts])) for _ in range(60_000)]
    for pieces in [composed, decomposed, mixed]:
        pair.assert_same_ids("".join(pieces[i : i + 30]) for i in range(0, len(pieces), 30))


@pytest.mark.parametrize(
    ("style", "expected"),
    [("llama2", "<s>▁the</s>▁the</s>▁▁the"), ("mistral", "<s>▁the</s>the</s>▁the")],
)
def test_the_space_marker_goes_where_the_file_puts_it(variant, style, expected):
    assert "".join(variant(style).tokens("the</s>the</s> the")) == expected


@pytest.mark.parametrize("scheme", ["always", "first", "never"])
@pytest.mark.parametrize("split", [True, False])
def test_metaspace(variant, scheme, split):
    options = {"prepend_scheme": scheme, "split": split}
    metaspace = pre_tokenizers.Metaspace(**options)
    variant(
        "mistral", pre_tokenizer=metaspace, decoder=decoders.Metaspace(**options)
    ).assert_agree()
    for before in [pre_tokenizers.Digits(), pre_tokenizers.WhitespaceSplit()]:
        steps = pre_tokenizers.Sequence([before, metaspace])
        variant("mistral", pre_tokenizer=steps).assert_agree()


def test_metaspace_as_old_files_write_it(variant):
    old = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    variant("mistral", edit=lambda file: file.update(pre_tokenizer=old, decoder=old)).assert_agree()


@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.parametrize("invert", [False, True])
def test_split_behaviors(variant, behavior, invert):
    for pattern in ["e", ".", Regex(r"[aeiou]|\s"), Regex("t*"), Regex(r"(?=\p{Lu})")]:
        split = pre_tokenizers.Split(pattern, behavior, invert)
        steps = pre_tokenizers.Sequence([split, pre_tokenizers.Metaspace(split=False)])
        variant("mistral", pre_tokenizer=steps).assert_agree(count=60)


@pytest.mark.parametrize(
    "step",
    [
        pre_tokenizers.Digits(individual_digits=True),
        pre_tokenizers.Digits(individual_digits=False),
        pre_tokenizers.Punctuation("contiguous"),
        pre_tokenizers.Whitespace(),
        pre_tokenizers.WhitespaceSplit(),
        pre_tokenizers.ByteLevel(add_prefix_space=True),
        pre_tokenizers.Split(Regex(r"\p{Han}+|[\u3040-\u30ff]+|\x{1F600}|\x41"), "isolated"),
        pre_tokenizers.Split(Regex(r"^\S|\s+$|[^\S\n]{2}|(?<=\d)\D|[\[\]\\]"), "isolated"),
        pre_tokenizers.Split(Regex(r"[\p{Lu}\p{Lt}]*+[\p{Ll}\p{M}]++"), "isolated"),
    ],
    ids=str,
)
def test_other_pre_tokenizers(variant, step):
    # A marker before every word makes each cut show in the ids.
    steps = pre_tokenizers.Sequence([step, pre_tokenizers.Metaspace(split=False)])
    variant("mistral", pre_tokenizer=steps).assert_agree()


@pytest.mark.parametrize("family", PATTERNS)
def test_patterns_with_marks_and_case(variant, family):
    split = pre_tokenizers.Split(Regex(PATTERNS[family]), "isolated")
    steps = pre_tokenizers.Sequence([split, pre_tokenizers.Metaspace(split=False)])
    pair = variant("mistral", pre_tokenizer=steps)
    pair.assert_agree()
    pair.assert_same_ids([PROSE, "parseHTTPHeaders iOS DON'T a/b;\n/c", "नमस्ते दुनिया สวัสดี ǅǆʰ"])


def test_gemmas_components(variant):
    pair = variant(
        "llama2",
        add=[AddedToken(text, normalized=False) for text in ["\n", "\n\n", "▁▁", "<b>"]],
        normalizer=normalizers.Replace(" ", "▁"),
        pre_tokenizer=pre_tokenizers.Split(" ", "merged_with_previous"),
        decoder=decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        ),
    )
    pair.assert_agree()


def test_normalizers_run_in_the_files_order(variant):
    steps = [
        normalizers.Replace(Regex(r"^ +|\t"), ""),
        normalizers.Sequence([normalizers.Replace("a", "e"), normalizers.NFC()]),
        normalizers.Replace("é", "the"),
    ]
    variant("mistral", normalizer=normalizers.Sequence(steps)).assert_agree()
