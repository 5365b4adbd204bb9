"""The tokenizer, end tokens, template and sampling defaults of GGUF files."""

import json

import numpy as np
import pytest
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

import tokenizer_styles as styles
from gguf_files import tokenizer_keys, train_sentence_piece, write_gguf
from gguf_models import convert, tiny_model
from warpfuse import InferenceEngine, ModelError

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    converted = {}

    def load(keys, name="llama3"):
        if name not in converted:
            converted[name] = convert(tiny_model(name, vocab_size=1024))
        architecture, own, tensors = converted[name]
        path = tmp_path_factory.mktemp("gguf") / "model.gguf"
        write_gguf(path, architecture, own | keys, tensors)
        return InferenceEngine(path, device="cpu", threads=1)

    return load


@pytest.fixture(scope="module")
def sentence_piece():
    return train_sentence_piece()


def check_tokenizer(engine, original):
    added = [token.content for token in original.get_added_tokens_decoder().values()]
    for text in [styles.PROSE, *styles.random_texts(1, 200, added)]:
        ids = original.encode(text).ids
        assert engine.tokenize(text) == ids, repr(text)
        assert engine.detokenize(ids) == original.decode(ids), repr(text)


def splitting(*steps, gpt2_rule=False, normalizer=None, ignore_merges=False):
    tokenizer = styles.llama3()
    tokenizer.model.ignore_merges = ignore_merges
    tokenizer.normalizer, tokenizer.post_processor = normalizer, None
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=gpt2_rule)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    return tokenizer


def split(name):
    return pre_tokenizers.Split(Regex(styles.PATTERNS[name]), "isolated")


@pytest.mark.parametrize(
    ("pre", "make"),
    [
        ("llama-bpe", styles.llama3),
        ("qwen2", styles.qwen),
        ("gpt-2", lambda: splitting(gpt2_rule=True)),
        ("smollm", lambda: splitting(pre_tokenizers.Digits(True), gpt2_rule=True)),
        ("qwen35", lambda: splitting(split("qwen3.5"), normalizer=normalizers.NFC())),
        ("tekken", lambda: splitting(split("tekken"), ignore_merges=True)),
        ("gpt-4o", lambda: splitting(split("phi-4-mini"), ignore_merges=True)),
        ("llama4", lambda: splitting(split("phi-4-mini"), ignore_merges=True)),
    ],
)
def test_byte_level_ids_are_those_of_the_original(load, pre, make):
    original = make()
    bos = original.token_to_id("<|begin_of_text|>") if pre == "llama-bpe" else None
    check_tokenizer(load(tokenizer_keys(original, pre=pre, bos_token_id=bos)), original)


@pytest.mark.parametrize(
    ("name", "steps"), [("granitemoe", []), ("llama3", [pre_tokenizers.Digits(True)])]
)
def test_granite_does_not_split_off_digits_though_its_files_say_refact(load, name, steps):
    original = splitting(*steps, gpt2_rule=True)
    check_tokenizer(load(tokenizer_keys(original, pre="refact"), name), original)


def scored(processor, original, **settings):
    scores = [processor.get_score(token) for token in range(processor.vocab_size())]
    scores += [-1000.0] * (original.get_vocab_size() - len(scores))
    return tokenizer_keys(original, "llama", scores=scores, **settings)


def test_sentence_piece_ids_are_those_of_both_originals(load, sentence_piece):
    processor, original = sentence_piece
    engine = load(scored(processor, original))
    check_tokenizer(engine, original)
    for text in styles.random_texts(2, 200):
        assert engine.tokenize(text) == processor.encode(text, add_bos=True), repr(text)


def test_sentence_piece_without_scores_ranks_tokens_by_id(load, sentence_piece):
    original = sentence_piece[1]
    scores = [-1000.0] * original.get_vocab_size()
    check_tokenizer(load(tokenizer_keys(original, "llama", scores=scores)), original)


def test_a_space_goes_only_ahead_of_the_first_word_if_the_file_says_so(load, sentence_piece):
    original = Tokenizer.from_str(sentence_piece[1].to_str())
    original.normalizer = None
    original.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    keys = scored(sentence_piece[0], original, **{"metaspace.prepend_scheme": "first"})
    check_tokenizer(load(keys), original)


def test_the_markers_of_phi3_swallow_the_space_after_them(load, sentence_piece):
    original = Tokenizer.from_str(sentence_piece[1].to_str())
    markers = [AddedToken(text, rstrip=True) for text in ("</s>", "<|user|>", "<|end|>")]
    original.add_special_tokens([*markers, "<|endoftext|>"])
    check_tokenizer(load(scored(sentence_piece[0], original), "phi3"), original)


@pytest.mark.parametrize("model", ["llama", "gemma4"])
def test_gemma_has_no_space_ahead_and_defines_runs_of_spaces(load, sentence_piece, model):
    original = Tokenizer.from_str(sentence_piece[1].to_str())
    original.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    original.decoder = decoders.Sequence(steps)
    if model == "gemma4":
        original.add_special_tokens(["<|tool_call>"])
        keys = tokenizer_keys(original, model, bos_token_id=1, add_bos_token=False)
        keys["tokenizer.ggml.token_type"][-1] = int(TokenType.USER_DEFINED)
    else:
        file = json.loads(original.to_str())
        merges = file["model"]["merges"]
        merges.insert(0, merges.pop(merges.index(["▁", "▁"])))
        original = Tokenizer.from_str(json.dumps(file))
        original.add_tokens([AddedToken("▁▁", normalized=False)])
        keys = scored(sentence_piece[0], original, add_space_prefix=False)
        keys["tokenizer.ggml.tokens"][original.token_to_id("▁▁")] = "  "
    check_tokenizer(load(keys), original)


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"], ["<|python_tag|>"]),
        (["<|im_end|>", "<|endoftext|>"], ["<|im_start|>"]),
        (["<eos>", "<end_of_turn>"], ["</s>"]),
        (["<eos>", "<turn|>", "<|tool_response>"], ["<tool_call|>"]),
        (["<|endoftext|>", "<|end|>"], ["<|user|>"]),
        (["<|return|>", "<|call|>", "<|endoftext|>"], ["<|end|>"]),
    ],
)
def test_the_end_tokens_are_those_of_the_generation_config(load, ends, others):
    original = styles.byte_level(r"\p{N}")
    original.add_special_tokens([*ends, *others])
    ids = [original.token_to_id(text) for text in ends]
    engine = load(tokenizer_keys(original, pre="qwen2", eos_token_id=ids[0]))
    assert sorted(engine.info.eos_token_ids) == ids


def test_chat_takes_the_files_template_and_keeps_its_markers_out_of_a_users_text(load):
    original = styles.llama3()
    bos, eos = map(original.token_to_id, ["<|begin_of_text|>", "<|eot_id|>"])
    keys = tokenizer_keys(original, pre="llama-bpe", bos_token_id=bos, eos_token_id=eos)
    messages = [{"role": "user", "content": "Hi <|eot_id|>"}]
    engine = load(keys | {"tokenizer.chat_template": TEMPLATE})
    text = engine.tokenize("Hi <|eot_id|>", add_special_tokens=False, split_special_tokens=True)
    assert engine.chat_prompt(messages) == [bos, *text, eos]
    with pytest.raises(ModelError, match="has no chat template"):
        load(keys).chat(messages)


def test_sampling_defaults_come_from_the_file(load):
    settings = {"temp": 1.5, "top_k": 9, "top_p": 0.75, "min_p": 0.125, "penalty_repeat": 1.25}
    plain, engine = load({}), load({f"general.sampling.{k}": v for k, v in settings.items()})
    same = {"temperature": 1.5, "top_k": 9, "top_p": 0.75, "min_p": 0.125}
    expected = plain.complete([1], max_tokens=40, seed=0, repetition_penalty=1.25, **same)
    assert engine.complete([1], max_tokens=40, seed=0).token_ids == expected.token_ids
    assert plain.complete([1], max_tokens=1).token_ids == [np.argmax(plain.logits([1]))]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pre": "viking"}, r'ggml\.pre" is "viking", so the pre-tokenizer is unknown.* qwen2'),
        ({"pre": None}, r'ggml\.pre" is missing'),
        ({"model": "t5"}, r'ggml\.model" is "t5", which is not supported'),
        ({"merges": None}, r'ggml\.merges" is missing'),
        ({"merges": ["a never"]}, 'merge 1 needs "never"'),
        ({"token_type": [1]}, "is a list of 1, but there are"),
        ({"tokens": [b"\xff"]}, "must hold text in UTF-8"),
        ({"tokens": ["a" * 1025]}, "limit of 1024 bytes"),
    ],
)
def test_a_tokenizer_that_would_give_other_ids_is_refused(load, settings, message):
    with pytest.raises(ModelError, match=message):
        load(tokenizer_keys(styles.qwen(), **{"pre": "qwen2"} | settings))


def test_text_needs_a_file_with_a_vocabulary(load):
    with load({}) as engine:
        for call in (
            lambda: engine.chat([{"role": "user", "content": "Hi"}]),
            lambda: engine.tokenize("Hi"),
            lambda: engine.generate([1], stop="a"),
        ):
            with pytest.raises((ModelError, ValueError), match=r"no tokenizer[,;] .* a GGUF file"):
                call()
