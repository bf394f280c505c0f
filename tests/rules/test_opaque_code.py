"""Hand-written Functions, torch.library operators and TorchScript."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.func import grad, jvp, vmap

import funcgrad
from tests.architectures import KeepsItsSlope, NewStyle
from tests.references import assert_close, function_differences


def sine(backward, forward=torch.sin):
    def save_and_run(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    rules = {"forward": staticmethod(save_and_run), "backward": staticmethod(backward)}
    return type("Sine", (torch.autograd.Function,), rules)


def honest(ctx, g):
    return g * ctx.saved_tensors[0].cos()


def only_float32(x):
    assert x.dtype == torch.float32
    return x.sin()


class NewStyleKeepsItsSlope(NewStyle):
    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = inputs[0].detach().cos()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope

    jvp = backward


FIRST_ORDER_ONLY = {
    "once_differentiable": sine(once_differentiable(honest)),
    "saves_an_intermediate": KeepsItsSlope,
    "new_style": NewStyleKeepsItsSlope,
    "numpy": sine(lambda ctx, g: g * torch.from_numpy(np.cos(ctx.saved_tensors[0].detach().numpy()))),
    "detaches_the_cotangent": sine(lambda ctx, g: honest(ctx, g.detach())),
    "slightly_off": sine(lambda ctx, g: g * (0.99 * (c := ctx.saved_tensors[0].cos()) + 0.01 * c.detach())),
}


@pytest.mark.parametrize("name", FIRST_ORDER_ONLY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_first_order_function_is_refused_by_name(name, dtype):
    function, x = FIRST_ORDER_ONLY[name], torch.randn(6, dtype=dtype)
    for apply in (lambda x: function.apply(x), function.apply):
        with pytest.raises(funcgrad.TransformError, match=f"(?s)backward of {function.__name__}.*test_opaque_code.py"):
            funcgrad.hvp(lambda x, apply=apply: apply(x).square().sum(), x, x)


def test_refused_in_the_users_own_transforms_at_second_order_only():
    x, f = torch.randn(3), lambda x: NewStyleKeepsItsSlope.apply(x).sum()
    with funcgrad.composable():
        assert_close(grad(f)(x), x.cos())
        with pytest.raises(funcgrad.TransformError):
            jvp(grad(f), (x,), (x,))


def plain_gradient(f, x):
    return torch.autograd.grad(f(x), x, create_graph=True)[0]


@pytest.mark.parametrize("name", FIRST_ORDER_ONLY)
@pytest.mark.parametrize("second_pass", [torch.autograd.grad, lambda loss, x: loss.backward()])
def test_plain_double_backward_is_refused_once_it_is_taken(name, second_pass):
    function, x = FIRST_ORDER_ONLY[name], torch.randn(6, requires_grad=True)
    for apply in (lambda x: function.apply(x), function.apply):
        with funcgrad.composable():
            gradient = plain_gradient(lambda x, apply=apply: (apply(x) + x**3).sum(), x)
        assert_close(gradient, x.cos() + 3 * x**2)
        with pytest.raises(funcgrad.TransformError, match=f"backward of {function.__name__}"):
            second_pass(gradient.square().sum(), x)


@pytest.mark.parametrize(
    "gradient_of",
    [
        lambda f, x: grad(lambda x: f(x).sum())(x),
        lambda f, x: vmap(grad(f))(x),
        lambda f, x: torch.func.jacrev(f)(x).diagonal(),
        lambda f, x: plain_gradient(lambda x: vmap(f)(x).sum(), x),
        lambda f, x: plain_gradient(lambda x: funcgrad.checkpoint(f, x).sum(), x),
    ],
    ids=["grad", "vmap(grad)", "jacrev", "vmap", "checkpoint"],
)
def test_plain_backward_through_the_gradient_of_a_transform(gradient_of):
    x = torch.randn(4, requires_grad=True)
    with funcgrad.composable():
        right, partial = (gradient_of(function.apply, x) for function in (NewStyle, NewStyleKeepsItsSlope))
    assert_close([right, partial], [x.cos(), x.cos()])
    assert_close(torch.autograd.grad(right.sum(), x)[0], -x.sin())
    with pytest.raises(funcgrad.TransformError, match="NewStyleKeepsItsSlope"):
        torch.autograd.grad((partial * x).sum(), x)


def test_a_derivative_in_the_cotangent_needs_only_a_linear_backward():
    x, weight = (torch.randn(4, requires_grad=True) for _ in range(2))

    def mixed_derivative(function):
        with funcgrad.composable():
            gradient = plain_gradient(lambda x: ((function.apply(x) + x) * weight).sum(), x)
            return torch.autograd.grad(gradient.sum(), weight)[0]

    assert_close(mixed_derivative(KeepsItsSlope), x.cos() + 1)
    with pytest.raises(funcgrad.TransformError, match="Sine"):
        mixed_derivative(FIRST_ORDER_ONLY["once_differentiable"])


def test_plain_forward_over_reverse_is_refused():
    x = torch.randn(4, requires_grad=True)

    def product(function):
        with funcgrad.composable(), forward_ad.dual_level():
            gradient = plain_gradient(lambda x: function.apply(x).sum(), forward_ad.make_dual(x, torch.ones(4)))
            return forward_ad.unpack_dual(gradient).tangent

    assert_close(product(NewStyle), -x.sin())
    with pytest.raises(funcgrad.TransformError, match="NewStyleKeepsItsSlope"):
        product(NewStyleKeepsItsSlope)


class ExpInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.exp_())
        return x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].conj()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
def test_plain_double_backward_through_an_honest_function(dtype):
    x = torch.randn(5, dtype=dtype, requires_grad=True)

    def second_derivative(exp):
        gradient = plain_gradient(lambda x: exp(x.clone()).abs().sum(), x)
        return torch.autograd.grad(gradient.abs().square().sum(), x)[0]

    torch.testing.assert_close(funcgrad.composable()(second_derivative)(ExpInPlace.apply), second_derivative(torch.exp))


def test_first_derivatives_run_a_function_once_and_free_its_graph():
    calls = []
    function = sine(once_differentiable(honest), lambda x: calls.append(1) or x.sin())
    x = torch.randn(4, requires_grad=True)
    with funcgrad.composable():
        gradient = plain_gradient(lambda x: ExpInPlace.apply(function.apply(x)).sum(), x)
    assert_close(gradient, x.sin().exp() * x.cos())
    assert calls == [1]
    leaf = weakref.ref(x)
    del x, gradient
    gc.collect()
    assert leaf() is None


@pytest.mark.parametrize("forward", [only_float32, lambda x: torch.from_numpy(np.sin(x.detach().numpy()))])
def test_opaque_forward_with_an_honest_backward(forward):
    x = torch.randn(50, dtype=torch.float32)
    assert_close(funcgrad.hvp(lambda x: sine(honest, forward).apply(x).sum(), x, x), -x * x.sin(), 1e-6)


def test_kink_at_the_very_point_is_accepted():
    relu, x = sine(lambda ctx, g: g * (ctx.saved_tensors[0] > 0), torch.relu), torch.tensor([0.0, 0.0, 0.0, 1.0, -1.0])
    assert_close(funcgrad.hvp(lambda x: relu.apply(x).square().sum(), x, x), 2 * x.relu())


def library_sine(name, backward):
    operator = torch.library.custom_op(
        f"funcgrad_tests::{name}", torch.sin, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return operator


def test_library_operator():
    operator, x = library_sine("honest", honest), torch.randn(4)
    assert not jvp(operator, (x,), (x,))[1].any(), "stock torch is right now"
    with funcgrad.composable(), pytest.raises(funcgrad.TransformError, match="funcgrad_tests::honest"):
        jvp(operator, (x,), (x,))
    with pytest.warns(funcgrad.FallbackWarning):
        assert_close(funcgrad.hvp(lambda x: operator(x).sum(), x, x), -x * x.sin())
    first_order = library_sine("first_order", once_differentiable(honest))
    with pytest.raises(funcgrad.TransformError, match="first_order"):
        funcgrad.hvp(lambda x: first_order(x).sum(), x, x)
    x.requires_grad_()
    with funcgrad.composable():
        right, partial = (plain_gradient(lambda x, f=f: (f(x) * x).sum(), x) for f in (operator, first_order))
    assert_close(torch.autograd.grad(right.sum(), x)[0], 2 * x.cos() - x * x.sin())
    with pytest.raises(funcgrad.TransformError, match="first_order"):
        torch.autograd.grad(partial.sum(), x)


def test_warmed_up_script():
    @torch.jit.script
    def f(x):
        return (x.sigmoid() * x.tanh() * x).sum()

    x, v = torch.randn(2, 5)
    expected = [function_differences(f, x, v) for _ in range(3)][-1]
    assert not torch.allclose(jvp(grad(f), (x,), (v,))[1], expected), "stock torch is right now"
    for _ in range(3):
        assert_close(funcgrad.hvp(f, x, v), expected, 1e-7)


def test_faults_inside_a_script():
    @torch.jit.script
    def padded(table):
        return F.embedding(torch.arange(2), table, padding_idx=0).square().sum()

    @torch.jit.script
    def weight_norm(v):
        return torch._weight_norm(v, torch.ones(2, 1)).sum()

    x = torch.randn(2, 3)
    with pytest.warns(funcgrad.FallbackWarning, match="aten::embedding"):
        assert_close(funcgrad.hvp(padded, x, x), x * torch.tensor([[0], [2]]))
    with pytest.raises(funcgrad.TransformError, match="_weight_norm"):
        funcgrad.hvp(weight_norm, x, x)


def test_det_inside_a_script_is_refused_at_a_singular_matrix_only():
    @torch.jit.script
    def det(a):
        return torch.linalg.det(a)

    with funcgrad.composable():
        assert_close(grad(lambda a: det(a))(torch.eye(2)), torch.eye(2))
        with pytest.raises(funcgrad.TransformError, match="singular matrix"):
            grad(lambda a: det(a))(torch.tensor([[1.0, 2.0], [2.0, 4.0]]))
