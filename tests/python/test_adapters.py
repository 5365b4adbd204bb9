"""Adapters that peft saved, against peft's own unmerged logits."""

import json
import re
import shutil
import subprocess
import warnings

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tiny_models import (
    edit_json,
    largest_error,
    load_reference,
    random_model,
    random_tokens,
    reference_logits,
)
from warpfuse import InferenceEngine, ModelError, quantize
from warpfuse.cli import main

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
TOKENS = random_tokens(40, 256)

BIASED = {"attention_bias": True, "mlp_bias": True}
TIED = {"tie_word_embeddings": True}
ODD = {"hidden_size": 132, "head_dim": 32, "intermediate_size": 101}
ALL = {"target_modules": "all-linear"}
ENDS = ["embed_tokens", "lm_head"]
DORA = {"use_dora": True}
# The first key that matches wins, and it is not the first in the alphabet.
PATTERNS = {
    "rank_pattern": {r"layers\.1\..*_proj": 1, "^model.layers.0.mlp.up_proj": 7, "proj": 9},
    "alpha_pattern": {"q_proj": 2, "[a-q]_proj": 11.5, "^up_proj": 99},
}
# The family, its settings, the adapter's, and the size of a changed vocabulary.
CASES = {
    "odd sizes": ("llama", ODD, ALL),
    "rsLoRA and patterns": ("llama", {}, ALL | PATTERNS | {"use_rslora": True}),
    "DoRA": ("llama", ODD | BIASED, DORA | {"target_modules": [*ENDS, "v_proj", "down_proj"]}),
    "every bias": ("llama", BIASED, {"bias": "all", "modules_to_save": ["mlp"]}),
    "a bias on B": ("llama", BIASED, ALL | PATTERNS | {"bias": "lora_only", "lora_bias": True}),
    "saved modules": ("llama", {}, {"modules_to_save": [*ENDS, "norm", "down_proj"]}),
    "a tied head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "a tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "a tied head, saved": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "a tied embedding, saved": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "kept tied": ("llama", TIED, {"target_modules": ENDS, "ensure_weight_tying": True}),
    "kept tied, saved": ("llama", TIED, {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "trained tokens": ("llama", TIED, {"trainable_token_indices": [255, TOKENS[3]]}),
    "more tokens": ("llama", TIED, {}, 259),
    "fewer tokens, saved": ("llama", {}, {"modules_to_save": ENDS}, 250),
    "more tokens, a tied head": ("llama", TIED, {"target_modules": ["lm_head"]}, 259),
    "more tokens, a tied embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}, 259),
    "more tokens, trained": ("llama", TIED, {"trainable_token_indices": [258, 256]}, 259),
    "more tokens, trained apart": (
        "llama",
        {},
        {"trainable_token_indices": {"embed_tokens": [258], "lm_head": [257, 256]}},
        259,
    ),
    "gpt2": ("gpt2", {}, DORA | {"target_modules": ["c_attn", "c_proj", "wte", "wpe"]}),
    "gpt2, saved": ("gpt2", {}, {"modules_to_save": ["c_fc", "wpe", "ln_f"]}),
    "phi3": ("phi3", {}, ALL | DORA),
    "qwen3.5": ("qwen3_5_text", {}, ALL),
    "gemma4": (
        "gemma4_text",
        {},
        {"target_modules": ["embed_tokens", "per_layer_projection"], "modules_to_save": ["norm"]},
    ),
    "muse_glimmer": (
        "muse_glimmer_text",
        {"wrapper": "muse_glimmer"},
        {"target_modules": ["gate_proj"], "modules_to_save": ["embed_tokens"]},
    ),
    "qwen3_next": ("qwen3_next", {}, {"target_modules": ["in_proj_qkvz", "in_proj_ba", "o_proj"]}),
}


def save_tuned(folder, family="llama", settings=None, lora=None, vocab_size=None, stored="fp32"):
    """Saves `base` and `adapter` in the folder, and gives the model that peft runs."""
    model = random_model(family, stored, **settings or {})
    model.save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **lora or {})
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(model.float(), config).eval()
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        tuned.save_pretrained(folder / "adapter")
    return tuned


def logits(model, tokens=TOKENS, **options):
    with InferenceEngine(model, **{"device": "cpu", "threads": 2} | options) as engine:
        return engine.logits(tokens)


def assert_near(actual, expected):
    error = largest_error(actual, expected)
    print(f"{error:.1e} from peft")
    assert error < 1e-3


def edit_tensors(folder, drop=(), **changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: tensors[name] for name in tensors if name not in drop}, folder / WEIGHTS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    save_tuned(folder, lora=ALL, stored="bf16")
    return folder


@pytest.fixture
def base(saved):
    return saved / "base"


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved / "adapter", tmp_path / "adapter")


@pytest.mark.parametrize("name", CASES)
def test_logits_match_pefts(tmp_path, device, name):
    tuned = save_tuned(tmp_path, *CASES[name])
    tokens = random_tokens(40, tuned.config.get_text_config().vocab_size)
    actual = logits(tmp_path / "adapter", tokens, device=device, precision="fp32")
    assert_near(actual, reference_logits(tuned, tokens))
    with tuned.disable_adapter():
        assert largest_error(actual, reference_logits(tuned, tokens)) > 0.03


def test_a_real_model_whose_file_has_other_names_matches_peft(gpt2_folder, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder)
    config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True, **ALL)
    tuned = peft.get_peft_model(model, config).eval()
    tuned.save_pretrained(tmp_path)
    assert_near(logits(gpt2_folder, adapter=tmp_path), reference_logits(tuned, TOKENS))


def test_a_vision_encoders_share_is_left_out_with_a_warning(tmp_path):
    tuned = save_tuned(tmp_path, "gemma3_text", {"wrapper": "gemma3"}, ALL)
    with pytest.warns(RuntimeWarning, match='also changes "vision_tower"'):
        actual = logits(tmp_path / "adapter")
    assert_near(actual, reference_logits(tuned, TOKENS))


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [3]},
    ],
    ids=["LoRA", "trained tokens"],
)
def test_a_change_that_bypasses_the_embeddings_norm_is_refused(tmp_path, lora):
    save_tuned(tmp_path, "muse_glimmer_text", {"wrapper": "muse_glimmer"}, lora)
    with pytest.raises(ModelError, match="changes the embedding, which PEFT trains past"):
        logits(tmp_path / "adapter")


@pytest.mark.parametrize("name", ["more tokens, trained", "kept tied, saved"])
def test_ends_that_stay_equal_are_held_once(tmp_path, name):
    save_tuned(tmp_path, *CASES[name])
    with (
        InferenceEngine(tmp_path / "base", device="cpu") as plain,
        InferenceEngine(tmp_path / "adapter", device="cpu") as tuned,
    ):
        assert tuned.info.weight_bytes - plain.info.weight_bytes < 64 * 128 * 4


def share_kept(base, adapter, merged, precision, **options):
    """Of the adapter's change to the FP32 logits, along its own direction."""
    tokens = random_tokens(400, 256)
    exact, rounded = (
        logits(tuned, tokens, **each) - logits(base, tokens, **each)
        for tuned, each in (
            (adapter, {"precision": "fp32"}),
            (merged, {"precision": precision, **options}),
        )
    )
    share = np.vdot(rounded, exact) / np.vdot(exact, exact)
    print(f"{share:.0%} of the change is kept")
    return share


@pytest.mark.parametrize(
    ("precision", "alpha"), [("auto", 0.03), ("fp16", 0.005), ("int8", 0.1), ("int4", 1)]
)
def test_a_change_below_the_weights_rounding_step_keeps_its_size(base, adapter, precision, alpha):
    edit_json(adapter / CONFIG, lora_alpha=alpha)
    assert share_kept(base, adapter, adapter, precision) == pytest.approx(1, abs=0.2)


@pytest.mark.gpu
def test_such_a_change_survives_a_gpu_narrowing_a_base_in_fp32(base, adapter, tmp_path):
    load_reference(base).save_pretrained(wide := tmp_path / "wide")
    edit_json(adapter / CONFIG, lora_alpha=0.005, base_model_name_or_path=str(wide))
    assert share_kept(wide, adapter, adapter, "auto", device="cuda") == pytest.approx(1, abs=0.2)


def test_rounding_to_the_nearest_would_lose_such_a_change(base, adapter, tmp_path):
    edit_json(adapter / CONFIG, lora_alpha=0.03)
    tuned = peft.PeftModel.from_pretrained(load_reference(base), adapter)
    tuned.merge_and_unload().bfloat16().save_pretrained(tmp_path / "merged")
    assert share_kept(base, adapter, tmp_path / "merged", "fp32") < 0.7


def test_the_base_keeps_its_type_and_threads_change_nothing(base, adapter):
    with InferenceEngine(base, adapter=adapter, device="cpu", threads=1) as engine:
        assert engine.info.precision == "bf16"
        assert np.array_equal(engine.logits(TOKENS), logits(adapter, threads=3))


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_its_own_tokens_and_template_outrank_the_bases(tmp_path, has_tokenizer_json):
    save_tuned(tmp_path, vocab_size=257)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    letters = tokenizers.models.BPE({chr(index + 48): index for index in range(256)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.chat_template = "0{{ messages[0].content }}"
    tokenizer.save_pretrained(base)
    conversation = [{"role": "user", "content": "1"}]
    with InferenceEngine(adapter, device="cpu") as engine:
        assert engine.chat(conversation, max_tokens=1).prompt_tokens == 2

    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "00{{ messages[0].content }}{{ eos_token }}"
    tokenizer.save_pretrained(adapter)
    if not has_tokenizer_json:
        (adapter / "tokenizer.json").unlink()
        (adapter / "added_tokens.json").write_text('{"<end>": 256}')
    with InferenceEngine(adapter, device="cpu") as engine:
        assert engine.tokenize("1<end>") == [1, 256]
        assert list(engine.info.eos_token_ids) == [256]
        assert engine.chat(conversation, max_tokens=1).prompt_tokens == 4


def test_both_commands_merge_it(cli, base, adapter, capfd):
    with InferenceEngine(adapter, device="cpu") as engine:
        expected = engine.complete([1, 2], max_tokens=8).token_ids
    flags = ["--prompt-ids", "1,2", "--max-tokens", "8", "--device", "cpu", "--json"]
    for model in ([str(adapter)], [str(base), "--adapter", str(adapter)]):
        native = subprocess.run([cli, "generate", *model, *flags], capture_output=True, check=True)
        assert main(["generate", *model, *flags]) == 0
        for output in (native.stdout, capfd.readouterr().out):
            assert json.loads(output)["token_ids"] == list(expected)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "loftq"},
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 1], [0, 2]]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"use_qalora": True},
        {"kasa_config": {"beta": 1}},
        {"use_the_next_variant": True},
        {"lora_bias": True, "use_dora": True},
        {"r": 0},
        {"lora_alpha": float("nan")},
        {"alpha_pattern": {"(": 1}},
        {"base_model_name_or_path": "/absent"},
        {"base_model_name_or_path": None},
    ],
    ids=str,
)
def test_a_setting_that_would_be_wrong_is_refused_by_name(run_cli, adapter, setting):
    edit_json(adapter / CONFIG, **setting)
    named = f'"{next(iter(setting))}[".]'
    with pytest.raises(ModelError, match=named):
        logits(adapter)
    assert re.search(named, run_cli("info", adapter, status=1).stderr)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"r": 5}, {}, r"lora_A.weight\" has the shape \[4, 128\], but .* \[5, 128\]"),
        (DORA, {}, "lacks a tensor for .*lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, {}, 'lacks a tensor for "lm_head.weight"'),
        ({}, {"drop": [f"{Q_PROJ}.lora_B.weight"]}, "lacks a tensor for .*q_proj.lora_B"),
        ({}, {"drop": [f"{Q_PROJ}.lora_A.weight"]}, 'q_proj.lora_B.weight" has no place'),
        ({}, {f"{Q_PROJ}.lora_B.bias": torch.ones(128)}, 'lora_B.bias" has no place'),
        ({}, {"model.layers.2.mlp.up_proj.lora_A.weight": torch.ones(4, 128)}, "has no place"),
        ({}, {"layers.0.self_attn.q_proj.lora_A.weight": torch.ones(4, 128)}, "the same place"),
        ({}, {"lm_head.weight": torch.ones(300, 128)}, "resizes the vocabulary, but not"),
        ({}, {f"{Q_PROJ}.lora_B.weight": torch.full((128, 4), torch.nan)}, "q_proj is infinite"),
        (
            {"trainable_token_indices": [256]},
            {"embed_tokens.trainable_tokens_delta": torch.ones(1, 128)},
            "but the model has 256 tokens",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused(adapter, settings, tensors, message):
    edit_json(adapter / CONFIG, **settings)
    edit_tensors(adapter, **tensors)
    with pytest.raises(ModelError, match=message):
        logits(adapter)


def test_an_adapter_without_usable_weights_is_refused(adapter):
    save_file({}, adapter / WEIGHTS)
    with pytest.raises(ModelError, match="has no tensors of a text model"):
        logits(adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(ModelError, match="is a PyTorch pickle"):
        logits(adapter)


def test_a_base_that_is_stored_quantised_is_refused(base, adapter, tmp_path):
    base = shutil.copytree(base, tmp_path / "base")
    edit_json(base / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(ModelError, match="stored quantised, which an adapter cannot be merged"):
        logits(base, adapter=adapter)


def test_what_is_not_one_base_and_one_adapter_is_refused(base, adapter):
    with pytest.raises(ModelError, match=r"is no folder with an adapter_config\.json"):
        logits(base, adapter=base)
    with pytest.raises(ValueError, match="is an adapter itself"):
        logits(adapter, adapter=adapter)
    with pytest.raises(TypeError, match="adapter must be a Hugging Face id or a path"):
        logits(base, adapter=[adapter])


def test_quantize_refuses_an_adapter(adapter, tmp_path):
    with pytest.raises(ModelError, match="is an adapter, which quantize does not merge"):
        quantize(adapter, tmp_path / "out")


def test_whole_weights_beside_an_adapter_need_both_arguments(base, adapter):
    expected = logits(adapter)
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    with pytest.raises(ModelError, match="may or may not include"):
        logits(adapter)
    assert np.array_equal(logits(adapter, adapter=adapter), expected)


def test_perplexity_takes_an_adapter_as_its_own_reference(cli, adapter, tmp_path):
    letters = tokenizers.models.BPE({chr(index + 48): index for index in range(256)}, [])
    tokenizers.Tokenizer(letters).save(str(adapter / "tokenizer.json"))
    (tmp_path / "text.txt").write_text("0123456789")
    flags = ["--against", "fp32", "--device", "cpu", "--json"]
    command = [cli, "perplexity", adapter, tmp_path / "text.txt", *flags]
    assert json.loads(subprocess.check_output(command))["mean_kl"] < 0.01
