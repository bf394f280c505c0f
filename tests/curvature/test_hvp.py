import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import funcgrad
from funcgrad import hvp, ravel, unravel
from tests import references as ref
from tests.architectures import OldStyle

ROUTES = {"forward": torch.exp, "fallback": OldStyle.apply}
each_route = pytest.mark.parametrize("route", ROUTES)


def expecting(route):
    return pytest.warns(funcgrad.FallbackWarning) if route == "fallback" else nullcontext()


def problem(route="forward"):
    params = {"w": torch.randn(2, 3), "more": (torch.randn(2), torch.randn(())), "unused": torch.randn(1)}

    def f(p):
        return ROUTES[route](F.linear(torch.ones(3), p["w"], p["more"][0]).sin() * p["more"][1]).sum()

    def flat(x):
        return f({"w": x[:6].view(2, 3), "more": (x[6:8], x[8])})

    return f, params, torch.autograd.functional.hessian(flat, ravel(params))


@pytest.mark.float32
def test_sum_of_squares():
    V = torch.randn(10, 3)
    product = hvp(lambda p: p["x"].square().sum() + p["y"].square().sum(), {"x": torch.ones(5), "y": torch.ones(5)}, V)
    assert torch.equal(product, 2 * V)
    assert product[:3, 0].tolist() == pytest.approx([-2.2517, -0.8678, -0.6320], abs=1e-4)


@given(
    route=st.sampled_from(list(ROUTES)),
    columns=st.integers(1, 11),
    chunk_size=st.none() | st.integers(1, 5),
    create_graph=st.booleans(),
)
def test_layouts_against_a_dense_matrix(route, columns, chunk_size, create_graph):
    torch.manual_seed(0)
    f, params, dense = problem(route)
    V = torch.randn(10, columns)
    for given_v, expected in [
        (V, dense @ V),
        (V[:, 0], dense @ V[:, 0]),
        (unravel(V, params), unravel(dense @ V, params)),
        (unravel(V[:, 0], params), unravel(dense @ V[:, 0], params)),
    ]:
        with expecting(route):
            ref.assert_close(hvp(f, params, given_v, chunk_size=chunk_size, create_graph=create_graph), expected)


def test_dicts_are_matched_by_key_and_the_result_mirrors_v():
    product = hvp(
        lambda p: p["a"] ** 2 + 3 * p["b"] ** 2,
        {"b": torch.ones(()), "a": torch.ones(())},
        {"a": np.array(1), "b": torch.tensor(10.0).float()},
    )
    assert [(name, t.item()) for name, t in product.items()] == [("a", 2), ("b", 60)]


def test_bare_tensors():
    f, x, V = lambda x: x.flatten().cumsum(0).square().sum(), torch.randn(3), torch.randn(3, 3)
    dense = torch.autograd.functional.hessian(f, x)
    with pytest.raises(ValueError, match=r'layout="stack".*layout="flat"'):
        hvp(f, x, V)
    ref.assert_close(hvp(f, x, V, layout="flat"), dense @ V)
    ref.assert_close(hvp(f, x, V, layout="stack"), V @ dense)
    ref.assert_close(hvp(f, x, V[:2]), V[:2] @ dense)
    ref.assert_close(hvp(f, x, V[:, :2]), dense @ V[:, :2])
    ref.assert_close(hvp(f, x[None], V[0]), dense @ V[0])
    ref.assert_close(hvp(f, x[:1].expand(3), V[0]), dense @ V[0])
    assert hvp(f, x, V[:, :0]).shape == (3, 0)


@pytest.mark.parametrize("f", [torch.sum, lambda x: torch.tensor(1.0)], ids=["linear", "constant"])
def test_zero_hessian(f):
    assert torch.equal(hvp(f, torch.ones(3), torch.ones(3, 2)), torch.zeros(3, 2))


@each_route
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_under_no_grad_and_inference_mode(route, mode):
    x, v, scale = torch.randn(3, 4)
    with mode(), expecting(route):
        captured = scale.clone()
        f = lambda x, rest: (ROUTES[route](x) * rest["scale"] * captured).sum()
        product = hvp(f, x.clone(), v.clone(), args=({"scale": scale.clone()},))
    ref.assert_close(product, x.exp() * scale**2 * v)


@each_route
def test_detached_unless_asked(route):
    x, v, scale = (t.requires_grad_() for t in torch.randn(3, 4))
    f = lambda x: (ROUTES[route](x) * scale).sum()
    with expecting(route):
        assert not hvp(f, x, v).requires_grad
        product = hvp(f, x, v, create_graph=True)
    expected = torch.autograd.grad((x.exp() * scale * v).sum(), (x, v, scale))
    ref.assert_close(torch.autograd.grad(product.sum(), (x, v, scale)), expected)


def test_inside_outer_transforms():
    x, v = torch.randn(2, 4)
    product = lambda x: hvp(lambda x: F.layer_norm(x, (4,)).sin().sum(), x, v)
    expected = torch.stack([(product(x + step) - product(x - step)) / 2e-6 for step in 1e-6 * torch.eye(4)], 1)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        ref.assert_close(jacobian(product)(x), expected, 1e-7)
    ref.assert_close(torch.vmap(product)(torch.stack([v, x]))[1], product(x))


@each_route
@pytest.mark.parametrize("chunk_size", [None, 1, 4])
def test_all_columns_share_one_dropout_mask(route, chunk_size):
    def f(x):
        h = F.dropout(ROUTES[route](x).expand(5, 6).T, 0.3)
        return F.scaled_dot_product_attention(h, h, h, dropout_p=0.3).sin().sum()

    def seeded(x):
        torch.manual_seed(5)
        with funcgrad.composable():
            return f(x)

    x = torch.randn(6) / 3
    expected = torch.stack([ref.function_differences(seeded, x, v) for v in torch.eye(6)])
    torch.manual_seed(5)
    with expecting(route):
        ref.assert_close(hvp(f, x, torch.eye(6), layout="flat", chunk_size=chunk_size), expected, 1e-6)


def test_functional_call_leaves_running_statistics_alone():
    model, batch = ref.sandwich(nn.BatchNorm1d(4))
    params, before = ref.trainable(model), ref.fingerprint(model)
    v = ref.direction(params)
    product = hvp(lambda p: (torch.func.functional_call(model, p, batch) - 0.4).square().mean(), params, v)
    assert ref.fingerprint(model) == before
    ref.assert_close(product, ref.differences(model, batch, v), 1e-7)


@each_route
def test_no_activation_outlives_the_call(route):
    seen, x = [], torch.randn(3, 3, requires_grad=True)

    def f(x):
        seen.append(weakref.ref(h := F.linear(x, x).sin()))
        return ROUTES[route](F.linear(h, x)).sum()

    gc.disable()
    try:
        with expecting(route):
            product = hvp(f, x, x)
        assert product.any() and not any(alive() is not None for alive in seen)
    finally:
        gc.enable()


def test_progress(capsys):
    hvp(*problem()[:2], torch.ones(10, 4), progress=True)
    assert "4/4" in capsys.readouterr().err


PARAMS = {"a": torch.ones(2, 3), "b": torch.ones(4)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"V": {"a": PARAMS["a"]}}, r'no entry for params\["b"\]'),
        ({"V": PARAMS | {"c": PARAMS["a"]}}, r'V\["c"\] matches nothing'),
        ({"V": PARAMS | {"b": torch.ones(5)}}, r'V\["b"\] has shape \(5,\).*\(4,\)'),
        ({"V": {"a": torch.ones(3, 2, 3), "b": torch.ones(2, 4)}}, r'V\["b"\] has shape \(2, 4\).*\(3, 4\)'),
        ({"V": PARAMS | {"b": 1.0}}, r'V\["b"\] is a float'),
        ({"V": torch.ones(3, 10)}, r"\(10, k\).*columns"),
        ({"V": list(PARAMS.values())}, "keys and nesting"),
        ({"layout": "stack"}, r'V\["a"\] has shape'),
        ({"layout": "flat"}, "V is a dict"),
        ({"layout": "rows"}, "layout is 'rows'"),
        ({"params": PARAMS | {"b": torch.ones(4).long()}}, r'params\["b"\] is torch.int64.*args='),
        ({"params": {}}, "holds no tensors"),
        ({"f": lambda p: p["b"]}, r"f\(params\) must be a scalar"),
        ({"f": nn.Linear(2, 2)}, "objective"),
        ({"args": torch.ones(2)}, "args must be a tuple"),
        ({"V": torch.ones(10, 1).expand(10, 10**12)}, "GiB.*fewer columns"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        hvp(**{"f": lambda p: p["b"].sum(), "params": PARAMS, "V": PARAMS} | change)
