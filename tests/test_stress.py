"""Nested calls, interruptions in a replay, and many calls in a row."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import funcgrad
from tests import references as ref
from tests.rules.test_composable import torch_state


def product(model, batch):
    f = funcgrad.objective(model, batch, forward=ref.bowl)
    return funcgrad.hvp(f, f.params, f.params)


CALLS = {
    "rows": lambda model, batch: funcgrad.per_sample_grads(model, batch, forward=ref.bowl),
    "hvp": product,
    "clip": lambda model, batch: funcgrad.clipped_grad_sum(model, batch, forward=ref.bowl, max_norm=0.1).grads,
    "operator": lambda model, batch: funcgrad.hessian_operator(
        funcgrad.objective(model, batch, forward=ref.bowl)
    ).to_dense(),
    "check": lambda model, batch: torch.tensor(funcgrad.check(model, batch, forward=ref.bowl).ok).double(),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("run", [1, 2], ids=["forward", "replay"])
def test_an_interruption_leaves_no_trace(call, run):
    runs = []

    def block(h):
        runs.append(None)
        if len(runs) == run:
            raise KeyboardInterrupt
        return h.tanh()

    model, batch = ref.sandwich(lambda h: checkpoint(block, h, use_reentrant=False))
    before = torch_state(), ref.fingerprint(model)
    with pytest.raises(KeyboardInterrupt):
        CALLS[call](model, batch)
    assert (torch_state(), ref.fingerprint(model)) == before
    again = CALLS[call](model, batch)
    model.middle = torch.tanh
    ref.assert_close(again, CALLS[call](model, batch))


@pytest.mark.parametrize("call", ["rows", "hvp"])
def test_a_call_inside_a_forward_pass(call):
    inner, inner_batch = ref.sandwich(torch.tanh)
    size = lambda rows: sum(t.square().sum() for t in rows.values())
    model, batch = ref.sandwich(lambda h: h.tanh() * size(CALLS[call](inner, inner_batch)))
    nested, before = CALLS[call](model, batch), torch_state()
    constant = size(CALLS[call](inner, inner_batch))
    model.middle = lambda h: h.tanh() * constant
    ref.assert_close(nested, CALLS[call](model, batch))
    assert torch_state() == before


@pytest.mark.parametrize("call", ["rows", "hvp", "clip"])
def test_a_thousand_calls_keep_nothing(call):
    model, batch = ref.sandwich(torch.tanh)

    def objects_after(calls):
        for _ in range(calls):
            CALLS[call](model, batch)
        gc.collect()
        return len(gc.get_objects())

    settled, before = objects_after(50), (torch_state(), ref.fingerprint(model))
    assert objects_after(1000) - settled < 200
    assert (torch_state(), ref.fingerprint(model)) == before
