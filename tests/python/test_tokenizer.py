"""Token ids and decoded text, compared with the `tokenizers` library."""

import functools
import json
import random
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)

from tokenizer_styles import FRAGMENTS, PATTERNS, PROSE, STYLES, random_texts
from warpfuse import _native

BYTE_LEVEL = ["gpt2", "smollm2", "granite", "llama3", "qwen"]
BYTE_FALLBACK = ["llama2", "mistral"]
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]


class Pair:
    """One tokenizer.json, loaded by both libraries."""

    def __init__(self, path):
        self.ours = _native.Tokenizer(path)
        self.reference = Tokenizer.from_file(str(path))
        self.added = [t.content for t in self.reference.get_added_tokens_decoder().values()]

    def texts(self, count, seed=1):
        return random_texts(seed, count, self.added)

    def tokens(self, text, **options):
        return [self.reference.id_to_token(i) for i in self.ours.encode(text, **options)]

    def assert_same_ids(self, texts):
        for text in texts:
            assert self.ours.encode(text) == self.reference.encode(text).ids, ascii(text[:200])

    def assert_same_text(self, ids):
        for skip in [True, False]:
            expected = self.reference.decode(ids, skip_special_tokens=skip)
            assert self.ours.decode(ids, skip_special_tokens=skip) == expected, ids

    def assert_agree(self, count=300):
        self.assert_same_ids(self.texts(count))
        for text in self.texts(count):
            self.assert_same_text(self.ours.encode(text))


@functools.cache
def trained(style):
    return STYLES[style]().to_str()


@pytest.fixture(scope="session", params=BYTE_LEVEL + BYTE_FALLBACK)
def pair(request, tmp_path_factory):
    if request.param not in STYLES:
        return Pair(request.getfixturevalue(f"{request.param}_folder") / "tokenizer.json")
    path = tmp_path_factory.mktemp(request.param) / "tokenizer.json"
    path.write_text(trained(request.param), encoding="utf-8")
    return Pair(path)


@pytest.fixture
def variant(tmp_path):
    """Makes a Pair from a style, with other components, more tokens or an edit to its file."""

    def make(style, add=(), edit=None, **components):
        tokenizer = Tokenizer.from_str(trained(style))
        for name, component in components.items():
            setattr(tokenizer, name, component)
        tokenizer.add_tokens(list(add))
        file = json.loads(tokenizer.to_str())
        if edit:
            edit(file)
        path = tmp_path / "tokenizer.json"
        path.write_text(json.dumps(file), encoding="utf-8")
        return Pair(path)

    return make


def assigned_characters():
    """Those of Unicode 3.2, on which every version of every library agrees."""
    everything = map(chr, range(sys.maxunicode + 1))
    return [c for c in everything if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Co", "Cs")]


# Every family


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


# Normalizers and pre-tokenizers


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
    [
        ("llama2", "<s>▁the</s>▁the</s>▁▁the"),
        ("mistral", "<s>▁the</s>the</s>▁the"),
    ],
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


# The model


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


# Added tokens and post-processors


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("normalized", [False, True])
def test_added_tokens_touching_text_whitespace_and_each_other(variant, style, normalized):
    token = functools.partial(AddedToken, normalized=normalized)
    added = [
        *map(token, ["<a>", "<a><b>", "<b>", "a><", "e\u0301!", "two words", "\n\n"]),
        token("<l>", lstrip=True),
        token("<r>", rstrip=True),
        token("<lr>", lstrip=True, rstrip=True),
        token("art", single_word=True),
        AddedToken("<other>", normalized=not normalized),
    ]
    variant(style, add=added).assert_agree(count=1000)


def test_phi3s_markers_swallow_the_whitespace_after_them(variant):
    names = ["<|user|>", "<|assistant|>", "<|end|>"]
    markers = [AddedToken(name, special=True, normalized=False, rstrip=True) for name in names]
    without_bos = processors.TemplateProcessing(single="$A")
    pair = variant("llama2", add=markers, post_processor=without_bos)
    pair.assert_agree()
    assert pair.tokens("<|user|>\nthe<|end|>\n<|assistant|>\n") == [names[0], "▁the", *names[:0:-1]]


def test_only_special_tokens_are_hidden(variant):
    ours = variant("qwen").ours
    assert ours.decode(ours.encode("<|im_start|><think>a<|im_end|>")) == "<think>a"


def test_a_normalized_special_token_is_hidden_too(variant):
    pair = variant("llama2", add=[AddedToken("<end>", special=True, normalized=True)])
    pair.assert_same_ids(pair.texts(300))
    assert pair.ours.decode(pair.ours.encode("the <end>")) == "the"


def test_added_tokens_are_numbered_as_the_reference_numbers_them(variant):
    def edit(file):
        file["added_tokens"].append(dict(file["added_tokens"][0]))
        for entry in file["added_tokens"]:
            entry["id"] += 100

    variant("qwen", edit=edit).assert_agree()


@pytest.mark.parametrize(
    ("style", "bos"), [("llama3", ["<|begin_of_text|>"]), ("llama2", ["<s>"]), ("qwen", [])]
)
def test_bos_comes_once_from_the_post_processor_or_from_a_chat_template(variant, style, bos):
    pair = variant(style)
    expected = bos + pair.tokens("the", add_special_tokens=False)
    assert pair.tokens("the") == expected
    assert pair.tokens("".join(bos) + "the", add_special_tokens=False) == expected


def test_a_template_may_also_append(variant):
    template = processors.TemplateProcessing(
        single="<s> $A end",
        special_tokens=[("<s>", 1), {"id": "end", "ids": [0, 2], "tokens": ["<unk>", "</s>"]}],
    )
    variant("llama2", post_processor=template).assert_agree(count=50)


# Plain ranges


def test_a_wholly_plain_text_is_split_as_the_reference_splits_special_tokens(pair):
    reference = Tokenizer.from_str(pair.reference.to_str())
    reference.encode_special_tokens = True
    for text in pair.texts(300):
        everything = [(0, len(text.encode()))]
        assert pair.ours.encode(text, plain_ranges=everything) == reference.encode(text).ids


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("normalized", [False, True])
def test_only_special_tokens_outside_plain_ranges_match(variant, style, normalized):
    pair = variant(style, add=[AddedToken("[turn]", special=True, normalized=normalized)])
    turn = pair.reference.token_to_id("[turn]")
    messages = list(random_texts(4, 200, [" [turn]", "[turn", "e\u0301 " * 5]))
    text, ranges = b"", []
    for message in messages:
        ranges.append((len(text), len(text) + len(message.encode())))
        text += f"{message} [turn]".encode()

    ids = pair.ours.encode(text.decode(), plain_ranges=ranges)
    assert ids.count(turn) == len(messages)
    assert pair.ours.decode(ids).count("[turn]") == "|".join(messages).count("[turn]") > 0


# Decoding and streaming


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


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {
                    "10000": {"content": "<b>", "lstrip": True},
                    "9999": {"content": "<c>", "special": True},
                },
                "eos_token": "<c>",
            },
            "special_tokens_map.json": {"pad_token": "<a>"},
        },
        {"tokenizer_config.json": {"eos_token": "<c>", "pad_token": "the", "image_token": "<a>"}},
        {
            "tokenizer_config.json": {
                "bos_token": "<c>",
                "additional_special_tokens": ["<b>", "<a>"],
            }
        },
        {"tokenizer_config.json": {"extra_special_tokens": {"turn_token": "<a>"}}},
        {
            "tokenizer_config.json": {"eos_token": "<b>"},
            "special_tokens_map.json": {"eos_token": {"content": "<c>", "rstrip": True}},
        },
        {
            "tokenizer_config.json": {"eos_token": "<a>"},
            "added_tokens.json": {"<a>": 10000, "<c>": 9999},
        },
    ],
    ids=["decoder", "roles", "list", "mapping", "legacy-map", "legacy-ids"],
)
def test_tokens_that_only_the_other_files_add_are_those_of_transformers(tmp_path, files):
    (path := tmp_path / "tokenizer.json").write_text(trained("qwen"), encoding="utf-8")
    text = "<a> then <b> , <c> and so on"
    before = _native.Tokenizer(path).encode(text)
    for name, contents in files.items():
        (tmp_path / name).write_text(json.dumps(contents))
    ours = _native.Tokenizer(path)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = ours.encode(text)
    assert ids == reference.encode(text) != before
    assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)
