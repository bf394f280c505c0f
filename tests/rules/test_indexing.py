"""An integer that vmap has batched indexes as a Python integer does."""

import pytest
import torch
from torch.func import grad, vmap

import funcgrad

COLUMNS = torch.tensor([2, 0])
READS = {
    "alone": lambda x, i, j: x[i],
    "two": lambda x, i, j: x[i, j],
    "apart": lambda x, i, j: x[i, 1:, j],
    "after an ellipsis": lambda x, i, j: x[..., j, None],
    "after a new axis": lambda x, i, j: x[None, 1, j],
    "after True": lambda x, i, j: x[True, i],
    "beside an index tensor": lambda x, i, j: x[i, :, COLUMNS],
    "after a mask of two axes": lambda x, i, j: x[torch.ones(3, 4).tril().bool(), j],
    "after a list": lambda x, i, j: x[[0, 2], j],
}


@pytest.mark.parametrize("name", READS)
def test_values_and_gradients_are_those_of_a_loop(name):
    read = READS[name]
    x, i, j = torch.randn(3, 4, 5), torch.tensor([0, 2, -1]), torch.tensor([3, -2, 3])
    with funcgrad.composable():
        values = vmap(read, (None, 0, 0))(x, i, j)
        grads = vmap(grad(lambda *args: read(*args).sin().sum()), (None, 0, 0))(x, i, j)
    x.requires_grad_()
    for value, gradient, *position in zip(values, grads, i.tolist(), j.tolist()):
        expected = read(x, *position)
        torch.testing.assert_close(value, expected)
        torch.testing.assert_close(gradient, torch.autograd.grad(expected.sin().sum(), x)[0])
