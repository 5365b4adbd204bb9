"""Small tokenizers trained in the style of each model family, and seeded texts to try them on."""

import json
import random

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

PROSE = (
    "The transformer architecture was introduced in 2017, and it's still what we'd call the "
    "state of the art. They've said I'M SURE, DON'T ask: 1234567 tokens cost $3.14 (or 42%).\n\n"
    "def main():\n    if x == 100:\n\t\treturn [1, 22, 333]  # done\r\n"
    "Un café déjà tiède, señor Ångström; Größe. Привет, мир! 你好，世界。 한국어 テスト 😀 🎉\n"
)

# Each of these sits on an edge of some rule.
FRAGMENTS = [
    *[" ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\x0b", "\x1c", "\x00", "\x7f"],
    *["\x85", "\xa0", "\xad", "\u180e", "\u2003", "\u2028", "\u200b", "\u200d", "\u3000", "\ufeff"],
    *[
        "'s",
        "'S",
        "'t",
        "'re",
        "'LL",
        "'d",
        "'ſ",
        "’s",
        "'",
        "_",
        "...",
        "!?",
        "<",
        "|>",
        "$",
        "、",
    ],
    *["0", "12", "1234567890", " 7", "٣٤", "²", "½", "Ⅷ", "▁", "▁▁", "Ġ", "<0x41>", "\ufffd"],
    *["é", "e\u0301", "\u0301", "\u0323\u0307", "\u0307\u0323", "\u212b", "\u0958", "\u0338", "ﬁ"],
    *["\u1112\u1161\u11ab", "하\u11ab", "👩‍👩‍👧", "𝔘", "鬱", "\U0010ffff", "aaaaaaa", "İ", "ǅ"],
]

WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 counts marks as letters. Mistral's Tekken and Phi-4-mini also cut where the case changes.
MARKS_PATTERN = (
    WORD_PATTERN.replace("DIGITS", r"\p{N}")
    .replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
    .replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def cased_pattern(digits, ending=""):
    start = r"[^\r\n\p{L}\p{N}]?"
    words = f"{start}{UPPER}*{LOWER}+{ending}|{start}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


PATTERNS = {
    "qwen3.5": MARKS_PATTERN,
    "tekken": cased_pattern(r"\p{N}"),
    "phi-4-mini": cased_pattern(r"\p{N}{1,3}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
}


def random_texts(seed, count, extra_fragments=()):
    rng = random.Random(seed)
    pools = [FRAGMENTS, PROSE.split(), [" " + word for word in PROSE.split()]]
    if extra_fragments:
        pools.append(list(extra_fragments))
    for _ in range(count):
        yield "".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(14)))


def train(tokenizer, **options):
    corpus = [*PROSE.splitlines(keepends=True) * 20, *random_texts(seed=0, count=200)]
    trainer = trainers.BpeTrainer(vocab_size=900, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)


def put_first(tokenizer, token):
    return processors.TemplateProcessing(
        single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))]
    )


def byte_level(digits, normalizer=None, **model_options):
    tokenizer = Tokenizer(models.BPE(**model_options))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN.replace("DIGITS", digits)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    train(tokenizer, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    return tokenizer


def llama3():
    file = json.loads(byte_level(r"\p{N}{1,3}", ignore_merges=True).to_str())
    # As in the real file, merges alone do not reach every token.
    del file["model"]["merges"][-200:]
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>"])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), put_first(tokenizer, "<|begin_of_text|>")]
    )
    return tokenizer


def qwen():
    tokenizer = byte_level(r"\p{N}", normalizers.NFC())
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ["<think>", "</think>"]])
    tokenizer.post_processor = processors.ByteLevel()
    return tokenizer


def byte_fallback(normalizer=None, pre_tokenizer=None):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    train(tokenizer, special_tokens=["<unk>", "<s>", "</s>", *byte_tokens], limit_alphabet=70)

    # The trainer can place the byte tokens only by making them added tokens too.
    file = json.loads(tokenizer.to_str())
    del file["added_tokens"][3:]
    # Runs of spaces merge, which a vocabulary trained on split words never learns.
    file["model"]["vocab"]["▁▁"] = len(file["model"]["vocab"])
    file["model"]["merges"].append(["▁", "▁"])
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.post_processor = put_first(tokenizer, "<s>")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


def llama2():
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return byte_fallback(normalizer=normalizers.Sequence(steps))


def mistral():
    metaspace = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer = byte_fallback(pre_tokenizer=metaspace)
    tokenizer.add_special_tokens(["[INST]", "[/INST]"])
    return tokenizer


STYLES = {"llama3": llama3, "qwen": qwen, "llama2": llama2, "mistral": mistral}
