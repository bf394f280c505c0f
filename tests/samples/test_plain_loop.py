"""The loop runs small samples without the rules, and goes back to them for anything out of the ordinary."""

import copy

import pytest
import torch
from torch import nn

import funcgrad
from funcgrad._rules.mode import has_rule_mode
from tests import references as ref


def rows_and_modes(middle, lengths=(1, 2, 3, 4, 5)):
    """Whether each sample of a later call ran under the rules. Its rows are held against plain autograd."""
    seen = []

    def forward(model, item):
        seen.append(has_rule_mode())
        return ref.bowl(model, item)

    model, _ = ref.sandwich(middle)
    items = [(torch.randn(1, length, 3),) for length in lengths]
    before = ref.fingerprint(model)
    funcgrad.per_sample_grads(model, funcgrad.Samples(items), forward=forward)
    seen.clear()
    rows = funcgrad.per_sample_grads(model, funcgrad.Samples(items), forward=forward)
    assert ref.fingerprint(model) == before
    for i, item in enumerate(items):
        own = copy.deepcopy(model)
        ref.assert_close({name: t[i] for name, t in rows.items()}, ref.gradient(own, item, ref.bowl))
    return seen


def test_small_samples_need_no_rules():
    assert rows_and_modes(torch.tanh) == [False] * 5


def test_large_samples_keep_their_factors():
    assert rows_and_modes(torch.tanh, range(30_000, 30_004)) == [True] * 4


class Remembers(nn.Module):
    def forward(self, h):
        self.calls = getattr(self, "calls", 0) + 1
        return h * self.calls


def test_each_sample_meets_the_model_as_it_was():
    assert rows_and_modes(Remembers()) == [False] * 5


class Scales(nn.Module):
    """Only the sample of length 3 does what `odd` does."""

    def __init__(self, odd):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(4))
        self.hidden = (self.scale,)
        self.odd = odd

    def forward(self, h):
        return (self.odd(self, h) if h.shape[1] == 3 else h) * self.scale


ODD = {
    "writes": lambda module, h: h + module.scale.data.mul_(2),
    "reaches_the_real_parameter": lambda module, h: h * module.hidden[0],
}


@pytest.mark.parametrize("name", ODD)
def test_one_odd_sample_sends_the_chunk_back(name):
    assert rows_and_modes(Scales(ODD[name]))[-5:] == [True] * 5


def test_a_rule_that_mends_stock_torch_is_kept():
    def overwrites(h):
        h = h.tanh()
        return h.mul_(2) if h.shape[1] == 3 else 2 * h

    model, _ = ref.sandwich(overwrites)
    items = [(torch.randn(1, length, 3),) for length in range(1, 6)]
    rows = funcgrad.per_sample_grads(model, funcgrad.Samples(items), forward=ref.bowl)
    plain, _ = ref.sandwich(lambda h: 2 * h.tanh())
    plain.load_state_dict(model.state_dict())
    ref.assert_close({name: t[2] for name, t in rows.items()}, ref.gradient(plain, items[2], ref.bowl))


def test_a_later_sample_at_a_singular_matrix_gets_the_true_gradient_of_det():
    model = ref.Lambda(
        lambda m, a: (a[0] + m.shift).det() * (1 + 0 * a.sum().item()), shift=nn.Parameter(torch.zeros(2, 2))
    )
    matrices = torch.randn(6, 2, 2)
    matrices[3] = torch.tensor([[1.0, 2.0], [2.0, 4.0]])
    with pytest.warns(funcgrad.FallbackWarning, match="a loop over the samples"):
        grads = funcgrad.per_sample_grads(model, matrices)
    ref.assert_close(grads["shift"][3], torch.tensor([[4.0, -2.0], [-2.0, 1.0]]))
