"""The grouped product and the histogram of a mixture of experts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import vmap

import funcgrad
from tests.compositions import compose, subsets
from tests.references import assert_close


def by_rows(x, matrices, sizes):
    groups = (torch.arange(len(x))[:, None] >= sizes.cumsum(0)).sum(1)
    return (x[:, None] @ matrices[groups])[:, 0]


def grouped(x, matrices, sizes):
    return torch._grouped_mm(x, matrices, offs=sizes.cumsum(0, dtype=torch.int32))


@pytest.mark.parametrize("steps", [("jvp",), ("grad", "vmap"), ("grad", "jvp"), ("grad", "jvp", "vmap")], ids="-".join)
def test_grouped_mm(steps):
    args = torch.randn(5, 4), torch.randn(3, 8, 4).mT, torch.tensor([2, 0, 3])
    for batched in subsets(3, steps):
        with funcgrad.composable():
            found = compose(grouped, args, steps, batched)
        assert_close(found, compose(by_rows, args, steps, batched))


@given(st.integers(2, 300), st.integers(0, 1000))
def test_histogram_of_experts(experts, seed):
    chosen = torch.randint(-1, experts + 1, (2, 400), generator=torch.Generator().manual_seed(seed)).float()
    count = lambda chosen: torch.histc(chosen, bins=experts, min=0, max=experts - 1)
    with funcgrad.composable():
        found = vmap(count)(chosen)
    assert torch.equal(found, torch.stack([count(row) for row in chosen]))
