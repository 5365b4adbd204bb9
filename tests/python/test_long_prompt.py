"""A prompt of 32,768 tokens, which the GPU takes in chunks, against transformers."""

import pytest
import torch

from tiny_models import largest_error, random_model, random_tokens, reference_logits, rms_error
from warpfuse import InferenceEngine

pytestmark = pytest.mark.gpu

TOKENS = 32768


@pytest.mark.parametrize("head_size", [64, 128])
def test_it_is_as_near_fp32_as_transformers(head_size, tmp_path):
    # With grouped heads, PyTorch would hold the whole matrix of FP32 scores.
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": head_size}
    model = random_model("llama", max_position_embeddings=TOKENS, **heads)
    model.save_pretrained(tmp_path)
    tokens = random_tokens(TOKENS, model.config.vocab_size)
    with InferenceEngine(tmp_path, device="cuda", precision="fp16") as engine:
        ours = engine.logits(tokens)

    model.to("cuda" if torch.cuda.is_available() else "cpu")
    exact = reference_logits(model, tokens)
    for parameter in model.parameters():  # not the RoPE frequencies
        parameter.data = parameter.data.half()
    theirs = reference_logits(model, tokens)
    for part in (slice(None), slice(-2048, None)):
        assert rms_error(ours[part], exact[part]) <= 1.25 * rms_error(theirs[part], exact[part])
    assert largest_error(ours, exact) <= 2 * largest_error(theirs, exact)
