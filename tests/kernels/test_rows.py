"""The kernels for the curvature of normalisation and GELU, through stock calls, against formulas in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import funcgrad
from funcgrad._primitives import triton_use
from funcgrad._primitives.row_triton import launch
from funcgrad._rules import elementwise
from tests.kernels.test_values import TOLERANCES, assert_each_close

pytestmark = [pytest.mark.float32, pytest.mark.only_on("cuda", "cpu")]

# The stock call, and the same function by operations whose second derivatives are plain.
FUNCTIONS = {
    "normalise": (
        lambda x: F.layer_norm(x, x.shape[-1:]),
        lambda x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt(),
    ),
    "gelu": (F.gelu, lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2),
}


@pytest.fixture
def launched(device, monkeypatch):
    """The kernels that have run, in self-tests too."""
    names, stock = [], launch._launch
    monkeypatch.setattr(elementwise, "FEWEST_FOR_GELU", 0)
    monkeypatch.setattr(launch, "_launch", lambda name, *rest: names.append(name) or stock(name, *rest))
    return names


def products(fn, x, weights, V, is_linear=False):
    """In a linear loss, the cotangent has no tangent."""
    loss = lambda x: (fn(x) * weights).sum() if is_linear else (fn(x) * weights).sin().sum()
    if x.dtype == torch.float64:
        return torch.stack([torch.autograd.functional.vhp(loss, x, v)[1] for v in V])
    return funcgrad.hvp(loss, x, V, layout="stack", chunk_size=len(V))


def assert_products_are_right(name, device, tensors, is_linear=False):
    stock, plain = FUNCTIONS[name]
    found = products(stock, *(t.to(device) for t in tensors), is_linear)
    assert_each_close(found, products(plain, *(t.double() for t in tensors), is_linear), TOLERANCES[found.dtype])


def drawn(*shape, dtype=torch.float32, vectors=1):
    return [t.to(dtype) for t in (2 * torch.randn(shape) + 1, torch.randn(shape) / 2, torch.randn(vectors, *shape))]


@pytest.mark.parametrize("is_linear", [False, True])
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 2500), (torch.float16, 37), (torch.bfloat16, 768)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values(name, dtype, width, is_linear, device, launched):
    assert_products_are_right(name, device, drawn(2, 3, width, dtype=dtype, vectors=2), is_linear)
    assert launched == [f"{name}_curvature"] * 2


@settings(max_examples=8)
@given(name=st.sampled_from(list(FUNCTIONS)), rows=st.integers(1, 4), width=st.integers(3, 40), seed=st.integers(0, 99))
def test_any_shape_lying_transposed_in_memory(name, rows, width, seed, device, launched):
    torch.manual_seed(seed)
    launched.clear()
    assert_products_are_right(name, device, [t.mT for t in drawn(width, rows)])
    assert launched


@pytest.mark.parametrize("enabled", [True, False])
def test_gelu_far_from_zero_where_float16_cannot_hold_the_square(enabled, device, launched, monkeypatch):
    x, weights, V = drawn(2, 8, dtype=torch.float16)
    x[0, :2] = torch.tensor([300.0, -300.0])
    if not enabled:
        monkeypatch.setattr(triton_use, "can_run_on", lambda *tensors: False)
    assert_products_are_right("gelu", device, [x, weights, V], is_linear=True)
    assert bool(launched) == enabled


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_wrong_kernel_gives_one_warning_and_right_products(name, device, launched, monkeypatch):
    right = launch._launch
    monkeypatch.setattr(launch, "_launch", lambda *arguments: [1.001 * right(*arguments)[0]])
    with pytest.warns(funcgrad.FallbackWarning, match=f"{name}_curvature failed .* by 1.0e-03") as caught:
        for _ in range(2):
            assert_products_are_right(name, device, drawn(3, 20))
    assert sum(warning.category is funcgrad.FallbackWarning for warning in caught) == len(launched) == 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_kernel_that_fails_after_its_self_test_is_not_launched_again(name, device, launched, monkeypatch):
    def fails_on_three_rows(name, programs, tensors, *sizes):
        results = right(name, programs, tensors, *sizes)
        if tensors[0].shape[-2] == 3:
            raise RuntimeError("PTX assembly aborted")
        return results

    right = launch._launch
    monkeypatch.setattr(launch, "_launch", fails_on_three_rows)
    with pytest.warns(funcgrad.FallbackWarning, match="PTX assembly aborted"):
        for _ in range(2):
            assert_products_are_right(name, device, drawn(3, 20))
    assert len(launched) == 2


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jit_replays_a_kernel_and_an_operator_does_without(name, device, launched):
    stock, plain = FUNCTIONS[name]
    jitted = funcgrad.jit(lambda *tensors: products(stock, *tensors))
    for _ in range(3):
        tensors = drawn(3, 20)
        expected = products(plain, *(t.double() for t in tensors))
        x, weights, V = (t.to(device) for t in tensors)
        launched.clear()
        assert_each_close(jitted(x, weights, V), expected, 2e-5)
        assert launched
    op = funcgrad.hessian_operator(lambda x: (stock(x) * weights).sin().sum(), x)
    assert_each_close(op @ V[0], expected[0], 2e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_model_may_write_to_the_result(name, device, launched):
    stock, plain = FUNCTIONS[name]
    tensors = drawn(3, 20)
    found = products(lambda x: stock(x).mul_(2), *(t.to(device) for t in tensors))
    assert_each_close(found, products(lambda x: 2 * plain(x), *(t.double() for t in tensors)), 2e-5)
    assert launched
