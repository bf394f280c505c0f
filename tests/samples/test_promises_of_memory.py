"""What cannot fit is refused, chunks count what rules make, and tiny batches cost little."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import funcgrad
from funcgrad._engine import budget
from funcgrad._runtime import host
from tests import references as ref


def counting(model):
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    return passes


@pytest.mark.parametrize("form", ["batch", "list", "loader", "iterator"])
@pytest.mark.parametrize("name", ["projected_grads", "grad_gram"])
def test_a_result_that_cannot_fit(name, form, monkeypatch):
    monkeypatch.setattr(host, "free_bytes", lambda: 100 << 20)
    model, whole = nn.Linear(2, 2), (torch.randn(8000, 2), torch.randint(2, (8000,)))
    batches, passes = list(zip(*(t.split(2000) for t in whole))), counting(model)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*whole), 2000)
    data = {"batch": whole, "list": batches, "loader": loader, "iterator": itertools.cycle(batches)}[form]
    options = {"dim": 2000} if name == "projected_grads" else {}
    with pytest.raises(MemoryError, match="GiB free"):
        getattr(funcgrad, name)(model, data, verify=False, **options)
    assert len(passes) <= (3 if form == "iterator" else 0)


REDUCTIONS = {
    "per_sample_norms": {},
    "clipped_grad_sum": {"max_norm": 1},
    "grad_moments": {},
    "grad_dots": {"direction": torch.ones(300 * 301 + 1200, 2, dtype=torch.float64)},
    "projected_grads": {"dim": 4},
    "self_influence": {"curvature": funcgrad.Operator(lambda v: v, 300 * 301 + 1200), "damping": 0},
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_chunks_factors_are_freed_before_the_next_runs(name):
    inputs, alive = [], []

    def forward(m, x):
        alive.append(sum(not storage.expired() for storage in inputs))
        h = m.first(x).tanh()
        inputs.append(StorageWeakRef(torch.func.debug_unwrap(h).untyped_storage()))
        return m.last(h).square().sum()

    model = ref.Lambda(forward, first=nn.Linear(3, 300), last=nn.Linear(300, 300))
    getattr(funcgrad, name)(model, torch.randn(6, 2, 3), lambda y: y, chunk_size=2, verify=False, **REDUCTIONS[name])
    assert alive[1:3] == [0, 0]


class Peak(torch.utils._python_dispatch.TorchDispatchMode):
    """The largest tensor that any operation makes."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in torch.utils._pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor._is_zerotensor():
                self.size = max(self.size, tensor.untyped_storage().nbytes())
        return result


def test_chunks_count_the_temporaries_of_a_rule(monkeypatch):
    """The distances take 8 kB for each sample, and their differences 512 kB."""
    monkeypatch.setattr(budget, "ALWAYS_FITS", 0)
    monkeypatch.setattr(budget, "free_bytes", lambda device: 24 << 20)
    model = ref.Lambda(lambda m, x: torch.cdist(x, m.centres, p=3).mean(), centres=nn.Parameter(torch.randn(32, 64)))
    x = torch.randn(64, 32, 64)
    with Peak() as peak:
        grads = funcgrad.per_sample_grads(model, x, verify=False)
    assert peak.size <= 8 << 20
    ref.assert_close(grads, ref.loop_grads(model, x, lambda m, x: m(x)))


@pytest.mark.parametrize("lengths", [[3], [1, 2, 5]])
def test_gram_of_tiny_batches(lengths, monkeypatch):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    data = [(torch.randn(1, n, 3), torch.randint(2, (1, n))) for n in lengths * (30 // len(lengths))]
    forward = lambda m, b: F.cross_entropy(m(b[0]).mT, b[1])
    flat = torch.stack([funcgrad.ravel(ref.gradient(model, batch, forward)) for batch in data])
    funcgrad.per_sample_norms(model, data, forward=forward, verify=False)  # The first call examines the loss.
    passes, sides = counting(model), []
    add = funcgrad._samples.gram._add_products
    monkeypatch.setattr("funcgrad._samples.gram._add_products", lambda *args: sides.append(len(args[1])) or add(*args))
    ref.assert_close(funcgrad.grad_gram(model, data, forward=forward, verify=False), flat @ flat.T)
    assert len(passes) == (1 if len(lengths) == 1 else 30) and set(sides) == {1}
