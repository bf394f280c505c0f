"""Norms and the clipping bound where squares leave the dtype's range, and where products round their operands."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import funcgrad
from funcgrad._factors.factors import Convolution, Embedding, Linear
from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._runtime import devices, tuning
from funcgrad._samples.norms import Norms
from tests import references as ref

pytestmark = pytest.mark.float32


def weighted(output, weights):
    return (output * weights).sum()


@pytest.fixture(params=["factored", "one term", "materialised", "streamed"])
def shape(request, monkeypatch):
    """The terms and the width of a square layer that is measured in this way."""
    if request.param == "streamed":
        for name in ("KEPT_GRADIENT_BYTES", "SMALL_GRADIENT_BYTES"):
            monkeypatch.setattr(tuning, name, replace(getattr(tuning, name), cpu=0))
    return {"factored": (4, 300), "one term": (1, 300)}.get(request.param, (20, 6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("exponents", [(-24, 17), (17, -24), (-21, 15), (-14, -14), (-24, 24), (17, 17), (-25, 0)])
def test_squares_out_of_range(shape, exponents, dtype):
    stretch = 8 if dtype == torch.float64 else 1
    scales = [10.0 ** (stretch * exponent) for exponent in exponents]
    x, g = torch.randn(2, 2, *shape, dtype=dtype)
    model = nn.Linear(shape[1], shape[1], bias=False, dtype=dtype)
    sample_grads = g.double().mT @ x.double()
    expected = sample_grads.norm(dim=(1, 2))
    size = math.prod(scales)
    # The second sample is an ordinary one.
    x[0] *= scales[0]
    g[0] *= scales[1]

    norms = funcgrad.per_sample_norms(model, (x, g), weighted)
    ref.assert_close((norms[0].double() / size, norms[1].double()), tuple(expected), 1e-5)
    limit = min(size, 1e-9)
    total = funcgrad.clipped_grad_sum(model, (x[:1], g[:1]), weighted, max_norm=limit).grads["weight"].double() / limit
    assert total.norm() <= 1
    ref.assert_close(total, sample_grads[0] / expected[0], 1e-5)


def test_a_tiny_parameter_beside_an_ordinary_one(shape):
    x, g = torch.randn(2, 1, *shape)
    model = nn.Linear(shape[1], shape[1])
    expected = (g.double().mT @ x.double()).norm()
    norms = funcgrad.per_sample_norms(model, (x * 1e-25, g), weighted, per_param=True)
    ref.assert_close(norms["weight"][0].double() * 1e25, expected, 1e-5)
    grads = funcgrad.clipped_grad_sum(model, (x * 1e-25, g), weighted, max_norm={"weight": 1e-26, "bias": 1}).grads
    assert 0.9999e-26 < grads["weight"].double().norm() <= 1e-26


def test_zero_gradients_are_not_materialised(monkeypatch):
    x, g = torch.randn(2, 3, 4, 300)
    x[0] = g[1] = 0
    monkeypatch.delattr(ParameterGrads, "dense")
    norms = funcgrad.per_sample_norms(nn.Linear(300, 300, bias=False), (x, g), weighted, verify=False)
    ref.assert_close(norms, (g.mT @ x).norm(dim=(1, 2)), 1e-5)


class ShortProducts(TorchDispatchMode):
    """Products and convolutions cut their operands to this many bits, as a GPU's matrix units do."""

    def __init__(self, bits):
        super().__init__()
        self.mask = -(1 << (24 - bits))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        operands = {"mm": (0, 1), "bmm": (0, 1), "baddbmm_": (1, 2), "convolution_backward": (0, 1)}.get(name, ())
        args = [(t.view(torch.int32) & self.mask).view(t.dtype) if i in operands else t for i, t in enumerate(args)]
        return func(*args, **(kwargs or {}))


def to_bits(values, bits):
    """The nearest numbers with this many significant bits, in float64. Ties go away from zero."""
    fraction, exponent = values.double().frexp()
    return torch.ldexp(fraction.sign() * (fraction.abs() * 2**bits + 0.5).floor(), exponent - bits)


def layer(kind, bits):
    """The uses of a parameter by one sample, and in float64 the gradient from its factors, rounded to `bits`."""
    x, g = torch.randn(2, 1, 16, 300)
    if kind == "convolution":
        images, g = torch.randn(1, 1, 64, 4, 4), torch.randn(1, 1, 200, 4, 4)
        grad = torch.nn.grad.conv2d_weight(to_bits(images[0], bits), (200, 64, 3, 3), to_bits(g[0], bits), padding=1)
        return [Convolution(images, g, (1, 1), (1, 1), (1, 1), 1)], grad
    grad = to_bits(g[0], bits).T @ to_bits(x[0], bits)
    if kind == "linear":
        return [Linear(x, g)], grad
    ids, looked_up = torch.randint(300, (1, 5)), torch.randn(1, 5, 300)
    grad += F.one_hot(ids[0], 300).T.double() @ to_bits(looked_up[0], bits)
    return [Linear(x, g), Embedding(ids, looked_up)], grad


@pytest.mark.parametrize("kind", ["linear", "tied", "convolution"])
@pytest.mark.parametrize(("precision", "bits"), [("tf32", 11), ("bf16", 8)])
def test_under_short_products_the_sum_is_that_of_the_gradients_that_were_measured(kind, precision, bits, monkeypatch):
    uses, grad = layer(kind, bits)
    total = torch.empty(grad.shape)
    monkeypatch.setattr(devices, "_libraries", lambda device: [type("Library", (), {"fp32_precision": precision})])
    with ShortProducts(bits):
        measured = Norms([ParameterGrads(uses, total, 1)], for_sum=True, per_param=False)
        measured.add_to([total], 1 / measured.norms, add=False)
    assert measured.factored and not measured.recompute()
    ref.assert_close((measured.norms[0, 0], total.double()), (grad.norm(), grad / grad.norm()), 2e-6)
