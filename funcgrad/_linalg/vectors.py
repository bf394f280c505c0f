"""The solvers' arithmetic. Their vectors are the rows of a tensor `(k, n)`, in float32 or better.

Inner products and norms stay on the device, in its widest dtype, so that asking for one does not wait. Small dense
problems are solved on the host in float64.

For a sharded model, a rank holds only its own columns of the rows. Inside `on_shards`, the reductions over columns in
this file cover those of all ranks, so that the solvers need not know.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from funcgrad._linalg.space import Space
from funcgrad._runtime import tuning
from funcgrad._runtime.devices import widest_float
from funcgrad._runtime.sharded_vectors import ShardedSpace

_sharded: ContextVar[ShardedSpace | None] = ContextVar("sharded", default=None)


@contextmanager
def on_shards(space: Space) -> Iterator[None]:
    before = _sharded.set(space.sharded)
    try:
        yield
    finally:
        _sharded.reset(before)


def _over_shards(own: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    """All ranks reduce the same numbers in the same order, so that all go on to take the same steps."""
    sharded = _sharded.get()
    return own if sharded is None else reduce(sharded.ranks.stacked(own), dim=0)


def total(entries: Tensor) -> Tensor:
    return _over_shards(entries.sum(), torch.sum)


def column_slices(rows: Tensor) -> Iterator[slice]:
    """Slices of the columns that stay in cache, and that are short enough to be added up in float32."""
    step = tuning.SOLVER_COLUMNS.on(rows.device)
    return (slice(start, start + step) for start in range(0, max(1, rows.shape[1]), step))


def inner(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`"""
    partial = torch.stack([b[:, span] @ a[:, span].T for span in column_slices(a)])
    return _over_shards(partial.sum(0, dtype=widest_float(a.device)), torch.sum).T


def dots(a: Tensor, b: Tensor) -> Tensor:
    """`(k,)`: each row of `a` with the same row of `b`."""
    partial = torch.stack([(a[:, span] * b[:, span]).sum(1) for span in column_slices(a)])
    return _over_shards(partial.sum(0, dtype=widest_float(a.device)), torch.sum)


def max_abs(rows: Tensor) -> Tensor:
    """`(k, 1)`: each row's largest magnitude, or one for a row of zeros."""
    rows = rows if rows.shape[1] else rows.new_zeros(len(rows), 1)
    largest = _over_shards(torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)), torch.amax)
    return largest.masked_fill_(largest == 0, 1)


def norms(rows: Tensor) -> Tensor:
    """`(k,)`. No square underflows or overflows: they are taken in a wider dtype, or else of scaled rows."""
    wide = widest_float(rows.device)
    if wide != rows.dtype:
        partial = [torch.linalg.vector_norm(rows[:, span], dim=1, dtype=wide) for span in column_slices(rows)]
        return _over_shards(torch.linalg.vector_norm(torch.stack(partial), dim=0), torch.linalg.vector_norm)
    peak = max_abs(rows)
    partial = [torch.linalg.vector_norm(rows[:, span] / peak, dim=1) for span in column_slices(rows)]
    return _over_shards(torch.linalg.vector_norm(torch.stack(partial), dim=0), torch.linalg.vector_norm) * peak[:, 0]


def on_host(values: Tensor) -> Tensor:
    """In float64. It waits for the device."""
    return values.cpu().double()


def as_like(values: Tensor, like: Tensor) -> Tensor:
    """Cast before the move, since the device may have no float64."""
    return values.to(like.dtype).to(like.device)


def column(values: Tensor, like: Tensor) -> Tensor:
    """One number for each row, ready to multiply the rows."""
    return as_like(values, like)[:, None]


def ratio(top: Tensor | float, bottom: Tensor) -> Tensor:
    """Zero where the divisor is."""
    return (top / bottom).masked_fill_(bottom == 0, 0)


def project_out(basis: Tensor, rows: Tensor) -> Tensor:
    """Subtract from the rows their parts along an orthonormal basis, in one pass each way. Returns `basis @ rows.T`."""
    overlap = inner(basis, rows)
    weights = overlap.T.to(rows)
    for span in column_slices(rows):
        rows[:, span].addmm_(weights, basis[:, span], alpha=-1)
    return overlap
