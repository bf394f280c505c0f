"""A hook on a `grad_fn` acts as it does in plain autograd, also without verification."""

import contextlib

import pytest
import torch
from torch import nn

import funcgrad
from tests import references as ref


def scaled(grads, *_):
    return tuple(None if grad is None else -2 * grad for grad in grads)


HOOKS = {
    "before an activation's node": lambda h, y: y.grad_fn.register_prehook(scaled),
    "after an activation's node": lambda h, y: y.grad_fn.register_hook(scaled),
    "before the first layer's node": lambda h, y: h.grad_fn.register_prehook(scaled),
    "after the first layer's node": lambda h, y: h.grad_fn.register_hook(scaled),
    "on a node behind another": lambda h, y: y.grad_fn.next_functions[0][0].register_prehook(scaled),
}


def hooked(register):
    def middle(h):
        y = h.tanh()
        register(h, y)
        return y

    return ref.sandwich(middle)


def assert_gauss_newton_product_is_right(model, x, context=contextlib.nullcontext):
    params = list(model.parameters())
    J = torch.stack([funcgrad.ravel(torch.autograd.grad(z, params, retain_graph=True)) for z in model(x).flatten()])
    v = torch.randn(J.shape[1])
    f = funcgrad.objective(model, (x, torch.randn(5, 2)), nn.MSELoss(reduction="sum"), verify=False)
    with context():
        ref.assert_close(funcgrad.ggn_operator(f) @ v, 2 * J.T @ J @ v)


@pytest.mark.parametrize("name", HOOKS)
def test_gauss_newton_products(name):
    model, (x,) = hooked(HOOKS[name])
    with pytest.warns(funcgrad.FallbackWarning, match="hook changes a gradient"):
        assert_gauss_newton_product_is_right(model, x)


@pytest.mark.parametrize("context", [contextlib.nullcontext, funcgrad.composable])
def test_a_hook_that_only_observes_needs_no_fallback(context):
    model, (x,) = hooked(lambda h, y: y.grad_fn.register_prehook(lambda grads: grads))
    assert_gauss_newton_product_is_right(model, x, context)


def test_a_hook_that_drops_the_gradient_changes_it():
    model, (x,) = hooked(lambda h, y: y.grad_fn.register_hook(lambda inputs, outputs: (None,)))
    f = funcgrad.objective(model, (x, torch.randn(5, 2)), nn.MSELoss(), verify=False)
    with pytest.warns(funcgrad.FallbackWarning, match="hook changes a gradient"):
        product = funcgrad.ggn_operator(f) @ f.params
    assert not product["first.weight"].any() and product["last.weight"].all()


@pytest.mark.parametrize("name", HOOKS)
def test_per_sample_gradients_and_hessian_products(name):
    model, batch = hooked(HOOKS[name])
    f, v = funcgrad.objective(model, batch, forward=ref.bowl, verify=False), ref.direction(ref.trainable(model))
    expected = ref.loop_grads(model, batch)
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=ref.bowl, verify=False), expected)
    # The hook acts on the gradient, whose derivative along v is the product.
    grads = []
    for step in (2e-6, -4e-6):
        with torch.no_grad():
            for key, p in model.named_parameters():
                p += step * v[key]
        grads.append(funcgrad.ravel(ref.gradient(model, batch, ref.bowl)))
    product = funcgrad.hvp(f, f.params, v)
    ref.assert_close(funcgrad.ravel(product), (grads[0] - grads[1]) / 4e-6, 1e-4)
