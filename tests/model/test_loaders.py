"""Results that are numbered by sample follow the data set, whatever the loader does."""

import pytest
import torch
from torch import nn
from torch.utils import data as loading
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from tests import references as ref


def problem():
    return nn.Linear(3, 2), (torch.randn(12, 3), torch.randint(2, (12,)))


NUMBERED = {
    "norms": funcgrad.per_sample_norms,
    "clipped": lambda model, data: funcgrad.clipped_grad_sum(model, data, max_norm=0.1).norms,
    "dots": lambda model, data: funcgrad.grad_dots(model, data, direction=torch.arange(8.0)),
    "gram": lambda model, data: funcgrad.grad_gram(model, data, other=data),
    "sketch": lambda model, data: funcgrad.projected_grads(model, data, dim=4),
    "ntk": funcgrad.ntk,
    "influence": lambda model, data: funcgrad.influence(model, data, data, max_memory=400),
    "self_influence": funcgrad.self_influence,
    "covariance": lambda model, data: funcgrad.output_covariance(model, data, funcgrad.Operator(lambda v: v, 8)),
}


@pytest.mark.parametrize("name", NUMBERED)
def test_a_shuffling_loader_is_read_in_order(name):
    model, batch = problem()
    shuffled, ordered = (DataLoader(TensorDataset(*batch), 5, shuffle=shuffle) for shuffle in (True, False))
    ref.assert_close(NUMBERED[name](model, shuffled), NUMBERED[name](model, ordered))


class Rotating(loading.Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(torch.arange(12).roll(self.epoch).view(3, 4).tolist())


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


RANDOM = {
    "drop_last": lambda data: DataLoader(data, 5, shuffle=True, drop_last=True),
    "replacement": lambda data: DataLoader(data, 5, sampler=loading.RandomSampler(data, replacement=True)),
    "subset": lambda data: DataLoader(data, 5, sampler=loading.SubsetRandomSampler(range(8))),
    "weighted": lambda data: DataLoader(data, 5, sampler=loading.WeightedRandomSampler([1] * 12, 12)),
    "distributed": lambda data: DataLoader(data, 5, sampler=loading.DistributedSampler(data, 2, 0)),
    "batches": lambda data: DataLoader(data, batch_sampler=loading.BatchSampler(loading.RandomSampler(data), 5, False)),
    "own": lambda data: DataLoader(data, batch_sampler=Rotating()),
    "subclass": lambda data: Doubling(data, 5, shuffle=True),
}


@pytest.mark.parametrize("name", RANDOM)
def test_other_random_loaders_are_refused_where_the_order_matters(name):
    model, batch = problem()
    loader = RANDOM[name](TensorDataset(*batch))
    with pytest.raises(ValueError, match=r"at random.*list\(data\)"):
        funcgrad.per_sample_norms(model, loader)
    assert funcgrad.grad_moments(model, loader).count == len(funcgrad.per_sample_norms(model, list(loader)))


def test_a_fixed_sampler_gives_the_order_and_the_count():
    model, batch = problem()
    many = TensorDataset(*(t[:1].expand(10**7, *t.shape[1:]) for t in batch))
    assert funcgrad.grad_gram(model, DataLoader(many, 2, sampler=range(5), drop_last=True)).shape == (4, 4)
    chosen = [7, 2, 9]
    found = funcgrad.per_sample_norms(model, DataLoader(TensorDataset(*batch), 2, sampler=chosen))
    ref.assert_close(found, funcgrad.per_sample_norms(model, batch)[chosen])


def test_a_stream_that_has_run_dry_is_not_empty_data():
    model, batch = problem()

    class Stream(loading.IterableDataset):
        def __init__(self):
            self.rows = zip(*batch)

        def __iter__(self):
            yield from self.rows

    with pytest.raises(ValueError, match="only once"):
        funcgrad.influence(model, DataLoader(Stream(), 4), batch)
    loader = DataLoader(Stream(), 4)
    assert len(funcgrad.per_sample_norms(model, loader)) == 12
    with pytest.raises(ValueError, match="only once"):
        funcgrad.clipped_grad_sum(model, loader, max_norm=1.0)
