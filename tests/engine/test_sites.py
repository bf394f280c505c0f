"""Factors do not depend on the route, nor on how a product is spelled."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import funcgrad
from funcgrad._data.samples import read_samples
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import SampleProblem
from funcgrad._factors.factors import Dense
from funcgrad._model.bound import BoundModel
from tests import references as ref
from tests.architectures import ARCHITECTURES
from tests.samples.reductions import check_reductions

WIDTH = 12


def added_in_place(m, x):
    h = x.clone()
    h += F.linear(h, m.w, m.b)
    return h


SPELLINGS = {
    "linear": lambda m, x: F.linear(x, m.w, m.b),
    "transposed": lambda m, x: x @ m.w.T + m.b,
    "plain": lambda m, x: x @ m.w,
    "from_the_left": lambda m, x: (m.w @ x.mT).mT,
    "einsum": lambda m, x: torch.einsum("bti,oi->bto", x, m.w),
    "in_place": added_in_place,
    "scale": lambda m, x: m.b * x,
    "halves": lambda m, x: torch.cat([F.linear(x, half) for half in m.w.chunk(2)], -1),
    "twice": lambda m, x: F.linear(F.linear(x, m.w).sin(), m.w),
    "transposed_convolution": lambda m, x: F.conv_transpose1d(x.mT, m.kernel, m.b, padding=1).mT,
}
ROUTES = {
    "vmap": lambda fn, x: fn(x),
    "checkpoint": lambda fn, x: checkpoint(fn, x, use_reentrant=False),
    "loop": lambda fn, x: fn(x) * (1 + 0 * x.sum().item()),
}


def dense_parameters(model, batch, forward, factoring):
    bound = BoundModel(model, None, forward, None)
    chunks = SampleProblem(bound, SampleRequest(None, "different", factoring=factoring)).chunks(read_samples(batch, 0))
    return {list(bound.values)[i] for chunk in chunks for i, use in chunk.uses if isinstance(use, Dense)}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_has_factors_on_every_route(spelling, route):
    shapes = {"w": (WIDTH, WIDTH), "b": (WIDTH,), "kernel": (WIDTH, WIDTH, 3)}
    parts = {name: nn.Parameter(torch.randn(shape) / 4) for name, shape in shapes.items()}
    model = ref.Lambda(lambda m, x: ROUTES[route](lambda x: SPELLINGS[spelling](m, x).tanh(), x), **parts)
    batch = (torch.randn(3, 2, WIDTH),)
    # Stock autograd needs copies of the inputs that are overwritten.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        grads = ref.loop_grads(ref.Lambda(lambda m, x: SPELLINGS[spelling](m, x).tanh(), **parts), batch)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if route == "loop" else "error", funcgrad.FallbackWarning)
        assert dense_parameters(model, batch, ref.bowl, "all") == set()
        check_reductions(model, batch, grads, forward=ref.bowl)


def test_a_checkpointed_gpt_holds_no_dense_gradients_of_its_matrices():
    model, batch, forward = ARCHITECTURES["gpt2_checkpointed"].make()
    dense = dense_parameters(model, batch, forward, "lean")
    assert [name for name in dense if model.get_parameter(name).ndim > 1] == []


def test_terms_that_a_model_returns_for_logging_belong_to_the_criterion():
    def logging(m, x, y):
        logits = m.layer(x).sin()
        each = F.cross_entropy(logits, y, reduction="none")
        return {"loss": each.mean(), "each": each, "total": each.sum(), "logits": logits}

    model, batch = ref.Lambda(logging, layer=nn.Linear(3, 4)), (torch.randn(5, 3), torch.randint(4, (5,)))
    own = funcgrad.ggn_operator(funcgrad.objective(model, batch, forward=lambda model, batch: model(*batch))).to_dense()
    flat = torch.cat([model.layer.weight.flatten(), model.layer.bias]).detach()
    logits = lambda flat: F.linear(batch[0], flat[:12].view(4, 3), flat[12:]).sin()
    J = torch.autograd.functional.jacobian(logits, flat).view(20, 16)
    H = torch.autograd.functional.hessian(lambda z: F.cross_entropy(z, batch[1]), logits(flat)).view(20, 20)
    ref.assert_close(own, J.T @ H @ J)
