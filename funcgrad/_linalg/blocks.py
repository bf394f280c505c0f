"""Block-diagonal matrices whose eigenvalues are known, so that their powers and determinants are too."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad._linalg.files import Json, Writer, write_space
from funcgrad._linalg.parts import LinearMap, SpectrumError, Sum
from funcgrad._linalg.space import Space
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.devices import widest_float
from funcgrad._runtime.memory import allocate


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

    def shifted(self, scale: float, shifts: Sequence[float]) -> "Block | None":
        """`scale` times this block, plus the shifts. None if that has no closed forms."""
        raise NotImplementedError

    def power(self, exponent: float) -> "Block":
        raise NotImplementedError

    def trace(self) -> Tensor:
        return wide_sum(self.eigenvalues)

    def logdet(self) -> Tensor:
        """Not finite unless the block is positive definite."""
        return wide_sum(self.eigenvalues.log())

    def state(self, writer: Writer) -> Json:
        raise NotImplementedError


def wide_sum(values: Tensor) -> Tensor:
    """Rows are added up in their own dtype, since a sum in a wider one would first copy them."""
    return values.sum(-1).sum(dtype=widest_float(values.device))


def scaled_and_shifted(values: Tensor, scale: float, shift: float) -> Tensor:
    if scale == 1 and shift == 0:
        return values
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

    def shifted(self, scale: float, shifts: Sequence[float]) -> Block:
        return replace(self, eigenvalues=scaled_and_shifted(self.eigenvalues, scale, shifts[self.parameter]))

    def power(self, exponent: float) -> Block:
        return replace(self, eigenvalues=self.eigenvalues.pow(exponent))

    def state(self, writer: Writer) -> Json:
        return {"kind": "diagonal", "parameter": self.parameter, "eigenvalues": writer.constant(self.eigenvalues)}


class BlockDiagonal(LinearMap):
    """Blocks that cover each parameter once. Powers share their bases, so each costs one number for each row."""

    def __init__(self, name: str, space: Space, blocks: Sequence[Block]) -> None:
        covered = sorted(index for block in blocks for index in block.parameters())
        if covered != list(range(len(space.likes))):
            raise ValueError("the blocks do not cover each parameter once")
        for block in blocks:
            if block.eigenvalues.dtype not in (torch.float32, torch.float64) or not block.fits(space.likes):
                raise ValueError(f"the block of {space.names()[block.parameters()[0]]!r} has a wrong shape or dtype")
        self.name = name
        self.space = space
        self.blocks = tuple(blocks)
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
        for block in self._shifted(scale, shifts):
            if block is None:
                return None
            terms.append(block.logdet())
        values = _on_host(terms)
        for block, value in zip(self.blocks, values):
            if not math.isfinite(value):
                raise SpectrumError(
                    f"The operator is not positive definite{self._where(block)}, so it has no log determinant. "
                    f"Use op.damped(amount)."
                )
        return math.fsum(values)

    def power(self, exponent: float, scale: float, shifts: Sequence[float]) -> Sum | None:
        powers = []
        for block in self._shifted(scale, shifts):
            if block is None:
                return None
            powers.append(block.power(exponent))
        # The power of a negative number is NaN, and that of zero is infinite.
        for block, largest in zip(powers, _on_host([_largest(block.eigenvalues) for block in powers])):
            if not math.isfinite(largest):
                fault = "that is negative" if math.isnan(largest) else "that is zero, or whose power overflows"
                raise SpectrumError(
                    f"The operator has an eigenvalue{self._where(block)} {fault}, so it has no power {exponent:g}. "
                    f"Use op.damped(amount)."
                )
        return Sum.of(BlockDiagonal(f"{self.name} to the power {exponent:g}", self.space, powers))

    def state(self, writer: Writer, scale: float) -> Json:
        writer.needs_version(2)
        return {
            "kind": "blocks",
            "name": self.name,
            "scale": scale,
            "space": write_space(self.space),
            "blocks": [block.state(writer) for block in self.blocks],
        }

    def _shifted(self, scale: float, shifts: Sequence[float]) -> Iterator[Block | None]:
        """One at a time, so that only one block's temporaries are alive."""
        return (block.shifted(scale, shifts) for block in self.blocks)

    def _where(self, block: Block) -> str:
        name = self.space.names()[block.parameters()[0]]
        return f" in the block of {name!r}" if name else ""


def _largest(values: Tensor) -> Tensor:
    """The largest magnitude, or NaN if there is one."""
    if not values.numel():
        return values.new_zeros(())
    return torch.linalg.vector_norm(values, math.inf)


def _on_host(scalars: Sequence[Tensor]) -> list[float]:
    """With one wait for the device."""
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()
