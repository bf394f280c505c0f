"""Block-diagonal matrices whose eigenvalues are known, so that their powers and determinants are too."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad._linalg.coefficients import Coefficients, Scalar, is_same
from funcgrad._linalg.linear_maps import LinearCombination, LinearMap, SpectrumError
from funcgrad._linalg.space import Space
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.devices import widest_float
from funcgrad._runtime.memory import allocate

# In units of the dtype's epsilon: how far rounding moves an eigenvalue, as a share of the largest.
_ROUNDING = 8


class Block:
    """The rows and columns of one or two parameters. Lists of tensors have an entry for each of the space's."""

    eigenvalues: Tensor
    """In float32 or better. The block computes in their dtype, and on their device."""

    def parameters(self) -> tuple[int, ...]:
        """Their places in the space."""
        raise NotImplementedError

    def form(self) -> str:
        raise NotImplementedError

    def fits(self, likes: Sequence[Tensor]) -> bool:
        """Whether its tensors agree with each other and with the parameters."""
        raise NotImplementedError

    def write(self, outs: Sequence[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        raise NotImplementedError

    def write_diagonal(self, outs: Sequence[Tensor]) -> None:
        """Each out is a stack of one."""
        raise NotImplementedError

    def shifted(self, scale: Scalar, shifts: Sequence[Scalar]) -> "Block | None":
        """`scale` times this block, plus the shifts. None if that has no closed forms."""
        raise NotImplementedError

    def is_known_not_positive(self, scale: float, shifts: Sequence[float]) -> bool:
        """For shifts that have no closed form: whether they surely leave an eigenvalue that is not positive."""
        return False

    def power(self, exponent: float) -> "Block":
        raise NotImplementedError

    def trace(self) -> Tensor:
        return wide_sum(self.eigenvalues)

    def logdet(self) -> Tensor:
        """Not finite unless the block is positive definite."""
        return wide_sum(self.eigenvalues.log())

    def smallest(self) -> Tensor:
        """The least magnitude of an eigenvalue, within a factor of two."""
        return _norm(self.eigenvalues, -math.inf)

    def is_rotated(self) -> bool:
        """Whether it has a basis, so that each eigenvalue bears the rounding of the largest."""
        return False


def wide_sum(values: Tensor) -> Tensor:
    """Rows are added up in their own dtype, since a sum in a wider one would first copy them."""
    return values.sum(-1).sum(dtype=widest_float(values.device))


def scaled_and_shifted(values: Tensor, scale: Scalar, shift: Scalar) -> Tensor:
    if is_same(scale, 1) and is_same(shift, 0):
        return values
    if isinstance(shift, Tensor):
        return values * scale + shift
    return (values * scale).add_(shift)


@dataclass(frozen=True, eq=False)
class DiagonalBlock(Block):
    parameter: int
    eigenvalues: Tensor
    """The diagonal, in the parameter's shape."""

    def parameters(self) -> tuple[int, ...]:
        return (self.parameter,)

    def form(self) -> str:
        return "diagonal"

    def fits(self, likes: Sequence[Tensor]) -> bool:
        return self.eigenvalues.shape == likes[self.parameter].shape

    def write(self, outs: Sequence[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        out = outs[self.parameter]
        stack = stacks[self.parameter].to(self.eigenvalues)
        if (out.dtype, out.device) == (stack.dtype, stack.device):
            torch.mul(stack, self.eigenvalues, out=out).mul_(scale)
        else:
            out.copy_((stack * self.eigenvalues).mul_(scale))

    def write_diagonal(self, outs: Sequence[Tensor]) -> None:
        outs[self.parameter].copy_(self.eigenvalues)

    def shifted(self, scale: Scalar, shifts: Sequence[Scalar]) -> Block:
        return replace(self, eigenvalues=scaled_and_shifted(self.eigenvalues, scale, shifts[self.parameter]))

    def power(self, exponent: float) -> Block:
        return replace(self, eigenvalues=self.eigenvalues.pow(exponent))


class BlockDiagonal(LinearMap):
    """Blocks that cover each parameter once. Powers share their bases, so each costs one number for each row.

    A power is singular to rounding just if its base is, however its own eigenvalues are spread. It is told so by
    `is_singular`. For any other matrix that is None, and the eigenvalues decide.
    """

    def __init__(self, name: str, space: Space, blocks: Sequence[Block], is_singular: bool | None = None) -> None:
        covered = sorted(index for block in blocks for index in block.parameters())
        if covered != list(range(len(space.likes))):
            raise ValueError("the blocks do not cover each parameter once")
        for block in blocks:
            if block.eigenvalues.dtype not in (torch.float32, torch.float64) or not block.fits(space.likes):
                raise ValueError(f"the block of {space.names()[block.parameters()[0]]!r} has a wrong shape or dtype")
        self.name = name
        self.space = space
        self.blocks = tuple(blocks)
        self.is_singular = is_singular
        self.precision = max(torch.finfo(block.eigenvalues.dtype).eps for block in blocks)

    @classmethod
    def of_diagonals(cls, name: str, space: Space, diagonals: Sequence[Tensor]) -> "BlockDiagonal":
        """A diagonal matrix, from one tensor in the shape of each parameter. They are not copied."""
        return cls(name, space, [DiagonalBlock(index, entries) for index, entries in enumerate(diagonals)])

    def __repr__(self) -> str:
        return f"{self.name} in {len(self.blocks)} blocks"

    def forms(self) -> list[str]:
        forms = {index: block.form() for block in self.blocks for index in block.parameters()}
        return [forms[index] for index in sorted(forms)]

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        with without_autocast(outs[0].device):
            for block in self.blocks:
                block.write(outs, stacks, scale)

    def diagonal(self) -> Tensor:
        rows = allocate((1, self.space.size), self.space.solver_like())
        outs = self.space.split(rows)
        for block in self.blocks:
            block.write_diagonal(outs)
        return rows[0]

    def trace(self) -> float:
        return math.fsum(_on_host([block.trace() for block in self.blocks]))

    def logdet(self, scale: float, shifts: Sequence[float]) -> float | None:
        terms = []
        smallest = []
        for base, block in zip(self.blocks, self._shifted(scale, shifts)):
            if block is None:
                # An estimate could miss the one eigenvalue that is not positive.
                if base.is_known_not_positive(scale, shifts):
                    raise self._not_positive(base)
                return None
            terms.append(block.logdet())
            smallest.append(block.smallest())
        values = _on_host(terms)
        for block, value in zip(self.blocks, values):
            if not math.isfinite(value):
                raise self._not_positive(block)
        if (singular := self._singular_block(_on_host(smallest), scale, shifts)) is not None:
            raise self._singular(singular, "log determinant")
        return math.fsum(values)

    def differentiable_logdet(self, coefficients: Coefficients) -> Tensor | None:
        """In operations that autograd and transforms follow. `logdet` must have accepted the same numbers."""
        terms = []
        for block in self._shifted(*coefficients):
            if block is None:
                return None
            terms.append(block.logdet().to(self.space.widest.device))
        return torch.stack(terms).sum()

    def power(self, exponent: float, scale: float, shifts: Sequence[float]) -> LinearCombination | None:
        powers = []
        smallest = []
        for block in self._shifted(scale, shifts):
            if block is None:
                return None
            smallest.append(block.smallest())
            powers.append(block.power(exponent))
        # The power of a negative number is NaN, and that of zero is infinite.
        for block, largest in zip(powers, _on_host([_norm(block.eigenvalues, math.inf) for block in powers])):
            if not math.isfinite(largest):
                fault = "that is negative" if math.isnan(largest) else "that is zero, or whose power overflows"
                raise SpectrumError(
                    f"The operator has an eigenvalue{self._where(block)} {fault}, so it has no power {exponent:g}. "
                    f"Use op.damped(amount)."
                )
        singular = self._singular_block(_on_host(smallest), scale, shifts)
        if singular is not None and exponent < 0:
            raise self._singular(singular, "inverse" if exponent == -1 else f"power {exponent:g}")
        is_singular = singular is not None and exponent != 0
        return LinearCombination.of(
            BlockDiagonal(f"{self.name} to the power {exponent:g}", self.space, powers, is_singular)
        )

    def _singular_block(self, smallest: Sequence[float], scale: float, shifts: Sequence[float]) -> Block | None:
        """One whose `smallest` eigenvalue, after scaling and shifting, cannot be told from zero.

        An eigendecomposition errs by epsilon times the block's largest eigenvalue. Besides, eigenvalues are squares of
        gradients, and a gradient that should be zero errs by epsilon times the largest of all. An eigenvalue below
        those levels is still accepted if it is the damping, which is exact.
        """
        if self.is_singular is not None and not any(shifts):
            return self.blocks[smallest.index(min(smallest))] if self.is_singular else None
        largest = [abs(scale) * own for own in _on_host([_norm(block.eigenvalues, math.inf) for block in self.blocks])]
        level_of_all = (_ROUNDING * self.precision) ** 2 * max(largest)
        for block, least, most in zip(self.blocks, smallest, largest):
            # Gradients in half precision leave the square of their own epsilon.
            coarsest = max(torch.finfo(self.space.likes[index].dtype).eps for index in block.parameters())
            level = max(_ROUNDING * self.precision, coarsest**2) * most if block.is_rotated() else 0.0
            is_damping = least > 0 and any(least / 4 <= abs(shifts[i]) <= 4 * least for i in block.parameters())
            if least <= max(level, level_of_all) and not is_damping:
                return block
        return None

    def _not_positive(self, block: Block) -> SpectrumError:
        return SpectrumError(
            f"The operator is not positive definite{self._where(block)}, so it has no log determinant. "
            f"Use op.damped(amount)."
        )

    def _singular(self, block: Block, wanted: str) -> SpectrumError:
        return SpectrumError(
            f"The operator is singular to rounding{self._where(block)}: an eigenvalue cannot be told from zero, so it "
            f"has no {wanted}. Use op.damped(amount), with a larger amount if it is damped already."
        )

    def _shifted(self, scale: Scalar, shifts: Sequence[Scalar]) -> Iterator[Block | None]:
        """One at a time, so that only one block's temporaries are alive."""
        return (block.shifted(scale, shifts) for block in self.blocks)

    def _where(self, block: Block) -> str:
        name = self.space.names()[block.parameters()[0]]
        return f" in the block of {name!r}" if name else ""


def _norm(values: Tensor, order: float) -> Tensor:
    """The largest magnitude for an order of infinity, and the least for minus infinity. NaN if there is one."""
    if not values.numel():
        return values.new_full((), 0.0 if order > 0 else math.inf)
    return torch.linalg.vector_norm(values, order)


def _on_host(scalars: Sequence[Tensor]) -> list[float]:
    """With one wait for the device."""
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()
