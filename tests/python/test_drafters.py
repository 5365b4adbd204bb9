"""Each drafter's logits against an outside implementation, over rounds that are partly right.

Equal output proves nothing about a drafter, since a wrong one is only slower.
"""

import importlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tiny_models import (
    LLAMA_SIZES,
    edit_json,
    largest_error,
    random_model,
    random_tokens,
    randomise,
    reference_logits,
)
from warpfuse import InferenceEngine, ModelError, SamplingParams
from warpfuse.sampling import to_native

VOCAB, WIDTH = LLAMA_SIZES["vocab_size"], LLAMA_SIZES["hidden_size"]
PROMPT = random_tokens(120, VOCAB)  # so that the drafts cross the edge of a page
BLOCK, MASK, DEPTHS = 5, 7, [1, 3]
TOLERANCE = 2e-4

# Greedy between two tokens, so that a random drafter is often right and its draws are known here.
ALLOWED = [10, 20]
SETTINGS = {"max_tokens": 40, "logit_bias": dict.fromkeys(ALLOWED, 100)}


def best_allowed(logits):
    return ALLOWED[int(np.argmax(logits[ALLOWED]))]


def check_drafts(folder, device, draft, drafter, **options):
    """`draft(tokens)` yields the logits for each token after those, given the best before it."""
    with InferenceEngine(folder, device=device, precision="fp32", speculate=4, **options) as engine:
        assert engine.info.drafter == drafter
        result = engine.complete(PROMPT, **SETTINGS)
        ours = engine._engine.draft_logits(PROMPT, to_native(SamplingParams(**SETTINGS)))
    with InferenceEngine(folder, device=device, precision="fp32", speculate=0) as engine:
        assert engine.complete(PROMPT, **SETTINGS).token_ids == result.token_ids
    assert len(ours) == result.drafted_tokens

    tokens = PROMPT + result.token_ids
    anchors = sorted({anchor for anchor, _ in ours})
    assert len(set(np.diff(anchors))) > 2, "rounds kept different numbers of tokens"
    for anchor in anchors:
        if anchor + BLOCK >= len(tokens):  # where a block is cut short
            break
        with torch.no_grad():
            for index, theirs in zip(range(4), draft(tokens[: anchor + 1]), strict=False):
                logits = np.array(ours[anchor, index])
                has_logit = np.isfinite(theirs)
                assert (logits[~has_logit] < -1e20).all()
                assert largest_error(logits[has_logit], theirs[has_logit]) <= TOLERANCE


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = random_model("llama", num_hidden_layers=4)
    folder = tmp_path_factory.mktemp("target")
    model.save_pretrained(folder)
    return model, folder


def test_a_smaller_model(target, device, tmp_path):
    smaller = random_model("qwen3", hidden_size=64, head_dim=16, vocab_size=VOCAB + 8)
    smaller.save_pretrained(tmp_path)

    def draft(tokens):
        while True:
            yield (logits := reference_logits(smaller, tokens)[-1, :VOCAB])
            tokens = [*tokens, best_allowed(logits)]

    check_drafts(target[1], device, draft, "model", draft_model=tmp_path)


class MtpHead(torch.nn.Module):
    """transformers' own layer and norms, wired as vLLM wires them."""

    def __init__(self, model_type):
        super().__init__()
        self.body = random_model(
            model_type, num_hidden_layers=1, layer_types=["full_attention"]
        ).model
        self.pre_fc_norm_embedding = type(self.body.norm)(WIDTH)
        self.pre_fc_norm_hidden = type(self.body.norm)(WIDTH)
        self.fc = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, embeddings, states):
        both = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)
        return self.body(inputs_embeds=self.fc(torch.cat(both, -1)), use_cache=False)[0]


def save_with_mtp_head(model_type, folder):
    model, head = random_model(model_type), MtpHead(model_type)
    randomise(torch.nn.ModuleList([head, model]))
    model.save_pretrained(folder)
    own = {"mtp." + name.removeprefix("body."): value for name, value in head.state_dict().items()}
    del own["mtp.embed_tokens.weight"]
    file = folder / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(file).items()} | own, file)
    return model, head


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_an_mtp_head(model_type, device, tmp_path):
    model, head = save_with_mtp_head(model_type, tmp_path)

    def draft(tokens):
        states = model.model(torch.tensor([tokens[:-1]]), use_cache=False)[0]
        while True:
            state = head(model.model.embed_tokens(torch.tensor([tokens[1:]])), states)[:, -1:]
            yield (logits := model.lm_head(state)[0, 0].numpy())
            tokens, states = [*tokens, best_allowed(logits)], torch.cat([states, state], 1)

    check_drafts(tmp_path, device, draft, "mtp")


def test_a_model_runs_without_an_mtp_head_that_is_damaged(tmp_path):
    save_with_mtp_head("qwen3_5_text", tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = load_file(file)
    save_file({name: tensors[name].clone() for name in tensors if name != "mtp.fc.weight"}, file)
    with pytest.warns(RuntimeWarning, match=r'MTP head is unusable.*"mtp.fc.weight"'):
        engine = InferenceEngine(tmp_path, device="cpu")
    with engine:
        assert engine.info.drafter == "lookup"


@pytest.fixture(scope="module")
def speculators():
    if "WARPFUSE_PACKERS" not in os.environ:
        pytest.skip("needs WARPFUSE_PACKERS, which scripts/test.sh sets and fills")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(os.environ["WARPFUSE_PACKERS"])
        return importlib.import_module("speculators.models")


def random_block_drafter(speculators, model, kind, layers=None, tokens=VOCAB, **settings):
    layer_config = transformers.Qwen3Config(**LLAMA_SIZES | {"head_dim": 32} | (layers or {}))
    layer_config._attn_implementation = "eager"
    config = getattr(speculators, f"{kind}SpeculatorConfig")(
        transformer_layer_config=layer_config,
        draft_vocab_size=tokens,
        block_size=BLOCK,
        aux_hidden_state_layer_ids=DEPTHS,
        mask_token_id=MASK,
        **settings,
    )
    drafter = randomise(getattr(speculators, f"{kind}DraftModel")(config)).eval()
    drafter.embed_tokens.weight.data = model.model.embed_tokens.weight.data.clone()
    if tokens == VOCAB:
        drafter.lm_head.weight.data = model.lm_head.weight.data.clone()
    else:
        drafter.d2t += torch.arange(tokens)  # every second token
    return drafter


def drafts_of_block(model, drafter):
    config = drafter.config
    ids = torch.arange(config.draft_vocab_size) + (0 if drafter.d2t is None else drafter.d2t)

    def draft(tokens):
        padded = torch.tensor([tokens + [0] * BLOCK])
        states = model(padded, use_cache=False, output_hidden_states=True).hidden_states
        is_anchor = torch.arange(padded.shape[1])[None] == len(tokens) - 1
        hidden, rows, *_ = drafter._backbone_forward(
            torch.cat([states[depth] for depth in DEPTHS], -1),
            padded,
            is_anchor,
            states[-1],
            torch.zeros_like(padded),
            max_anchors=1,
        )
        previous = tokens[-1]
        for row in rows[0, 0 if config.sample_from_anchor else 1 :]:
            if markov := getattr(drafter, "markov_head", None):
                bias = markov.block_bias(
                    prev_token_ids=torch.tensor(previous), hidden_states=hidden
                )
                row = row + bias
            logits = torch.full([VOCAB], -torch.inf).index_copy(0, ids, row).numpy()
            yield logits
            previous = best_allowed(logits)

    return draft


def windowed(size):
    types = ["sliding_attention", "full_attention"]
    return {"layer_types": types, "use_sliding_window": True, "sliding_window": size}


BLOCK_DRAFTERS = {
    "dflash": {"kind": "DFlash"},
    "dflash-causal-window": {"kind": "DFlash", "layers": windowed(512)},
    "dspark": {"kind": "DSpark", "markov_rank": 24},
    "dspark-own-head-short-window": {
        "kind": "DSpark",
        "markov_rank": 24,
        "tokens": VOCAB // 2,
        "sample_from_anchor": False,
        "layers": windowed(16) | {"attention_bias": True},
        "sliding_window_non_causal": True,
    },
}


@pytest.mark.parametrize("name", BLOCK_DRAFTERS)
def test_a_block_drafter_saved_by_speculators(speculators, target, name, device, tmp_path):
    model, folder = target
    drafter = random_block_drafter(speculators, model, **BLOCK_DRAFTERS[name])
    drafter.save_pretrained(tmp_path)
    check_drafts(folder, device, drafts_of_block(model, drafter), name[:6], draft_model=tmp_path)


def save_as_authors_do(drafter, folder):
    """z-lab's DFlash has no embedding or head, and DeepSeek's DSpark has both."""
    own = {"target_layer_ids": [depth - 1 for depth in DEPTHS], "mask_token_id": MASK}
    if hasattr(drafter, "markov_head"):
        keys = own | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 24}
        left_out = ("verifier",)
    else:
        keys = {"architectures": ["DFlashDraftModel"], "dflash_config": own}
        left_out = ("verifier", "embed_tokens", "lm_head")
    drafter.config.transformer_layer_config.save_pretrained(folder)
    edit_json(folder / "config.json", block_size=BLOCK, num_target_layers=4, **keys)
    tensors = drafter.state_dict()
    save_file(
        {name: tensors[name] for name in tensors if not name.startswith(left_out)},
        folder / "model.safetensors",
    )


@pytest.mark.parametrize("name", ["dflash", "dspark"])
def test_a_block_drafter_as_its_authors_save_it(speculators, target, name, tmp_path):
    model, folder = target
    drafter = random_block_drafter(speculators, model, **BLOCK_DRAFTERS[name])
    save_as_authors_do(drafter, tmp_path)
    check_drafts(folder, "cpu", drafts_of_block(model, drafter), name, draft_model=tmp_path)


@pytest.fixture(scope="module")
def dspark_folder(speculators, target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dspark")
    drafter = random_block_drafter(speculators, target[0], **BLOCK_DRAFTERS["dspark"])
    save_as_authors_do(drafter, folder)
    return folder


def test_a_drafter_is_quantised_like_its_model_and_shares_its_tables(target, dspark_folder):
    def added_bytes(precision):
        options = {"device": "cpu", "precision": precision, "max_context": 128}
        with (
            InferenceEngine(target[1], **options) as alone,
            InferenceEngine(target[1], draft_model=dspark_folder, **options) as both,
        ):
            assert both.info.bits_per_weight == alone.info.bits_per_weight
            return both.info.weight_bytes - alone.info.weight_bytes

    tensors = load_file(dspark_folder / "model.safetensors")
    assert added_bytes("fp32") < sum(tensor.nbytes for tensor in tensors.values())
    assert added_bytes("int4") < added_bytes("fp32") / 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, '"hidden_size" is 64, but the model\'s hidden size is 128'),
        ({"vocab_size": 300}, '"vocab_size" is 300, but the model\'s vocabulary is 256'),
        ({"num_target_layers": 36}, "number of layers is 4; give the model that the drafter"),
        ({"target_layer_ids": [1, 9]}, "is 9, but the model has 4 layers"),
        ({"target_layer_ids": [2, 0]}, "in ascending order"),
        ({"target_layer_ids": [1, 1]}, "in ascending order"),
        ({"target_layer_ids": [0, 1, 2]}, r'"fc.weight" .*\[128, 384\]'),
        ({"mask_token_id": 256}, '"mask_token_id" is 256, but the model has 256 tokens'),
        ({"block_size": 64}, '"block_size" is 64'),
        ({"markov_head_type": "rnn"}, '"rnn", which is not supported'),
        ({"speculators_model_type": "eagle3"}, '"eagle3", which is not supported'),
        ({"architectures": ["DFlash2DraftModel"]}, '"DFlash2DraftModel", which is not supported'),
    ],
    ids=str,
)
def test_a_drafter_that_does_not_fit_is_refused(target, dspark_folder, changes, message, tmp_path):
    shutil.copytree(dspark_folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        InferenceEngine(target[1], device="cpu", draft_model=tmp_path)


@pytest.mark.parametrize(
    "offsets",
    [
        None,
        torch.arange(127),
        torch.arange(128).int(),
        torch.arange(128) - 1,
        2 * torch.arange(128),
    ],
    ids=["missing", "short", "I32", "below", "beyond"],
)
def test_a_smaller_head_needs_a_map_into_the_vocabulary(target, dspark_folder, offsets, tmp_path):
    tensors = load_file(dspark_folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"][:128]
    if offsets is not None:
        tensors["d2t"] = offsets
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(Path(shutil.copy(dspark_folder / "config.json", tmp_path)), draft_vocab_size=128)
    with pytest.raises(ModelError, match='is 128, so the tensor "d2t" must have as many I64'):
        InferenceEngine(target[1], device="cpu", draft_model=tmp_path)


def test_a_drafter_is_no_model(dspark_folder):
    with pytest.raises(ModelError, match=r"only drafts for another model.*this as draft_model"):
        InferenceEngine(dspark_folder, device="cpu")


def test_a_draft_model_needs_the_tokenizer_and_no_recurrence(gpt2_folder, smollm2_folder, tmp_path):
    with pytest.raises(ModelError, match="has another tokenizer than the model"):
        InferenceEngine(gpt2_folder, device="cpu", draft_model=smollm2_folder)
    random_model("qwen3_5_text").save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="has recurrent layers, which cannot draft"):
        InferenceEngine(gpt2_folder, device="cpu", draft_model=tmp_path)
