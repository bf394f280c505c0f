"""An operator as one run of a solver sees it: counted products, random vectors, and memory for both."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from funcgrad._linalg.linear_maps import LinearCombination, plain_arithmetic
from funcgrad._linalg.vectors import norms, on_host, on_shards, project_out, total
from funcgrad._runtime.arguments import check_generator
from funcgrad._runtime.devices import rounding, widest_float
from funcgrad._runtime.memory import allocate, free_bytes
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import fail_together
from funcgrad._torch import levels

# A matrix whose size is within this many powers of two from one is left as it is.
_SAFE_EXPONENT = 16


class Multiplier:
    """Multiplies by a matrix. It counts the products, and refuses those that are not finite.

    Calling it gives products with the matrix over `unit`, a power of two that brings the first of them near the size
    of its vector. So no recurrence leaves the range of float32, however small or large the matrix is.
    """

    def __init__(
        self,
        matrix: LinearCombination,
        generator: torch.Generator | None = None,
        advance: Callable[[int], object] | None = None,
    ) -> None:
        check_generator(generator)
        self.matrix = matrix
        self.space = matrix.space
        self.size = matrix.space.whole.size
        self.like = matrix.space.solver_like()
        self.precision = matrix.precision
        self.worst_precision = max(self.precision, 2 * rounding(self.like.dtype, self.like.device))
        """With TF32, where torch's settings allow it. Whether a product uses it is not known."""
        self.count = 0
        self.unit = 1.0
        self._has_unit = False
        self._advance = advance
        self._seed_source = generator
        self._generator: torch.Generator | None = None

    def agreed(self, choice: int) -> int:
        """The least of the ranks' choices, so that all take the same steps."""
        return min(self.matrix.ranks.gather(choice)) if self.matrix.ranks else choice

    def room(self, wanted: int) -> int:
        """How many of the wanted vectors fit in half the free memory."""
        each = self.space.size * self.like.element_size()
        return self.agreed(int(min(wanted, free_bytes(self.like.device) / 2 / max(each, 1))))

    def empty(self, count: int) -> Tensor:
        return allocate((count, self.space.size), self.like)

    def seeded(self) -> torch.Generator:
        if self._generator is None:
            source = self._seed_source
            device = "cpu" if source is None else source.device
            seed = self.agreed(int(torch.randint(2**62, (), generator=source, device=device)))
            self._generator = torch.Generator(self.like.device).manual_seed(seed)
        return self._generator

    def normal(self, out: Tensor) -> Tensor:
        return self._drawn(out, Tensor.normal_)

    def signs(self, count: int) -> Tensor:
        return self._drawn(self.empty(count), Tensor.bernoulli_).mul_(2).sub_(1)

    def _drawn(self, rows: Tensor, draw: Callable[..., Tensor]) -> Tensor:
        """Each rank draws every parameter's entries and keeps its shard, so the mesh has no part in the result."""
        if self.space.sharded is None:
            return draw(rows, generator=self.seeded())
        for row in rows:
            for sharding, own in zip(self.space.sharded.shardings, self.space.split(row)):
                own.copy_(sharding.own_part(draw(row.new_empty(sharding.shape), generator=self.seeded())))
        return rows

    def units(self, start: int, count: int) -> Tensor:
        """Some rows of the identity."""
        rows = self.like.new_zeros(count, self.size)
        rows.diagonal(start).fill_(1)
        return self.space.own_part(rows)

    def product(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """With the matrix itself. It waits for the device once."""
        space = self.matrix.space
        if out is None:
            out = self.empty(len(rows))
        self.matrix.write(space.split(out), space.split(rows))
        if not total(out).isfinite() and not space.holds_everywhere(out.isfinite()):
            name = next((name for name, block in space.blocks().items() if not out[:, block].isfinite().all()), "")
            raise FloatingPointError(
                f"A product with the operator is NaN or infinite{f' in {name!r}' if name else ''}. Check that the loss "
                f"and its gradient are finite; funcgrad.check finds where a NaN arises."
            )
        self.count += len(rows)
        if self._advance is not None:
            self._advance(len(rows))
        return out

    def __call__(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        out = self.product(rows, out)
        if not self._has_unit:
            self._choose_unit(rows, out)
        return out if self.unit == 1 else out.mul_(1 / self.unit)

    def _choose_unit(self, rows: Tensor, products: Tensor) -> None:
        before, after = torch.stack([norms(rows).max(), norms(products).max()]).tolist()
        # Products that are zero are the same in every unit.
        if before and after:
            self._has_unit = True
            limit = math.frexp(torch.finfo(rows.dtype).max)[1] - 2
            exponent = math.frexp(after)[1] - math.frexp(before)[1]
            if abs(exponent) > _SAFE_EXPONENT:
                self.unit = 2.0 ** max(-limit, min(limit, exponent))

    def require_symmetric(self, projected: Tensor, scale: Tensor | float) -> None:
        """`projected` is `U A U'` for some rows U, and `scale` is the size that its entries could have."""
        if (projected - projected.T).abs().max() > 3 * math.sqrt(self.worst_precision) * scale:
            raise ValueError(
                "The operator is not one symmetric matrix: u'Av differs from v'Au. A product function must be linear "
                "and draw no random numbers, and a model's custom backward must be the gradient of something."
            )


@contextmanager
def solver_run(
    matrix: LinearCombination, generator: torch.Generator | None, progress: bool, expected: int | None = None
) -> Iterator[Multiplier]:
    """The context in which a solver runs: outside the caller's modes, over all shards, and with a progress bar."""
    if levels.depth():
        raise ValueError(
            "Of the solvers only solve runs inside a torch.func transform. Call this one outside, and pass its "
            "result in."
        )
    with (
        fail_together(matrix.ranks),
        plain_arithmetic(matrix.space.widest.device),
        on_shards(matrix.space),
        progress_bar(progress, expected, "product") as advance,
    ):
        yield Multiplier(matrix, generator, advance)


def dense_matrix(A: Multiplier) -> Tensor:
    """The whole of a small matrix, on the host."""
    matrix = on_host(A.space.gathered(A.product(A.units(0, A.size)))).T
    A.require_symmetric(matrix, matrix.abs().max())
    return matrix


def orthonormalise(A: Multiplier, basis: Tensor, start: int, stop: int, recent: int = 0) -> Tensor:
    """Make rows `start:stop` of the basis orthonormal, and orthogonal to the earlier ones, in place.

    Returns C `(stop, stop - start)`, with `old rows = C' basis[:stop]`. A row that has nothing new is replaced by a
    random one. The new rows lie mostly along those from `recent` on, which are taken out first.
    """
    block = basis[start:stop]
    coefficients = basis.new_zeros((stop, len(block)), dtype=widest_float(basis.device))
    lengths = norms(block)
    noise = 10 * torch.finfo(basis.dtype).eps * lengths
    if 0 < recent < start:
        coefficients[recent:start] = project_out(basis[recent:start], block)
        lengths = norms(block)
    if start:
        coefficients[:start] += project_out(basis[:start], block)
    for i, at in enumerate(range(start, stop)):
        row = basis[at : at + 1]
        if i:
            coefficients[start:at, i] = project_out(basis[start:at], row)[:, 0]
        floor, before, length = torch.stack([noise[i], lengths[i], norms(row)[0]]).tolist()
        # A pass that removes most of a row leaves its own rounding behind, so it is repeated.
        while floor < length < 0.5 * before:
            coefficients[:at, i] += project_out(basis[:at], row)[:, 0]
            before = length
            length = float(norms(row))
        if length > floor:
            coefficients[at, i].fill_(length)
        else:
            A.normal(row)
            if at:
                project_out(basis[:at], row)
                project_out(basis[:at], row)
            length = float(norms(row))
        row.div_(length)
    return coefficients
