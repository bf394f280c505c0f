"""`Operator`: a symmetric matrix that is known by its products."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from funcgrad._errors import needing_extra
from funcgrad._linalg.arguments import flat_copy, read_amounts, read_number, read_vectors
from funcgrad._linalg.blocks import BlockDiagonal
from funcgrad._linalg.coefficients import Coefficients, Scalar, needs_derivative
from funcgrad._linalg.linear_maps import FunctionMap, LinearCombination, plain_arithmetic
from funcgrad._linalg.product import multiply
from funcgrad._linalg.scaled import scaled
from funcgrad._linalg.space import Space
from funcgrad._linalg.systems import Inverse, SolveSettings
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_chunk_size
from funcgrad._runtime.devices import wide_dtype, widest_float
from funcgrad._runtime.display import html_table
from funcgrad._runtime.memory import ALWAYS_FITS, allocate, require_memory
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import Ranks, fails_together
from funcgrad._torch import levels
from funcgrad._trees.layouts import real_leaves, unravel
from funcgrad._trees.tree import PyTree

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def ranks_of_operator(op: object) -> Ranks | None:
    return with_coefficients(op)[0].ranks if isinstance(op, Operator) else None


class Operator:
    """One fixed symmetric matrix. `op @ V` takes every layout of `hvp`, and reads a square `V` as columns.

    `hessian_operator` and its siblings make one. To use the solvers on a product of your own, call the class.
    A product is differentiable in `V`, and the matrix is a constant.

    Args:
        product: `product(V)` is the matrix times `V`, laid out as `V` is.
        like: Tensors, in any nesting, with the shapes and dtypes of one vector; or an int n, for vectors `(n,)`.
        layout: What `product` takes: a "single" vector, a "stack" of them, or "flat" columns `(n, k)`.

    >>> op = Operator(lambda v: v.flip(0), 2)
    >>> (2 * op).damped(1).to_dense().tolist()
    [[1.0, 2.0], [2.0, 1.0]]
    """

    # NumPy scalars and arrays leave their arithmetic with an Operator to it.
    __array_ufunc__ = None
    _coefficients: Coefficients | None = None
    """The scale and the shifts of `_sum` with their history, if a derivative followed any of them."""

    def __init__(
        self,
        product: Callable[[PyTree], PyTree],
        like: PyTree,
        *,
        layout: Literal["single", "stack", "flat"] = "single",
    ) -> None:
        if not callable(product):
            raise TypeError(f"product is a {type(product).__name__}. Pass a function, such as lambda v: matrix @ v.")
        if layout not in ("single", "stack", "flat"):
            raise ValueError(f'layout is {layout!r}. Pass "single", "stack" or "flat".')
        if isinstance(like, numbers.Integral):
            if int(like) < 1:
                raise ValueError(f"like is {like}. Pass a positive size, or tensors with the shapes of one vector.")
            like = torch.zeros(()).expand(int(like))
        space = Space.of(*real_leaves(like, "like"))
        self._sum = LinearCombination.of(FunctionMap(product, space, layout))

    @property
    def shape(self) -> tuple[int, int]:
        size = self._sum.space.whole.size
        return size, size

    @property
    def dtype(self) -> torch.dtype:
        return self._sum.space.widest.dtype

    @property
    def device(self) -> torch.device:
        return self._sum.space.widest.device

    @property
    def blocks(self) -> dict[str, slice]:
        """Where each parameter lies in a flat vector."""
        return self._sum.space.whole.blocks()

    @property
    def forms(self) -> dict[str, str]:
        """The structure of each parameter's block: "diagonal", "kronecker", or "general" where none is known.

        A Kronecker side that is not dense is named too, as in "kronecker, diagonal inputs".
        """
        names = self._sum.space.names()
        sole = self._sum.sole_part()
        forms = None if sole is None else sole[1].forms()
        return dict(zip(names, forms or ["general"] * len(names)))

    def unravel(self, flat: Tensor) -> PyTree:
        """A flat vector, or columns, in the structure of the parameters. Sharded results have that already."""
        space = self._sum.space
        return flat if space.sharded and isinstance(flat, Mapping) else unravel(flat, space.whole.tree())

    @interrupts.safe
    @fails_together(ranks_of_operator)
    def __matmul__(self, V: PyTree) -> PyTree:
        if isinstance(V, Operator):
            raise TypeError("The product of two operators is not symmetric. Write A @ (B @ V).")
        return multiply(matrix_of(self), V)

    def __add__(self, other: "Operator") -> "Operator":
        if not isinstance(other, Operator):
            raise TypeError(
                f"Cannot add a {type(other).__name__} to an Operator. For a multiple of the identity, use .damped()."
            )
        a = self._sum.space
        b = other._sum.space
        if a.size != b.size or bool(a.sharded) != bool(b.sharded) or not (a.matches(b) or a.is_vector or b.is_vector):
            raise ValueError(
                f"Cannot add {self!r} and {other!r}: their parameters differ in names, order or shapes. Make both with "
                f"the same params=."
            )
        return from_matrix(matrix_of(self).plus(matrix_of(other)))

    def __radd__(self, other: "Operator | Literal[0]") -> "Operator":
        # `sum` starts from zero.
        if isinstance(other, int) and other == 0:
            return self
        return self + other

    def __mul__(self, factor: Scalar) -> "Operator":
        matrix = self._sum.scaled(read_number(factor, "The factor"))
        if (coefficients := self._differentiable([factor])) is not None:
            coefficients = coefficients.times(self._scalar(factor))
        return from_matrix(matrix, coefficients)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Scalar) -> "Operator":
        number = read_number(divisor, "The divisor")
        return self * (1 / (divisor if needs_derivative(divisor) else number))

    def __neg__(self) -> "Operator":
        return self * -1

    def __sub__(self, other: "Operator") -> "Operator":
        return self + -other

    def damped(self, amount: Scalar | Mapping[str, Scalar]) -> "Operator":
        """This matrix with `amount` added to its diagonal.

        Args:
            amount: One number, or one for each parameter, by the names in `.blocks`. Here and with `*`, a tensor
                that requires grad is taken only for the `logdet` of a closed form, which is differentiable in it.

        >>> op = Operator(lambda v: v, {"weight": torch.zeros(2), "bias": torch.zeros(1)})
        >>> op.damped({"weight": 0.5, "bias": 0}) @ torch.ones(3)
        tensor([1.5000, 1.5000, 1.0000])
        """
        amounts = read_amounts(amount, self._sum.space)
        matrix = self._sum.damped([read_number(own, name) for name, own in amounts])
        if (coefficients := self._differentiable([own for _, own in amounts])) is not None:
            scalars = {id(own): self._scalar(own) for _, own in amounts}
            coefficients = coefficients.damped([scalars[id(own)] for _, own in amounts])
        return from_matrix(matrix, coefficients)

    def _differentiable(self, given: Sequence[Scalar]) -> Coefficients | None:
        """The present coefficients, if a derivative follows them or any of the new numbers."""
        if self._coefficients is not None and self._coefficients.needs_derivative():
            return self._coefficients
        if not any(map(needs_derivative, given)):
            return None
        scale, part = self._sum.sole_part() or (0.0, None)
        if not isinstance(part, BlockDiagonal):
            raise not_differentiable()
        return Coefficients(scale, self._sum.shifts)

    def _scalar(self, value: Scalar) -> Scalar:
        if needs_derivative(value):
            return value.to(self.device, widest_float(self.device))
        return read_number(value, "The number")

    @fails_together(ranks_of_operator)
    def scaled(self, d: PyTree) -> "Operator":
        """`diag(d) @ op @ diag(d)`: the curvature in the coordinates of a diagonal preconditioner.

        With `d = (v.sqrt() + eps) ** -0.5` for Adam's second moments v, its top eigenvalue is the sharpness that Adam
        sees. The result keeps the closed forms of the inverse, `logdet`, `trace` and `diagonal`.

        Args:
            d: One vector, in any layout that `@` takes. It is copied.

        Raises:
            ValueError: If `d` is several vectors, is not finite, or requires grad.

        >>> Operator(lambda v: v.flip(0), 2).scaled(torch.tensor([2.0, 3.0])).to_dense().tolist()
        [[0.0, 6.0], [6.0, 0.0]]
        """
        matrix = matrix_of(self)
        given = read_vectors(d, matrix.space, "d")
        if any(map(needs_derivative, given.stacks)):
            raise ValueError("An Operator is one fixed matrix, so it has no derivative in d. Detach d.")
        entries = flat_copy(given, matrix.space, "d")
        with plain_arithmetic(entries.device):
            if not matrix.space.holds_everywhere(entries.isfinite()):
                raise ValueError("d holds NaN or infinity. Pass a finite vector.")
            return from_matrix(scaled(matrix, entries))

    @fails_together(ranks_of_operator)
    def inverse(
        self, *, tol: float | None = None, max_iterations: int = 2000, preconditioner: "Operator | PyTree | None" = None
    ) -> "Operator":
        """The inverse, as an operator.

        That of a Kronecker or diagonal operator, also when scaled and damped, is in closed form, and the arguments
        have no effect. For any other, each product runs `solve`, and raises `ConvergenceError` if that fails.

        Args:
            tol: The largest relative residual of each solve.
            max_iterations: The budget of each solve.
            preconditioner: A positive definite `Operator` near the inverse, or a positive vector near the diagonal.

        Raises:
            ValueError: If a closed form shows that the matrix is singular, or singular to rounding.

        >>> Operator(lambda v: v.flip(0), 2).damped(3).inverse() @ torch.ones(2)
        tensor([0.2500, 0.2500])
        """
        matrix = matrix_of(self)
        settings = SolveSettings(tol, max_iterations, read_preconditioner(preconditioner, matrix.space))
        return from_matrix(matrix.power(-1) or LinearCombination.of(Inverse(matrix, settings)))

    def power(self, p: float) -> "Operator":
        """The matrix with the same eigenvectors, and each eigenvalue to the power `p`.

        It is for Kronecker and diagonal operators, also when scaled and damped. With `p = -0.5`, it turns standard
        normal vectors into samples whose precision is this matrix.

        Raises:
            ValueError: If the operator has no such closed form, or an eigenvalue that has no such power.
        """
        if needs_derivative(p):
            raise ValueError("An Operator is one fixed matrix, so it has no derivative in p. Detach p.")
        result = matrix_of(self).power(read_number(p, "p"))
        if result is None:
            raise ValueError(
                f"{self!r} has no closed form for its powers. Those of kfac_operator and diagonal_operator have one, "
                f"also when scaled and damped by positive amounts. Here use op.inverse(), op @ (op @ v), or eigenpairs."
            )
        return from_matrix(result)

    @interrupts.safe
    @fails_together(ranks_of_operator)
    def to_dense(self, *, chunk_size: int | None = None, progress: bool = False) -> Tensor:
        """The matrix `(n, n)`, from products with `chunk_size` unit vectors at a time."""
        check_chunk_size(chunk_size)
        matrix = matrix_of(self)
        space = matrix.space
        n = space.whole.size
        row = n * space.widest.element_size()
        remedy = "Use eigenpairs, spectral_density or diagonal, or select fewer parameters with params=."
        require_memory([(n * row, self.device)], f"{n:,} x {n:,} entries", remedy)
        step = chunk_size or max(1, min(512, ALWAYS_FITS // max(row, 1)))
        with levels.outside_inference_mode(), torch.no_grad(), progress_bar(progress, n, "product") as advance:
            rows = allocate((n, n), space.widest)
            for start in range(0, n, step):
                units = torch.zeros_like(rows[start : start + step])
                units.diagonal(start).fill_(1)
                if space.sharded is None:
                    matrix.write(space.split(rows[start : start + step]), space.split(units))
                else:
                    rows[start : start + step] = (self @ units.T).T
                advance(len(units))
        return rows.T

    def to_scipy(self) -> "LinearOperator":
        """A `scipy.sparse.linalg.LinearOperator`, in float32 or better."""
        with needing_extra("scipy", "to_scipy"):
            from scipy.sparse.linalg import LinearOperator
        dtype = wide_dtype(self.dtype)

        def product(x: np.ndarray) -> np.ndarray:
            if np.iscomplexobj(x):
                return product(x.real) + 1j * product(x.imag)
            return (self @ np.asarray(x)).cpu().to(dtype).numpy()

        numpy_dtype = torch.zeros(0, dtype=dtype, device="cpu").numpy().dtype
        return LinearOperator(self.shape, product, product, product, numpy_dtype, product)

    @interrupts.safe
    def save(self, file: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the operator to a path, atomically, or to a binary buffer. The file reveals the data and weights."""
        # The one import of a higher package: a file must know every kind of matrix, also those that come from models.
        from funcgrad._files.operator_files import save

        save(matrix_of(self), file)

    def _fields(self) -> list[tuple[str, str]]:
        return [
            ("shape", "{:,} x {:,}".format(*self.shape)),
            ("dtype", str(self.dtype).removeprefix("torch.")),
            ("device", str(self.device)),
            ("matrix", str(self._sum)),
        ]

    def __repr__(self) -> str:
        return f"Operator({', '.join(text for _, text in self._fields())})"

    def _repr_html_(self) -> str:
        return html_table("Operator", self._fields())


def from_matrix(matrix: LinearCombination, coefficients: Coefficients | None = None) -> Operator:
    op = Operator.__new__(Operator)
    op._sum = matrix  # noqa: SLF001
    op._coefficients = coefficients  # noqa: SLF001
    return op


def matrix_of(op: object, name: str = "op") -> LinearCombination:
    """For a use that has no derivative in the scale or the damping."""
    matrix, coefficients = with_coefficients(op, name)
    if coefficients is not None:
        raise not_differentiable()
    return matrix


def with_coefficients(op: object, name: str = "op") -> tuple[LinearCombination, Coefficients | None]:
    """The matrix, and its scale and shifts if a derivative follows them."""
    if not isinstance(op, Operator):
        raise TypeError(
            f"{name} is a {type(op).__name__}. Pass an Operator: funcgrad.hessian_operator(f), or for a product of "
            f"your own funcgrad.Operator(lambda v: matrix @ v, like=matrix[0])."
        )
    matrix, coefficients = op._sum, op._coefficients  # noqa: SLF001
    return matrix, coefficients if coefficients is not None and coefficients.needs_derivative() else None


def not_differentiable() -> ValueError:
    return ValueError(
        "A tensor that requires grad was passed to damped, * or /, and its derivative would be lost here. Only logdet "
        "of one scaled and damped kfac_operator or diagonal_operator is differentiable in it. For anything else, pass "
        "the tensor's .detach(), or work under torch.no_grad()."
    )


def read_preconditioner(given: Operator | PyTree | None, space: Space) -> LinearCombination | None:
    """As a matrix near the inverse."""
    if given is None:
        return None
    if isinstance(given, Operator) or callable(given):
        matrix = matrix_of(given, "preconditioner")
        if matrix.space.size != space.size:
            raise ValueError(
                f"preconditioner has {matrix.space.size} rows. Pass one with {space.size}, like the operator."
            )
        return matrix
    # The solution does not depend on it, so no derivative is lost.
    entries = flat_copy(read_vectors(given, space, "preconditioner"), space, "preconditioner")
    with plain_arithmetic(entries.device):
        if not space.holds_everywhere((entries > 0) & entries.isfinite()):
            raise ValueError(
                "preconditioner has entries that are not positive, or NaN or infinite. Pass, say, diagonal.abs() + "
                "damping."
            )
        return LinearCombination.of(BlockDiagonal.of_diagonals("diagonal", space, space.split(entries.reciprocal_())))
