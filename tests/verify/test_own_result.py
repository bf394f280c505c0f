"""For each public call, an error that a first gradient does not show is planted, and verification sees it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import funcgrad
from funcgrad import FallbackWarning, TransformError
from funcgrad._curvature import verification
from funcgrad._engine import tape
from funcgrad._factors import factors, parameter_grads, squares
from funcgrad._samples import clipping, dense, gram, moments, sketch
from funcgrad._torch import levels
from funcgrad._verify import comparison
from tests import references as ref


def squash(x):
    return x.tanh()


def classifier(middle=squash, size=5):
    model = nn.Sequential(nn.Linear(3, 4), ref.Lambda(lambda m, x: middle(x)), nn.Linear(4, 3))
    return model, (torch.randn(size, 3), torch.randint(3, (size,)))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def plant(error, when=lambda x: True):
    """`error` is a function of a zero that has the slope one, so the value stays right."""
    funcgrad.register_rule(squash)(lambda x: x.tanh() + error(x - x.detach()) if when(x) else x.tanh())


def slope(zero):
    return 0.1 * zero


def curvature(zero):
    return 0.1 * zero**2


def assert_refused(call, words):
    call(False)
    # A failure is as lasting as a pass.
    for _ in range(2):
        with pytest.raises(TransformError, match=words):
            call(None)


def vector(f):
    return funcgrad.ravel(ref.direction(f.params))


HESSIAN_CALLS = {
    "hvp": lambda f: funcgrad.hvp(f, f.params, vector(f)),
    "hvp_of_a_unit_vector": lambda f: funcgrad.hvp(f, f.params, (torch.arange(31) == 30).double()),
    "hvp_elsewhere": lambda f: funcgrad.hvp(f, {"0.weight": 2 * f.params["0.weight"]}, torch.ones(12)),
    "grad_and_hvp": lambda f: funcgrad.grad_and_hvp(f, f.params, vector(f)),
    "hessian_operator": funcgrad.hessian_operator,
    "recomputed_operator": lambda f: funcgrad.hessian_operator(f, max_memory=0),
}


@pytest.mark.parametrize("name", HESSIAN_CALLS)
def test_wrong_curvature(name):
    plant(curvature)
    model, batch = classifier()
    funcgrad.per_sample_grads(model, batch)
    assert_refused(
        lambda verify: HESSIAN_CALLS[name](funcgrad.objective(model, batch, verify=verify)), "Hessian product"
    )


@settings(max_examples=8)
@given(st.floats(0.02, 1), st.integers(2, 6), st.integers(1, 6), st.sampled_from([torch.float32, torch.float64]))
def test_a_fault_at_one_size_of_the_vectors_vmap(error, count, size, dtype):
    plant(lambda zero: error * zero**2, when=lambda x: "vmap" in levels.transforms() and len(x) == size)
    model, (x, y) = classifier(size=size)
    model, batch = model.to(dtype), (x.to(dtype), y)
    f = funcgrad.objective(model, batch)
    stack = ref.direction(f.params, count)
    # One vector runs under no vmap, and its verdict says nothing about several.
    funcgrad.hvp(f, f.params, vector(f))
    with pytest.warns(FallbackWarning, match="Hessian product"):
        products = funcgrad.hvp(f, f.params, stack, chunk_size=count)
    last = lambda tensors: {name: t[-1] for name, t in tensors.items()}
    ref.assert_close(last(products), ref.double_backward(model, batch, last(stack), cross_entropy), 1e-4)


def attend(x):
    h = squash(x)[:, None, :, None]
    return F.scaled_dot_product_attention(h, h, h).flatten(1)


@pytest.mark.parametrize("reference", ["double backward", "differences", "differences in float32 first"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_problem(reference, dtype, monkeypatch):
    monkeypatch.setattr(verification, "_SMALL_PROBLEM", 0)
    if "float32" in reference:
        monkeypatch.setattr(comparison, "ALWAYS_FITS", 0)
    if "differences" in reference:
        monkeypatch.setattr(comparison.Comparison, "double_backward", lambda *_: None)
    sizes = []
    model, (x, y) = classifier(lambda x: sizes.append(len(x)) or attend(x))
    model, batch = model.to(dtype), (x.to(dtype), y)
    call = lambda verify: HESSIAN_CALLS["hvp"](funcgrad.objective(model, batch, verify=verify))
    call(None)
    assert sizes[0] == 5 and set(sizes[1:]) == {2}
    plant(curvature)
    assert_refused(call, "Hessian product")


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_double_backward_does_not_take_the_memory_that_checkpoints_save(has_checkpoint, monkeypatch):
    monkeypatch.setattr(comparison, "ALWAYS_FITS", 0)
    orders = []

    def widen(x):
        hidden = squash(x).repeat(1, 1000).sin()
        if hidden.requires_grad and not torch._C._functorch.is_functorch_wrapped_tensor(hidden):
            hidden.register_hook(lambda _: orders.append(2 if torch.is_grad_enabled() else 1))
        return hidden.view(len(x), -1, 4).mean(1)

    checkpointed = lambda x: torch.utils.checkpoint.checkpoint(widen, x, use_reentrant=False)
    model, batch = classifier(checkpointed if has_checkpoint else widen)
    call = lambda verify: HESSIAN_CALLS["hvp"](funcgrad.objective(model, batch, verify=verify))
    call(None)
    assert max(orders) == (1 if has_checkpoint else 2)
    plant(curvature)
    assert_refused(call, "Hessian product")


@pytest.mark.parametrize("stop", [torch.Tensor.detach, lambda h: (h * 1).detach_(), lambda h: h.new_tensor(h.tolist())])
def test_differences_do_not_excuse_a_product_that_ignores_a_stop_gradient(stop):
    def gated(x):
        return x * stop(x.tanh())

    funcgrad.register_rule(gated)(lambda x: x * x.tanh().detach() + x.cos().detach() * (x - x.detach()) ** 2)
    model, batch = classifier(gated)
    assert_refused(lambda verify: HESSIAN_CALLS["hvp"](funcgrad.objective(model, batch, verify=verify)), "Hessian")


GAUSS_NEWTON_CALLS = {
    "ggn_operator": funcgrad.ggn_operator,
    "diagonal_operator": funcgrad.diagonal_operator,
    "sampled_kfac": funcgrad.kfac_operator,
    "uncorrected_kfac": lambda f: funcgrad.kfac_operator(f, fisher="exact", corrected=False),
}


@pytest.mark.parametrize("name", GAUSS_NEWTON_CALLS)
def test_wrong_curvature_of_the_criterion(name):
    def criterion(output, target):
        return F.cross_entropy(output, target)

    funcgrad.register_rule(criterion)(lambda z, y: F.cross_entropy(z, y) + curvature(z - z.detach()).sum() / len(z))
    model, batch = classifier()
    make = lambda verify: GAUSS_NEWTON_CALLS[name](funcgrad.objective(model, batch, criterion, verify=verify))
    assert_refused(make, "computes something else")


def in_forward_mode(x):
    return "jvp" in levels.transforms()


def test_wrong_tangents_in_a_gauss_newton_product():
    model, batch = classifier()
    expected = funcgrad.ggn_operator(funcgrad.objective(model, batch)).to_dense()
    plant(slope, when=in_forward_mode)
    with pytest.warns(FallbackWarning, match="Used double backward"):
        ref.assert_close(funcgrad.ggn_operator(funcgrad.objective(model, batch)).to_dense(), expected)


def each_class(output, target):
    return output.sin()


FORWARD_MODE_CALLS = {
    "grad_dots": lambda *args, **options: funcgrad.grad_dots(*args, direction=torch.arange(31.0).cos(), **options),
    "terms": lambda *args, **options: funcgrad.grad_dots(*args, each_class, direction=torch.ones(31), **options),
    "influence": lambda m, b, **options: funcgrad.influence(m, b, (b[0][:1], b[1][:1]), **options),
    "tokens": lambda m, b, **options: funcgrad.influence(m, b, (b[0][:1], b[1][:1]), per_token=True, **options),
}


@pytest.mark.parametrize("name", FORWARD_MODE_CALLS)
def test_wrong_tangents_send_slopes_to_the_backward_pass(name):
    (model, batch), call = classifier(), FORWARD_MODE_CALLS[name]
    expected = call(model, batch, verify=False)
    plant(slope, when=in_forward_mode)
    assert ref.relative_error(call(model, batch, verify=False), expected) > 1e-3
    ref.assert_close(call(model, batch), expected)


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
def test_scores_by_token_are_refused_where_only_the_whole_gradient_is_right():
    model, (x, _) = classifier()
    batch = torch.stack([x, x.cos()], 1), torch.randint(3, (5, 2))
    loss = lambda logits, labels: F.cross_entropy(logits.mT, labels)
    curvature = funcgrad.diagonal_operator(funcgrad.objective(model, batch, loss))
    plant(slope)
    with pytest.raises(TransformError, match="No route agrees"):
        funcgrad.influence(model, batch, batch, loss, curvature=curvature, per_token=True)


def covariance(model, batch, **options):
    precision = funcgrad.diagonal_operator(funcgrad.objective(model, batch), fisher="empirical").damped(1.0)
    return funcgrad.output_covariance(model, batch, precision.inverse(), **options)


@pytest.mark.parametrize("call", [funcgrad.per_sample_jacobians, funcgrad.ntk, covariance])
def test_a_fault_of_the_cotangents_vmap(call, monkeypatch):
    model, batch = classifier()
    expected, pullback_each = call(model, batch, verify=False), tape.Tape.pullback_each

    def swapped(self, roots, stacks):
        return pullback_each(self, roots, [stack.flip(0) * 1.1 if levels.depth() else stack for stack in stacks])

    monkeypatch.setattr(tape.Tape, "pullback_each", swapped)
    with pytest.warns(FallbackWarning, match="a loop over the samples"):
        ref.assert_close(call(model, batch), expected)


@pytest.mark.parametrize("at", [None, "0"])
def test_a_wrong_slope_before_all_parameters(at):
    plant(slope)
    model = nn.Sequential(nn.Identity(), ref.Lambda(lambda m, x: squash(x)), nn.Linear(3, 3))
    batch = classifier()[1]
    funcgrad.per_sample_grads(model, batch)
    assert_refused(lambda verify: funcgrad.per_sample_input_grads(model, batch, at=at, verify=verify), "gradient at")


@pytest.mark.parametrize("call", [funcgrad.per_sample_grads, funcgrad.per_sample_grads_and_losses])
def test_a_fault_at_one_size_of_the_samples_vmap(call):
    model, batch = classifier()
    expected = call(model, batch)
    plant(slope, when=lambda x: len(levels.physical(x)) == 5)
    with pytest.warns(FallbackWarning, match="a loop over the samples"):
        ref.assert_close(call(model, batch), expected)


def test_a_wrong_loss_on_the_whole_batch():
    plant(lambda zero: 0.1, when=lambda x: len(x) == 5)
    model, batch = classifier()
    assert_refused(lambda verify: (f := funcgrad.objective(model, batch, verify=verify))(f.params), "loss of a sample")


def of_objective(make, **options):
    return lambda model, batch, verify: make(funcgrad.objective(model, batch, verify=verify), **options)


def of_samples(call, **options):
    return lambda model, batch, verify: call(model, batch, verify=verify, **options)


def result_is_off(owner, name):
    original = getattr(owner, name)
    return owner, name, lambda *args, **kwargs: 1.01 * original(*args, **kwargs)


def target_is_off(owner, name, target):
    original = getattr(owner, name)

    def changed(*args, **kwargs):
        original(*args, **kwargs)
        target(*args).mul_(1.01)

    return owner, name, changed


def weights_are_off():
    merged = factors.Factors.merged
    return factors.Factors, "merged", lambda self, weights: merged(self, 1.01 * weights)


WRITING = target_is_off(dense, "_write_at", lambda places, uses, outs: outs[0])
PRODUCTS = target_is_off(gram, "_add_products", lambda block, *_: block)
SQUARES = target_is_off(squares, "add_squares", lambda total, *_: total)
FORMS = result_is_off(squares, "weighted_products")
DOTS = result_is_off(parameter_grads.ParameterGrads, "dots")
REDUCTIONS = {
    "per_sample_grads": (of_samples(funcgrad.per_sample_grads), WRITING),
    "per_sample_jacobians": (of_samples(funcgrad.per_sample_jacobians), WRITING),
    "per_sample_norms": (of_samples(funcgrad.per_sample_norms), result_is_off(clipping, "total_norms")),
    "clipped_grad_sum": (
        of_samples(funcgrad.clipped_grad_sum, max_norm=0.5),
        target_is_off(clipping.Norms, "add_to", lambda self, totals, *_: totals[0]),
    ),
    "grad_moments": (
        of_samples(funcgrad.grad_moments),
        target_is_off(moments._RunningMoments, "join", lambda self, *_: self.deviations),
    ),
    "grad_dots": (of_samples(funcgrad.grad_dots, direction=torch.ones(31, 2).double()), DOTS),
    "grad_gram": (of_samples(funcgrad.grad_gram), PRODUCTS),
    "ntk": (of_samples(funcgrad.ntk, outputs="trace"), PRODUCTS),
    "projected_grads": (
        of_samples(funcgrad.projected_grads, dim=7),
        target_is_off(sketch._Sketch, "add", lambda self, out, _: out),
    ),
    "empirical_fisher_operator": (of_objective(funcgrad.empirical_fisher_operator), weights_are_off()),
    "kfac_operator": (of_objective(funcgrad.kfac_operator), SQUARES),
    "diagonal_operator": (of_objective(funcgrad.diagonal_operator), SQUARES),
    "self_influence": (of_samples(funcgrad.self_influence), FORMS),
    "output_covariance": (of_samples(covariance), FORMS),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_of_right_rows_that_is_wrong(name, monkeypatch):
    call, fault = REDUCTIONS[name]
    call(*classifier(), None)
    monkeypatch.setattr(*fault)
    model, batch = classifier()
    assert_refused(lambda verify: call(model, batch, verify), f"{name} gives")
