"""Gradients from factors: that layers have them, and that they agree with dense gradients and with a loop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import funcgrad
from funcgrad._data.samples import read_samples
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import SampleProblem
from funcgrad._model.bound import BoundModel
from funcgrad._runtime import tuning
from funcgrad._torch import kernels, matmul
from tests import references as ref
from tests.architectures import ARCHITECTURES, shaken


def kinds_of_use(name):
    model, batch, forward = ARCHITECTURES[name].make()
    bound, kinds = BoundModel(model, None, forward, None), {}
    for chunk in SampleProblem(bound, SampleRequest(None, "different")).chunks(read_samples(batch, 0)):
        for index, use in chunk.uses:
            kinds.setdefault(list(bound.values)[index], set()).add(type(use).__name__)
    return kinds


def test_standard_layers_have_factors():
    gpt2 = kinds_of_use("gpt2")
    assert gpt2["transformer.wte.weight"] == {"Embedding", "Linear"}
    assert gpt2["transformer.h.0.attn.c_attn.weight"] == {"Linear"}
    assert set().union(*gpt2.values()) == {"Embedding", "Linear", "Affine"}
    assert set().union(*kinds_of_use("resnet").values()) == {"Convolution", "Linear", "Affine"}


def test_other_uses_get_dense_gradients_parameter_by_parameter():
    kinds = kinds_of_use("with_penalty")
    assert (kinds["first.weight"], kinds["last.weight"]) == ({"Linear", "Dense"}, {"Linear"})


def assert_paths_agree(model, batch, tolerance=1e-10):
    expected = ref.loop_grads(model, batch)
    for create_graph in (False, True):
        ref.assert_close(
            funcgrad.per_sample_grads(model, batch, forward=ref.bowl, create_graph=create_graph), expected, tolerance
        )
    f = funcgrad.objective(model, batch, forward=ref.bowl)
    stack = ref.direction(f.params, 3)
    products = funcgrad.hvp(f, f.params, stack)
    for i in (0, 2):
        expected = ref.double_backward(model, batch, {n: t[i] for n, t in stack.items()})
        ref.assert_close({n: t[i] for n, t in products.items()}, expected, tolerance)


@given(
    space=st.integers(1, 3),
    channels=st.sampled_from([2, 6, 40]),
    geometry=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2), st.integers(1, 2)),
    bias=st.booleans(),
    views=st.integers(1, 2),
    norm=st.booleans(),
    cached_bytes=st.sampled_from([1, 1 << 20]),
)
def test_random_convolutions(space, channels, geometry, bias, views, norm, cached_bytes):
    torch.manual_seed(0)
    conv = getattr(nn, f"Conv{space}d")(channels, 4, *geometry, bias=bias)
    after = shaken(nn.GroupNorm(1, 4)) if norm else nn.Identity()
    model = ref.Lambda(lambda m, x: m.after(m.conv(x.flatten(0, 1))).tanh(), conv=conv, after=after)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "FACTOR_PIECE_BYTES", tuning.PerDevice(cached_bytes, cached_bytes))
        assert_paths_agree(model, (torch.randn(3, views, channels, *[5] * space),), 1e-9)


LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "no bias": lambda: nn.Linear(4, 4, bias=False),
    "layer norm": lambda: shaken(nn.LayerNorm(4)),
    "rms norm": lambda: shaken(nn.RMSNorm(4)),
    "over tokens": lambda: nn.Conv1d(3, 3, 1),
    "in place": lambda: nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(inplace=True)),
    "prelu": nn.PReLU,
    "silu": nn.SiLU,
}


@given(names=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=4), twice=st.booleans(), tie=st.booleans())
def test_random_stacks(names, twice, tie):
    torch.manual_seed(0)
    body = [LAYERS[name]() for name in names]
    model = nn.Sequential(nn.Embedding(4, 4, padding_idx=0 if tie else None), *body * (1 + twice), nn.Linear(4, 4))
    if tie:
        model[0].weight = model[-1].weight
    assert_paths_agree(model, (torch.randint(4, (3, 3)),), 1e-8)


@pytest.mark.float32
@pytest.mark.parametrize("wins", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "with_penalty", "frozen_and_unused", "relu_in_place"])
def test_either_matrix_kernel(name, wins, monkeypatch):
    calls, stock = [], matmul._linear
    monkeypatch.setattr(matmul, "_SMALLEST_PRODUCT", 0)
    monkeypatch.setattr(matmul, "FEWEST_ROWS", 3)
    monkeypatch.setattr(tuning, "FACTOR_PIECE_BYTES", tuning.PerDevice(1, 1))
    monkeypatch.setattr(matmul, "_wins", lambda threads: wins)
    monkeypatch.setattr(matmul, "_linear", lambda *args: calls.append(1) or stock(*args))
    model, batch, forward = ARCHITECTURES[name].make()
    assert_paths_agree(ref.Lambda(lambda m, b: forward(m.net, b), net=model), (batch,), 1e-5)
    assert bool(calls) == wins
    calls.clear()
    in_forward_pass = []
    net = nn.Sequential(nn.Linear(3, 4), ref.Lambda(lambda _, x: in_forward_pass.append(len(calls)) or x))
    funcgrad.per_sample_grads(net, (torch.randn(2, 3),), forward=ref.bowl, verify=False)
    assert bool(in_forward_pass[-1]) == wins


def test_without_the_private_view(monkeypatch):
    monkeypatch.setattr(kernels, "_unsafe_view", None)
    assert_paths_agree(*ARCHITECTURES["relu_in_place"].make()[:2])
