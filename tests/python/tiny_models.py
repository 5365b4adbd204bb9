"""Tiny random models saved by transformers, and transformers' logits for any saved model."""

import json
import math
import re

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
# Beside those, for the families whose layers differ.
QWEN3_5_SIZES = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
GEMMA3_SIZES = {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 32,
    "sliding_window": 33,
}
GEMMA4_SIZES = GEMMA3_SIZES | {
    "global_head_dim": 64,
    "final_logit_softcapping": 5.0,
    "pad_token_id": 0,  # which its wrappers need
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
SHARED_EXPERT = QWEN3_5_SIZES | EXPERTS | {"shared_expert_intermediate_size": 96}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "hidden_size_per_layer_input": 0,
}
SIZES = {
    "granitemoe": LLAMA_SIZES | LOCAL_EXPERTS,
    "mixtral": LLAMA_SIZES | LOCAL_EXPERTS,
    "gpt_oss": LLAMA_SIZES
    | LOCAL_EXPERTS
    | {"head_dim": 32, "sliding_window": 33, "max_position_embeddings": 131072},
    "qwen3_moe": LLAMA_SIZES | EXPERTS,
    "qwen3_5_moe_text": LLAMA_SIZES | SHARED_EXPERT,
    "qwen3_next": LLAMA_SIZES | SHARED_EXPERT,
    "gpt2": GPT2_SIZES,
    "qwen3_5_text": LLAMA_SIZES | QWEN3_5_SIZES,
    "gemma3_text": LLAMA_SIZES | GEMMA3_SIZES,
    "gemma4_text": LLAMA_SIZES
    | GEMMA4_SIZES
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 256},
    "gemma4_unified_text": LLAMA_SIZES | GEMMA4_SIZES,
    "muse_glimmer_text": LLAMA_SIZES | {"head_dim": 32, "sliding_window": 33},
}
ENCODER = {"hidden_size": 16, "intermediate_size": 16}
ONE_LAYER = ENCODER | {"num_hidden_layers": 1, "num_attention_heads": 1}
VISION_SIZES = {
    "qwen3_5": ENCODER | {"depth": 1, "num_heads": 1, "out_hidden_size": 128},
    "qwen3_5_moe": ENCODER | {"depth": 1, "num_heads": 1, "out_hidden_size": 128},
    "gemma3": ONE_LAYER,
    "gemma4": ONE_LAYER | {"num_key_value_heads": 1, "position_embedding_size": 16},
    "gemma4_unified": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 16},
    "mistral3": ONE_LAYER | {"model_type": "pixtral", "image_size": 28},
    "muse_glimmer": ONE_LAYER | {"pos_emb_height": 2, "pos_emb_width": 2},
}
PROJECTOR_SIZES = {"muse_glimmer": {"out_hidden_size": 64, "projector_hidden_size": 32}}


def randomise(model):
    """Gives every weight a share in the logits.

    transformers starts with zero biases, unit gains and matrices so small that attention is
    nearly uniform, which would hide a dropped bias, a swapped norm or a wrong rotation.
    """
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.3)
        elif name.endswith("A_log"):
            parameter.data.normal_(-3, 2)  # some heads forget at once, and some hardly ever
        elif name.endswith("sinks"):
            parameter.data.normal_(2, 2)
        elif parameter.ndim < 2:
            parameter.data.normal_(int(parameter.any()), 0.3)  # a gain of 1 + w starts at zero
        else:
            inputs = parameter.shape[0 if ".c_" in name else -1]  # GPT-2's Conv1D is transposed
            parameter.data.normal_(0, 1 / math.sqrt(inputs))
    for module in model.modules():
        if hasattr(module, "layer_scalar"):  # Gemma 4, whose gains do the work of 1/√d
            module.layer_scalar.uniform_(0.6, 1.4)
            module.self_attn.q_norm.weight.data /= math.sqrt(module.self_attn.head_dim)
    return model.eval()


def experts_of(model):
    """The modules that hold a layer's experts as two stacks, by name."""
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def stack_of(experts, name):
    """A view of [experts, outputs, inputs]."""
    stack = getattr(experts, name).data
    return stack.mT if experts.is_transposed else stack


def widen_routing_margins(model):
    """Leaves no near tie, at which rounding could choose another expert than the oracle does.

    Each expert gets an element of the residual stream that only the embedding writes, and that its
    router's row alone reads. It is positive for the experts that a token is to choose, and negative
    for the rest. No rounding changes a sign. Each layer deals the elements out in its own way.
    """
    if not (all_experts := experts_of(model)):
        return model
    config = model.config.get_text_config()
    count = next(iter(all_experts.values())).num_experts
    chosen = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
    embedding = model.get_input_embeddings().weight.data
    shape = len(embedding), count
    signs = torch.where(torch.rand(shape).argsort() < chosen, 1, -1)
    embedding[:, :count] = signs * (0.5 + torch.rand(shape)) * embedding.float().std()

    for experts in all_experts.values():
        stack_of(experts, "down_proj")[:, :count] = 0
    for name, parameter in model.named_parameters():
        values = parameter.data
        if re.search(r"\.(o|out|down)_proj\.(weight|bias)$", name):
            values[:count] = 0
        elif name.endswith(("down_proj_bias", "router.bias")):
            values[..., :count] = 0
        elif name.endswith(("mlp.gate.weight", "router.weight", "router.proj.weight")):
            values.zero_()[torch.randperm(count), torch.arange(count)] = 8
        elif name.endswith(("post_attention_layernorm.weight", "router.scale")):
            values[:count].clamp_(min=0.5)
    return model


def model_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_model(model_type, stored="fp32", wrapper=None, **settings):
    """`wrapper` is the type of a multimodal model to put around it."""
    sizes = SIZES.get(model_type, LLAMA_SIZES)
    config = transformers.AutoConfig.for_model(model_type, **NO_SPECIAL_TOKENS | sizes | settings)
    if wrapper:
        config = transformers.AutoConfig.for_model(
            wrapper,
            text_config=config,
            vision_config=dict(VISION_SIZES[wrapper]),
            tie_word_embeddings=config.tie_word_embeddings,
            **PROJECTOR_SIZES.get(wrapper, {}),
        )
    return randomise(model_class(config).from_config(config, dtype=TORCH_DTYPES[stored]))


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
    config = transformers.AutoConfig.from_pretrained(folder)
    return model_class(config).from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def reference_logits(model, tokens, **options):
    """[tokens, vocabulary], widened to float64."""
    output = model(torch.tensor([tokens], device=model.device), use_cache=False, **options)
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


def assert_as_close(ours, theirs, exact, label=""):
    """Both round the same weights, which is most of the error. A maximum is noisier."""
    assert rms_error(ours, exact) <= 1.25 * rms_error(theirs, exact), label
    assert largest_error(ours, exact) <= 2 * largest_error(theirs, exact), label
