import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, vmap

from funcgrad import scatter, scatter_softmax
from tests.primitives.blocks import plain_scatter, plain_softmax
from tests.references import assert_close

REDUCTIONS = ["sum", "mean", "min", "max", "mul"]


@given(
    reduce=st.sampled_from(REDUCTIONS),
    index=st.lists(st.integers(0, 4), min_size=1, max_size=12),
    others=st.lists(st.sampled_from([1, 2, 17]), max_size=2),
    dim=st.integers(0, 2),
)
def test_values_and_gradients_with_ties_and_zeros(reduce, index, others, dim):
    index, dim = torch.tensor(index), dim % (len(others) + 1)
    src = torch.randint(-1, 3, (len(index), *others)).double()
    ours = lambda src: scatter(src.movedim(0, dim), index, dim, dim_size=6, reduce=reduce).movedim(dim, 0)
    plain = lambda src: plain_scatter(src, index, reduce, 6)
    assert_close(ours(src), plain(src))
    assert_close(grad(lambda s: ours(s).sin().sum())(src), grad(lambda s: plain(s).sin().sum())(src))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_an_index_for_each_row(reduce):
    src, index = torch.randn(3, 5, 2), torch.randint(3, (3, 5))
    expected = torch.stack([plain_scatter(s, i, reduce) for s, i in zip(src, index)])
    assert_close(scatter(src, index, 1, dim_size=3, reduce=reduce), expected)
    assert_close(vmap(lambda s, i: scatter(s, i, 0, dim_size=3, reduce=reduce))(src, index), expected)


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("sum", [9, 5, 7]), ("mean", [4.5, 5, 7]), ("min", [1, 5, 2]), ("max", [5, 5, 5]), ("mul", [15, 5, 10])],
)
def test_out_takes_part(reduce, expected):
    out = torch.full((3,), 5.0)
    assert scatter(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 2, 0]), out=out, reduce=reduce) is out
    assert out.tolist() == expected


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_entries(reduce):
    src, index = torch.zeros(0, 2, requires_grad=True), torch.zeros(0, dtype=torch.long)
    assert scatter(src, index, 0, reduce=reduce).shape == (0, 2)
    result = scatter(src, index, 0, dim_size=2, reduce=reduce)
    assert result.tolist() == [[int(reduce == "mul")] * 2] * 2
    assert torch.autograd.grad(result.sum(), src)[0].shape == (0, 2)


def test_other_dtypes():
    index = torch.zeros(1000, dtype=torch.int32)
    assert scatter(torch.ones(1000, dtype=torch.bfloat16), index).item() == 1000
    assert scatter(torch.tensor([1, 2]), index[:2], reduce="mean").item() == 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32])
def test_the_mean_of_integers_does_not_overflow(dtype):
    largest = torch.iinfo(dtype).max
    src, index = torch.tensor([largest, largest - 2], dtype=dtype), torch.tensor([0, 0])
    assert_close(scatter(src, index, reduce="mean"), torch.tensor([largest - 1], dtype=dtype))


def test_a_product_in_half_precision_does_not_overflow_on_the_way():
    src = torch.tensor([512, 512, 1 / 1024], dtype=torch.float16)
    assert scatter(src, torch.tensor([0, 0, 0]), reduce="mul").item() == 256


def test_softmax_of_large_scores():
    src, index = torch.randn(6, 2), torch.tensor([0, 3, 0, 3, 3, 1])
    assert_close(scatter_softmax(src + 1e4 * index[:, None], index, 0), plain_softmax(src, index), 1e-9)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize("width", [1, 32])
def test_an_index_out_of_range_is_named(reduce, bad, width):
    src, index = torch.randn(2, 2, width), torch.tensor([[0, bad], [1, 2]])
    call = lambda s, i: scatter(s, i, 0, dim_size=3, reduce=reduce)
    for run in (lambda: call(src[0], index[0]), lambda: vmap(call)(src, index)):
        with pytest.raises(IndexError, match=f"index holds {bad}"):
            run()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s, i: vmap(scatter)(s[None], i[None]), ValueError, "Pass dim_size"),
        (lambda s, i: scatter(s, i, reduce="median"), ValueError, "median"),
        (lambda s, i: scatter(s, i.double()), TypeError, "index.long"),
        (lambda s, i: scatter(s, i[:2]), ValueError, "length 3"),
        (lambda s, i: scatter(s, i, 2), ValueError, "dim is 2"),
        (lambda s, i: scatter(s, i, out=torch.zeros(2, 2)), ValueError, "out is"),
        (lambda s, i: scatter_softmax(i, i), TypeError, "floating"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.randn(3), torch.tensor([0, 1, 0]))
