"""A loss that compares the samples of a batch has no per-sample gradients, and is refused."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from funcgrad._engine.batch_losses import BatchLossCheck
from tests import references as ref


def similarities(model, batch):
    return model(batch[0]) @ model(batch[1]).T


def terms(model, batch):
    return F.cross_entropy(similarities(model, batch), torch.arange(len(batch[0])), reduction="none")


def infonce(model, batch):
    return terms(model, batch).mean()


def by_hand(model, batch):
    positives = (model(batch[0]) * model(batch[1])).sum(1)
    return (similarities(model, batch).logsumexp(1) - positives).mean()


def far_pairs(model, batch):
    """Only samples of one class count, and the first two of those are six apart."""
    same = (batch[2][:, None] == batch[2]).triu(1)
    return ((model(batch[0])[:, None] - model(batch[0])).square().sum(2) * same).sum()


LOSSES = {
    "infonce": infonce,
    "cancels to rounding": by_hand,
    "margin": lambda m, b: (1 + similarities(m, b).amax(1) - similarities(m, b).diagonal()).mean(),
    "not a number": lambda m, b: (m(b[0]) - m(b[0]).mean(0)).square().sum() / (len(b[0]) - 1),
    "far pairs": far_pairs,
    "with a penalty on the bias": lambda m, b: infonce(m, b) + m.bias.square().sum(),
}


def problem():
    return nn.Linear(4, 3), (torch.randn(10, 4), torch.randn(10, 4), torch.arange(10) % 6)


@pytest.mark.float32
@pytest.mark.parametrize("name", LOSSES)
def test_it_is_refused_every_time(name):
    model, batch = problem()
    for _ in range(2):
        with pytest.raises(ValueError, match="none on a sample alone"):
            funcgrad.per_sample_grads(model, batch, forward=LOSSES[name])


def test_however_the_samples_arrive():
    model, batch = problem()
    singles = DataLoader(TensorDataset(*batch), 1)
    for data, options in (singles, {}), (funcgrad.Samples(singles), {}), (batch, {"chunk_size": 1, "verify": False}):
        with pytest.raises(ValueError, match="none on a sample alone"):
            funcgrad.clipped_grad_sum(model, data, forward=infonce, max_norm=1.0, **options)
    with pytest.raises(ValueError, match="none on a sample alone"):
        funcgrad.grad_dots(model, batch, forward=infonce, direction=torch.ones(15))


def test_the_remedy_gives_the_gradient_of_each_term():
    model, batch = problem()
    found = funcgrad.per_sample_jacobians(model, funcgrad.Samples([batch]), forward=terms)
    for i, term in enumerate(terms(model, batch)):
        ref.assert_close(found["weight"][0, i], torch.autograd.grad(term, model.weight, retain_graph=True)[0])


@pytest.mark.parametrize("loss", [lambda out: (out.mean() - 100).relu(), lambda out: 1e-9 * out.mean()])
def test_equal_losses_and_true_zeros_are_accepted(loss):
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    ref.assert_close(funcgrad.per_sample_grads(model, x, loss), ref.loop_rows(model, x, lambda m, b: loss(m(b))))


@pytest.mark.float32
def test_the_similar_losses_of_an_untrained_model_cost_no_further_pass():
    model, batch = nn.Linear(4, 5000), (0.01 * torch.randn(2, 4), torch.tensor([7, 7]))
    nn.init.normal_(model.weight)
    with torch.autocast("cpu"), mock.patch.object(BatchLossCheck, "gradient_norms") as further_pass:
        _, losses = funcgrad.per_sample_grads_and_losses(model, batch, verify=False)
    assert 0 < losses.std() < 0.01 * losses.mean() and not further_pass.called


@pytest.mark.float32
@pytest.mark.parametrize("name", ["infonce", "cancels to rounding", "margin"])
def test_it_is_refused_under_autocast(name):
    model, batch = problem()
    with torch.autocast("cpu"), pytest.raises(ValueError, match="none on a sample alone"):
        funcgrad.per_sample_grads(model, batch, forward=LOSSES[name])
