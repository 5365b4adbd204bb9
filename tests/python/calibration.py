"""Quick options, a text and a tokenizer for the tests that run `quantize`."""

import random

import tokenizers

QUICK = {"calibration_tokens": 1024, "device": "cpu", "threads": 1}
LINES = [" ".join(random.Random(seed).choices(["a", "café", "的"], k=9)) for seed in range(60)]
TEXT = "\n".join(LINES)


def add_tokenizer(folder):
    """One token for each byte, with id 0 to open a prompt."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="! $A", special_tokens=[("!", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
