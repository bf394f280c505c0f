"""A matrix between two copies of a diagonal one, as a preconditioned optimiser sees it."""

from collections.abc import Sequence

from torch import Tensor

from funcgrad._linalg.blocks import BlockDiagonal, wide_sum
from funcgrad._linalg.linear_maps import LinearCombination, LinearMap, SpectrumError


def scaled(matrix: LinearCombination, d: Tensor) -> LinearCombination:
    """`diag(d) @ matrix @ diag(d)` for a flat d. A diagonal matrix stays one, and so keeps every closed form."""
    part = Scaled(matrix, d)
    sole = matrix.sole_part()
    if sole is None or set(sole[1].forms() or ()) != {"diagonal"} or (entries := part.diagonal()) is None:
        return LinearCombination.of(part)
    return LinearCombination.of(
        BlockDiagonal.of_diagonals("scaled diagonal", matrix.space, matrix.space.split(entries))
    )


class Scaled(LinearMap):
    def __init__(self, matrix: LinearCombination, d: Tensor) -> None:
        self.matrix = matrix
        self.d = d
        self.space = matrix.space
        self.ranks = matrix.ranks
        self.precision = matrix.precision

    def __repr__(self) -> str:
        return f"diag(d) ({self.matrix}) diag(d)"

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        factors = [own.to(out.device) for own, out in zip(self.space.split(self.d), outs)]
        self.matrix.write(outs, [stack.to(own) * own for stack, own in zip(stacks, factors)])
        for out, own in zip(outs, factors):
            out.mul_(own * scale)

    def diagonal(self) -> Tensor | None:
        entries = self.matrix.diagonal()
        return None if entries is None else entries.mul_(self.d).mul_(self.d)

    def trace(self) -> float | None:
        entries = self.diagonal()
        return None if entries is None else float(wide_sum(entries))

    def power(self, exponent: float, scale: float, shifts: Sequence[float]) -> LinearCombination | None:
        if exponent != -1 or any(shifts):
            return None
        self.require_nonzero()
        inverse = self.matrix.scaled(scale).power(-1)
        return None if inverse is None else LinearCombination.of(Scaled(inverse, self.d.reciprocal()))

    def logdet(self, scale: float, shifts: Sequence[float]) -> float | None:
        if any(shifts):
            return None
        self.require_nonzero()
        value = self.matrix.scaled(scale).logdet()
        return None if value is None else value + 2 * float(wide_sum(self.d.abs().log()))

    def require_nonzero(self) -> None:
        if not self.space.holds_everywhere(self.d.reciprocal().isfinite()):
            raise SpectrumError("The operator was scaled by a d with a zero, so it is singular. Use op.damped(amount).")

    def require_fixed(self) -> None:
        self.matrix.require_fixed()
