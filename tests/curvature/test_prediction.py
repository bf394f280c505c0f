"""Where the model ends and the criterion begins, for every matrix that depends on it."""

import pytest
import torch
from torch import nn

import funcgrad

USED_TWICE = {
    "product": lambda r: (r * r).mean(),
    "dot": lambda r: r.flatten().dot(r.flatten()) / len(r),
    "stack": lambda r: torch.stack([r, r]).square().mean(),
    "where": lambda r: torch.where(r > 0, r, r).square().mean(),
}


@pytest.mark.parametrize("loss", USED_TWICE.values(), ids=USED_TWICE)
def test_an_output_that_one_operation_takes_twice_counts_once(loss):
    torch.manual_seed(0)
    x = torch.randn(5, 3, dtype=torch.float64)
    f = funcgrad.objective(nn.Linear(3, 1, bias=False).double(), x, loss)
    expected = 2 * x.T @ x / 5
    torch.testing.assert_close(funcgrad.ggn_operator(f).to_dense(), expected)
    torch.testing.assert_close(funcgrad.kfac_operator(f, fisher="exact").to_dense(), expected)
    torch.testing.assert_close(funcgrad.diagonal(funcgrad.diagonal_operator(f)).value, expected.diagonal())
