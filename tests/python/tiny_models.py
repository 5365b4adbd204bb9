"""Tiny random models saved by transformers, and transformers' logits for any saved model."""

import json
import math

import numpy as np
import torch
import transformers

transformers.logging.disable_progress_bar()

TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
GPT2_SIZES = {"vocab_size": 256, "n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": 256}
LLAMA_SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}


def randomise(model):
    """Gives every weight a share in the logits.

    transformers starts with zero biases, unit gains and matrices so small that attention is
    nearly uniform, which would hide a dropped bias, a swapped norm or a wrong rotation.
    """
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.3)
        elif parameter.ndim == 1:
            parameter.data.normal_(1, 0.3)
        else:
            inputs = parameter.shape[0 if ".c_" in name else 1]  # GPT-2's Conv1D is transposed
            parameter.data.normal_(0, 1 / math.sqrt(inputs))
    return model.eval()


def random_model(model_type, stored="fp32", **settings):
    sizes = GPT2_SIZES if model_type == "gpt2" else LLAMA_SIZES
    config = transformers.AutoConfig.for_model(model_type, **sizes | NO_SPECIAL_TOKENS | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=TORCH_DTYPES[stored])
    return randomise(model)


def edit_json(path, drop=(), **changes):
    contents = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: contents[key] for key in contents if key not in drop}))


def random_tokens(count, vocab_size, seed=0):
    """Starts with the highest id, so that the embedding's last row is read."""
    return [
        vocab_size - 1,
        *np.random.default_rng(seed).integers(0, vocab_size, count - 1).tolist(),
    ]


def load_reference(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def reference_logits(model, tokens):
    """[tokens, vocabulary], widened to float64."""
    output = model(torch.tensor([tokens], device=model.device), use_cache=False)
    return output.logits[0].double().cpu().numpy()


def reference_choices(model, prompt, continuation):
    """The best token at each step of `continuation`: equal to it only if it is the greedy one."""
    logits = reference_logits(model, prompt + continuation[:-1])
    return logits[len(prompt) - 1 :].argmax(axis=-1).tolist()


def log_softmax(logits):
    return torch.from_numpy(logits).double().log_softmax(dim=-1).numpy()


def largest_error(values, reference):
    assert values.shape == reference.shape
    return np.abs(values - reference).max()


def rms_error(values, reference):
    assert values.shape == reference.shape
    return np.sqrt(np.mean(np.square(values - reference)))
