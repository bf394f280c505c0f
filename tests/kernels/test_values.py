"""The Triton kernels through the public calls, against float64. `test_without_a_gpu` runs these in the interpreter."""

import copy
import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import funcgrad
from benchmarks.workloads import Decoder, next_token_loss
from funcgrad import attention
from funcgrad._primitives import attention_fused
from tests.compositions import compose
from tests.primitives.blocks import plain_attention

pytestmark = [pytest.mark.float32, pytest.mark.only_on("cuda", "cpu")]

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def assert_each_close(actual, expected, tolerance):
    for place, (ours, exact) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        assert ours.shape == exact.shape
        error = (ours.cpu().double() - exact).norm() / exact.norm().clamp_min(1e-1)
        assert error < tolerance, f"result {place} has a relative error of {error:.1e}"


class Case(NamedTuple):
    dtype: torch.dtype = torch.float32
    rows: int = 70
    columns: int = 81
    features: int = 16
    value_features: int = 16
    lead: tuple = (1,)
    shared_heads: int | None = None
    causal: bool = False
    mask: str | None = None
    dropout: float = 0.0

    def __str__(self):
        changed = [f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults[k]]
        return ",".join(changed).replace(" ", "")

    def tensors(self):
        """Query, key, value and a cotangent, then a tangent for each."""
        shared = (*self.lead[:-1], self.shared_heads or self.lead[-1])
        shapes = [
            (*self.lead, self.rows, self.features),
            (*shared, self.columns, self.features),
            (*shared, self.columns, self.value_features),
            (*self.lead, self.rows, self.value_features),
        ]
        return [torch.randn(shape).to(self.dtype) for shape in shapes * 2]

    def attn_mask(self):
        """Some rows see no key, and some none in their first tile."""
        if self.mask is None:
            return None
        if self.mask == "padding":
            return torch.rand(*self.lead[:-1], 1, 1, self.columns) > 0.3
        seen = torch.rand(self.rows, self.columns) > 0.3
        seen[2::7] = False
        seen[3::7, :64] = False
        return seen if self.mask == "bool" else torch.randn(seen.shape).to(self.dtype).masked_fill(~seen, -math.inf)


def all_stages(fn, tensors):
    """The output and the gradients, and the tangents of both."""

    def first_order(q, k, v, cotangent):
        output, pullback = torch.func.vjp(fn, q, k, v)
        return output, pullback(cotangent)

    return torch.func.jvp(first_order, tuple(tensors[:4]), tuple(tensors[4:]))


def check(case, device):
    tensors, mask = case.tensors(), case.attn_mask()
    options = {"is_causal": case.causal, "enable_gqa": bool(case.shared_heads)}
    identity = torch.eye(case.columns).expand(*case.lead, -1, -1)

    def ours(q, k, v):
        torch.manual_seed(1)
        return attention(q, k, v, None if mask is None else mask.to(device), case.dropout, **options)

    multiplier = 1
    if case.dropout:
        q, k, v = (t.to(device, case.dtype) for t in (0 * tensors[0], tensors[1], identity))
        with funcgrad.use_triton(False):
            multiplier = (ours(q, k, v) != 0).cpu().double() / (1 - case.dropout)

    def plain(q, k, v):
        weights = plain_attention(q, k, identity.double(), mask, **options)
        return (weights * multiplier) @ v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)

    actual = all_stages(ours, [t.to(device) for t in tensors])
    assert {t.dtype for t in tree_leaves(actual)} == {case.dtype}
    assert_each_close(actual, all_stages(plain, [t.double() for t in tensors]), TOLERANCES[case.dtype])


@pytest.fixture
def no_stock_kernel(monkeypatch):
    monkeypatch.setattr(attention_fused, "_operands", lambda *arguments: None)


CASES = [
    Case(torch.bfloat16, rows=144, columns=144, features=64, value_features=64, causal=True),
    Case(torch.float16, rows=130, columns=70, features=80, value_features=80, causal=True),
    Case(torch.bfloat16, rows=40, columns=50, features=256, value_features=256, mask="bool"),
    Case(rows=20, columns=33, features=200, value_features=7),
    Case(rows=1, columns=1, lead=(2, 1, 1, 2)),
    Case(torch.float16, rows=9, lead=(2, 2), shared_heads=1, mask="padding"),
    Case(mask="bool", causal=True),
    Case(torch.bfloat16, mask="float", dropout=0.25),
    Case(rows=30, features=5, lead=(2,), causal=True, dropout=0.5),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_stage_by_triton(case, device, stages, no_stock_kernel):
    check(case, device)
    assert set(stages) == {"forward", "pullback", "pushforward", "curvature"}


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize(
    "case",
    [
        *CASES,
        Case(torch.bfloat16, rows=70, columns=130, features=64, value_features=64, lead=(2, 3), causal=True),
        Case(torch.bfloat16, rows=1000, columns=1000, features=128, value_features=128, lead=(2, 3), causal=True),
        Case(torch.float16, rows=300, columns=500, features=64, value_features=64, lead=(3,), dropout=0.1),
    ],
    ids=str,
)
def test_after_the_devices_own_first_order(case, device, stages):
    check(case, device)
    assert {"pushforward", "curvature"} <= set(stages)


@settings(max_examples=6)
@given(rows=st.integers(1, 80), columns=st.integers(1, 80), mask=st.sampled_from([None, "float"]), causal=st.booleans())
def test_any_lengths(device, rows, columns, mask, causal):
    torch.manual_seed(0)
    check(Case(rows=rows, columns=columns, mask=mask, causal=causal), device)


@pytest.mark.parametrize(
    "steps", [("grad", "grad"), ("jvp", "grad"), ("grad", "jvp", "vmap"), ("vmap", "jvp", "vmap")], ids="-".join
)
def test_compositions(steps, device, stages):
    args, batched = list(torch.randn(3, 1, 1, 9, 16)), [True, False, True]
    actual = compose(attention, [t.to(device) for t in args], steps, batched)
    assert_each_close(actual, compose(plain_attention, [t.double() for t in args], steps, batched), 2e-5)
    assert "pushforward" in stages


def test_a_row_masked_by_a_huge_finite_number(device, stages):
    tensors = Case(rows=5, columns=20).tensors()
    mask = torch.zeros(5, 20).index_fill(0, torch.tensor([1]), torch.finfo().min)
    plain = lambda q, k, v: (q @ k.mT / 4 + mask.double()).softmax(-1) @ v
    actual = all_stages(lambda *a: attention(*a, mask.to(device)), [t.to(device) for t in tensors])
    assert_each_close(actual, all_stages(plain, [t.double() for t in tensors]), 2e-5)
    assert {"pullback", "curvature"} <= set(stages)


def test_one_key_takes_nearly_all_the_weight(device, stages):
    """The tangent is then small beside the scores' tangents, whose rounding to 16 bits must not reach it."""
    q, k, v, dq = torch.randn(4, 1, 32, 16).bfloat16()
    q = 0.1 * q + 2
    k[:, 0] = 1.5

    def tangent(fn, q, k, v, dq):
        return torch.func.jvp(lambda q: fn(q, k, v), (q,), (dq,))[1]

    expected = tangent(plain_attention, *(t.double() for t in (q, k, v, dq)))
    actual = tangent(attention, *(t.to(device) for t in (q, k, v, dq)))
    assert expected.norm() < 0.01 * v.norm()
    assert (actual.cpu() - expected).norm() < 2e-2 * expected.norm()
    assert "pushforward" in stages


def test_a_learned_bias_keeps_the_blocks(device, stages):
    args = [*torch.randn(3, 1, 9, 16), torch.randn(9, 9)]
    actual = compose(attention, [t.to(device) for t in args], ("grad", "jvp"), None)
    assert_each_close(actual, compose(plain_attention, [t.double() for t in args], ("grad", "jvp"), None), 2e-5)
    assert set(stages) <= {"forward"}


@pytest.mark.parametrize(
    "product", [lambda f, v: funcgrad.hvp(f, f.params, v), lambda f, v: funcgrad.hessian_operator(f) @ v]
)
def test_products_of_a_language_model(product, device, stages):
    model = Decoder(11, 20, width=32, heads=2, depth=1)
    ids, targets = torch.randint(11, (2, 1, 20))
    v = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    exact = copy.deepcopy(model).double()
    with sdpa_kernel(SDPBackend.MATH):
        grads = torch.autograd.grad(next_token_loss(exact(ids), targets), exact.parameters(), create_graph=True)
    expected = torch.autograd.grad(grads, exact.parameters(), [t.double() for t in v.values()])
    f = funcgrad.objective(model.to(device), (ids.to(device), targets.to(device)), next_token_loss)
    actual = product(f, {name: t.to(device) for name, t in v.items()})
    assert_each_close(list(actual.values()), expected, 2e-5)
    assert {"pushforward", "curvature"} <= set(stages)


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("masked", [False, True])
def test_first_order_is_the_devices_own_kernel_once_each_way(dtype, masked, device, stages):
    q = torch.randn(5, 1, 2, 100, 64).to(dtype)
    mask = torch.arange(100) < 90 if masked else None

    def grads(fn, q, mask):
        return torch.vmap(torch.func.grad(lambda q: fn(q, q.cos(), q, mask, is_causal=True).square().sum()))(q)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = grads(attention, q.to(device), mask.to(device) if masked else None)
    fused = [event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")]
    assert len(fused) == 2 and fused[1] == f"{fused[0]}_backward" and not stages
    assert_each_close(actual, grads(plain_attention, q.double(), mask), TOLERANCES[dtype])
