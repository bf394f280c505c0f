"""Differences that no rule knows are planted, and verification sees each."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from funcgrad import FallbackWarning, TransformError, hvp, objective, per_sample_grads
from tests import references as ref


def is_transformed(x):
    return torch._C._functorch.is_functorch_wrapped_tensor(x)


def is_listened_to():
    return bool(torch.overrides._get_current_function_mode_stack())


def planted(fn, dropout=0.0):
    return ref.sandwich(nn.Sequential(ref.Lambda(lambda m, x: fn(x)), nn.Dropout(dropout)))


def other_slope(x):
    return x.tanh() + 0.1 * (x - x.detach())


def test_code_that_detects_a_transform_runs_in_a_loop():
    model, batch = planted(lambda x: x.tanh() * (1.1 if is_transformed(x) else 1))
    f, v = objective(model, batch, forward=ref.bowl), ref.direction(ref.trainable(model))
    # A verdict is remembered, and so is its warning.
    for _ in range(2):
        with pytest.warns(FallbackWarning, match=r"loss of a sample(.|\n)*'middle.0'(.|\n)*a loop over the samples"):
            ref.assert_close(per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch))
        with pytest.warns(FallbackWarning, match="Used double backward"):
            ref.assert_close(hvp(f, f.params, v), ref.double_backward(model, batch, v))


DIFFERENCES = {
    "value": lambda x: x.tanh() * (1.01 if is_listened_to() else 1),
    "gradient": lambda x: other_slope(x) if is_listened_to() else x.tanh(),
    "cut": lambda x: (x.detach() if is_listened_to() else x).tanh(),
    "nan": lambda x: x.tanh() * (torch.nan if is_listened_to() else 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_where_no_route_agrees_rows_run_untouched_and_products_are_refused(name, dtype):
    model, (x,) = planted(DIFFERENCES[name])
    model, batch = model.to(dtype), (x.to(dtype),)
    with pytest.warns(FallbackWarning, match="computes something else"):
        ref.assert_close(per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch), 1e-5)
    f = objective(model, batch, forward=ref.bowl)
    for call in (lambda: hvp(f, f.params, f.params), lambda: funcgrad.hessian_operator(f), lambda: f(f.params)):
        with pytest.raises(TransformError, match=r"computes something else(.|\n)*verify=False"):
            call()


REDUCTIONS = {
    "norms": (funcgrad.per_sample_norms, lambda flat: flat.norm(dim=1)),
    "gram": (funcgrad.grad_gram, lambda flat: flat @ flat.T),
    "sum": (
        lambda *args, **options: funcgrad.ravel(funcgrad.clipped_grad_sum(*args, max_norm=1e3, **options).grads),
        lambda flat: flat.sum(0),
    ),
    "dots": (
        lambda *args, **options: funcgrad.grad_dots(*args, direction=torch.ones(26), **options),
        lambda f: f.sum(1),
    ),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_wrong_rule(name):
    funcgrad.register_rule(torch.tanh)(other_slope)
    (model, batch), (call, reduce) = planted(torch.tanh), REDUCTIONS[name]
    expected = reduce(torch.cat([t.flatten(1) for t in ref.loop_grads(model, batch).values()], 1))
    assert ref.relative_error(call(model, batch, forward=ref.bowl, verify=False), expected) > 1e-3
    with pytest.warns(FallbackWarning, match='gradient of "first.bias"'):
        ref.assert_close(call(model, batch, forward=ref.bowl), expected)


def test_a_wrong_rule_is_refused_for_a_score_of_each_term():
    funcgrad.register_rule(torch.tanh)(other_slope)
    model, batch = planted(torch.tanh)
    with pytest.raises(TransformError, match=r'gradient of "first.bias"'):
        funcgrad.grad_dots(model, batch, lambda y, _: y.square(), forward=lambda m, b: m(*b), direction=torch.ones(26))


@pytest.mark.parametrize("name", ["value", "gradient"])
def test_dropout_hides_nothing(name):
    model, batch = planted(DIFFERENCES[name], dropout=0.5)
    with pytest.warns(FallbackWarning, match="untouched model"):
        per_sample_grads(model, batch, forward=ref.bowl)
    f = objective(model, batch, forward=ref.bowl)
    with pytest.raises(TransformError, match="computes something else"):
        hvp(f, f.params, f.params)


def test_a_sample_without_a_finite_loss_settles_nothing():
    model, (x,) = planted(DIFFERENCES["value"])
    with pytest.warns(UserWarning, match="not verified.*not finite"):
        per_sample_grads(model, (x * torch.nan,), forward=ref.bowl)
    with pytest.warns(FallbackWarning, match="untouched model"):
        ref.assert_close(per_sample_grads(model, (x,), forward=ref.bowl), ref.loop_grads(model, (x,)))


def test_differences_side_with_a_rule_that_mends_plain_torch():
    def wrong_in_plain_torch(x):
        return other_slope(x)

    funcgrad.register_rule(wrong_in_plain_torch)(torch.tanh)
    model, batch = planted(wrong_in_plain_torch)
    sound = copy.deepcopy(model)
    sound.middle = nn.Tanh()
    ref.assert_close(per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(sound, batch))


def test_when_it_runs():
    passes = []
    model, (x,) = planted(lambda x: passes.append(1) or x.tanh())

    def verifies(batch=(x,), **options):
        passes.clear()
        per_sample_grads(model, batch, **{"forward": ref.bowl, **options})
        return len(passes) > 1

    # The first call also looks for a loss that couples samples.
    verifies(verify=False)
    assert [verifies(verify=False), verifies(), verifies(), verifies((x[:3],))] == [False, True, False, False]
    assert verifies(verify=True)
    assert verifies(params="first.*") and not verifies(params="first.*")
    assert verifies((x[:, None],))
    assert [verifies(forward=lambda m, b, scale=scale: scale * ref.bowl(m, b)) for scale in (1, 2)] == [True, False]
    model.middle.eval()
    assert verifies() and not verifies()
    funcgrad.register_rule(torch.sinc)(torch.sinc)
    assert verifies() and not verifies()


def test_it_leaves_no_trace():
    """The results and all that is drawn afterwards are those of a call without it."""

    def run(verify):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        own, seen = torch.Generator().manual_seed(1), []
        model, batch = planted(lambda x: x * random.random() * np.random.rand() * torch.rand((), generator=own), 0.3)
        model.first.weight.register_hook(lambda grad: seen.append(1))
        model.last.bias.grad = torch.ones(2)
        f = objective(model, batch, forward=ref.bowl, verify=verify)
        rows = per_sample_grads(model, batch, forward=ref.bowl, randomness="same", verify=verify)
        draws = torch.rand(()), torch.rand((), generator=own), random.random(), np.random.rand()
        grads = [p.grad is None or p.grad.tolist() for p in model.parameters()]
        return [funcgrad.ravel(t).tolist() for t in (rows, hvp(f, f.params, f.params))], draws, len(seen), grads

    assert run(True) == run(False)


@pytest.mark.parametrize("name", ["value", "gradient"])
def test_check_uses_the_same_reference(name):
    model, batch = planted(DIFFERENCES[name])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = funcgrad.check(model, batch, forward=ref.bowl)
    assert not report.ok and report["rows"].ok is False and report["rows"].module == "middle.0"


def test_stock_rounding_over_a_vocabulary_raises_no_alarm():
    """As in a fine-tuned GPT-2: the labels are likely, and the logits have a large part in common."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 150_000)).float()
    model[1].requires_grad_(False)
    model[1].weight.normal_(0, 0.01).add_(3)
    model[1].bias.normal_(0, 2)[0] = 19
    x, y = torch.randn(4, 2).float(), torch.zeros(4, dtype=torch.int64)
    rows = per_sample_grads(model, (x, y), params="0.bias", verify=True)["0.bias"]
    # The stock probabilities do not sum to one, and so do not cancel that common part.
    (stock,) = torch.autograd.grad(F.cross_entropy(model(x[:1]), y[:1]), model[0].bias)
    (true,) = torch.autograd.grad(F.cross_entropy(model(x[:1]).double(), y[:1]), model[0].bias)
    assert (rows[0] - true).norm() < 1e-5 < (stock - true).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_and_kinks_raise_no_alarm(dtype):
    layers = [layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU(), nn.Dropout(0.1))]
    model, batch = nn.Sequential(*layers).to(dtype), (torch.randn(4, 8, 32).to(dtype), torch.randint(32, (4, 8)))
    loss = lambda output, target: F.cross_entropy(output.mT, target)
    f = objective(model, batch, loss, verify=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        results = per_sample_grads(model, batch, loss, verify=True), hvp(f, f.params, f.params)
    assert funcgrad.ravel(results).isfinite().all()


@pytest.mark.parametrize("margin", [26, 30, 34])
def test_a_saturated_softmax_raises_no_alarm(margin):
    """Plain autograd's Gauss-Newton product keeps only a few digits there, also in float64."""
    model = nn.Linear(4, 2, bias=False)
    x = torch.full((1, 4), 100.0)
    model.weight.data = torch.tensor([[margin / 400], [0.0]]).repeat(1, 4)
    op = funcgrad.kfac_operator(funcgrad.objective(model, (x, torch.tensor([0]))), fisher="exact")
    p = torch.tensor(-float(margin)).sigmoid()
    assert funcgrad.trace(op).value.item() == pytest.approx((2 * p * (1 - p) * x.square().sum()).item(), rel=1e-6)
