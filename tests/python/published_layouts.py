"""Writes quantised checkpoints in the published layouts, with nothing but torch and safetensors."""

import itertools
import math
import re
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from tiny_models import edit_json, experts_of, stack_of

WHOLE = -1
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
E2M1_LEVELS = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@dataclass
class Quantized:
    """weight = scale * (code - zero), with a scale and a zero for each block."""

    bits: int
    codes: torch.Tensor  # [outputs, inputs], unsigned integers or FP8
    scales: torch.Tensor  # [blocks, groups]
    zeros: torch.Tensor | None  # like the scales; None in FP8
    groups: torch.Tensor  # [inputs]
    weight: torch.Tensor  # FP32
    tensor_scale: torch.Tensor | None = None  # in NVFP4, of all the scales


def quantize(weight, bits=4, group=64, block_rows=1, symmetric=False, fp8=False, scattered=False):
    """Rounds to the nearest code. The scales have the weight's type."""
    values = weight.float()
    rows, columns = values.shape
    blocks = torch.arange(rows) // (rows if block_rows == WHOLE else block_rows)
    groups = torch.arange(columns) // (columns if group == WHOLE else group)
    if scattered:
        # Projections that share an input share its order, as they do after real calibration.
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
    shape = int(blocks.max()) + 1, int(groups.max()) + 1
    index = blocks[:, None] * shape[1] + groups

    def extreme(kind):
        zeros = torch.zeros(math.prod(shape))
        return zeros.scatter_reduce(0, index.flatten(), values.flatten(), kind).view(shape)

    low, high = extreme("amin"), extreme("amax")
    if symmetric or fp8:
        high = torch.maximum(high, -low)
        low = -high
    top = 2**bits - 1
    scales = ((high - low) / (2 * 448 if fp8 else top)).clamp(min=2**-24).to(weight.dtype)
    steps = scales.float().flatten()[index]
    if fp8:
        codes = (values / steps).clamp(-448, 448).to(torch.float8_e4m3fn)
        return Quantized(8, codes, scales, None, groups, codes.float() * steps)
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else (-low / scales).round().long()
    offsets = zeros.flatten()[index]
    codes = ((values / steps).round().long() + offsets).clamp(0, top)
    return Quantized(bits, codes, scales, zeros, groups, (codes - offsets) * steps)


def round_to_e2m1(blocks, steps):
    """The nearest codes, and the weights that they stand for."""
    levels = torch.tensor(E2M1_LEVELS)
    nearest = torch.bucketize(blocks.abs() / steps, (levels[1:] + levels[:-1]) / 2)
    codes = (nearest + 8 * (blocks < 0)).to(torch.uint8)
    return codes.flatten(1), (levels[nearest] * blocks.sign() * steps).flatten(1)


def quantize_nvfp4(weight):
    blocks = weight.float().unflatten(1, (-1, 16))
    tensor_scale = blocks.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(-1) / (6 * tensor_scale)).to(torch.float8_e4m3fn)
    codes, values = round_to_e2m1(blocks, scales.float()[..., None] * tensor_scale)
    groups = torch.arange(weight.shape[1]) // 16
    return Quantized(4, codes, scales, None, groups, values, tensor_scale)


def quantize_mxfp4(weight):
    """Rounds to the nearest level. The scales are bytes of E8M0."""
    blocks = weight.float().contiguous().unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True).log2().floor() - 2).clamp(min=-100)
    codes, values = round_to_e2m1(blocks, 2**exponents)
    scales = (exponents[..., 0] + 127).to(torch.uint8)
    return Quantized(4, codes, scales, None, torch.arange(weight.shape[1]) // 32, values)


def pack(codes, bits, order=None):
    """Packs each row into 32-bit words, lowest bits first."""
    per_word = 32 // bits
    words = torch.nn.functional.pad(codes, (0, -codes.shape[1] % per_word))
    words = words.reshape(len(codes), -1, per_word)[..., order or slice(None)]
    return (words << torch.arange(0, 32, bits)).sum(-1).int()


def gptq_v2(matrix):
    return {
        "qweight": pack(matrix.codes, matrix.bits).T,
        "qzeros": pack(matrix.zeros.T, matrix.bits),
        "scales": matrix.scales.T,
        "g_idx": matrix.groups.int(),
    }


def gptq_v1(matrix):
    tensors = gptq_v2(matrix)
    return tensors | {"qzeros": tensors["qzeros"] - {4: 0x11111111, 8: 0x01010101}[matrix.bits]}


def awq(matrix):
    return {
        "qweight": pack(matrix.codes.T, 4, AWQ_ORDER),
        "qzeros": pack(matrix.zeros.T, 4, AWQ_ORDER),
        "scales": matrix.scales.T,
    }


def pack_quantized(matrix):
    tensors = {
        "weight_packed": pack(matrix.codes, matrix.bits),
        "weight_scale": matrix.scales,
        "weight_shape": torch.tensor(matrix.codes.shape),
    }
    if (matrix.zeros != 2 ** (matrix.bits - 1)).any():
        tensors["weight_zero_point"] = pack(matrix.zeros.T, matrix.bits).T
    if (matrix.groups.diff() < 0).any():
        tensors["weight_g_idx"] = matrix.groups.int()
    return tensors


def int_quantized(matrix):
    return {"weight": (matrix.codes - 128).to(torch.int8), "weight_scale": matrix.scales}


def float_quantized(matrix):
    return {"weight": matrix.codes, "weight_scale": matrix.scales}


def fp8_by_block(matrix):
    return {"weight": matrix.codes, "weight_scale_inv": matrix.scales.float()}


def fp8_by_tensor(matrix):
    scale = matrix.scales.float().reshape(())
    return {"weight": matrix.codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}


def fp8_of_mistral(matrix):
    scale = matrix.scales.reshape(())
    return {
        "weight": matrix.codes,
        "weight_scale_inv": scale,
        "activation_scale": torch.tensor(0.1, dtype=scale.dtype),
    }


def mxfp4(matrix):
    blocks = matrix.codes[:, ::2] | matrix.codes[:, 1::2] << 4
    return {"weight_blocks": blocks.unflatten(1, (-1, 16)), "weight_scales": matrix.scales}


def modelopt(matrix):
    if matrix.bits == 8:
        return fp8_by_tensor(matrix)
    return {
        "weight": matrix.codes[:, ::2] | matrix.codes[:, 1::2] << 4,
        "weight_scale": matrix.scales,
        "weight_scale_2": matrix.tensor_scale,
    }


def packed_nvfp4(matrix):
    return {
        "weight_packed": modelopt(matrix)["weight"],
        "weight_scale": matrix.scales,
        "weight_global_scale": 1 / matrix.tensor_scale.reshape(1),
    }


def stacked_experts(experts, store):
    """The tensors of two stacks, whose names stand in place of "weight"."""
    tensors = {}
    for name in ("gate_up_proj", "down_proj"):
        each = [store(name, weight) for weight in stack_of(experts, name)]
        for key in each[0]:
            tensors[name + key.removeprefix("weight")] = torch.stack([one[key] for one in each])
        if experts.has_bias:
            tensors[f"{name}_bias"] = getattr(experts, f"{name}_bias").data
    return tensors


def separate_experts(experts, store):
    """The tensors of a module for each matrix of each expert."""
    units = stack_of(experts, "down_proj").shape[-1]
    halves = slice(units), slice(units, None)
    gate, up = halves if experts.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
    parts = {
        "gate_proj": ("gate_up_proj", gate),
        "up_proj": ("gate_up_proj", up),
        "down_proj": ("down_proj", slice(None)),
    }
    tensors = {}
    for index, (part, (name, rows)) in itertools.product(range(experts.num_experts), parts.items()):
        stored = store(f"{index}.{part}", stack_of(experts, name)[index, rows])
        if experts.has_bias:
            stored["bias"] = getattr(experts, f"{name}_bias").data[index, rows].clone()
        tensors |= {f"{index}.{part}.{key}": value for key, value in stored.items()}
    return tensors


def replace_module(tensors, name, stored):
    for key in [key for key in tensors if key.startswith(f"{name}.")]:
        del tensors[key]
    tensors |= {f"{name}.{key}": value for key, value in stored.items()}


def save_quantized(
    model, folder, config, layout, settings_of, experts_as=separate_experts, renames=None
):
    """Quantises each matrix for whose name `settings_of` gives arguments of `quantize`, or another
    `quantizer`.

    Returns the model in FP32, with the weights that the codes stand for.
    """
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings and settings_of("lm_head") is None:
        del tensors["lm_head.weight"]
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=config)
    stored_type = model.dtype

    def store(parent, child, weight):
        """Gives a matrix's tensors, and overwrites it with what they stand for."""
        settings = settings_of(f"{parent}.{child}" if child else parent)
        if settings is None:
            return {"weight": weight.to(stored_type, copy=True)}
        settings = dict(settings)
        quantizer = settings.pop("quantizer", quantize_mxfp4 if layout is mxfp4 else quantize)
        matrix = quantizer(weight.to(stored_type), **settings)
        weight.copy_(matrix.weight)
        return layout(matrix)

    for name, module in model.float().named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and settings_of(name) is not None:
            del tensors[f"{name}.weight"]
            module.weight = torch.nn.Parameter(module.weight.clone())  # which unties a head
            weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            tensors |= {f"{name}.{key}": value for key, value in store(name, "", weight).items()}
    for name, experts in experts_of(model).items():
        replace_module(tensors, name, experts_as(experts, partial(store, name)))
    for old, new in (renames or {}).items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    return model
