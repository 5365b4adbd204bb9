"""GGUF files that the gguf package writes, and transformers' models with their weights."""

import io
import json

import gguf
import numpy as np
import sentencepiece
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from tokenizers import Tokenizer, models, normalizers
from transformers.tokenization_utils_base import generate_merges

import tokenizer_styles

# Where each kind of block has its FP16 numbers.
HALVES = {
    **dict.fromkeys([Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.IQ4_NL, Type.IQ4_XS], (0,)),
    **dict.fromkeys([Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K], (0, 2)),
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q6_K: (208,),
    Type.MXFP4: (),
}


def write_gguf(path, architecture, keys, tensors, **options):
    """A key that starts with a dot is the architecture's. A tensor may be blocks and their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        name = architecture + key if key.startswith(".") else key
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, shape, rng):
    """Any bits at all, but for scales of either sign or zero that keep the weights small."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)

    def set_halves(values):
        for offset in HALVES[kind]:
            blocks[:, offset : offset + 2] = values().astype(np.float16)[:, None].view(np.uint8)

    if kind == Type.MXFP4:
        blocks[:, 0] = rng.integers(118, 123, len(blocks))
    else:
        set_halves(lambda: np.ones(len(blocks)))
        spread = gguf.dequantize(blocks, kind).std() * shape[-1] ** 0.5
        set_halves(lambda: rng.normal(size=len(blocks)) * (rng.random(len(blocks)) > 0.05) / spread)
    return blocks.reshape(*shape[:-1], -1), kind


def replace_weights(model, pairs):
    """Takes each matrix of a file in FP32 and as it was quantised, and gives `model` the latter.

    It finds a row among the model's by its values, and so knows nothing of names or reordering.
    """
    matrices = [each.detach().numpy() for each in model.parameters() if each.ndim > 1]

    def lines_of(matrix):
        return (line for each in matrix.reshape(-1, *matrix.shape[-2:]) for line in each)

    def index(some):
        places = {}
        for matrix in some:
            for line in lines_of(matrix):
                places.setdefault(hash(line.tobytes()), []).append(line)
        return places

    rows, columns = index(matrices), None
    for exact, rounded in pairs:
        places = rows
        if hash(next(lines_of(exact)).tobytes()) not in rows:
            places = columns = columns or index(each.swapaxes(-1, -2) for each in matrices)
        if hash(next(lines_of(exact)).tobytes()) not in places:  # its columns were reordered
            exact, rounded = exact.T, rounded.T
        for line, new in zip(lines_of(exact), lines_of(rounded), strict=True):
            for place in places[hash(line.tobytes())]:
                place[:] = new
    return model


def tokenizer_keys(tokenizer, model="gpt2", **settings):
    """Of a tokenizers.Tokenizer. The settings are further keys under tokenizer.ggml."""
    file = json.loads(tokenizer.to_str())
    texts = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    types = [int(TokenType.NORMAL)] * len(texts)
    for token in file["added_tokens"]:
        types[token["id"]] = int(TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED)
    keys = {"model": model, "tokens": texts, "token_type": types}
    if model != "llama":
        keys["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | settings).items()}


def train_sentence_piece():
    """With Llama 2's settings. Gives the processor, and the tokenizer.json that goes with it."""
    saved = io.BytesIO()
    corpus = [*tokenizer_styles.PROSE.splitlines() * 20, *tokenizer_styles.random_texts(0, 200)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=saved,
        model_type="bpe",
        vocab_size=768,
        byte_fallback=True,
        character_coverage=0.98,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    vocab = {processor.id_to_piece(token): token for token in range(processor.vocab_size())}
    merges = generate_merges(vocab, {text: processor.get_score(vocab[text]) for text in vocab})
    bpe = models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(bpe)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.post_processor = tokenizer_styles.put_first(tokenizer, "<s>")
    tokenizer.decoder = tokenizer_styles.llama2().decoder
    return processor, tokenizer
