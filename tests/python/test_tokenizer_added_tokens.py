"""Added and special tokens: where they match, and which of them a file adds."""

import functools
import json

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, processors

from tokenizer_pairs import trained
from tokenizer_styles import STYLES, random_texts
from warpfuse import _native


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
