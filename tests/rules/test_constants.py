"""Products with a frozen weight or another constant: right under every transform, and without products of zeros."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jvp
from torch.utils._python_dispatch import TorchDispatchMode

import funcgrad
from tests import references as ref
from tests.compositions import COMPOSITIONS, compose

pytestmark = pytest.mark.usefixtures("at_any_size")

GENERATOR = torch.Generator().manual_seed(0)
MATRIX, BIAS, FILTERS = (torch.randn(s, generator=GENERATOR, dtype=torch.float64) for s in [(3, 4), (3,), (6, 2, 2)])
LABELS = torch.tensor([3, -100])

CALLS = {
    "linear": (lambda x: F.linear(x, MATRIX, BIAS), (2, 4)),
    "linear_of_a_vector": (lambda x: F.linear(x, MATRIX), (4,)),
    "learned_bias": (lambda x: F.linear(x, MATRIX, x[0, :3]), (2, 4)),
    "constant_input": (lambda weight: F.linear(MATRIX[None], weight, weight[:, 0]), (2, 4)),
    "matmul": (lambda x: x @ MATRIX, (2, 2, 3)),
    "addmm": (lambda x: torch.addmm(BIAS, x, MATRIX.T), (2, 4)),
    "convolution": (lambda x: F.conv1d(x, FILTERS, BIAS.repeat(2), stride=2, padding=1, groups=2), (2, 4, 5)),
    "scale": (lambda x: MATRIX * x * 0.5, (2, 3, 4)),
    "written_to": (lambda x: F.linear(x, MATRIX).mul(BIAS).add_(1).tanh_(), (2, 2, 4)),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS, MATRIX[0].abs()), (2, 4)),
    "silu_in_place": (lambda x: F.silu(x * x, inplace=True), (3,)),
}


@pytest.fixture
def at_any_size(monkeypatch):
    for name in (
        "constant_operands.FEWEST_MULTIPLICATIONS",
        "constant_operands.FEWEST_ENTRIES",
        "losses.FEWEST_LOGITS",
    ):
        monkeypatch.setattr(f"funcgrad._rules.{name}", 0)


@pytest.mark.parametrize("name", CALLS)
def test_every_composition(name):
    call, shape = CALLS[name]
    x = torch.randn(shape)
    for steps in COMPOSITIONS:
        if "jvp" in steps:
            with funcgrad.composable():
                found = compose(call, [x], steps, [True])
            ref.assert_close(found, compose(call, [x], steps, [True]), 1e-9)


def test_a_weight_that_only_an_outer_level_follows_is_no_constant():
    x, weight = torch.randn(2, 4), torch.randn(3, 4)
    slope = lambda weight: jvp(lambda x: (F.linear(x, weight).sin() * weight[:, 0]).sum(), (x,), (x,))[1]
    for outer in (grad(slope), lambda weight: jvp(slope, (weight,), (weight,))[1]):
        ref.assert_close(funcgrad.composable()(outer)(weight), outer(weight))
    weight.requires_grad_()
    ref.assert_close(*(torch.autograd.grad(f(weight), weight) for f in (funcgrad.composable()(slope), slope)))


class CountsProducts(TorchDispatchMode):
    """With a square matrix of this many columns."""

    def __init__(self, columns):
        super().__init__()
        self.columns = columns
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.count += args[-1].shape == (self.columns, self.columns)
        return result


def test_a_frozen_layer_costs_four_products_in_an_hvp():
    model, batch = ref.sandwich(nn.Linear(7, 7).requires_grad_(False), width=7)
    f, v = funcgrad.objective(model, batch, forward=ref.bowl), ref.direction(ref.trainable(model))
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.double_backward(model, batch, v))
    with CountsProducts(7) as products:
        funcgrad.hvp(f, f.params, v)
    assert products.count == 4
