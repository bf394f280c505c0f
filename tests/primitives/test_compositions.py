import pytest
import torch

from funcgrad._torch import dispatch
from tests.compositions import COMPOSITIONS, compose, on_floats, subsets
from tests.primitives.blocks import BLOCKS
from tests.references import assert_close


@pytest.mark.parametrize("steps", COMPOSITIONS, ids="-".join)
@pytest.mark.parametrize("name", BLOCKS)
def test_every_composition(name, steps):
    block, formula, make = BLOCKS[name]
    args = make()
    for batched in subsets(len(args), steps):
        assert_close(compose(block, args, steps, batched), compose(formula, args, steps, batched), 1e-9)


@pytest.mark.parametrize("name", BLOCKS)
def test_plain_autograd(name):
    block, _, make = BLOCKS[name]
    partial, floats = on_floats(block, make())
    fn, floats = lambda *xs: tuple(partial(*xs)), [x.requires_grad_() for x in floats]
    assert torch.autograd.gradcheck(fn, floats, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fn, floats, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", BLOCKS)
def test_jacobians(name):
    block, formula, make = BLOCKS[name]
    first, *rest = make()
    for outer, inner in [(torch.func.jacfwd, torch.func.jacrev), (torch.func.jacrev, torch.func.jacfwd)]:
        assert_close(outer(inner(block))(first, *rest), outer(inner(formula))(first, *rest), 1e-9)


@pytest.mark.parametrize("name", BLOCKS)
def test_through_stock_function_dispatch(name, monkeypatch):
    monkeypatch.setattr(dispatch, "AVAILABLE", False)
    block, formula, make = BLOCKS[name]
    args = make()
    for steps in [("grad", "jvp", "vmap"), ("vmap", "jvp", "jvp"), ("grad", "vmap", "grad")]:
        batched = subsets(len(args), steps)[-1]
        assert_close(compose(block, args, steps, batched), compose(formula, args, steps, batched), 1e-9)
