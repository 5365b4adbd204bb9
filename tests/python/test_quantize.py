"""What `quantize` writes: its format, its quality, and the text that it calibrates on."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from calibration import LINES, QUICK, TEXT, add_tokenizer
from tiny_models import (
    GEMMA4_EXPERTS,
    edit_json,
    largest_error,
    load_reference,
    log_softmax,
    random_model,
    random_tokens,
    reference_logits,
    widen_routing_margins,
)
from warpfuse import Error, InferenceEngine, ModelError, _native, quantize
from warpfuse.quantization import gptq, shards
from warpfuse.quantization.mixture import Expert, MixturePass
from warpfuse.quantization.settings import Settings
from warpfuse.quantization.tensors import BF16, FP16, read_stacked, rounded
from warpfuse.quantization.text import cut_text

TOKENS = random_tokens(200, 256)

SHARED_CACHE = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GRANITE_FACTORS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2,
}
# With random weights the usual factor leaves attention so sharp that its flips hide other errors.
GLIMMER = {"wrapper": "muse_glimmer", "qk_scale_factor": 1.0}
ONE_LAYER = {"num_hidden_layers": 1}
MODELS = {
    "llama": ("llama", "bf16", {"mlp_bias": True, "attention_bias": True}),
    "mistral": ("mistral", "fp16", {"sliding_window": 24}),
    "qwen2": ("qwen2", "fp32", {"tie_word_embeddings": True}),
    "qwen3, with a smaller group": ("qwen3", "bf16", {"head_dim": 32, "intermediate_size": 160}),
    "phi3": ("phi3", "bf16", {"num_hidden_layers": 1, "sliding_window": 24}),
    "smollm3": ("smollm3", "bf16", {"no_rope_layer_interval": 2}),
    "qwen3.5, wrapped": ("qwen3_5_text", "bf16", {"wrapper": "qwen3_5"}),
    "gemma3, wrapped": ("gemma3_text", "bf16", {"wrapper": "gemma3", "intermediate_size": 160}),
    "gemma4, wrapped": ("gemma4_text", "bf16", {"wrapper": "gemma4"} | SHARED_CACHE),
    "gemma4_unified": ("gemma4_unified_text", "fp32", KEYS_AS_VALUES),
    "granite": ("granite", "bf16", {"num_hidden_layers": 1} | GRANITE_FACTORS),
    "muse_glimmer": ("muse_glimmer_text", "bf16", GLIMMER),
    "mixtral": ("mixtral", "bf16", ONE_LAYER),
    "qwen3_moe": ("qwen3_moe", "fp32", {"mlp_only_layers": [0], "moe_intermediate_size": 96}),
    "qwen3_next": ("qwen3_next", "bf16", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", "bf16", {"wrapper": "qwen3_5_moe"}),
    "granitemoe": ("granitemoe", "bf16", ONE_LAYER | GRANITE_FACTORS),
    "gemma4 with experts": ("gemma4_text", "bf16", GEMMA4_EXPERTS),
    "gpt_oss": ("gpt_oss", "bf16", ONE_LAYER | {"swiglu_limit": 1.0}),
    "gpt2": ("gpt2", "fp32", {}),
    "a short last group": ("llama", "bf16", {"intermediate_size": 100}),
}
REFUSED_BY_TRANSFORMERS = {
    "gpt2": "Conv1D layers: use warpfuse",
    "a short last group": "divis",
} | dict.fromkeys(["granitemoe", "gemma4 with experts", "gpt_oss"], "experts: use warpfuse")
# One sequence tells too little about the inputs of these.
LONGER = {"qwen3.5, wrapped": 8192, "gemma3, wrapped": 4096, "gemma4, wrapped": 4096}
LONGER |= dict.fromkeys(["muse_glimmer", "qwen3_moe", "qwen3_next", "qwen3_5_moe"], 4096)


def options_for(name):
    return QUICK | {"calibration_tokens": LONGER.get(name, 1024)}


def save(folder, model_type="llama", stored="bf16", **settings):
    widen_routing_margins(random_model(model_type, stored, **settings)).save_pretrained(folder)
    return folder


def logits(folder, **options):
    with InferenceEngine(folder, device="cpu", dtype="fp32", threads=1, **options) as engine:
        return engine.logits(TOKENS)


def divergence(reference, other):
    expected, actual = log_softmax(reference), log_softmax(other)
    return (np.exp(expected) * (expected - actual)).sum(axis=1).mean()


def assert_beats_quantising_at_load(source, result, share=0.85):
    reference = reference_logits(load_reference(source), TOKENS)
    at_load = divergence(reference, logits(source, precision="int4"))
    assert divergence(reference, logits(result, precision="int4")) < share * at_load


def run_mixture(spec, stream):
    mixture = MixturePass(spec, stream, BF16)
    for index, expert in enumerate(spec.experts):
        mixture.routed.add(index, Expert.read(expert, mixture.rule, BF16))
    if spec.shared:
        mixture.shared.add(0, Expert.read(spec.shared, mixture.rule, BF16))
    mixture.finish()


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return add_tokenizer(save(tmp_path_factory.mktemp("source"), num_hidden_layers=1))


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """Gives the source and the result for a name in MODELS."""
    made = {}

    def make(name):
        if name not in made:
            model_type, stored, settings = MODELS[name]
            folder = save(tmp_path_factory.mktemp("source"), model_type, stored, **settings)
            made[name] = folder, quantize(folder, folder / "int4", **options_for(name))
        return made[name]

    return make


@pytest.mark.parametrize("name", MODELS)
def test_calibration_beats_quantising_at_load(quantized, name):
    # A random recurrence gains less, and symmetric experts start from behind.
    shares = {"qwen3.5, wrapped": 0.95, "qwen3_next": 1, "qwen3_5_moe": 1}
    assert_beats_quantising_at_load(*quantized(name), shares.get(name, 0.85))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in REFUSED_BY_TRANSFORMERS])
def test_transformers_loads_the_result_and_agrees(quantized, tmp_path, name):
    _, result = quantized(name)
    # It rounds dequantised experts to the type of their scales.
    tensors = load_file(result / "model.safetensors")
    tensors |= {key: tensors[key].float() for key in tensors if re.search("experts.*scale", key)}
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(result / "config.json", tmp_path)
    assert largest_error(logits(result), reference_logits(load_reference(tmp_path), TOKENS)) < 1e-4


@pytest.mark.parametrize(("name", "reason"), REFUSED_BY_TRANSFORMERS.items())
def test_transformers_refuses_a_result_that_it_cannot_run(quantized, name, reason):
    _, result = quantized(name)
    with pytest.raises(ValueError, match=reason):
        reference_logits(load_reference(result), TOKENS)


@pytest.mark.parametrize("precision", ["auto", "int4"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_folder_of_the_first_release_gives_the_logits_that_it_gave(name, precision):
    """That release wrote the folders from `random_model`, and then computed these logits.

    In FP32 only the order of sums depends on the processor, which moves them by about 1e-6.
    """
    stored = Path(__file__).with_name("quantized_v1")
    expected = np.load(stored / f"{name}_logits.npz")[precision]
    with InferenceEngine(stored / name, device="cpu", precision=precision, dtype="fp32") as engine:
        assert largest_error(engine.logits(list(range(0, 32, 2))), expected) < 2e-5


def test_the_result_does_not_name_the_sources_weights(tmp_path):
    source = save(tmp_path / "source", num_hidden_layers=1)
    expected = weights_of(quantize(source, tmp_path / "plain", **QUICK))
    (source / "model.safetensors").rename(source / "tuned.safetensors")
    edit_json(source / "config.json", transformers_weights="tuned.safetensors")
    result = quantize(source, tmp_path / "out", **QUICK)
    assert weights_of(result) == expected
    assert np.array_equal(logits(result), logits(tmp_path / "plain"))


def test_transformers_finds_each_group_size_where_names_lack_their_prefix(tmp_path):
    source = save(tmp_path / "source", num_hidden_layers=1, intermediate_size=160)
    file = source / "model.safetensors"
    save_file({name.removeprefix("model."): each for name, each in load_file(file).items()}, file)
    result = quantize(source, tmp_path / "out", **QUICK)
    assert largest_error(logits(result), reference_logits(load_reference(result), TOKENS)) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "qwen3.5, wrapped",
        "gemma4, wrapped",
        "muse_glimmer",
        "qwen3_moe",
        "qwen3_next",
        "gemma4 with experts",
        "gpt_oss",
    ],
)
def test_sublayers_with_the_stored_matrices_make_up_the_model(quantized, name):
    """Calibration would still give a usable result if it ran some other model."""
    source, _ = quantized(name)
    model = _native.SourceModel(source)
    stream = np.empty((len(TOKENS), model.hidden_size), np.float32)
    model.embed(TOKENS, stream)
    streams = {None: None}
    for index, spec in enumerate(model.sublayers):
        streams[index] = stream.copy()
        if isinstance(spec, _native.MixtureSpec):
            run_mixture(spec, stream)
            continue
        weights = (
            read_stacked(each.matrices + each.kept, BF16) for each in (spec.first, spec.last)
        )
        sublayer = _native.Sublayer(model, index, *weights, len(TOKENS), 1)
        sublayer.run(stream, TOKENS, streams[spec.cache_of])

    reference, seen = load_reference(source), []
    reference.get_decoder().norm.register_forward_pre_hook(lambda _, given: seen.extend(given))
    reference_logits(reference, TOKENS)
    assert largest_error(stream, seen[0][0].numpy()) < 1e-3


def test_what_is_not_quantised_is_kept(quantized):
    source, result = quantized("qwen3.5, wrapped")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, result))
    copied = [name for name in before if re.search(r"visual\.|conv1d|A_log|dt_bias", name)]
    assert len(copied) > 10
    assert all(before[name].equal(after[name]) for name in copied)
    gates = {after[name].dtype for name in before if re.search(r"in_proj_[ab]\.", name)}
    assert gates == {torch.bfloat16}


@pytest.mark.parametrize("name", ["qwen3_next", "granitemoe", "gemma4 with experts", "gpt_oss"])
def test_routers_are_kept_and_no_stack_of_experts_is_left(quantized, name):
    before, after = (load_file(each / "model.safetensors") for each in quantized(name))
    routers = [name for name in before if re.search(r"router\.|(mlp\.|expert_)gate\.", name)]
    assert routers
    assert all(before[name].equal(after[name]) for name in routers)
    assert not [name for name in after if after[name].ndim == 3 and "conv1d" not in name]


def test_an_expert_that_gets_no_row_still_gains_from_calibration(tmp_path):
    """Each token has one expert, and the text lacks the tokens of the first."""
    model = random_model("mixtral", "bf16", num_experts_per_tok=1, **ONE_LAYER)
    embedding = widen_routing_margins(model).model.embed_tokens.weight.data
    basis = torch.randn(24, 122) / 55  # as in a trained model, some directions count for little
    embedding[:, 6:] = torch.randn(256, 24) @ basis
    model.model.layers[0].self_attn.o_proj.weight.data.zero_()
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    is_rare = embedding[:, 0].sign() != embedding[0, 0].sign()  # the opening token's is common
    assert 20 < is_rare.sum() < 60
    model.save_pretrained(tmp_path)
    common = [letters[token] for token in range(94) if not is_rare[token]]
    (text := tmp_path / "text").write_text("".join(random.Random(0).choices(common, k=1100)))
    result = quantize(add_tokenizer(tmp_path), tmp_path / "out", calibration=text, **QUICK)

    rows = is_rare.numpy()[TOKENS]
    exact = logits(tmp_path)[rows]
    at_load, calibrated = (logits(each, precision="int4")[rows] for each in (tmp_path, result))
    assert divergence(exact, calibrated) < 0.85 * divergence(exact, at_load)


def test_a_source_without_its_vision_shard_gives_the_same_text_model(quantized, tmp_path):
    whole, expected = quantized("gemma3, wrapped")
    tensors = load_file(whole / "model.safetensors")
    text = {name: tensor for name, tensor in tensors.items() if "language_model" in name}
    files = {name: f"{'text' if name in text else 'vision'}.safetensors" for name in tensors}
    save_file(text, tmp_path / "text.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text((whole / "config.json").read_text())
    with pytest.warns(RuntimeWarning, match="vision.safetensors is absent"):
        result = quantize(tmp_path, tmp_path / "out", **options_for("gemma3, wrapped"))
    assert np.array_equal(logits(result), logits(expected))
    (tmp_path / "vision.safetensors").write_bytes(b"damaged")
    with pytest.raises(ModelError, match=r"cannot read .*vision\.safetensors"):
        quantize(tmp_path, tmp_path / "other", **QUICK)


def test_a_gain_near_zero_undoes_its_balance(tmp_path):
    """Stored as 1 + w in BF16, such a gain has only a bit or two."""
    model = random_model("gemma3_text", "bf16", num_hidden_layers=1, layer_types=None)
    layer = model.model.layers[0]
    layer.pre_feedforward_layernorm.weight.data[:64] = -1 + 3 / 256
    layer.pre_feedforward_layernorm.weight.data[0] = -1
    for matrix in (layer.mlp.gate_proj, layer.mlp.up_proj):
        matrix.weight.data[:, :64] *= 80
    model.save_pretrained(tmp_path)
    result = quantize(tmp_path, tmp_path / "out", **QUICK)
    assert divergence(logits(tmp_path), logits(result)) < 0.02


def test_the_tensors_have_the_formats_types_and_shapes(quantized):
    _, result = quantized("gpt2")
    with safe_open(result / "model.safetensors", "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        found = {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
        fused = "transformer.h.1.attn.c_attn"
        assert file.get_tensor(f"{fused}.weight_shape").tolist() == [384, 128]
    assert found["transformer.wte.weight"] == ("F16", [256, 128])
    assert {name.removeprefix(fused): found[name] for name in found if fused in name} == {
        ".bias": ("F16", [384]),
        ".weight_packed": ("I32", [384, 16]),
        ".weight_scale": ("F16", [384, 2]),
        ".weight_shape": ("I64", [2]),
        ".weight_zero_point": ("I32", [48, 2]),
    }


@pytest.mark.parametrize(("asked", "sizes"), [(None, [64]), (32, [32]), (128, [128, 64])])
def test_a_group_shrinks_to_divide_a_width(source, tmp_path, asked, sizes):
    quantize(source, tmp_path, group_size=asked, **QUICK)
    config = json.loads((tmp_path / "config.json").read_text())
    groups = config["quantization_config"]["config_groups"].values()
    assert [group["weights"]["group_size"] for group in groups] == sizes
    assert divergence(logits(source), logits(tmp_path)) < 0.05


def test_shards_hold_the_same_model_and_small_files_are_copied(tmp_path, monkeypatch):
    source = add_tokenizer(save(tmp_path / "source", num_hidden_layers=1))
    (source / "chat_template.jinja").write_text("{{ messages }}")
    whole = quantize(source, tmp_path / "whole", **QUICK)
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    parts = quantize(source / "model.safetensors", tmp_path / "new/parts", **QUICK)
    assert len(list(parts.glob("model-0000?-of-0000?.safetensors"))) > 2
    assert np.array_equal(logits(parts), logits(whole))
    assert len({file.stat().st_mode for file in parts.iterdir()}) == 1
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (parts / name).read_bytes() == (source / name).read_bytes()


def test_the_seed_decides_the_result(source, tmp_path, device):
    options = QUICK | {"device": device, "calibration_tokens": 2048}
    first, again, other = (
        weights_of(quantize(source, tmp_path / str(run), seed=seed, **options))
        for run, seed in enumerate([1, 1, 2])
    )
    assert first == again != other


def test_a_file_is_read_however_an_editor_saved_it(source, tmp_path):
    files = [TEXT.encode(), "\r\n".join(LINES).encode("utf-8-sig")]
    results = []
    for index, contents in enumerate([*files, TEXT.upper().encode()]):
        (file := tmp_path / "text").write_bytes(contents)
        results.append(quantize(source, tmp_path / str(index), calibration=file, **QUICK))
    plain, windows, other = map(weights_of, results)
    assert plain == windows != other


def test_windows_open_as_prompts_do_and_come_from_the_whole_text(source):
    tokens = _native.Tokenizer(source / "tokenizer.json").encode(TEXT * 20)[1:]
    settings = Settings(
        precision="int4",
        calibration=None,
        tokens=5000,
        group_size=None,
        seed=0,
        device="cpu",
        threads=1,
        progress=False,
    )
    windows = cut_text(TEXT * 20, source, _native.SourceModel(source), settings)
    possible = [[0, *tokens[start : start + 1023]] for start in range(0, len(tokens), 1023)]
    places = {possible.index(window) for window in windows}
    assert len(places) == 4
    assert max(places) > len(possible) / 2


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "cannot read .*text: No such file"),
        (b"", "text has 0 tokens"),
        (b"a" * 1023, "text has 1023 tokens, but calibration needs 1024"),
        (b"a\ncaf\xe9", "text is not UTF-8"),
        (TEXT.encode("utf-16"), "text is not UTF-8"),
    ],
)
def test_an_unusable_calibration_file_is_refused(source, tmp_path, contents, message):
    file = tmp_path / "text"
    if contents is not None:
        file.write_bytes(contents)
    with pytest.raises(Error, match=message):
        quantize(source, tmp_path / "out", calibration=file)
    assert set(tmp_path.iterdir()) <= {file}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "int8"}, ValueError, 'only the precision "int4"'),
        ({"group_size": 48}, ValueError, "group_size must be 32, 64 or 128"),
        ({"calibration_tokens": 10}, ValueError, "calibration_tokens must be 1024 or more"),
        ({"threads": 0}, ValueError, "threads must be 1 or more"),
        ({"device": "tpu"}, ValueError, 'device "tpu" is unknown'),
        ({"seed": -1}, ValueError, "seed is too small"),
        ({"calibration": ["text"]}, TypeError, "calibration must be a path"),
        ({"overwrite": "no"}, TypeError, "overwrite must be True or False"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_model_is_opened(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        quantize(tmp_path / "absent", tmp_path / "out", **options)


def test_an_unusable_model_is_refused(quantized, tmp_path):
    without_tokenizer, result = quantized("llama")
    with pytest.raises(ModelError, match="is quantised already"):
        quantize(result, tmp_path / "out")

    (file := tmp_path / "text").write_text(TEXT)
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        quantize(without_tokenizer, tmp_path / "out", calibration=file)

    damaged = random_model("llama", "bf16", num_hidden_layers=1)
    damaged.model.layers[0].mlp.down_proj.weight.data[3, 5] = np.nan
    damaged.save_pretrained(tmp_path / "damaged")
    with pytest.raises(ModelError, match=r"down_proj\.weight holds a value that is NaN"):
        quantize(add_tokenizer(tmp_path / "damaged"), tmp_path / "out", calibration=file)
    assert not (tmp_path / "out").exists()


def test_a_pruned_model_is_quantised(tmp_path):
    model = random_model("llama", "fp16", num_hidden_layers=1)
    layer = model.model.layers[0]
    layer.self_attn.v_proj.weight.data[:] = 0
    layer.mlp.up_proj.weight.data[:150] = 0
    layer.mlp.down_proj.weight.data[:, :150] = 0
    model.save_pretrained(tmp_path / "source")
    result = quantize(tmp_path / "source", tmp_path / "out", **QUICK)
    assert_beats_quantising_at_load(tmp_path / "source", result)


@pytest.mark.parametrize("half", [FP16, BF16], ids=["fp16", "bf16"])
def test_the_solver_moves_errors_to_where_the_inputs_hide_them(half):
    draws = np.random.default_rng(0)
    inputs = draws.normal(size=(2000, 20)) @ draws.normal(size=(20, 200))
    inputs += draws.normal(size=inputs.shape)
    hessian = (inputs.T @ inputs).astype(np.float32)
    weights = draws.normal(size=(48, 200)).astype(np.float32)

    def output_error(hessian):
        matrix = gptq.solve(weights, hessian, 64, half, threads=2)
        assert max(matrix.codes.max(), matrix.zeros.max()) <= 15
        assert np.array_equal(matrix.scales, rounded(matrix.scales, half))
        return np.square(inputs @ (matrix.weights() - weights).T).sum()

    assert output_error(hessian) < 0.2 * output_error(np.eye(200, dtype=np.float32))


@pytest.mark.parametrize(("factor", "dtype"), [(1, "fp16"), (1000, "bf16")])
def test_an_fp32_model_gets_fp16_only_if_that_cannot_overflow(tmp_path, factor, dtype):
    weights = save(tmp_path / "source", stored="fp32") / "model.safetensors"
    tensors = load_file(weights)
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"] *= factor
    save_file(tensors, weights)
    result = quantize(weights.parent, tmp_path / "out", **QUICK)
    with InferenceEngine(result, device="cpu") as engine:
        assert engine.info.dtype == dtype
        assert np.isfinite(engine.logits(TOKENS)).all()
