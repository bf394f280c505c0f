"""A layer's block in a Kronecker-factored eigenbasis (George et al., 2018). KFAC is the case of rank-one eigenvalues.

The weight and the bias are read as one matrix W with a row for each output and a column for each input, the bias
last. With U the outputs' basis, V the inputs' and E the eigenvalues, the block maps W to U (E * (U' W V)) V'.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad._linalg.basis import Basis
from funcgrad._linalg.blocks import Block, scaled_and_shifted, wide_sum
from funcgrad._linalg.coefficients import Scalar, is_same
from funcgrad._linalg.rank_one import RankOneUpdates
from funcgrad._runtime.devices import widest_float
from funcgrad._runtime.memory import ALWAYS_FITS


@dataclass(frozen=True, eq=False)
class KroneckerBlock(Block):
    """For m outputs and n inputs, the weight is `weight.reshape(m, n)`, or if `transposed` `weight.reshape(n, m).T`."""

    weight: int
    bias: int | None
    """A parameter of m entries."""
    outputs: Basis
    inputs: Basis
    """Of size n + 1 if there is a bias."""
    eigenvalues: Tensor
    """`(m, n)`, or `(m, n + 1)` with a bias."""
    transposed: bool = False

    def parameters(self) -> tuple[int, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def form(self) -> str:
        sides = {"outputs": self.outputs.form(), "inputs": self.inputs.form()}
        notes = [f"{form} {side}" for side, form in sides.items() if form != "dense"]
        return ", ".join(["kronecker", *notes])

    def is_rotated(self) -> bool:
        return bool(self.outputs.blocks or self.inputs.blocks)

    def fits(self, likes: Sequence[Tensor]) -> bool:
        if self.eigenvalues.ndim != 2:
            return False
        rows, columns = self.eigenvalues.shape
        return (
            self.outputs.fits(rows, self.eigenvalues)
            and self.inputs.fits(columns, self.eigenvalues)
            and likes[self.weight].numel() == rows * self.input_count()
            and (self.bias is None or likes[self.bias].numel() == rows)
        )

    def input_count(self) -> int:
        return self.eigenvalues.shape[1] - (self.bias is not None)

    def weight_matrices(self, stack: Tensor) -> Tensor:
        """A stack of weights as `(k, m, n)`. It is a view if each weight is contiguous."""
        rows = len(self.eigenvalues)
        if self.transposed:
            return stack.reshape(len(stack), self.input_count(), rows).mT
        return stack.reshape(len(stack), rows, self.input_count())

    def gather(self, stacks: Sequence[Tensor], vectors: slice = slice(None)) -> Tensor:
        """The matrices W `(k, *eigenvalues.shape)` of some vectors. They may share memory with the stacks."""
        matrices = self.weight_matrices(stacks[self.weight][vectors]).to(self.eigenvalues)
        if self.bias is None:
            return matrices
        biases = stacks[self.bias][vectors].reshape(*matrices.shape[:2], 1)
        return torch.cat([matrices, biases.to(matrices)], -1)

    def scatter(self, matrices: Tensor, outs: Sequence[Tensor], vectors: slice = slice(None)) -> None:
        """The inverse of `gather`."""
        self.weight_matrices(outs[self.weight][vectors]).copy_(matrices[..., : self.input_count()])
        if self.bias is not None:
            biases = outs[self.bias][vectors]
            biases.copy_(matrices[..., -1].reshape(biases.shape))

    def into_eigenbasis(self, matrices: Tensor) -> Tensor:
        """U' W V"""
        return self.outputs.into(self.inputs.into(matrices), axis=-2)

    def out_of_eigenbasis(self, matrices: Tensor) -> Tensor:
        """U W V'"""
        return self.inputs.out_of(self.outputs.out_of(matrices, axis=-2))

    def write_with(self, act: Callable[[Tensor], Tensor], outs: Sequence[Tensor], stacks: Sequence[Tensor]) -> None:
        """Apply a map that is given in the eigenbasis, to a few vectors at a time."""
        step = max(1, ALWAYS_FITS // max(1, self.eigenvalues.nbytes))
        for start in range(0, len(stacks[self.weight]), step):
            vectors = slice(start, start + step)
            matrices = act(self.into_eigenbasis(self.gather(stacks, vectors)))
            matrices = self.out_of_eigenbasis(matrices)
            self.scatter(matrices, outs, vectors)

    def write(self, outs: Sequence[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        self.write_with(lambda matrices: (matrices * self.eigenvalues).mul_(scale), outs, stacks)

    def write_diagonal(self, outs: Sequence[Tensor]) -> None:
        entries = self.outputs.diagonal_of(self.inputs.diagonal_of(self.eigenvalues), axis=-2)
        self.scatter(entries[None], outs)

    def shifted(self, scale: Scalar, shifts: Sequence[Scalar]) -> Block | None:
        shift = shifts[self.weight]
        if self.bias is None or is_same(shifts[self.bias], shift):
            return replace(self, eigenvalues=scaled_and_shifted(self.eigenvalues, scale, shift))
        if not self.inputs.blocks:
            # The bias's column is an eigenvector.
            of_weight = scaled_and_shifted(self.eigenvalues[:, :-1], scale, shift)
            of_bias = scaled_and_shifted(self.eigenvalues[:, -1:], scale, shifts[self.bias])
            return replace(self, eigenvalues=torch.cat([of_weight, of_bias], 1))
        block = BiasShiftedBlock(self, scale, shift, shifts[self.bias])
        return block if block.rows().is_positive_definite() else None

    def is_known_not_positive(self, scale: float, shifts: Sequence[float]) -> bool:
        if self.bias is None:
            return False
        rows = BiasShiftedBlock(self, scale, shifts[self.weight], shifts[self.bias]).rows()
        return bool((rows.d > 0).all()) and not rows.is_positive_definite()

    def power(self, exponent: float) -> Block:
        return replace(self, eigenvalues=self.eigenvalues.pow(exponent))


@dataclass(frozen=True, eq=False)
class BiasShiftedBlock(Block):
    """`factor * (scale * base + S) ** exponent`, where S shifts the weight and the bias by different amounts.

    The bias is W e for the last unit vector e. With v = V' e, the difference of the shifts adds a multiple of v v' to
    the diagonal matrix that acts on each row of U' W V. The matrix in brackets is positive definite.
    """

    base: KroneckerBlock
    scale: Scalar
    weight_shift: Scalar
    bias_shift: Scalar
    exponent: float = 1.0
    factor: Scalar = 1.0

    @property
    def eigenvalues(self) -> Tensor:  # type: ignore[override]
        """Those that it would have with the weight's shift throughout. They interlace with its own."""
        shifted = scaled_and_shifted(self.base.eigenvalues, self.scale, self.weight_shift)
        return shifted.pow(self.exponent).mul_(self.factor)

    def rows(self) -> RankOneUpdates:
        """In the widest dtype, since an update can cancel most of a diagonal entry of the inverse."""
        eigenvalues = self.base.eigenvalues.to(widest_float(self.base.eigenvalues.device))
        last = eigenvalues.new_zeros(eigenvalues.shape[1])
        last[-1:].fill_(1)
        v = self.base.inputs.into(last)
        diagonals = scaled_and_shifted(eigenvalues, self.scale, self.weight_shift)
        return RankOneUpdates(diagonals, v / v.norm(), self.bias_shift - self.weight_shift)

    def parameters(self) -> tuple[int, ...]:
        return self.base.parameters()

    def form(self) -> str:
        return self.base.form()

    def is_rotated(self) -> bool:
        return True

    def smallest(self) -> Tensor:
        if self.exponent != 1:
            return super().smallest()
        return self.factor * self.rows().smallest()

    def fits(self, likes: Sequence[Tensor]) -> bool:
        return self.base.bias is not None and self.base.fits(likes)

    def write(self, outs: Sequence[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        rows = self.rows()

        def act(matrices: Tensor) -> Tensor:
            products = rows.power_times(self.exponent, matrices.to(rows.d))
            return products.mul_(scale * self.factor).to(matrices)

        self.base.write_with(act, outs, stacks)

    def write_diagonal(self, outs: Sequence[Tensor]) -> None:
        rows = self.rows()
        inputs = self.base.inputs
        entries = inputs.diagonal_of(rows.d.pow(self.exponent))
        for x, y in rows.corrections(self.exponent):
            entries.addcmul_(inputs.out_of(x), inputs.out_of(y))
        entries = self.base.outputs.diagonal_of(entries, axis=-2)
        self.base.scatter(self.factor * entries[None], outs)

    def trace(self) -> Tensor:
        rows = self.rows()
        total = wide_sum(rows.d.pow(self.exponent))
        for x, y in rows.corrections(self.exponent):
            total += wide_sum(x * y)
        return self.factor * total

    def logdet(self) -> Tensor:
        rows = self.rows()
        return self.exponent * rows.logdet() + rows.d.numel() * (self.factor * rows.d.new_ones(())).log()

    def shifted(self, scale: Scalar, shifts: Sequence[Scalar]) -> Block | None:
        if scale <= 0 or not all(is_same(shifts[index], 0) for index in self.parameters()):
            return None
        return replace(self, factor=scale * self.factor)

    def power(self, exponent: float) -> Block:
        return replace(self, exponent=self.exponent * exponent, factor=self.factor**exponent)
