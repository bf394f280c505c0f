"""Autograd called from a forward pass gives the right value or an error, and never zeros."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import functional
from torch.func import grad, jvp, vmap

import funcgrad
from tests import references as ref
from tests.compositions import COMPOSITIONS, compose


def energy(x):
    return x.sin().prod()


def force(x):
    x = x if x.requires_grad else x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(energy(x), x, create_graph=True, allow_unused=True)
    return torch.zeros_like(x) if slope is None else slope


KEEP = {"create_graph": True}
HESSIAN_TIMES = lambda x: torch.func.hessian(energy)(x) @ x
INNER = {
    "grad": (force, grad(energy)),
    "jacobian": (lambda x: functional.jacobian(energy, x, **KEEP), grad(energy)),
    "vectorised": (lambda x: functional.jacobian(energy, x, vectorize=True, **KEEP), grad(energy)),
    "hessian": (lambda x: functional.hessian(energy, x, **KEEP), torch.func.hessian(energy)),
    "vjp": (lambda x: functional.vjp(torch.sin, x, x, **KEEP)[1], lambda x: x * x.cos()),
    "jvp": (lambda x: functional.jvp(torch.sin, x, x, **KEEP)[1], lambda x: x * x.cos()),
    "hvp": (lambda x: functional.hvp(energy, x, x, **KEEP)[1], HESSIAN_TIMES),
    "vhp": (lambda x: functional.vhp(energy, x, x, **KEEP)[1], HESSIAN_TIMES),
    "no_graph": (lambda x: x * functional.jacobian(energy, x), lambda x: x * grad(energy)(x.detach())),
}


@pytest.mark.parametrize("name", INNER)
def test_every_composition_is_right_or_refused(name):
    (inner, formula), x = INNER[name], torch.randn(2)
    for steps in COMPOSITIONS:
        may_refuse = contextlib.nullcontext() if steps[0] == "grad" else contextlib.suppress(funcgrad.TransformError)
        with may_refuse:
            with funcgrad.composable():
                found = compose(inner, [x], steps, [True])
            ref.assert_close(found, compose(formula, [x], steps, [True]), 1e-9)


@pytest.mark.parametrize("name", INNER)
def test_directly_under_vmap_the_error_names_a_remedy(name):
    with funcgrad.composable(), pytest.raises(funcgrad.TransformError, match=r"torch\.func\.grad"):
        vmap(INNER[name][0])(torch.randn(3, 2))


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("name", INNER)
def test_at_a_point_from_outside_the_transform(name, tracked):
    (inner, formula), point, x = INNER[name], torch.randn(2, requires_grad=tracked), torch.randn(())
    for outer in (grad, lambda f: lambda x: jvp(f, (x,), (torch.ones(()),))[1]):
        may_refuse = contextlib.suppress(funcgrad.TransformError) if name == "grad" else contextlib.nullcontext()
        with funcgrad.composable(), may_refuse:
            ref.assert_close(outer(lambda x: x * inner(point).sum())(x), formula(point).sum())


class Molecule:
    def __init__(self, tracked):
        self.positions = torch.randn(5, 3, requires_grad=tracked)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("held_by", ["the batch", "a closure", "a class"])
def test_forces_at_positions_that_are_no_leaf_of_the_batch(held_by, tracked):
    model, molecule = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), Molecule(tracked)
    holder = type("Holder", (), vars(molecule))

    def forward(model, batch):
        x = {"the batch": batch, "a closure": molecule, "a class": holder}[held_by].positions.requires_grad_()
        total = model(x).sum()
        (slope,) = torch.autograd.grad(total, x, create_graph=True, allow_unused=True)
        return total**2 + (0 if slope is None else (slope - 1).square().sum())

    batch = molecule if held_by == "the batch" else torch.ones(1)
    f, v = funcgrad.objective(model, batch, forward=forward), ref.direction(ref.trainable(model))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", funcgrad.FallbackWarning)
        product = funcgrad.hvp(f, f.params, v)
    ref.assert_close(product, ref.double_backward(model, batch, v, forward))
