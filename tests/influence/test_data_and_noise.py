"""Scores do not depend on dropout, rank NaN last, and take no memory that grows with the data."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from tests import references as ref

CALLS = {
    "influence": lambda model, batch: funcgrad.influence(model, batch, batch),
    "self_influence": funcgrad.self_influence,
    "output_covariance": lambda model, batch: funcgrad.output_covariance(model, batch, identity(model)),
}


def identity(model):
    return funcgrad.Operator(lambda v: v, ref.trainable(model))


def labelled(count=8):
    return torch.randn(count, 3), torch.randint(2, (count,))


@pytest.mark.parametrize("name", CALLS)
def test_dropout_is_off_and_the_modes_are_put_back(name):
    model, batch = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Tanh().eval(), nn.Linear(4, 2)), labelled()
    found = CALLS[name](model, batch)
    assert [module.training for module in model.modules()] == [True, True, True, False, True]
    ref.assert_close(found, CALLS[name](model.eval(), batch))


@pytest.mark.parametrize("name", CALLS)
def test_dropout_that_ignores_the_mode_is_refused(name):
    model = ref.Lambda(lambda m, x: m.linear(F.dropout(x)), linear=nn.Linear(3, 2))
    with pytest.raises(ValueError, match=r"training=self\.training"):
        CALLS[name](model, labelled())
    assert model.training


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_nan_ranks_last(chunk_size):
    model, data, queries = nn.Linear(3, 2), labelled(), labelled(2)
    data[0][4] = torch.nan
    options = {"curvature": identity(model), "damping": 0.0, "chunk_size": chunk_size}
    expected = funcgrad.influence(model, data, queries, **options).nan_to_num(-torch.inf).argsort(1, descending=True)
    for k in 2, 8:
        assert torch.equal(funcgrad.influence(model, data, queries, top_k=k, **options).indices, expected[:, :k])


def test_several_passes_over_a_loader():
    model, data, queries = nn.Linear(3, 2), labelled(600), labelled(2)
    options = {"curvature": identity(model), "damping": 0.0}
    expected = funcgrad.influence(model, data, queries, **options)
    loader = DataLoader(TensorDataset(*data), 20)
    ref.assert_close(funcgrad.influence(model, loader, queries, max_memory=64, **options), expected)
