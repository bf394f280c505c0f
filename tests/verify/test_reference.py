"""The reference is the model as the user sees it, and only a check that finished counts."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from funcgrad import FallbackWarning, hvp, objective, per_sample_grads
from funcgrad._curvature import verification
from funcgrad._data.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._runtime import devices
from funcgrad._verify.reference import Reference
from tests import references as ref


def squash(x):
    return x.tanh()


def is_untouched():
    return not torch.overrides._get_current_function_mode_stack()


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.error = error
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        raise ctx.error("for a moment")


@pytest.mark.filterwarnings("ignore:This result is not verified")
@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, OSError])
def test_a_check_that_crashed_is_not_remembered(error, place):
    funcgrad.register_rule(squash)(lambda x: x.tanh() + 0.1 * (x - x.detach()))
    state = types.SimpleNamespace(fails=True)

    def middle(x):
        if state.fails and is_untouched():
            if place == "forward":
                raise error("for a moment")
            x = FailsInBackward.apply(x, error)
        return squash(x)

    model, batch = ref.sandwich(middle)
    per_sample_grads(model, batch, forward=ref.bowl)
    with pytest.warns(UserWarning, match="not verified.*for a moment"):
        per_sample_grads(model, batch, forward=ref.bowl, verify=True)
    state.fails = False
    with pytest.warns(FallbackWarning, match="computes something else"):
        ref.assert_close(per_sample_grads(model, batch, forward=ref.bowl), ref.loop_rows(model, batch))


@pytest.mark.parametrize("verify", [False, True])
def test_the_loss_sees_the_gradient_of_the_last_step(verify):
    def forward(model, batch):
        importance = sum((p.grad * p).square().sum() for p in model.parameters() if p.grad is not None)
        model.last.bias.grad.zero_()
        return ref.bowl(model, batch) + 100 * importance

    model, (x,) = ref.sandwich(torch.tanh)
    ref.bowl(model, (x,)).backward()
    before = {name: p.grad.clone() for name, p in model.named_parameters()}
    written_out = lambda m, b: (
        ref.bowl(m, b) + 100 * sum((before[n] * p).square().sum() for n, p in m.named_parameters())
    )
    f, v = objective(model, (x,), forward=forward, verify=verify), ref.direction(before)
    rows, product = per_sample_grads(model, (x,), forward=forward, verify=verify), hvp(f, f.params, v)
    ref.assert_close({name: p.grad for name, p in model.named_parameters()}, before)
    ref.assert_close(rows, ref.loop_rows(model, (x,), written_out))
    ref.assert_close(product, ref.double_backward(model, (x,), v, written_out))


@pytest.mark.parametrize("copies", [False, True])
def test_control_flow_reaches_the_parameters_in_its_closure(copies):
    def middle(m, x):
        return torch.cond(x.isfinite().all(), lambda h: (h * m.gain).sin(), lambda h: h.cos(), (x,))

    model, batch = ref.sandwich(ref.Lambda(middle, gain=nn.Parameter(torch.randn(4))))
    _, found = Reference(BoundModel(model, None, ref.bowl, None), copies).gradient(Batch.read(batch, 0))
    model.middle.fn = lambda m, x: (x * m.gain).sin()
    ref.assert_close(found, ref.gradient(model, batch, ref.bowl))


@pytest.mark.parametrize("keeps_a_view", [False, True])
def test_other_values_are_verified_where_they_are(keeps_a_view):
    """The rule is wrong only far from the model's own values."""
    funcgrad.register_rule(squash)(lambda x: x.tanh() + (x.abs() > 20) * (x - x.detach()))
    model, batch = ref.sandwich(ref.Lambda(lambda m, x: squash(x) * (m.row.sum() if keeps_a_view else 1)))
    model.middle.row = model.first.weight[0] if keeps_a_view else None
    before, weight = ref.fingerprint(model), model.first.weight.detach()
    per_sample_grads(model, batch, forward=ref.bowl, params={"first.weight": 2 * weight}, verify=True)
    with pytest.raises(funcgrad.TransformError, match=r'gradient of "first\.weight"'):
        per_sample_grads(model, batch, forward=ref.bowl, params={"first.weight": 1e3 * weight}, verify=True)
    assert ref.fingerprint(model) == before


@pytest.mark.float32
@pytest.mark.parametrize("has_convolution", [False, True])
def test_tf32_in_convolutions_widens_the_tolerance_only_where_one_runs(has_convolution, monkeypatch):
    """The settings are CUDA's defaults."""
    libraries = [types.SimpleNamespace(fp32_precision=name) for name in ("ieee", "tf32", "tf32")]
    monkeypatch.setattr(devices, "_libraries", lambda device: libraries)
    funcgrad.register_rule(squash)(lambda x: x.tanh() + 0.01 * (x - x.detach()))
    smooth = lambda x: F.conv1d(x[:, None], torch.ones(1, 1, 1))[:, 0] if has_convolution else x
    model, batch = ref.sandwich(lambda x: squash(smooth(x)))
    # An unused tensor in half precision does not count either.
    model.register_buffer("spare", torch.ones(2, dtype=torch.bfloat16))
    if has_convolution:
        per_sample_grads(model, batch, forward=ref.bowl)
    else:
        with pytest.warns(FallbackWarning, match="computes something else"):
            per_sample_grads(model, batch, forward=ref.bowl)


@pytest.mark.float32
@pytest.mark.parametrize(("size", "is_large"), [(2, False), (16, False), (16, True)])
def test_batch_norm_under_autocast_raises_no_alarm(size, is_large, monkeypatch):
    """Two samples become plus and minus one, so the derivatives of earlier layers are all rounding."""
    if is_large:
        monkeypatch.setattr(verification, "_SMALL_PROBLEM", 0)
    for _ in range(6):
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        with torch.autocast("cpu", torch.bfloat16):
            f = objective(model, (torch.randn(size, 8), torch.randint(3, (size,))))
            assert f(f.params).isfinite() and funcgrad.ravel(hvp(f, f.params, f.params)).isfinite().all()


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_parameter_hook_acts_on_losses_and_their_terms_alone(outputs):
    model, x = nn.Linear(3, outputs), torch.randn(5, 3)
    dots = lambda: funcgrad.grad_dots(model, x, lambda y: y.sin(), direction=torch.ones(3 * outputs), params="weight")
    kernel, slopes = funcgrad.ntk(model, x), dots()
    model.weight.register_hook(lambda grad: 2 * grad)
    ref.assert_close([funcgrad.ntk(model, x), dots()], [kernel, 2 * slopes])
