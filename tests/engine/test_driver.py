"""Whatever goes wrong in an attempt, each sample, batch and vector counts exactly once."""

import functools
import itertools
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import funcgrad
from funcgrad._engine import driver
from funcgrad._factors import sites
from tests import references as ref


def ones(f, count):
    return torch.arange(count * len(funcgrad.ravel(f.params))).view(-1, count).cos().double()


def of_objective(call):
    def run(model, data, chunk_size):
        return call(funcgrad.objective(model, data, verify=False), chunk_size)

    return run


def of_samples(function, pick=lambda result: result, **options):
    return lambda model, data, chunk_size: pick(function(model, data, chunk_size=chunk_size, verify=False, **options))


def operator_product(make, **options):
    return of_objective(lambda f, chunk_size: make(f, chunk_size=chunk_size, **options) @ ones(f, 3))


def joined(data):
    return tuple(map(torch.cat, zip(*data)))


CALLS = {
    "rows": lambda model, data, size: funcgrad.per_sample_grads(model, joined(data), chunk_size=size, verify=False),
    "norms": of_samples(funcgrad.per_sample_norms),
    "clipped": of_samples(funcgrad.clipped_grad_sum, lambda r: (r.grads, r.norms, r.losses), max_norm=0.5),
    "moments": of_samples(funcgrad.grad_moments, lambda r: (r.mean, r.variance, torch.tensor(r.count))),
    "dots": of_samples(funcgrad.grad_dots, direction=torch.arange(26.0).double().sin()),
    "gram": of_samples(funcgrad.grad_gram, max_memory=2000),
    "sketch": of_samples(funcgrad.projected_grads, dim=5),
    "jacobians": lambda model, data, size: funcgrad.per_sample_jacobians(
        model, joined(data), chunk_size=size, verify=False
    ),
    "ntk": of_samples(funcgrad.ntk),
    "ekfac": operator_product(funcgrad.kfac_operator, fisher="exact"),
    "hvp": of_objective(lambda f, chunk_size: funcgrad.hvp(f, f.params, ones(f, 5), chunk_size=chunk_size)),
    "hessian": operator_product(funcgrad.hessian_operator, max_memory=0),
    "linearised": operator_product(funcgrad.hessian_operator),
    "ggn": operator_product(funcgrad.ggn_operator, max_memory=0),
    "fisher": operator_product(funcgrad.empirical_fisher_operator, max_memory=0),
}


def around_each_attempt(step):
    """Makes the driver call `step(route, attempt, items)` in place of each route."""
    chunks = driver.Driver.chunks

    def wrapped(self, count, routes, *args, **kwargs):
        return chunks(self, count, [own._replace(run=functools.partial(step, own)) for own in routes], *args, **kwargs)

    return mock.patch.object(driver.Driver, "chunks", wrapped)


def disturbing(faults):
    """A step that makes some attempts fail after they have done all their work."""
    numbers, failed = itertools.count(), [False]

    def disturbed(route, attempt, items):
        result, fault = route.run(attempt, items), faults.get(next(numbers))
        # Memory that runs out twice in a row for one item is an error.
        if fault == "memory" and (len(items) > 1 or not failed[0]):
            failed[0] = True
            raise torch.OutOfMemoryError
        if fault == "restart":
            attempt.abandon(chunk_size=max(1, len(items) // 2))
        if fault == "fallback" and route.name in ("vmap", "forward mode", "forward-over-reverse"):
            raise RuntimeError("no batching rule")
        failed[0] = False
        return result

    return disturbed


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=20)
@given(
    faults=st.dictionaries(st.integers(0, 14), st.sampled_from(["memory", "restart", "fallback"]), max_size=5),
    chunk_size=st.sampled_from([None, 2, 4]),
)
def test_disturbances_change_nothing(name, faults, chunk_size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    data = [(torch.randn(size, 3), torch.randint(2, (size,))) for size in (5, 3)]
    expected = UNDISTURBED.get(name) or UNDISTURBED.setdefault(name, [CALLS[name](model, data, None)])
    with around_each_attempt(disturbing(faults)), warnings.catch_warnings():
        warnings.simplefilter("ignore", funcgrad.FallbackWarning)
        ref.assert_close([CALLS[name](model, data, chunk_size)], expected)


UNDISTURBED = {}


@pytest.mark.parametrize("most_samples", [1, 2, 4])
def test_running_out_of_memory_shrinks_the_chunk_and_keeps_the_route(most_samples):
    model, batch = ref.sandwich(nn.Tanh())
    failures = []

    def short_of_memory(route, attempt, items):
        # Only a batched route fails, so leaving it for the loop would also give the right result, with a warning.
        if route.is_batched and len(items) > most_samples:
            failures.append(len(items))
            raise torch.OutOfMemoryError
        return route.run(attempt, items)

    with around_each_attempt(short_of_memory), warnings.catch_warnings():
        warnings.simplefilter("error", funcgrad.FallbackWarning)
        grads = funcgrad.per_sample_grads(model, batch, forward=ref.bowl, verify=False)
    assert failures
    assert len(set(failures)) == len(failures), "a chunk size that did not fit was tried again"
    ref.assert_close(grads, ref.loop_grads(model, batch))


def test_running_out_of_memory_on_one_sample_raises():
    model, batch = ref.sandwich(nn.Tanh())
    with around_each_attempt(mock.Mock(side_effect=torch.OutOfMemoryError)), pytest.raises(torch.OutOfMemoryError):
        funcgrad.per_sample_grads(model, batch, forward=ref.bowl, verify=False)


def test_a_fault_of_ours_is_not_covered_by_a_fallback(monkeypatch):
    monkeypatch.setattr(sites, "Site", None)
    model, batch = ref.sandwich(nn.Tanh())
    with pytest.raises(TypeError, match="not callable"):
        funcgrad.per_sample_grads(model, batch, forward=ref.bowl)
