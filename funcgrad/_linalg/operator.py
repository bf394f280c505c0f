"""`Operator`: a symmetric matrix that is known by its products."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from funcgrad._errors import needing_extra
from funcgrad._linalg import files
from funcgrad._linalg.blocks import BlockDiagonal
from funcgrad._linalg.parts import Function, Sum, plain_arithmetic
from funcgrad._linalg.space import Space
from funcgrad._linalg.systems import Inverse, Settings
from funcgrad._linalg.vectors import as_like
from funcgrad._primitives.kernel import Foldable, Tensors
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_chunk_size
from funcgrad._runtime.display import html_table
from funcgrad._runtime.memory import ALWAYS_FITS, allocate, require_room
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.stacks import allocate_products
from funcgrad._torch import levels
from funcgrad._trees.layouts import Tangents, read_tangents, real_leaves, unravel
from funcgrad._trees.tree import PyTree

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class Operator:
    """One fixed symmetric matrix. `op @ V` takes every layout of `hvp`, and reads a square `V` as columns.

    `hessian_operator` and its siblings make one. To use the solvers on a product of your own, call the class.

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
        self._sum = Sum.of(Function(product, space, layout))

    @property
    def shape(self) -> tuple[int, int]:
        return self._sum.space.size, self._sum.space.size

    @property
    def dtype(self) -> torch.dtype:
        return self._sum.space.widest.dtype

    @property
    def device(self) -> torch.device:
        return self._sum.space.widest.device

    @property
    def blocks(self) -> dict[str, slice]:
        """Where each parameter lies in a flat vector."""
        return self._sum.space.blocks()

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
        """A flat vector, or columns, in the structure of the parameters."""
        return unravel(flat, self._sum.space.tree())

    @interrupts.safe
    def __matmul__(self, V: PyTree) -> PyTree:
        if isinstance(V, Operator):
            raise TypeError("The product of two operators is not symmetric. Write A @ (B @ V).")
        matrix = self._sum
        tangents = read_vectors(V, matrix.space, "V")
        if levels.depth() and tangents.count:
            matrix.require_fixed()
            return tangents.mirror(_Product(matrix)(*tangents.stacks))
        with levels.outside_inference_mode(), torch.no_grad():
            outs, result = allocate_products(tangents, matrix.space.likes)
            if tangents.count:
                matrix.write(outs, [stack.detach() for stack in tangents.stacks])
        return result

    def __add__(self, other: "Operator") -> "Operator":
        if not isinstance(other, Operator):
            raise TypeError(
                f"Cannot add a {type(other).__name__} to an Operator. For a multiple of the identity, use .damped()."
            )
        a = self._sum.space
        b = other._sum.space
        if a.size != b.size or not (a.matches(b) or a.is_vector or b.is_vector):
            raise ValueError(
                f"Cannot add {self!r} and {other!r}: their parameters differ in names, order or shapes. Make both with "
                f"the same params=."
            )
        return from_sum(self._sum.plus(other._sum))

    def __radd__(self, other: "Operator | Literal[0]") -> "Operator":
        # `sum` starts from zero.
        if isinstance(other, int) and other == 0:
            return self
        return self + other

    def __mul__(self, factor: float) -> "Operator":
        return from_sum(self._sum.scaled(_number(factor, "The factor")))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Operator":
        return self * (1 / _number(divisor, "The divisor"))

    def __neg__(self) -> "Operator":
        return self * -1

    def __sub__(self, other: "Operator") -> "Operator":
        return self + -other

    def damped(self, amount: float | Mapping[str, float]) -> "Operator":
        """This matrix with `amount` added to its diagonal.

        Args:
            amount: One number, or one for each parameter, by the names in `.blocks`.

        >>> op = Operator(lambda v: v, {"weight": torch.zeros(2), "bias": torch.zeros(1)})
        >>> op.damped({"weight": 0.5, "bias": 0}) @ torch.ones(3)
        tensor([1.5000, 1.5000, 1.0000])
        """
        return from_sum(self._sum.damped(_read_amounts(amount, self._sum.space)))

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
            ValueError: If a closed form shows that the matrix is singular.

        >>> Operator(lambda v: v.flip(0), 2).damped(3).inverse() @ torch.ones(2)
        tensor([0.2500, 0.2500])
        """
        settings = Settings(tol, max_iterations, read_preconditioner(preconditioner, self._sum.space))
        return from_sum(self._sum.power(-1) or Sum.of(Inverse(self._sum, settings)))

    def power(self, p: float) -> "Operator":
        """The matrix with the same eigenvectors, and each eigenvalue to the power `p`.

        It is for Kronecker and diagonal operators, also when scaled and damped. With `p = -0.5`, it turns standard
        normal vectors into samples whose precision is this matrix.

        Raises:
            ValueError: If the operator has no such closed form, or an eigenvalue that has no such power.
        """
        result = self._sum.power(_number(p, "p"))
        if result is None:
            raise ValueError(
                f"{self!r} has no closed form for its powers. Those of kfac_operator and diagonal_operator have one, "
                f"also when scaled and damped by positive amounts. Here use op.inverse(), op @ (op @ v), or eigenpairs."
            )
        return from_sum(result)

    @interrupts.safe
    def to_dense(self, *, chunk_size: int | None = None, progress: bool = False) -> Tensor:
        """The matrix `(n, n)`, from products with `chunk_size` unit vectors at a time."""
        check_chunk_size(chunk_size)
        space = self._sum.space
        n = space.size
        row = n * space.widest.element_size()
        remedy = "Use eigenpairs, spectral_density or diagonal, or select fewer parameters with params=."
        require_room([(n * row, self.device)], f"{n:,} x {n:,} entries", remedy)
        step = chunk_size or max(1, min(512, ALWAYS_FITS // max(row, 1)))
        with levels.outside_inference_mode(), torch.no_grad(), progress_bar(progress, n, "product") as advance:
            rows = allocate((n, n), space.widest)
            for start in range(0, n, step):
                units = torch.zeros_like(rows[start : start + step])
                units.diagonal(start).fill_(1)
                self._sum.write(space.split(rows[start : start + step]), space.split(units))
                advance(len(units))
        return rows.T

    def to_scipy(self) -> "LinearOperator":
        """A `scipy.sparse.linalg.LinearOperator`, in float32 or better."""
        with needing_extra("scipy", "to_scipy"):
            from scipy.sparse.linalg import LinearOperator
        dtype = torch.promote_types(self.dtype, torch.float32)

        def product(x: np.ndarray) -> np.ndarray:
            if np.iscomplexobj(x):
                return product(x.real) + 1j * product(x.imag)
            return (self @ np.asarray(x)).cpu().to(dtype).numpy()

        numpy_dtype = torch.zeros(0, dtype=dtype, device="cpu").numpy().dtype
        return LinearOperator(self.shape, product, product, product, numpy_dtype, product)

    @interrupts.safe
    def save(self, file: files.File) -> None:
        """Write the operator to a path, atomically, or to a binary buffer. The file reveals the data and weights."""
        files.save(self._sum.state, file)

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


def from_sum(matrix: Sum) -> Operator:
    op = Operator.__new__(Operator)
    op._sum = matrix  # noqa: SLF001
    return op


def sum_of(op: object, name: str = "op") -> Sum:
    if not isinstance(op, Operator):
        raise TypeError(
            f"{name} is a {type(op).__name__}. Pass an Operator: funcgrad.hessian_operator(f), or for a product of "
            f"your own funcgrad.Operator(lambda v: matrix @ v, like=matrix[0])."
        )
    return op._sum  # noqa: SLF001


def read_vectors(V: PyTree, space: Space, name: str) -> Tangents:
    """As in `hvp`, except that a square matrix is read as columns, as `@` does everywhere."""
    is_square = space.is_vector and tuple(getattr(V, "shape", ())) == (space.size, space.size)
    return read_tangents(V, space.likes, space.spec, "flat" if is_square else "auto", name)


def read_preconditioner(given: Operator | PyTree | None, space: Space) -> Sum | None:
    """As a matrix near the inverse."""
    if given is None:
        return None
    if isinstance(given, Operator) or callable(given):
        matrix = sum_of(given, "preconditioner")
        if matrix.space.size != space.size:
            raise ValueError(
                f"preconditioner has {matrix.space.size} rows. Pass one with {space.size}, like the operator."
            )
        return matrix
    diagonal = read_vectors(given, space, "preconditioner")
    if diagonal.count != 1 or any(map(levels.is_batched, diagonal.stacks)):
        raise ValueError("preconditioner has several vectors. Pass one, the same for all right-hand sides.")
    like = space.solver_like()
    with plain_arithmetic(like.device):
        # The solution does not depend on it, so no derivative is lost.
        entries = torch.cat([as_like(levels.physical(stack).detach(), like).flatten() for stack in diagonal.stacks])
        if not ((entries > 0) & entries.isfinite()).all():
            raise ValueError(
                "preconditioner has entries that are not positive, or NaN or infinite. Pass, say, diagonal.abs() + "
                "damping."
            )
        return Sum.of(BlockDiagonal.of_diagonals("diagonal", space, space.split(entries.reciprocal_())))


def _read_amounts(amount: float | Mapping[str, float], space: Space) -> list[float]:
    names = space.names()
    if not isinstance(amount, Mapping):
        return [_number(amount, "amount")] * len(names)
    by_name = {str(name): value for name, value in amount.items()}
    if unknown := [name for name in by_name if name not in names]:
        raise ValueError(f"amount has an entry for {unknown[0]!r}, which is no parameter. Use the names in op.blocks.")
    if missing := [name for name in names if name not in by_name]:
        raise ValueError(f"amount has no entry for {missing[0]!r}. Give each parameter one, with 0 for no damping.")
    return [_number(by_name[name], f"amount[{name!r}]") for name in names]


def _number(value: float | Tensor, name: str) -> float:
    if not (isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a real number; for a matrix product, use @.")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} is {number}. Pass a finite number.")
    return number


@dataclass(frozen=True, eq=False)
class _Product(Foldable):
    """The product under a transform. It is linear and symmetric, so it is its own derivative in both modes."""

    matrix: Sum

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        likes = self.matrix.space.likes
        count = math.prod(inputs[0].shape[: inputs[0].ndim - likes[0].ndim])
        outs = [like.new_empty(t.shape) for t, like in zip(inputs, likes)]
        out_stacks = [t.view(count, *like.shape) for t, like in zip(outs, likes)]
        stacks = [t.reshape(count, *like.shape) for t, like in zip(inputs, likes)]
        with torch.no_grad():
            self.matrix.write(out_stacks, stacks)
        return tuple(outs)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(*(torch.zeros_like(like) if t is None else t for t, like in zip(tangents, saved)))

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return self.jvp(saved, cotangents)
