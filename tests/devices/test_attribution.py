"""Jacobians, kernels, Kronecker factors, influence and `jit` on the accelerator, against float64 on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from benchmarks.workloads import Layer
from tests import references as ref
from tests.curvature.test_kronecker import ggn_of
from tests.programs.replays import replays
from tests.samples.test_jacobians import kernel_of, loop_jacobians

MODELS = {
    "convolution": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)),
        torch.randn(8, 2, 3, 3),
    ),
    "attention": lambda: (
        nn.Sequential(nn.Embedding(5, 4), Layer(4, 2), nn.Flatten(), nn.Linear(12, 3)),
        torch.randint(5, (8, 3)),
    ),
}


@pytest.fixture(params=MODELS)
def problem(request):
    model, x = MODELS[request.param]()
    return model, (x, torch.randint(3, (len(x),)))


def placed(problem, setting):
    return setting.place(copy.deepcopy(problem))


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def test_jacobians_and_the_tangent_kernel(problem, setting):
    jacobians = loop_jacobians(*problem, lambda model, batch: model(batch[0]))
    model, (x, _) = placed(problem, setting)
    with setting.entered():
        found = [funcgrad.per_sample_jacobians(model, x), funcgrad.ntk(model, x)]
    ref.assert_close(setting.fetch(found), [jacobians, kernel_of(jacobians, jacobians)], setting.tolerance(1e-9))


def test_kronecker_factors_and_the_diagonal(problem, setting):
    """Uncorrected, since the correction depends on the basis that a repeated eigenvalue is given."""
    kfac = lambda f: funcgrad.kfac_operator(f, fisher="exact", corrected=False).to_dense()
    expected = [kfac(funcgrad.objective(*problem)), ggn_of(*problem, F.cross_entropy).diagonal()]
    model, batch = placed(problem, setting)
    with setting.entered():
        f = funcgrad.objective(model, batch)
        found = [kfac(f), funcgrad.diagonal(funcgrad.diagonal_operator(f)).value]
        corrected = funcgrad.trace(funcgrad.kfac_operator(f, fisher="exact")).value
    ref.assert_close(setting.fetch(found), expected, setting.tolerance(1e-9))
    ref.assert_close(setting.fetch(corrected), expected[1].sum(), setting.tolerance(1e-9))


@pytest.mark.parametrize("build", [funcgrad.kfac_operator, funcgrad.ggn_operator])
def test_influence_and_covariances(problem, setting, build):
    rows = funcgrad.ravel(ref.loop_grads(*problem, loss_of), start_dim=1)
    jacobians = funcgrad.ravel(loop_jacobians(*problem, lambda model, batch: model(batch[0])), start_dim=2)
    model, batch = placed(problem, setting)
    with setting.entered():
        op = build(funcgrad.objective(model, batch))
        dense = op.to_dense()
        found = [
            funcgrad.influence(model, batch, batch, curvature=op, damping=1.0),
            funcgrad.self_influence(model, batch, curvature=op, damping=1.0),
            funcgrad.output_covariance(model, batch[0], op.damped(1.0).inverse()),
        ]
        top = funcgrad.influence(model, batch, batch, curvature=op, damping=1.0, top_k=2).scores
    inverse = (setting.fetch(dense) + torch.eye(len(dense))).inverse()
    scores = rows @ inverse @ rows.T
    expected = [scores, scores.diagonal(), jacobians @ inverse @ jacobians.mT, scores.topk(2).values]
    ref.assert_close(setting.fetch([*found, top]), expected, setting.tolerance(1e-4))


def test_jit_replays_on_new_data(problem, setting):
    plain, (x, y) = problem
    v = ref.direction(ref.trainable(plain))
    model, placed_v = setting.place([copy.deepcopy(plain), v])

    @funcgrad.jit
    def step(model, batch, v):
        f = funcgrad.objective(model, batch)
        return funcgrad.per_sample_grads(model, batch), funcgrad.hvp(f, f.params, v)

    for shift in range(4):
        batch = x.roll(shift, 0), y
        with setting.entered(), replays() as replayed:
            found = step(model, setting.place(batch), placed_v)
        expected = ref.loop_grads(plain, batch, loss_of), ref.double_backward(plain, batch, v, loss_of)
        ref.assert_close(setting.fetch(found), expected, setting.tolerance(1e-9))
    assert replayed
