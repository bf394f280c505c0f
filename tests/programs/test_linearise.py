"""An operator's program has no writes, and gives the products of a model that has."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import funcgrad
from tests import references as ref


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([None, 0, 1, 2, 3])), min_size=2, max_size=6))
def test_a_tensor_that_is_filled_piece_by_piece(writes):
    """Each write may first read a column, whose old value a later write must not destroy."""

    def forward(m, x):
        h = m.linear(x)
        out, total = h.sin(), 0
        for target, source in writes:
            if source is not None:
                total = total + out[:, source : source + 1].clone().cos()
            out[:, target] = h[:, target - 1].tanh()
        return out + total

    model, batch = ref.Lambda(forward, linear=nn.Linear(3, 4)), (torch.randn(5, 3), torch.randint(4, (5,)))
    op = funcgrad.hessian_operator(funcgrad.objective(model, batch, verify=False))
    for _ in range(2):
        v = ref.direction(ref.trainable(model))
        ref.assert_close(op @ v, ref.double_backward(model, batch, v, lambda m, b: F.cross_entropy(m(b[0]), b[1])))
