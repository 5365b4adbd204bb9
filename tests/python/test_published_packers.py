"""The GPTQ and AWQ tensors of published_layouts.py, against those that the libraries pack.

scripts/test.sh installs the libraries in the folder that WARPFUSE_PACKERS names.
"""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

import published_layouts as layouts

INPUTS, OUTPUTS, GROUP = 192, 96, 64


@pytest.fixture
def import_alone(monkeypatch):
    """Imports a module without its packages' __init__.py, which need an older transformers."""

    def import_alone(name):
        root, parts = os.environ.get("WARPFUSE_PACKERS"), name.split(".")
        if root is None:
            pytest.skip("needs WARPFUSE_PACKERS, which scripts/test.sh sets and fills")
        for depth in range(1, len(parts)):
            package = ModuleType(".".join(parts[:depth]))
            package.__path__ = [str(Path(root, *parts[:depth]))]
            monkeypatch.setitem(sys.modules, package.__name__, package)
        return importlib.import_module(name)

    return import_alone


def random_layer(**settings):
    """Gives a quantised matrix, and a layer with the weights that it stands for."""
    weight = torch.randn(OUTPUTS, INPUTS, generator=torch.Generator().manual_seed(0))
    matrix = layouts.quantize(weight.half(), group=GROUP, **settings)
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    layer.weight.data = matrix.weight
    return matrix, layer


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert ours[name].tolist() == theirs[name].tolist(), name


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("settings", [{"symmetric": True}, {"scattered": True}], ids=str)
def test_auto_gptq_packs_the_same_tensors(import_alone, bits, settings):
    library = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    matrix, layer = random_layer(bits=bits, **settings)
    packed = library.QuantLinear(bits, GROUP, INPUTS, OUTPUTS, bias=False)
    packed.pack(layer, matrix.scales.float(), matrix.zeros.float(), matrix.groups.int())
    assert_same(layouts.gptq_v1(matrix), packed.state_dict())


def test_auto_awq_packs_the_same_tensors(import_alone, monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", ModuleType("accelerate"))  # unused in packing
    library = import_alone("awq.modules.linear.gemm")
    matrix, layer = random_layer()
    packed = library.WQLinear_GEMM.from_linear(
        layer, 4, GROUP, scales=matrix.scales.T.float(), zeros=matrix.zeros.T.int()
    )
    assert_same(layouts.awq(matrix), packed.state_dict())
