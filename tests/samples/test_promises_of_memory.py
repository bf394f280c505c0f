"""What cannot fit is refused, chunks count what rules make, and tiny batches cost little."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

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
        rows = funcgrad.per_sample_grads(model, x, verify=False)
    assert peak.size <= 8 << 20
    ref.assert_close(rows, ref.loop_rows(model, x, lambda m, x: m(x)))


@pytest.mark.parametrize("lengths", [[3], [1, 2, 5]])
def test_gram_of_tiny_batches(lengths, monkeypatch):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    data = [(torch.randn(1, n, 3), torch.randint(2, (1, n))) for n in lengths * (30 // len(lengths))]
    forward = lambda m, b: F.cross_entropy(m(b[0]).mT, b[1])
    flat = torch.stack([funcgrad.ravel(ref.gradient(model, batch, forward)) for batch in data])
    passes, sides = counting(model), []
    add = funcgrad._samples.gram._add_products
    monkeypatch.setattr("funcgrad._samples.gram._add_products", lambda *args: sides.append(len(args[1])) or add(*args))
    ref.assert_close(funcgrad.grad_gram(model, data, forward=forward, verify=False), flat @ flat.T)
    assert len(passes) == (1 if len(lengths) == 1 else 30) and set(sides) == {1}
