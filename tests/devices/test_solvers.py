"""Operators and solvers on the accelerator, against a dense Hessian in float64 on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests import references as ref
from tests.linalg.matrices import damping_matrix, layer, matrix_power


def dense_hessian(model, batch):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    params = ref.trainable(model)
    units = torch.eye(len(funcgrad.ravel(params)))
    products = [ref.double_backward(model, batch, funcgrad.unravel(unit, params), loss) for unit in units]
    return torch.stack([funcgrad.ravel(product) for product in products])


@pytest.fixture
def problem(setting):
    """An objective over two batches on the device, and its Hessian."""
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    x = torch.randn(20, 4)
    y = torch.randint(3, (20,))
    batches = setting.place([(x[:12], y[:12]), (x[12:], y[12:])])
    placed = setting.place(copy.deepcopy(model))
    with setting.entered():
        objective = funcgrad.objective(placed, batches)
    return objective, dense_hessian(model, (x, y))


def test_eigenpairs_and_solve(problem, setting):
    objective, hessian = problem
    b = torch.randn(len(hessian))
    placed = setting.place(b)
    with setting.entered():
        op = funcgrad.hessian_operator(objective)
        found = [op.to_dense(), funcgrad.eigenpairs(op, 3).values, funcgrad.solve(op.damped(2.0), placed).x]
    damped = hessian + 2 * torch.eye(len(hessian))
    expected = [hessian, torch.linalg.eigvalsh(hessian).flip(0)[:3], torch.linalg.solve(damped, b)]
    ref.assert_close(setting.fetch(found), expected, setting.tolerance(1e-4))


@pytest.mark.parametrize("source", ["default", "host", "device"])
def test_estimates(problem, setting, source):
    objective, hessian = problem
    generators = {"default": None, "host": torch.Generator(), "device": torch.Generator(setting.device)}
    options = {"generator": generators[source]}
    with setting.entered():
        op = funcgrad.hessian_operator(objective)
        trace = funcgrad.trace(op, products=30, **options)
        diagonal = funcgrad.diagonal(op, products=30, **options)
        density = funcgrad.spectral_density(op, steps=30, probes=2, **options)
    assert abs(trace.value.item() - hessian.trace()) < 5 * trace.stderr.item() + setting.tolerance(1e-6)
    value, stderr = setting.fetch([funcgrad.ravel(diagonal.value), funcgrad.ravel(diagonal.stderr)])
    assert (value - hessian.diagonal()).norm() < 3 * stderr.norm() + setting.tolerance(1e-6)
    top = torch.linalg.eigvalsh(hessian)[-1].item()
    assert density.nodes.max().item() == pytest.approx(top, rel=setting.tolerance(1e-4))


def test_logdet_and_an_indefinite_solve(setting):
    values = torch.linspace(0.5, 2, 5000)
    placed = setting.place(values)
    with setting.entered():
        op = funcgrad.Operator(lambda v: placed * v, placed)
        found = [funcgrad.logdet(op, probes=3).value, funcgrad.solve(op.damped(-3), placed).x]
    ref.assert_close(setting.fetch(found), [values.log().sum(), values / (values - 3)], setting.tolerance(1e-4))


def test_closed_forms(setting):
    op, matrix = layer(place=setting.place)
    amounts = {"bias": 1, "norm": 0.2, "kernel": 0.5}
    matrix = matrix + damping_matrix(op, amounts)
    with setting.entered():
        op = op.damped(amounts)
        found = [op.power(-0.5).to_dense(), funcgrad.logdet(op).value, funcgrad.diagonal(op.inverse()).value]
    expected = [matrix_power(matrix, -0.5), matrix.logdet(), matrix.inverse().diag()]
    ref.assert_close(setting.fetch(found), expected, setting.tolerance(1e-8))


def test_gauss_newton_and_fisher(setting):
    """For a linear model the Gauss-Newton matrix is the Hessian."""
    model = nn.Linear(4, 3)
    batch = torch.randn(9, 4), torch.randint(3, (9,))
    rows = ref.loop_grads(model, batch, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    rows = torch.cat([t.flatten(1) for t in rows.values()], 1)
    expected = [dense_hessian(model, batch), rows.T @ rows / 9]
    model, batch = setting.place([model, batch])
    with setting.entered():
        objective = funcgrad.objective(model, batch)
        found = [funcgrad.ggn_operator(objective).to_dense(), funcgrad.empirical_fisher_operator(objective).to_dense()]
    ref.assert_close(setting.fetch(found), expected, setting.tolerance(1e-9))
