"""warpfuse.torch's quantised layers, alone and in transformers' models."""

import copy
import io
import math

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import warpfuse.torch
from arrays import each_dtype, normal
from sentences import ENGLISH
from tiny_models import random_model
from warpfuse.torch import QuantizedEmbedding, QuantizedLinear, QuantizedMatrix, quantize_model


def mlp(seed=0, outlier_gain=10):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 130), nn.ReLU(), nn.Linear(130, 40, bias=False))
    model[0].weight.data[:, 50] *= outlier_gain
    return model


def error_of(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


@each_dtype
def test_a_layer_and_its_gradients_are_those_of_its_dequantised_weights(dtype, default_device):
    original = mlp()[0].to(dtype)
    layer = QuantizedLinear.from_linear(original)
    assert error_of(layer.weight, original.weight) < 0.01
    x, grad = normal(256, 3, 5, dtype=dtype).permute(2, 1, 0), normal(5, 3, 130, dtype=dtype)
    leaves = x.requires_grad_(), layer.bias
    exact = nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    y = layer(x)
    assert y.dtype == dtype
    actual = y, *torch.autograd.grad(y, leaves, grad)
    expected = exact, *torch.autograd.grad(exact, leaves, grad.double())
    for a, b in zip(actual, expected, strict=True):
        assert error_of(a, b) < 4 * torch.finfo(dtype).eps


def test_outlier_channels_keep_every_bit():
    weight = normal(64, 256)
    weight[:, [7, 200]] *= 50
    matrix, without = QuantizedMatrix(weight), QuantizedMatrix(weight, outliers=0)
    assert matrix.outlier_channels.tolist() == [7, 200]
    assert torch.equal(matrix.dequantize()[:, [7, 200]], weight[:, [7, 200]])
    exact = weight @ weight.T
    assert error_of(matrix(weight), exact) < 1e-4 < error_of(without(weight), exact) < 0.01


def test_narrow_columns_and_offsets_cost_no_accuracy():
    weight = normal(64, 256) * 2.0 ** -(torch.arange(256) % 6)
    restored = QuantizedMatrix(weight + 3 * normal(256)).dequantize()
    errors = (restored - weight - 3 * normal(256)).norm(dim=0) / weight.norm(dim=0)
    assert errors.max() < 0.02
    assert not QuantizedMatrix(torch.zeros(3, 5)).dequantize().any()


def test_large_rows_do_not_spoil_the_others():
    weight = normal(256, 256)
    weight[:8] *= 1000
    assert error_of(QuantizedMatrix(weight).dequantize()[8:], weight[8:]) < 0.01


def test_fp16_holds_whatever_the_result_fits_in(default_device):
    weight = 1 + normal(8, 256) / 100
    weight[7] *= -1
    for size in (200, 1e-4):
        x = torch.full((256,), size).half()
        assert error_of(QuantizedMatrix(weight.half())(x), weight @ x.float()) < 0.002


def test_autocast_and_compile():
    model, x = quantize_model(mlp()), normal(1, 2, 4, 256)
    with torch.autocast("cpu"):
        y = model(x)
    assert torch.equal(y, model(x.bfloat16()))

    def run(x):
        return warpfuse.torch.attention(*[model(x)] * 3).relu()

    assert torch.equal(torch.compile(run, backend="eager")(x), run(x))


def test_calibration_finds_the_channels_with_large_inputs():
    model, x = mlp(), normal(20, 256)
    x[:, [3, 99]] *= 100
    expected = model[0](x)
    blind = quantize_model(copy.deepcopy(model))
    quantize_model(model, calibrate=lambda model: model(x))
    assert model[0].matrix.outlier_channels.tolist() == [3, 99]
    assert error_of(model[0](x), expected) < error_of(blind[0](x), expected) / 5


def test_a_quantised_model_is_saved_copied_and_cast_whole(default_device):
    model, x = quantize_model(mlp()), normal(4, 256)
    other = quantize_model(mlp(seed=1, outlier_gain=1))
    assert [len(each[0].matrix.outlier_channels) for each in (model, other)] == [1, 0]
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(other(x), model(x))
    twin = copy.deepcopy(model)
    assert torch.equal(twin(x), model(x))
    assert error_of(twin.half()(x.half()), model(x)) < 0.002


@pytest.mark.gpu
def test_a_quantised_model_moves_to_the_gpu_and_back():
    model, ids = quantize_model(random_model("llama", tie_word_embeddings=True)), torch.arange(20)
    expected = model(ids[None]).logits
    assert error_of(model.cuda()(ids[None].cuda()).logits.cpu(), expected) < 1e-5
    assert model.lm_head.matrix.packed.device == "cuda:0"
    assert torch.equal(model.cpu()(ids[None]).logits, expected)


def test_a_weight_may_lie_unaligned_as_in_gpt2s_file():
    weight = normal(4, 8)
    unaligned = torch.frombuffer(
        bytearray(b"." + weight.numpy().tobytes()), dtype=weight.dtype, offset=1
    ).view(4, 8)
    assert torch.equal(
        QuantizedMatrix(unaligned).dequantize(), QuantizedMatrix(weight).dequantize()
    )


def test_a_quantised_layer_moves_to_the_meta_device():
    layer = QuantizedLinear.from_linear(nn.Linear(8, 4)).to("meta")
    assert layer.bias.is_meta
    assert {buffer.device.type for buffer in layer.buffers()} == {"meta"}


def test_the_saved_form_is_as_documented():
    matrix = QuantizedMatrix(normal(5, 200) * torch.where(torch.arange(200) == 9, 50, 1))
    state = matrix.state_dict()
    scales, zeros = (state[name].repeat_interleave(64, 1)[:, :200] for name in ("scales", "zeros"))
    values = (state["codes"].float() - zeros) * scales
    values = values * state["column_scales"] + state["column_offsets"]
    values[:, state["outlier_channels"]] += state["outlier_weights"]
    assert torch.equal(values, matrix.dequantize())


@pytest.mark.parametrize("name", ["codes", "scales", "zeros"])
def test_a_state_with_a_wrong_or_missing_part_is_refused(name):
    model = quantize_model(mlp())
    state, key = model.state_dict(), f"0.matrix.{name}"
    with pytest.raises(RuntimeError, match=key):
        model.load_state_dict(state | {key: state[key][1:]})
    del state[key]
    with pytest.raises(RuntimeError, match=f"Missing.*{key}"):
        model.load_state_dict(state)


def test_a_quantised_weight_cannot_be_changed():
    layer = quantize_model(mlp())[0]
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight.zero_()
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight[0] = 1
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight.data = torch.zeros(130, 256)
    values = layer.matrix.dequantize()
    assert (repr(layer.weight), layer.weight.tolist()) == (repr(values), values.tolist())


def test_skipping_and_refusals_leave_layers_as_they_are():
    assert [type(each) for each in quantize_model(mlp(), skip=["2"])[::2]] == [
        QuantizedLinear,
        nn.Linear,
    ]
    model = mlp()
    with pytest.raises(ValueError, match="skip names 'head'"):
        quantize_model(model, skip=["head"])
    with pytest.raises(ValueError, match="from_linear"):
        quantize_model(model[0])
    with pytest.raises(TypeError, match="calibrate must be a function"):
        quantize_model(model, calibrate=normal(3, 256))
    hook = model[2].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="2 has hooks"):
        quantize_model(model)
    hook.remove()
    with pytest.warns(UserWarning, match="32 or more outputs"):
        quantize_model(nn.Sequential(nn.Linear(768, 2)))
    model[2].weight.data[4, 4] = math.nan
    with pytest.raises(ValueError, match=r"cannot quantise 2: .*NaN"):
        quantize_model(model)
    assert type(model[0]) is nn.Linear


def test_a_layer_that_reads_its_childrens_weights_still_works():
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(), normal(2, 5, 64)
    with torch.no_grad():
        expected = layer(x)
        assert error_of(quantize_model(layer)(x), expected) < 0.01
    assert isinstance(layer.linear1, QuantizedLinear)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_every_projection_is_swapped_and_a_tied_embedding_is_held_once(family, tmp_path):
    model = random_model(family, tie_word_embeddings=True)
    ids = torch.arange(20)[None]
    expected = model(ids).logits
    quantize_model(model)
    assert error_of(model(ids).logits, expected) < 0.05
    assert not [each for each in model.modules() if type(each).__name__ in ("Linear", "Conv1D")]
    assert isinstance(model.get_input_embeddings(), QuantizedEmbedding)
    assert model.get_input_embeddings().matrix is model.lm_head.matrix

    with pytest.raises(RuntimeError, match="state_dict"):
        model.save_pretrained(tmp_path)
    safetensors.torch.save_model(model, tmp_path / "saved")
    saved = safetensors.torch.load_file(tmp_path / "saved")
    matrices = [each for each in model.modules() if isinstance(each, QuantizedMatrix)]
    assert len([key for key in saved if key.endswith("codes")]) == len(matrices)
    blank = type(model)(model.config).eval()
    safetensors.torch.load_model(quantize_model(blank), tmp_path / "saved")
    assert torch.equal(blank(ids).logits, model(ids).logits)


def test_t5_translates_as_before_in_half_the_bytes():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    prompts = [f"translate English to German: {sentence}" for sentence in ENGLISH]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")

    def translate():
        ids = model.generate(**batch, max_new_tokens=40, do_sample=False, num_beams=1)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    expected = translate()
    assert expected[0] == "Das Haus ist wunderbar."
    weights = {each.weight for each in model.modules() if isinstance(each, nn.Linear)}
    quantize_model(model)
    assert isinstance(model.lm_head, QuantizedLinear)
    held = sum(each.nbytes for each in model.modules() if isinstance(each, QuantizedMatrix))
    assert held <= 0.536 * sum(2 * weight.numel() for weight in weights)
    assert sum(a == b for a, b in zip(translate(), expected, strict=True)) >= 14
