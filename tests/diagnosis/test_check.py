"""`check` passes sound models, and finds each planted fault in its module."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests import references as ref
from tests.architectures import ARCHITECTURES, KeepsItsSlope

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Full backward hook")

# Differences see through a surrogate gradient, and a table that is renormalised has no Hessian.
UNSOUND = {"straight_through", "constant_slope", "clamps_its_weight"}
SOUND = [
    n for n, case in ARCHITECTURES.items() if case.hvp and "refused" not in (case.rows, case.hvp) and n not in UNSOUND
]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes_and_is_left_alone(name):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    before, seed = ref.fingerprint(model), torch.get_rng_state()
    report = funcgrad.check(model, batch, forward=forward)
    assert [finding.ok for finding in report.findings] == [True] * 6, report
    assert [route.partition(":")[0] for route in report.routes.values()] == [case.rows, case.hvp]
    assert ref.fingerprint(model) == before and torch.get_rng_state().equal(seed)


def nested(middle):
    inner = nn.Sequential(
        nn.Linear(4, 4), middle if isinstance(middle, nn.Module) else ref.Lambda(lambda m, h: middle(h))
    )
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), inner, nn.Linear(4, 3))
    return model.to(torch.get_default_dtype()), (torch.randn(6, 3), torch.randint(3, (6,)))


def running_product(h):
    h = h.sigmoid()
    for t in range(1, 4):
        h[:, t] = h[:, t] * h[:, t - 1]
    return h


@pytest.mark.float32
@pytest.mark.parametrize(
    "middle",
    [nn.Dropout(0.5), nn.ReLU(), lambda h: h + torch.randn_like(h), lambda h: h.sin() * torch.ones(4), running_product],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_float32_with_noise_and_kinks(middle, mode):
    model, batch = nested(middle)
    with mode():
        report = funcgrad.check(model, batch, nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])))
    assert [finding.ok for finding in report.findings] == [True] * 6, report
    assert model.training


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0].cos()


def wrong_at_first_order(h):
    return h.sin()


def wrong_at_second_order(h):
    return h.sin()


counter = itertools.count()
FAULTS = {
    "nan": (lambda h: (h - 9).log(), "finite", "first NaN"),
    "nan_gradient": (lambda h: (h * 0).sqrt(), "finite", "SqrtBackward"),
    "hidden_state": (lambda h: h * (1 + next(counter)), "repeatable", "state"),
    "centred": (lambda h: h - h.mean(0), "independence", "influence"),
    "batch_norm": (nn.BatchNorm1d(4), "independence", "BatchNorm1d"),
    "wrong_rule": (wrong_at_first_order, "rows", "Relative error"),
    "wrong_curvature": (wrong_at_second_order, "hvp", "Relative error"),
    "wrong_backward": (Doubled.apply, "hvp", "not the derivative"),
    "first_order_function": (KeepsItsSlope.apply, "hvp", "refused"),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_planted_fault_is_found_in_its_module(name, dtype, monkeypatch):
    monkeypatch.setattr("funcgrad._rules.registry.FROM_USERS", {})
    funcgrad.register_rule(wrong_at_first_order)(lambda h: h.sin() + 0.1 * (h - h.detach()))
    funcgrad.register_rule(wrong_at_second_order)(lambda h: h.sin() + 0.1 * (h - h.detach()) ** 2)
    torch.set_default_dtype(dtype)
    middle, test, words = FAULTS[name]
    report = funcgrad.check(*nested(middle))
    assert not report.ok and not report
    assert (report[test].ok, report[test].module) == (False, "2.1"), report
    for text in (" ".join(str(report).split()), report._repr_html_()):
        assert words in text and "2.1" in text and "FAILED" in text


def test_a_gradient_that_is_no_potential_breaks_symmetry():
    model, batch = nested(torch.tanh)
    model[3].register_full_backward_hook(lambda module, into, out: (-into[0],))
    assert funcgrad.check(model, batch)["symmetry"].ok is False


def test_a_loss_that_ties_samples_together():
    model, batch = nested(torch.tanh)
    report = funcgrad.check(model, batch, lambda y, _: F.cross_entropy(9 * y @ y.T, torch.arange(len(y))) + y.sum())
    assert report["independence"].ok is False


def test_nan_in_one_late_sample():
    model, (x, y) = nested(torch.tanh)
    y[5] = -100
    assert "sample 5" in funcgrad.check(model, (x, y))["finite"].detail
    x[4, 0] = torch.nan
    assert "sample 4: batch[0] holds a NaN" in funcgrad.check(model, (x, y))["finite"].detail


def test_listed_samples():
    model, (x, y) = nested(torch.tanh)
    report = funcgrad.check(model, funcgrad.Samples([(x[:2], y[:2]), (x[2:], y[2:])]))
    assert report.ok and report["rows"].ok and report["independence"].ok is None


def test_bad_input():
    model, (x, y) = nested(torch.tanh)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        funcgrad.check(model, (x[:, :2], y))
    with pytest.raises(ValueError, match="no samples"):
        funcgrad.check(model, (x[:0], y[:0]))
    with pytest.raises(ValueError, match="max_samples"):
        funcgrad.check(model, (x, y), max_samples=0)
