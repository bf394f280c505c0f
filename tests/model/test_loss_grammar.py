"""Losses from a small grammar, on data that is cut at random: the whole batch's dense matrices, or a refusal."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import funcgrad
from tests import references as ref

SAMPLES = 9

# From an output and a target (samples, 3) to a loss for each entry.
ENTRIES = {
    "square": lambda z, y: (z - y).square(),
    "used twice": lambda z, y: z * z,
    "stock": lambda z, y: F.binary_cross_entropy_with_logits(z, y.sigmoid(), reduction="none"),
    "softmax": lambda z, y: -z.log_softmax(1) * y.softmax(1),
    "linear": lambda z, y: z * y,
    "centred": lambda z, y: (z - z.mean(0)).square(),
}
# From those and a mask to a scalar, with what that averages over.
REDUCTIONS = {
    "sum": (lambda e, mask: e.sum(), "nothing"),
    "masked sum": (lambda e, mask: e[mask].sum(), "nothing"),
    "sum of means": (lambda e, mask: e.mean(1).sum() / 7, "nothing"),
    "mean": (lambda e, mask: e.mean(), "samples"),
    "sum over len": (lambda e, mask: (e * mask).sum() / len(e), "samples"),
    "loop": (lambda e, mask: sum(row.mean() / len(e) for row in e), "samples"),
    "count": (lambda e, mask: e.where(mask, 0).sum() / mask.sum().clamp(min=1), "mask"),
    "count as a number": (lambda e, mask: e[mask].sum() * (1 / max(1, int(mask.sum()))), "mask"),
    "shares": (lambda e, mask: (e * (mask / mask.sum().clamp(min=1))).sum(), "mask"),
    "columns": (lambda e, mask: ((e * mask).sum(0) / mask.sum(0).clamp(min=1)).sum(), None),
    "hardest": (lambda e, mask: e.sum(1).topk((len(e) + 1) // 2).values.mean(), None),
    "above the mean": (lambda e, mask: e[e >= e.mean()].mean(), None),
    "logsumexp": (lambda e, mask: e.logsumexp((0, 1)), None),
}
STEPS = {
    "nothing": lambda loss: loss,
    "half": lambda loss: loss / 2,
    "tiny": lambda loss: 1e-7 * loss,
    "offset": lambda loss: 3 - loss,
    "twice": lambda loss: loss + loss,
    "cast": lambda loss: loss.to(torch.float64, copy=True),
    "stacked": lambda loss: torch.stack([loss, 2 * loss]).mean(),
    "square": lambda loss: loss * loss,
    "softplus": F.softplus,
}


class Term(NamedTuple):
    entries: str
    reduction: str
    step: str

    def __call__(self, z, y):
        return STEPS[self.step](REDUCTIONS[self.reduction][0](ENTRIES[self.entries](z, y), y > 0))

    @property
    def averages_over(self):
        is_linear = self.entries != "centred" and self.step not in ("square", "softplus")
        return REDUCTIONS[self.reduction][1] if is_linear else None


TERMS = st.builds(Term, *(st.sampled_from(list(table)) for table in (ENTRIES, REDUCTIONS, STEPS)))


def dense_matrices(x, y, flat, loss):
    """The Hessian and the Gauss-Newton matrix of `tanh(x W')`."""
    predict = lambda flat: (x @ flat.view(3, 2).T).tanh()
    J = torch.autograd.functional.jacobian(predict, flat).view(-1, 6)
    H = torch.autograd.functional.hessian(lambda z: loss(z, y), predict(flat)).view(len(J), len(J))
    return torch.autograd.functional.hessian(lambda flat: loss(predict(flat), y), flat), J.T @ H @ J


@settings(max_examples=60, phases=[Phase.generate])
@given(
    terms=st.lists(TERMS, min_size=1, max_size=2),
    points=st.lists(st.integers(1, SAMPLES - 1), min_size=1, max_size=3, unique=True).map(sorted),
    seed=st.integers(0, 1000),
)
def test_the_whole_batchs_matrices_or_a_refusal(terms, points, seed):
    torch.manual_seed(seed)
    model, x, y = (
        nn.Sequential(nn.Linear(2, 3, bias=False), nn.Tanh()),
        torch.randn(SAMPLES, 2),
        torch.randn(SAMPLES, 3),
    )
    loss = lambda z, y: sum(term(z, y) for term in terms)
    f = funcgrad.objective(model, list(zip(x.tensor_split(points), y.tensor_split(points))), loss, verify=False)
    kinds = {term.averages_over for term in terms}
    try:
        found = funcgrad.hvp(f, f.params, torch.eye(6)), funcgrad.ggn_operator(f).to_dense()
    except ValueError as error:
        assert "weight=" in str(error) and (len(kinds) > 1 or None in kinds)
        return
    for ours, expected in zip(found, dense_matrices(x, y, model[0].weight.detach().flatten(), loss)):
        assert (ours - expected).norm() <= 1e-9 * expected.norm() + 1e-20
    ref.assert_close(f(f.params), loss(model(x), y).detach(), 1e-9)
