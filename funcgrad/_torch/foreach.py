"""In-place operations on a list of tensors, in one kernel launch where torch has `_foreach` functions."""

from collections.abc import Sequence

from torch import Tensor

from funcgrad._torch.probe import optional

_add = optional("torch._foreach_add_")
_copy = optional("torch._foreach_copy_")


def add(totals: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    if _add:
        _add(totals, terms)
        return
    for total, term in zip(totals, terms):
        total.add_(term)


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if _copy:
        _copy(targets, sources)
        return
    for target, source in zip(targets, sources):
        target.copy_(source)
