"""A real GPT-2 checkpoint that recites a given reply, whatever its prompt.

Its logits depend on the position alone. Every prompt must have PROMPT_TOKENS tokens, which its chat
template sees to by ignoring the messages.
"""

import shutil

import tokenizers
import torch

from tiny_models import random_model

PROMPT = "One two three"
PROMPT_TOKENS = 3
END = 50256


def save_scripted_model(folder, gpt2_folder, reply, positions=128):
    ids = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json")).encode(reply).ids
    settings = {"n_layer": 1, "n_positions": positions, "tie_word_embeddings": False}
    model = random_model("gpt2", vocab_size=END + 1, eos_token_id=END, **settings)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.transformer.wpe.weight.data = torch.eye(positions, 128)
    model.transformer.ln_f.weight.data.fill_(1)
    for position, token in enumerate([*ids, END], PROMPT_TOKENS - 1):
        model.lm_head.weight.data[token, position] = 5
    model.save_pretrained(folder)
    shutil.copy(gpt2_folder / "tokenizer.json", folder)
    (folder / "chat_template.jinja").write_text("{% if tools %}{% endif %}" + PROMPT)
    return folder
