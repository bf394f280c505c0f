import pytest
import torch
import torch.nn.functional as F

import funcgrad
from funcgrad._torch.lazy import LazyTensor, lazily, lazy_tensor


def counted(values):
    loads = []
    return lazy_tensor(lambda: loads.append(1) or values, values.shape, values.dtype, values.device), loads


@pytest.mark.parametrize(
    "view",
    [
        lambda w: w.T,
        lambda w: w[1:, ::2],
        lambda w: w.chunk(2, 1)[1],
        lambda w: w.T.float().clone()[1],
        lambda w: w.detach().reshape(2, 6),
        lambda w: lazily(torch.neg, w),
    ],
)
def test_views_copies_and_casts_load_nothing(view):
    values = torch.randn(3, 4)
    lazy, loads = counted(values)
    result = view(lazy)
    assert type(result) is LazyTensor and not loads
    assert torch.equal(result + 0, view(values))


def test_a_write_reaches_views_but_neither_copies_nor_the_source():
    values = torch.ones(2, 2)
    lazy, _ = counted(values)
    copy, row = lazy.clone(), lazy[0]
    assert lazy.mul_(2) is lazy
    assert [float(t.sum()) for t in (lazy, row, lazy.clone(), copy, values)] == [8, 4, 8, 4, 4]


def test_transforms_load_again_in_the_backward_pass():
    weight, tangent, x = torch.randn(3, 3, 3)
    product = lambda w, v: torch.func.jvp(torch.func.grad(lambda w: F.linear(x @ w, w).sin().sum()), (w,), (v,))[1]
    lazy, loads = counted(weight)
    torch.testing.assert_close(product(lazy, counted(tangent)[0]), product(weight, tangent))
    assert len(loads) > 2


def test_it_gives_no_address():
    with pytest.raises(funcgrad.TransformError, match="no memory of its own"):
        counted(torch.ones(2))[0].data_ptr()
