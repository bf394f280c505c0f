"""Every source of random numbers is replayed and noticed, and code that is run again sees the state that it saw."""

import contextlib
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests import references as ref

pytestmark = pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")

SOURCES = {
    "torch": lambda m: torch.rand(()),
    "random": lambda m: random.random(),
    "numpy": lambda m: np.random.rand(),
    "own torch": lambda m: torch.rand((), generator=m.generators[0]),
    "own random": lambda m: m.generators[1].random(),
    "own numpy": lambda m: m.generators[2].random(),
    "own RandomState": lambda m: m.generators[3].rand(),
}
each_source = pytest.mark.parametrize("source", SOURCES)
each_verify = pytest.mark.parametrize("verify", [False, None])


def noisy(source):
    """The same model with the same draws to come, each time."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    generators = torch.Generator().manual_seed(1), random.Random(1), np.random.default_rng(1), np.random.RandomState(1)
    forward = lambda m, x: m.linear(x * (0.5 + SOURCES[source](m)))
    return ref.Lambda(forward, linear=nn.Linear(3, 2), generators=generators)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


BATCH = torch.linspace(-2, 2, 12, dtype=torch.float64).view(4, 3).sin(), torch.tensor([0, 1, 1, 0])
ALIKE = BATCH[0][:1].expand(4, 3), BATCH[1][:1].expand(4)


@each_verify
@each_source
def test_all_columns_see_the_draw_of_one_plain_pass(source, verify):
    v = ref.direction(ref.trainable(noisy(source)))
    plain = noisy(source)
    expected, following = ref.double_backward(plain, BATCH, v, loss), SOURCES[source](plain)
    f = funcgrad.objective(model := noisy(source), BATCH, verify=verify)
    products = funcgrad.hvp(f, f.params, funcgrad.ravel(v)[:, None].expand(-1, 3), chunk_size=2)
    ref.assert_close(products, funcgrad.ravel(expected)[:, None].expand(-1, 3))
    assert SOURCES[source](model) == following


@each_source
@pytest.mark.parametrize("max_memory", [0, None])
def test_an_operator_keeps_its_draw(source, max_memory):
    v = ref.direction(ref.trainable(noisy(source)))
    expected = ref.double_backward(noisy(source), BATCH, v, loss)
    H = funcgrad.hessian_operator(funcgrad.objective(model := noisy(source), BATCH), max_memory=max_memory)
    for _ in range(2):
        ref.assert_close(H @ v, expected)
        SOURCES[source](model)


@each_verify
@each_source
def test_randomness_of_samples(source, verify):
    norms = lambda randomness: funcgrad.per_sample_norms(noisy(source), ALIKE, randomness=randomness, verify=verify)
    first = funcgrad.ravel(ref.gradient(noisy(source), ALIKE, loss)).norm()
    ref.assert_close(norms("same"), first.expand(4))
    assert len(norms("different").unique()) == 4
    with pytest.raises(funcgrad.TransformError, match="draws random numbers"):
        norms("error")


@each_source
def test_a_gram_matrix_in_several_passes(source):
    rows = funcgrad.per_sample_grads(noisy(source), BATCH, chunk_size=2)["linear.weight"].flatten(1)
    gram = funcgrad.grad_gram(noisy(source), BATCH, params="*.weight", chunk_size=2, max_memory=1)
    ref.assert_close(gram, rows @ rows.T)


@each_source
def test_a_checkpoint_draws_again_what_it_drew(source):
    through = lambda m, b: F.cross_entropy(funcgrad.checkpoint(m, b[0]), b[1])
    ref.assert_close(ref.gradient(noisy(source), BATCH, through), ref.gradient(noisy(source), BATCH, loss))


class Settings:
    temperature = 1.0


GLOBAL = {"temperature": 1.0}
READERS = {
    "attribute": (lambda m: m.temperature, lambda m: setattr(m, "temperature", 0.8)),
    "tensor": (lambda m: m.tensor, lambda m: m.tensor.fill_(0.8)),
    "array": (lambda m: float(m.array[0]), lambda m: m.array.fill(0.8)),
    "object": (lambda m: m.settings.temperature, lambda m: setattr(m.settings, "temperature", 0.8)),
    "class": (lambda m: Settings.temperature, lambda m: setattr(Settings, "temperature", 0.8)),
    "global": (lambda m: GLOBAL["temperature"], lambda m: GLOBAL.update(temperature=0.8)),
    "environment": (lambda m: float(os.environ["TEMPERATURE"]), lambda m: os.environ.update(TEMPERATURE="0.8")),
    "mode": (lambda m: 1.0 if m.training else 0.8, lambda m: m.eval()),
}


@pytest.fixture
def tempered(request, monkeypatch):
    """The place of a temperature, a model that reads it, and what changes it."""
    monkeypatch.setattr(Settings, "temperature", 1.0)
    monkeypatch.setitem(GLOBAL, "temperature", 1.0)
    monkeypatch.setenv("TEMPERATURE", "1")
    read, change = READERS[request.param]
    parts = {"temperature": 1.0, "tensor": torch.ones(()), "array": np.ones(1), "settings": Settings()}
    return request.param, ref.Lambda(lambda m, x: m.linear(x) / read(m), linear=nn.Linear(3, 2), **parts), change


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("tempered", READERS, indirect=True)
def test_an_operator_does_not_drift(tempered, dtype):
    place, model, change = tempered
    H = funcgrad.hessian_operator(funcgrad.objective(model.to(dtype), (BATCH[0].to(dtype), BATCH[1])), max_memory=0)
    before = H.to_dense()
    change(model)
    with pytest.raises(RuntimeError, match="has changed") if place == "environment" else contextlib.nullcontext():
        assert torch.equal(H.to_dense(), before)


@pytest.mark.parametrize("tempered", READERS, indirect=True)
def test_a_checkpoint_does_not_drift(tempered):
    place, model, change = tempered
    expected = ref.gradient(model, BATCH, loss)
    value = F.cross_entropy(funcgrad.checkpoint(model, BATCH[0]), BATCH[1])
    change(model)
    is_refused = place in ("environment", "tensor")
    with pytest.raises(RuntimeError, match=r"has changed|been modified") if is_refused else contextlib.nullcontext():
        ref.assert_close(ref.grad_by_name(value, ref.trainable(model)), expected)
