"""Functions without `setup_context` run under the transforms where that is safe, and fall back where it is not."""

import pytest
import torch
from torch.func import grad, jvp, vmap

import funcgrad
from tests import references as ref


class Gate(torch.autograd.Function):
    """It has a setting, several results, and saves an input, an output and a mask."""

    @staticmethod
    def forward(ctx, x, scale, other):
        y, places = (scale * x).exp(), x.argmax(-1)
        ctx.save_for_backward(y, other)
        ctx.settings = {"scale": scale, "is_positive": x > 0}
        ctx.mark_non_differentiable(places)
        return y, None, other.square() * (x > 0), places

    @staticmethod
    def backward(ctx, of_y, of_none, of_square, of_places):
        y, other = ctx.saved_tensors
        of_other = 2 * other * of_square * ctx.settings["is_positive"] if ctx.needs_input_grad[2] else None
        return ctx.settings["scale"] * y * of_y, None, of_other


class Reverses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -g


class Drops(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = torch.rand_like(x) < 0.5
        return x * ctx.mask

    @staticmethod
    def backward(ctx, g):
        return g * ctx.mask


class Writes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return 2 * g


def both_outputs(h):
    y, _, square, _ = Gate.apply(h, 0.5, h.sin())
    return y + square


MIDDLES = {
    "both_outputs": both_outputs,
    "one_output": lambda h: Gate.apply(h, 0.5, torch.ones(4))[0],
    "surrogate": lambda h: Reverses.apply(h).tanh(),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_no_fallback(name):
    model, batch = ref.sandwich(MIDDLES[name])
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch))
    f = funcgrad.objective(model, batch, forward=ref.bowl)
    stack = ref.direction(f.params, 2)
    products = funcgrad.hvp(f, f.params, stack, chunk_size=2)
    v = {name: t[1] for name, t in stack.items()}
    expected = ref.double_backward(model, batch, v)
    ref.assert_close({name: t[1] for name, t in products.items()}, expected)
    ref.assert_close(funcgrad.hessian_operator(f) @ v, expected)


def test_backward_sees_each_samples_own_draws():
    with funcgrad.composable():
        grads, values = vmap(torch.func.grad_and_value(lambda x: Drops.apply(x).sum()), randomness="different")(
            torch.ones(8, 50)
        )
    assert torch.equal(grads.sum(1), values) and len(grads.unique(dim=0)) == 8


def test_a_write_in_place_falls_back():
    model, batch = ref.sandwich(lambda h: Writes.apply(h.clone()).tanh())
    with pytest.warns(funcgrad.FallbackWarning, match="in place"):
        ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch))


def test_what_cannot_be_served_keeps_the_stock_error():
    x, f = torch.randn(3), lambda x: Reverses.apply(x).sum()
    with funcgrad.composable():
        for call in (lambda: jvp(f, (x,), (x,)), lambda: grad(f)(x.clone().requires_grad_())):
            with pytest.raises(RuntimeError, match="setup_context"):
                call()
