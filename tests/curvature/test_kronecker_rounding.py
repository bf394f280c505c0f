"""KFAC does not jump when a value moves by one rounding. The tests make that move themselves, so any chip shows it."""

import pytest
import torch
from torch import nn

import funcgrad
from tests import references as ref


def kfac(forward, x, sharing):
    torch.manual_seed(0)
    model = ref.Lambda(forward, layer=nn.Linear(3, 4))
    f = funcgrad.objective(model, x, lambda z: z.square().mean())
    return funcgrad.kfac_operator(f, fisher="exact", corrected=False, sharing=sharing).to_dense()


def scattered(h):
    index = torch.zeros_like(h, dtype=torch.long)
    return h.new_zeros(len(h), 1, 4).scatter_reduce_(1, index, h, "amax", include_self=False)


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("pool", [lambda h: h.amax(1), lambda h: torch.amin(h, dim=1), scattered])
def test_equal_inputs_of_a_maximum_may_round_apart(pool, sharing):
    x = torch.randn(5, 3, 3)[:, [0, 1, 2, 0]]
    one_rounding = 1 + torch.finfo(x.dtype).eps * torch.tensor([0, 0, 0, 1])[:, None]
    tied = kfac(lambda m, x: pool(m.layer(x)), x, sharing)
    ref.assert_close(kfac(lambda m, x: pool(m.layer(x) * one_rounding), x, sharing), tied)


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_a_cotangent_that_cancels_may_leave_a_rounding_error(sharing):
    x = torch.randn(5, 3, 3)
    exact, rounded = (torch.tensor([1, 1, left])[:, None] for left in (0, torch.finfo(x.dtype).eps))
    expected = kfac(lambda m, x: (m.layer(x) * exact).sum(1), x, sharing)
    ref.assert_close(kfac(lambda m, x: (m.layer(x) * rounded).sum(1), x, sharing), expected)
    ref.assert_close(kfac(lambda m, x: m.layer(x).sum(1), x[:, :2], sharing), expected)
