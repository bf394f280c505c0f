"""Over many batches, an objective is the loss of one big batch."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from funcgrad import hvp, objective
from tests import references as ref
from tests.architectures import ARCHITECTURES


def tagging():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 5))
    lengths = torch.tensor([[6], [6], [1], [0], [3], [2], [5], [6], [1]])
    return model, (torch.randn(9, 6, 3), torch.randint(5, (9, 6)).masked_fill(torch.arange(6) >= lengths, -100))


def tokens(model, batch, **options):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), **options)


def penalty(model):
    return 0.1 * sum(p.square().sum() for p in model.parameters()) + model[0].weight.square().mean()


def with_accuracy(model, batch):
    (model(batch[0]).argmax(-1) == batch[1]).double().mean()
    return tokens(model, batch)


LOSSES = {
    "token mean": tokens,
    "class weights": lambda m, b: tokens(m, b, weight=torch.arange(1.0, 6)),
    "label smoothing": lambda m, b: tokens(m, b, label_smoothing=0.2),
    "shifted": lambda m, b: tokens(m, (b[0][:, :-1], b[1].flip(1)[:, 1:])) / 2,
    "nll": lambda m, b: nn.NLLLoss()(m(b[0]).log_softmax(-1).mT, b[1]),
    "sum": lambda m, b: tokens(m, b, reduction="sum"),
    "own sum": lambda m, b: m(b[0]).square().sum() / 2,
    "sum of means": lambda m, b: m(b[0]).square().mean((1, 2)).sum(),
    "mean of sums": lambda m, b: m(b[0]).square().sum((1, 2)).mean(),
    "mean over an axis": lambda m, b: m(b[0]).square().mean(0).sum(),
    "sum over len": lambda m, b: tokens(m, b, reduction="sum") / len(b[0]),
    "masked mean": lambda m, b: tokens(m, b, reduction="none").sum() / (b[1] >= 0).sum(),
    "indexed mean": lambda m, b: m(b[0])[b[1] >= 0].square().mean(),
    "mse": lambda m, b: F.mse_loss(m(b[0])[..., :3], b[0]),
    "mean with a penalty": lambda m, b: tokens(m, b) + penalty(m),
    "sum with a penalty": lambda m, b: tokens(m, b, reduction="sum") + penalty(m),
    "mean beside a metric": with_accuracy,
}


def cut(batch, points):
    return list(zip(*(t.tensor_split(points) for t in batch)))


def assert_one_big_batch(model, whole, data, forward, tolerance=1e-9, **options):
    f = objective(model, data, forward=forward, **options)
    v = ref.direction(f.params)
    ref.assert_close(hvp(f, f.params, v), ref.double_backward(model, whole, v, forward), tolerance)
    ref.assert_close(f(f.params), forward(model, whole), tolerance)
    return f


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("points", [[2, 3, 4], [1], [5, 5]], ids=str)
def test_kinds_of_loss(name, points):
    model, batch = tagging()
    assert_one_big_batch(model, batch, cut(batch, points), LOSSES[name])


@given(
    points=st.lists(st.integers(0, 9), max_size=5).map(sorted),
    start=st.integers(0, 8),
    name=st.sampled_from(list(LOSSES)),
)
def test_any_cut(points, start, name):
    model, batch = tagging()
    batch = tuple(t.roll(start, 0) for t in batch)
    assert_one_big_batch(model, batch, cut(batch, points), LOSSES[name])


def test_shuffling_loader_stacked_columns_and_torch_func():
    model, batch = tagging()
    f = assert_one_big_batch(model, batch, DataLoader(TensorDataset(*batch), 4, shuffle=True), tokens)
    whole, stack = objective(model, batch, forward=tokens), ref.direction(f.params, 3)
    for options in ({"chunk_size": 2}, {"create_graph": True}):
        ref.assert_close(hvp(f, f.params, stack, **options), hvp(whole, f.params, stack))
    # Torch's own sampler calls `tolist`, which raises under a transform before 2.11.
    with funcgrad.composable() if torch.__version__ < "2.11" else contextlib.nullcontext():
        ref.assert_close(torch.func.grad(f)(f.params), ref.gradient(model, batch, tokens))
    fresh = objective(model, cut(batch, [4]), forward=tokens)
    ref.assert_close(hvp(lambda p: 1 * fresh(p), f.params, stack), hvp(whole, f.params, stack))


def test_hugging_face_loss_with_its_shift():
    model, batch, forward = ARCHITECTURES["gpt2"].make()
    data = [{k: t[:1] for k, t in batch.items()}, {k: t[1:, :4] for k, t in batch.items()}]
    assert_one_big_batch(model, batch, data, forward, 1e-5)


def test_streaming_on_the_fallback_route_warns_once():
    model, batch, forward = ARCHITECTURES["old_style_function"].make()
    with pytest.warns(funcgrad.FallbackWarning) as caught:
        assert_one_big_batch(model, batch, cut(batch, [1, 3]), forward)
    assert len(caught) == 1


def test_weight_overrides():
    model, batch = tagging()
    parts = cut(batch, [2])
    f = objective(model, parts, forward=tokens, weight=lambda b: 1 + (len(b[0]) > 2) * 2)
    ref.assert_close(f(f.params), (tokens(model, parts[0]) + 3 * tokens(model, parts[1])) / 4)
    with pytest.raises(ValueError, match=r"weight\(batch\) gave -1"):
        objective(model, parts, forward=tokens, weight=lambda b: -1)(f.params)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("noise", [nn.Dropout(0.5), ref.Lambda(lambda m, x: x + 0.1 * torch.randn_like(x))])
def test_noisy_model(reduction, noise):
    model, batch = tagging()
    model.append(noise)
    parts, forward = cut(batch, [4]), lambda m, b: tokens(m, b, reduction=reduction)
    f = objective(model, parts, forward=forward)
    torch.manual_seed(1)
    value = f(f.params)
    torch.manual_seed(1)
    total = sum(tokens(model, part, reduction="sum") for part in parts)
    ref.assert_close(value, total / ((batch[1] >= 0).sum() if reduction == "mean" else 1))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, b: m(b[0]).square().mean().sqrt(),
        lambda m, b: m(b[0]).flatten().logsumexp(0) ** 2,
        lambda m, b: tokens(m, b) + m(b[0]).square().mean(),
    ],
    ids=["root of a mean", "couples samples", "two different means"],
)
def test_loss_that_does_not_add_up_is_refused(forward):
    model, batch = tagging()
    f = objective(model, cut(batch, [2, 6]), forward=forward)
    with pytest.raises(ValueError, match="weight="):
        hvp(f, f.params, f.params)


def test_batch_norm_over_several_batches_is_refused():
    model, batch, forward = ARCHITECTURES["batch_norm_training"].make()
    f = objective(model, [batch, batch], forward=forward)
    with pytest.raises(funcgrad.TransformError, match=r"(?s)one big batch.*module '1' \(BatchNorm2d\)"):
        hvp(f, f.params, f.params)


def test_is_pure_and_follows_training():
    model, batch = tagging()
    f, before = objective(model, batch, forward=tokens, params=["2.*"]), ref.fingerprint(model)
    assert not f(f.params).requires_grad
    assert f({"2.bias": torch.ones(5)}) != f(f.params)
    assert ref.fingerprint(model) == before
    with torch.no_grad():
        model[2].weight.mul_(2)
    ref.assert_close(f(f.params), tokens(model, batch))
    assert repr(f) == "Objective(Sequential on one batch, 25 parameters in 2 tensors)"


def test_bad_data_and_params():
    model, batch = tagging()

    class Once:
        source = iter([batch])

        def __iter__(self):
            return self.source

    with pytest.raises(TypeError, match=r"one-shot iterator.*list\(data\)"):
        objective(model, (part for part in cut(batch, [4])))
    with pytest.raises(TypeError, match="DataLoader"):
        objective(model, TensorDataset(*batch))
    f = objective(model, Once(), forward=tokens)
    f(f.params)
    with pytest.raises(ValueError, match="no samples"):
        f(f.params)
    with pytest.raises(ValueError, match=r"data\[1\]\[1\] has 2 samples"):
        objective(model, [batch, (batch[0], batch[1][:2])], forward=tokens)(f.params)
    with pytest.raises(ValueError, match=r'"3\.bias"'):
        f({"3.bias": torch.ones(5)})
    with pytest.raises(TypeError, match="unravel"):
        f(funcgrad.ravel(f.params))
