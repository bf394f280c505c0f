"""`grad_and_hvp`, and the optimisers that it and `solve` are for."""

import pytest
import torch
from torch import nn

import funcgrad
from tests import references as ref
from tests.architectures import ARCHITECTURES
from tests.test_architectures import expected_product, outcome, pick


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Full backward hook")
@pytest.mark.parametrize("name", [name for name, case in ARCHITECTURES.items() if case.hvp not in (None, "refused")])
def test_architectures(name):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    f = funcgrad.objective(model, batch, forward=forward)
    stack = ref.direction(f.params, 3)
    with outcome(case.hvp):
        result = funcgrad.grad_and_hvp(f, f.params, stack, chunk_size=2)
    ref.assert_close(result.grad, ref.gradient(case.fresh(), batch, forward), case.tolerance)
    ref.assert_close(pick(result.product, 2), expected_product(case, batch, pick(stack, 2), forward), case.tolerance)
    assert result.value.item() == pytest.approx(forward(case.fresh(), batch).item())


def classifier():
    x = torch.randn(60, 2)
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)), (x, (x[:, 0] * x[:, 1] > 0).long())


@pytest.mark.parametrize("how", ["plain", "create_graph", "jit"])
def test_batches_and_a_penalty_add_up(how):
    model, (x, y) = classifier()
    penalty = lambda params: params["0.weight"].pow(4).sum()
    whole = lambda model, batch: nn.functional.cross_entropy(model(x), y) + model[0].weight.pow(4).sum()
    v = ref.direction(ref.trainable(model))

    def step(x, y, v):
        f = funcgrad.objective(model, [(x[:7], y[:7]), (x[7:], y[7:])] if how != "jit" else (x, y), penalty=penalty)
        return funcgrad.grad_and_hvp(f, f.params, v, create_graph=how == "create_graph")

    call = funcgrad.jit(step, model) if how == "jit" else step
    for _ in range(3):
        result = call(x, y, v)
        expected = whole(model, ()), ref.gradient(model, (), whole), ref.double_backward(model, (), v, whole)
        ref.assert_close((result.value, result.grad, result.product), expected)
        with torch.no_grad():
            model[0].weight.mul_(1.5)


def test_all_three_see_the_same_dropout_masks():
    x = torch.randn(50)
    result = funcgrad.grad_and_hvp(lambda x: nn.functional.dropout(x).square().sum(), x, x)
    ref.assert_close((result.grad, result.value), (result.product, result.grad @ x / 2))


def test_newton_cg_on_the_hessian_trains_a_classifier():
    model, batch = classifier()
    f = funcgrad.objective(model, batch)
    flat = lambda theta: f(funcgrad.unravel(theta, f.params))
    theta = funcgrad.ravel(f.params)
    for _ in range(25):
        grad, value = torch.func.grad_and_value(flat)(theta)
        hessian = funcgrad.hessian_operator(f, funcgrad.unravel(theta, f.params)).damped(1e-3)
        step = funcgrad.solve(hessian, -grad, max_iterations=15, strict=False, negative_curvature="stop").x
        assert grad @ step < 0
        theta = next(new for k in range(40) if flat(new := theta + step / 2**k) < value)
    assert flat(theta) < 0.05


def test_an_implicit_hypergradient_matches_finite_differences():
    x, y, held_out = torch.randn(20, 4), torch.randn(20), torch.randn(4)
    inner = lambda w, decay: (x @ w - y).cosh().log().mean() + (decay.exp() * w.square()).sum()
    outer = lambda w: (w - held_out).square().sum()

    def optimum(decay):
        w = torch.zeros(4)
        for _ in range(20):
            w = w - torch.linalg.solve(torch.func.hessian(inner)(w, decay), torch.func.grad(inner)(w, decay))
        return w

    decay = torch.randn(4) - 1
    w = optimum(decay)
    hessian = funcgrad.hessian_operator(inner, w, args=(decay,))
    # One Newton step from the optimum moves as the optimum does.
    moved = lambda decay: outer(w - funcgrad.solve(hessian, torch.func.grad(inner)(w, decay)).x)
    steps = 1e-5 * torch.eye(4)
    expected = torch.stack([outer(optimum(decay + step)) - outer(optimum(decay - step)) for step in steps]) / 2e-5
    ref.assert_close(torch.func.grad(moved)(decay), expected, 1e-7)
