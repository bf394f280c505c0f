import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import funcgrad
from funcgrad import attention, composable
from funcgrad._torch import kernels
from tests.compositions import compose
from tests.primitives.blocks import plain_attention
from tests.references import Lambda, assert_close, function_differences

SECOND_ORDER = [("grad", "jvp"), ("grad", "grad"), ("jvp", "grad"), ("jvp", "jvp")]


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.largest = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.operators.append(str(op))
        self.largest = max([self.largest, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@given(
    rows=st.sampled_from([1, 5, 64, 70, 131]),
    columns=st.sampled_from([1, 6, 65, 140]),
    lead=st.sampled_from([(2,), (2, 4), (2, 1, 2)]),
    mask=st.sampled_from([None, "bool", "float", "learned"]),
    full=st.lists(st.booleans(), min_size=5, max_size=5),
    causal=st.booleans(),
    grouped=st.booleans(),
    scale=st.sampled_from([None, 0.3]),
    value_features=st.sampled_from([3, 2]),
)
def test_matches_the_formula(rows, columns, lead, mask, full, causal, grouped, scale, value_features):
    torch.manual_seed(0)
    shared = (*lead[:-1], lead[-1] // 2) if grouped else lead
    args = [
        torch.randn(*lead, rows, 3),
        torch.randn(*shared, columns, 3),
        torch.randn(*shared, columns, value_features),
    ]
    shape = [size if keep else 1 for size, keep in zip((*lead, rows, columns), full)]
    seen = (torch.rand(shape) > 0.3) & (torch.rand(*shape[:-1], 1) > 0.2)
    constant = {"bool": [seen], "float": [torch.randn(shape).masked_fill(~seen, -math.inf)]}.get(mask, [])
    args += [torch.randn(shape)] if mask == "learned" else []
    options = {"is_causal": causal, "scale": scale, "enable_gqa": grouped}
    for steps in [(), ("grad",), ("grad", "vmap"), *SECOND_ORDER[:3]]:
        ours, plain = (
            compose(
                lambda *a, fn=fn: fn(*a, *constant, **options), args, steps, [True, False, True, False][: len(args)]
            )
            for fn in (attention, plain_attention)
        )
        assert_close(ours, plain, 1e-9)


def test_first_order_is_one_fused_call_each_way():
    q = torch.randn(5, 1, 2, 8, 4)
    with Watch() as watch:
        torch.vmap(torch.func.grad(lambda q: attention(q, q, q, is_causal=True).sum()))(q)
    assert sum("flash_attention" in name for name in watch.operators) == 2
    assert not any("softmax" in name for name in watch.operators)


@pytest.mark.parametrize("steps", SECOND_ORDER, ids="-".join)
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_second_order_holds_no_square_matrix(steps, dropout):
    args, padding = list(torch.randn(3, 1, 2, 512, 4)), torch.arange(512) < 500
    with Watch() as watch:
        compose(lambda *a: attention(*a, padding, dropout), args, steps, None)
    assert watch.largest <= 512 * 512 // 4


def test_dropout_uses_one_mask_at_every_order():
    q, k = torch.randn(2, 2, 70, 3)
    args = [q, k, torch.randn(2, 70, 3)]

    def ours(q, k, v):
        torch.manual_seed(1)
        return attention(q, k, v, dropout_p=0.3, is_causal=True)

    kept = ours(q, k, torch.eye(70).expand(2, -1, -1)) != 0

    def plain(q, k, v):
        return (plain_attention(q, k, torch.eye(70), is_causal=True) * kept / 0.7) @ v

    for steps in [(), ("grad",), ("jvp",), *SECOND_ORDER, ("grad", "grad", "jvp")]:
        assert_close(compose(ours, args, steps, None), compose(plain, args, steps, None), 1e-9)


def test_dropout_masks_are_independent_coin_flips():
    zeros = torch.zeros(4, 256, 1)
    kept = (attention(zeros, zeros, torch.eye(256).expand(4, -1, -1), dropout_p=0.25) != 0).double()
    assert abs(kept.mean() - 0.75) < 0.004
    centred = (kept - 0.75) / 0.1875**0.5
    for shifts in [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 1, 1)]:
        assert (centred * centred.roll(shifts, (0, 1, 2))).mean().abs() < 0.01
    # A hash that stayed linear in its two seeds would tie the four corners of a rectangle together.
    pairs = centred * centred.roll(1, 1)
    assert (pairs * pairs.roll(1, 2)).mean().abs() < 0.01


def test_dropout_follows_vmap_randomness():
    q = torch.randn(2, 8, 4).expand(2, -1, -1, -1)
    run = lambda randomness: torch.vmap(lambda q: attention(q, q, q, dropout_p=0.5), randomness=randomness)(q)
    assert torch.equal(*run("same"))
    assert not torch.equal(*run("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        run("error")


def test_row_masked_by_a_huge_finite_number():
    q, k, v = torch.randn(3, 1, 2, 4, 3)
    mask = torch.zeros(4, 4).index_fill(0, torch.tensor([1]), torch.finfo().min)
    gradient = lambda fn: torch.func.grad(lambda v: fn(q, k, v, mask).sum())(v)
    expected = gradient(lambda q, k, v, mask: (q @ k.mT / 3**0.5 + mask).softmax(-1) @ v)
    assert_close(gradient(attention), expected)
    assert not torch.allclose(gradient(F.scaled_dot_product_attention), expected), "stock torch is right now"


@pytest.mark.parametrize("missing", ["_flash", "_flash_backward", "_softmax_backward"])
@pytest.mark.parametrize("causal", [False, True])
def test_public_route_where_a_private_kernel_is_missing(missing, causal, monkeypatch):
    monkeypatch.setattr(kernels, missing, None)
    args, mask = list(torch.randn(3, 2, 5, 3)), torch.rand(5, 5) > 0.5
    for steps in [("grad", "vmap"), ("grad", "jvp")]:
        ours, plain = (
            compose(lambda *a, fn=fn: fn(*a, mask, is_causal=causal), args, steps, [True] * 3)
            for fn in (attention, plain_attention)
        )
        assert_close(ours, plain)


def test_plain_double_backward():
    x, v = torch.randn(2, 1, 2, 80, 4)
    f = lambda x: attention(x, x.sin(), x.cos(), is_causal=True).square().sum()
    (grad,) = torch.autograd.grad(f(x.requires_grad_()), x, create_graph=True)
    assert_close(torch.autograd.grad(grad, x, v)[0], function_differences(f, x.detach(), v), 1e-7)


@pytest.mark.float32
def test_autocast_and_bfloat16():
    q = torch.randn(1, 2, 70, 8)
    with torch.autocast("cpu"):
        assert_close(attention(q, q, q), F.scaled_dot_product_attention(q, q, q), 1e-6)
    low = compose(attention, [q.bfloat16()] * 3, ("grad", "jvp"), None)
    assert_close([t.float() for t in low], list(compose(plain_attention, [q] * 3, ("grad", "jvp"), None)), 0.05)


@pytest.mark.float32
def test_a_float32_mask_keeps_its_digits_unless_autocast_casts_it():
    args, alibi = list(torch.randn(3, 1, 1, 200, 8).bfloat16()), 0.7 * torch.arange(200.0) + 1000
    for steps in [(), ("grad",), ("grad", "jvp"), ("jvp", "jvp")]:
        ours = compose(lambda *a: attention(*a, alibi, is_causal=True), args, steps, None)
        exact = compose(lambda *a: attention(*a, alibi, is_causal=True), [t.double() for t in args], steps, None)
        assert_close([t.double() for t in tree_leaves(ours)], tree_leaves(exact), 0.05)
    with torch.autocast("cpu"):
        assert_close(attention(*args, alibi[None]), F.scaled_dot_product_attention(*args, alibi[None]), 1e-6)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_causal_call_whose_scale_is_not_positive(scale):
    args = list(torch.randn(3, 1, 2, 8, 4))
    ours, plain = (
        compose(lambda *a, fn=fn: fn(*a, is_causal=True, scale=scale), args, ("grad",), None)
        for fn in (attention, plain_attention)
    )
    assert_close(ours, plain)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("rows", "columns"), [(4, 4), (70, 90), (5, 3)])
@pytest.mark.parametrize("is_lower_right", [True, False])
def test_causal_bias(is_lower_right, rows, columns):
    bias = (causal_lower_right if is_lower_right else causal_upper_left)(rows, columns)
    mask = torch.ones(rows, columns, dtype=torch.bool).tril((columns - rows) * is_lower_right)
    args = [torch.randn(1, 2, rows, 3), *torch.randn(2, 1, 2, columns, 3)]
    for steps in [("grad", "vmap"), ("grad", "jvp")]:
        with composable():
            ours = compose(lambda *a: F.scaled_dot_product_attention(*a, bias), args, steps, [True] * 3)
        assert_close(ours, compose(lambda *a: plain_attention(*a, mask), args, steps, [True] * 3))
    with pytest.raises(ValueError, match="only one"):
        attention(*args, bias, is_causal=True)


def test_a_causal_bias_that_the_model_holds():
    def forward(model, x):
        k = model.layer(x)
        return F.scaled_dot_product_attention(k[:, :, 2:], k, k, model.mask).square().mean()

    layer, x, v = torch.nn.Linear(3, 3), torch.randn(2, 2, 6, 3), torch.randn(12)
    ours, plain = (
        funcgrad.hessian_operator(funcgrad.objective(Lambda(forward, layer=layer, mask=mask), x), max_memory=0) @ v
        for mask in (causal_lower_right(4, 6), torch.ones(4, 6, dtype=torch.bool).tril(2))
    )
    assert_close(ours, plain)


@pytest.mark.parametrize(
    "shapes", [[(0, 3, 2)] * 3, [(1, 0, 2), (1, 3, 2), (1, 3, 2)], [(1, 3, 2), (1, 0, 2), (1, 0, 2)]]
)
def test_empty(shapes):
    result = attention(*map(torch.randn, shapes))
    assert result.shape == shapes[0] and not result.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": 1.5}, "dropout_p is 1.5"),
        ({"key": torch.zeros(4, 3, 5)}, r"\(4, 3, 5\)"),
        ({"key": torch.zeros(2, 3, 2)}, "enable_gqa=True"),
        ({"key": torch.zeros(3, 3, 2), "enable_gqa": True}, "multiple"),
        ({"attn_mask": torch.zeros(2, 3)}, "attn_mask has shape"),
        ({"attn_mask": torch.zeros(3, 3).long()}, "attn_mask is torch.int64"),
        ({"value": torch.zeros(4, 3, 2).half()}, "one floating dtype"),
    ],
)
@pytest.mark.float32
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(**dict.fromkeys(["query", "key", "value"], torch.zeros(4, 3, 2)) | change)
