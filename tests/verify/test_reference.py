"""The reference is the model as the user sees it, and only a check that finished counts."""

import types
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import funcgrad
from funcgrad import FallbackWarning, hvp, objective, per_sample_grads
from funcgrad._curvature import verification
from funcgrad._data.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._runtime import devices
from funcgrad._verify import comparison
from funcgrad._verify.reductions import ResultCheck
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
    for verify in (None, None, True):
        with pytest.warns(UserWarning, match="not verified.*for a moment"):
            per_sample_grads(model, batch, forward=ref.bowl, verify=verify)
    state.fails = False
    with pytest.warns(FallbackWarning, match="computes something else"):
        ref.assert_close(per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch))


def unverified_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught if "not verified" in str(warning.message)]


def of_objective(call):
    return lambda model, batch: call(objective(model, batch, forward=ref.bowl))


CALLS = {
    "per_sample_grads": lambda model, batch: per_sample_grads(model, batch, forward=ref.bowl, chunk_size=2),
    "objective": of_objective(lambda f: f(f.params)),
    "hvp": of_objective(lambda f: hvp(f, f.params, f.params)),
    "hessian_operator": of_objective(funcgrad.hessian_operator),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_says_once_that_its_reference_raises(name):
    def middle(x):
        if is_untouched():
            raise NotImplementedError("only under funcgrad")
        return x.tanh()

    model, batch = ref.sandwich(middle)
    for _ in range(2):
        (message,) = unverified_warnings(lambda: CALLS[name](model, batch))
        assert "only under funcgrad" in message


@pytest.mark.parametrize("name", ["per_sample_grads", "hvp"])
def test_a_finite_loss_without_a_finite_gradient_is_no_pass(name):
    model, batch = ref.sandwich(lambda x: x + (0 * x).sqrt())
    for _ in range(2):
        assert "not finite" in unverified_warnings(lambda: CALLS[name](model, batch))[0]


@given(st.lists(st.booleans(), min_size=2, max_size=6).filter(any), st.booleans())
@settings(max_examples=12)
def test_any_sample_with_a_finite_loss_shows_a_wrong_rule(is_finite, has_dropout):
    funcgrad.register_rule(squash)(lambda x: 1.1 * x.tanh())
    model, _ = ref.sandwich(nn.Sequential(ref.Lambda(lambda m, x: squash(x)), nn.Dropout(0.2 * has_dropout)))
    x = torch.randn(len(is_finite), 3).where(torch.tensor(is_finite)[:, None], torch.nan)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises((FallbackWarning, funcgrad.TransformError), match="something else"),
    ):
        per_sample_grads(model, (x,), forward=ref.bowl)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_later_chunk_is_checked_if_the_first_could_not_be(is_wrong):
    funcgrad.register_rule(squash)(lambda x: x.tanh() * (1.1 if is_wrong else 1))

    def middle(x):
        if is_untouched() and x.abs().max() > 100:
            raise torch.OutOfMemoryError
        return squash(x)

    model, (x,) = ref.sandwich(middle)
    x[:2] *= 1e6
    call = lambda: per_sample_grads(model, (x,), forward=ref.bowl, chunk_size=2)
    if is_wrong:
        with pytest.raises(funcgrad.TransformError, match=r"(?s)something else.*Earlier chunks"):
            call()
    else:
        assert not unverified_warnings(call)


def test_a_product_whose_reference_does_not_fit_is_no_pass(monkeypatch):
    funcgrad.register_rule(squash)(lambda x: x.tanh() + 0.1 * (x - x.detach()) ** 2)
    model, batch = ref.sandwich(squash)
    with monkeypatch.context() as short_of_memory:
        short_of_memory.setattr(comparison, "ALWAYS_FITS", 0)
        short_of_memory.setattr(comparison, "free_bytes", lambda device: 0)
        (message,) = unverified_warnings(lambda: CALLS["hvp"](model, batch))
    assert "does not fit in memory" in message
    with pytest.raises(funcgrad.TransformError, match="Hessian product"):
        CALLS["hvp"](model, batch)


def test_a_reduction_whose_check_runs_out_of_memory_says_so():
    model, batch = ref.sandwich(torch.tanh)
    call = lambda: funcgrad.per_sample_norms(model, batch, forward=ref.bowl)
    with mock.patch.object(ResultCheck, "require", side_effect=torch.OutOfMemoryError):
        assert len(unverified_warnings(call)) == len(unverified_warnings(call)) == 1
    assert not unverified_warnings(call)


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
    ref.assert_close(rows, ref.loop_grads(model, (x,), written_out))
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


def overwrites(x):
    """Stock autograd raises in the backward pass, since `exp` has saved its result."""
    return squash(x).exp().mul_(2)


WITHOUT_BACKWARD = {
    "per_sample_grads": lambda *args, **options: per_sample_grads(*args, **options)["first.bias"],
    "per_sample_input_grads": lambda *args, **options: funcgrad.per_sample_input_grads(*args, **options)[0],
    "grad_dots": lambda *args, **options: funcgrad.grad_dots(*args, direction=torch.ones(26), **options),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", WITHOUT_BACKWARD)
def test_differences_check_a_gradient_that_plain_torch_cannot_take(name, dtype):
    model, (x,) = ref.sandwich(nn.Sequential(ref.Lambda(lambda m, x: overwrites(x)), nn.Dropout(0.2)))
    call = lambda: WITHOUT_BACKWARD[name](model.to(dtype), (x.to(dtype),), forward=ref.bowl)
    assert not unverified_warnings(call)
    funcgrad.register_rule(squash)(lambda x: x.tanh() + 0.5 * (x - x.detach()))
    with pytest.raises(funcgrad.TransformError, match="the slope along a direction differs"):
        call()
