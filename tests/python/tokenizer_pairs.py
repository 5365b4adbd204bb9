"""Tokenizers that both warpfuse and the `tokenizers` library load."""

import functools
import json
import sys
import unicodedata

from tokenizers import Tokenizer

from tokenizer_styles import STYLES, random_texts
from warpfuse import _native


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


def save_variant(folder, style, add=(), edit=None, **components):
    """Makes a Pair from a style, with other components, more tokens or an edit to its file."""
    tokenizer = Tokenizer.from_str(trained(style))
    for name, component in components.items():
        setattr(tokenizer, name, component)
    tokenizer.add_tokens(list(add))
    file = json.loads(tokenizer.to_str())
    if edit:
        edit(file)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(file), encoding="utf-8")
    return Pair(path)


def assigned_characters():
    """Those of Unicode 3.2, on which every version of every library agrees."""
    everything = map(chr, range(sys.maxunicode + 1))
    return [c for c in everything if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Co", "Cs")]
