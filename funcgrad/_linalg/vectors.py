"""What all solvers share. Their vectors are the rows of a tensor `(k, n)`, in float32 or better."""

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from funcgrad._linalg.operator import sum_of
from funcgrad._linalg.parts import Sum
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.memory import allocate, free_bytes
from funcgrad._runtime.progress import progress_bar
from funcgrad._torch import levels

_SPAN = {"cpu": 1 << 14}
_SPAN_ELSEWHERE = 1 << 22


def spans(rows: Tensor) -> Iterator[slice]:
    """Runs of columns that stay in cache, and that are short enough to be added up in float32."""
    step = _SPAN.get(rows.device.type, _SPAN_ELSEWHERE)
    return (slice(start, start + step) for start in range(0, rows.shape[1], step))


def inner(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`, in float64."""
    return torch.stack([b[:, span] @ a[:, span].T for span in spans(a)]).sum(0, dtype=torch.float64).T


def dots(a: Tensor, b: Tensor) -> Tensor:
    """`(k,)`: each row of `a` with the same row of `b`, in float64."""
    return torch.stack([(a[:, span] * b[:, span]).sum(1) for span in spans(a)]).sum(0, dtype=torch.float64)


def norms(rows: Tensor) -> Tensor:
    """`(k,)` in float64, whose range holds the square of any float32."""
    parts = [torch.linalg.vector_norm(rows[:, span], dim=1, dtype=torch.float64) for span in spans(rows)]
    return torch.linalg.vector_norm(torch.stack(parts), dim=0)


def column(values: Tensor, like: Tensor) -> Tensor:
    """One number for each row, ready to multiply the rows."""
    return values.to(like)[:, None]


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Zero where the divisor is."""
    return torch.where(bottom == 0, 0, top / bottom)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} is {value!r}. Pass an int of {least} or more.")


def check_tolerance(tol: Any) -> None:
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 < float(tol) < math.inf):
        raise ValueError(f"tol is {tol!r}. Pass a positive number, or None.")


class Multiplier:
    """A matrix as one run of a solver sees it. It counts products, and refuses those that are not finite."""

    def __init__(self, matrix: Sum, generator: torch.Generator | None, advance: Callable[[int], Any]) -> None:
        if not (generator is None or isinstance(generator, torch.Generator)):
            raise TypeError(f"generator is {generator!r}. Pass torch.Generator().manual_seed(seed), or None.")
        self.matrix, self.source, self.advance = matrix, generator, advance
        self.size, self.count, self.precision = matrix.space.size, 0, matrix.precision
        widest = matrix.space.widest
        self.like = widest.new_empty((), dtype=torch.promote_types(widest.dtype, torch.float32))
        self.generator: torch.Generator | None = None

    def agreed(self, choose: Callable[[], int]) -> int:
        """The least of the ranks' choices, so that all take the same steps."""
        return min(self.matrix.ranks.gather(choose)) if self.matrix.ranks else choose()

    def room(self, wanted: int) -> int:
        """How many of the wanted vectors fit in half the free memory."""
        each = self.size * self.like.element_size()
        return self.agreed(lambda: int(min(wanted, free_bytes(self.like.device) / 2 / max(each, 1))))

    def empty(self, count: int) -> Tensor:
        return allocate((count, self.size), self.like)

    def seeded(self) -> torch.Generator:
        if self.generator is None:
            device = "cpu" if self.source is None else self.source.device
            seed = self.agreed(lambda: int(torch.randint(2**62, (), generator=self.source, device=device)))
            self.generator = torch.Generator(self.like.device).manual_seed(seed)
        return self.generator

    def normal(self, out: Tensor) -> Tensor:
        return out.normal_(generator=self.seeded())

    def signs(self, count: int) -> Tensor:
        return self.empty(count).bernoulli_(generator=self.seeded()).mul_(2).sub_(1)

    def __call__(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        out, space = self.empty(len(rows)) if out is None else out, self.matrix.space
        self.matrix.write(space.split(out), space.split(rows))
        if not out.sum().isfinite() and not out.isfinite().all():
            name = next(name for name, block in space.blocks().items() if not out[:, block].isfinite().all())
            raise FloatingPointError(
                f"A product with the operator is NaN or infinite{f' in {name!r}' if name else ''}. Check that the loss "
                f"and its gradient are finite; funcgrad.check finds where a NaN arises."
            )
        self.count += len(rows)
        self.advance(len(rows))
        return out

    def require_symmetric(self, projected: Tensor, scale: Any) -> None:
        """`projected` is `U A U'` for some rows U, and `scale` is the size that its entries could have."""
        if (projected - projected.T).abs().max() > 3 * math.sqrt(self.precision) * scale:
            raise ValueError(
                "The operator is not one symmetric matrix: u'Av differs from v'Au. A product function must be linear "
                "and draw no random numbers, and a model's custom backward must be the gradient of something."
            )


@contextmanager
def multiplier(op: Any, generator: Any, progress: bool, total: int | None = None) -> Iterator[Multiplier]:
    matrix = sum_of(op)
    if levels.depth():
        raise ValueError("A solver cannot run inside a torch.func transform. Call it outside, and pass its result in.")
    with (
        levels.outside_inference_mode(),
        torch.no_grad(),
        without_autocast(op.device),
        progress_bar(progress, total, "product") as advance,
    ):
        yield Multiplier(matrix, generator, advance)


def dense(A: Multiplier) -> Tensor:
    """The whole of a small matrix, in float64."""
    matrix = A(torch.eye(A.size, dtype=A.like.dtype, device=A.like.device)).double().T
    A.require_symmetric(matrix, matrix.abs().max())
    return matrix


def take_out(basis: Tensor, rows: Tensor) -> Tensor:
    """Subtract from the rows their parts along an orthonormal basis, in one pass each way. Returns `basis @ rows.T`."""
    overlap = inner(basis, rows)
    weights = overlap.T.to(rows)
    for span in spans(rows):
        rows[:, span].addmm_(weights, basis[:, span], alpha=-1)
    return overlap


def orthonormalise(A: Multiplier, basis: Tensor, start: int, stop: int, recent: int = 0) -> Tensor:
    """Make rows `start:stop` of the basis orthonormal, and orthogonal to the earlier ones, in place.

    Returns C `(stop, stop - start)` in float64, with `old rows = C' basis[:stop]`. A row that has nothing new is
    replaced by a random one. The new rows lie mostly along those from `recent` on, which are taken out first.
    """
    block, eps = basis[start:stop], torch.finfo(basis.dtype).eps
    found, original = basis.new_zeros((stop, len(block)), dtype=torch.float64), norms(block)

    def project(rows: Tensor, first: int, last: int) -> Tensor:
        return take_out(basis[first:last], rows)

    if 0 < recent < start:
        found[recent:start] = project(block, recent, start)
    before = norms(block) if 0 < recent < start else original
    if start:
        found[:start] += project(block, 0, start)
    for i, at in enumerate(range(start, stop)):
        row, earlier = basis[at : at + 1], before[i]
        if i:
            found[start:at, i] = project(row, start, at)[:, 0]
        # A pass that removes most of a row leaves its own rounding behind, so it is repeated.
        while 10 * eps * original[i] < (size := norms(row)[0]) < 0.5 * earlier:
            found[:at, i] += project(row, 0, at)[:, 0]
            earlier = size
        if size > 10 * eps * original[i]:
            found[at, i] = size
        else:
            A.normal(row)
            for _ in range(2 if at else 0):
                project(row, 0, at)
            size = norms(row)[0]
        row.div_(size.to(row))
    return found
