import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from funcgrad import ravel, unravel
from funcgrad._runtime import memory

leaves = st.lists(st.integers(0, 3), max_size=3).map(torch.randn)
trees = st.recursive(
    leaves,
    lambda children: (
        st.lists(children, min_size=1, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from("zyxw"), children, min_size=1)
    ),
)


@given(trees)
def test_round_trip_in_insertion_order(tree):
    in_order = torch.utils._pytree.tree_leaves(tree)
    assert ravel(tree).tolist() == [x for leaf in in_order for x in leaf.flatten().tolist()]
    torch.testing.assert_close(unravel(ravel(tree), tree), tree, rtol=0, atol=0)


def test_unravel_restores_dtypes_and_rejects_other_sizes():
    like = [torch.ones(2).half(), torch.ones(1)]
    assert [t.dtype for t in unravel(ravel(like), like)] == [torch.float16, torch.float64]
    with pytest.raises(ValueError, match=r"shape \(4,\), but like has 3"):
        unravel(torch.ones(4), like)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
def test_large_results_start_on_a_huge_page(dtype):
    rows = memory.allocate((3, 1 << 19), torch.zeros(1, dtype=dtype)).fill_(2)
    assert (rows.shape, rows.dtype, rows.data_ptr() % (2 << 20)) == ((3, 1 << 19), dtype, 0)
    assert (rows.clone() == 2).all()
