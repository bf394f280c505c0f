"""Attention's blocks and `flex_attention` on an accelerator."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_leaves

import funcgrad
from tests.references import assert_close, relative_error

pytestmark = pytest.mark.float32


def with_bias(q, k, v, table):
    return funcgrad.attention(q, k, v, table[:, None], is_causal=True, scale=0.3)


def with_causal_bias(q, k, v, table):
    return funcgrad.attention(q, k[:, :, :-1] * table[0, 0], v[:, :, :-1], causal_lower_right(40, 39))


def flex(q, k, v, table):
    cap = torch.tensor(4.0)
    mask = create_block_mask(lambda b, h, i, j: ((i - j).abs() < 9) | (j < 2), None, None, 40, 40, q.device, 8)
    return flex_attention(q, k, v, lambda s, b, h, i, j: cap * (s / cap).tanh() + table[h, (i - j).abs()], mask)


def all_stages(attend, tensors):
    def first_order(*inputs):
        output, pullback = torch.func.vjp(attend, *inputs[:4])
        return output, pullback(inputs[4])

    with funcgrad.use_triton(False), funcgrad.composable():
        return tree_leaves(torch.func.jvp(first_order, tuple(tensors[:5]), tuple(tensors[5:])))


def inputs(dtype):
    """Query, key, value, a table and a cotangent, then a tangent for each."""
    heads = 1, 2, 40, 16
    return [torch.randn(shape).to(dtype) for shape in [heads, heads, heads, (2, 40), heads] * 2]


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("attend", [with_bias, with_causal_bias, flex])
def test_the_device_gives_what_the_cpu_does(accelerator, attend):
    tensors = inputs(torch.float32)
    found = all_stages(attend, [t.to(accelerator) for t in tensors])
    for actual, expected in zip(found, all_stages(attend, tensors), strict=True):
        assert_close(actual.cpu(), expected, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("attend", [with_bias, flex])
def test_half_precision_is_as_accurate_as_float32_products(accelerator, attend, dtype):
    """The CPU widens every operand. The cotangent is small enough for float16 to lose its products with weights."""
    tensors = inputs(dtype)
    tensors[4] /= 1000
    exact = all_stages(attend, [t.double() for t in tensors])
    found = all_stages(attend, [t.to(accelerator) for t in tensors])
    for actual, widened, expected in zip(found, all_stages(attend, tensors), exact, strict=True):
        assert relative_error(actual.cpu().double(), expected) <= 1.05 * relative_error(widened.double(), expected)


@pytest.mark.only_on("standin")
@pytest.mark.parametrize("attend", [with_bias, flex])
def test_no_product_of_half_precision_heads_is_in_float32(accelerator, attend):
    from tests import standin

    tensors = [t.to(accelerator) for t in inputs(torch.bfloat16)]
    products = [launch for launch in standin.journal(lambda: all_stages(attend, tensors)) if launch.multiplications]
    assert {operand.item_size for launch in products for operand in launch.operands} == {2}
    assert {result.item_size for launch in products for result in launch.results} == {4}
