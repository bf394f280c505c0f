"""`Operator`: a symmetric matrix that is known by its products."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from funcgrad._errors import needing_extra
from funcgrad._linalg.parts import Function, Sum
from funcgrad._linalg.space import Space
from funcgrad._primitives.kernel import Foldable, Tensors
from funcgrad._runtime.arguments import check_chunk_size
from funcgrad._runtime.display import html_table
from funcgrad._runtime.memory import ALWAYS_FITS, allocate, require_room
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.stacks import allocate_products
from funcgrad._torch import levels
from funcgrad._trees.layouts import Tangents, read_tangents, real_leaves, unravel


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
        self, product: Callable[[Any], Any], like: Any, *, layout: Literal["single", "stack", "flat"] = "single"
    ) -> None:
        if not callable(product):
            raise TypeError(f"product is a {type(product).__name__}. Pass a function, such as lambda v: matrix @ v.")
        if layout not in ("single", "stack", "flat"):
            raise ValueError(f'layout is {layout!r}. Pass "single", "stack" or "flat".')
        if isinstance(like, numbers.Integral) and int(like) < 1:
            raise ValueError(f"like is {like}. Pass a positive size, or tensors with the shapes of one vector.")
        like = torch.zeros(()).expand(int(like)) if isinstance(like, numbers.Integral) else like
        space = Space.of(*real_leaves(like, "like"))
        self._sum = Sum(space, ((1.0, Function(product, space, layout)),))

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

    def unravel(self, flat: Tensor) -> Any:
        """A flat vector, or columns, in the structure of the parameters."""
        return unravel(flat, self._sum.space.tree())

    def __matmul__(self, V: Any) -> Any:
        if isinstance(V, Operator):
            raise TypeError("The product of two operators is not symmetric. Write A @ (B @ V).")
        matrix, likes = self._sum, self._sum.space.likes
        tangents = read_vectors(V, matrix.space, "V")
        if levels.depth() and tangents.count:
            return tangents.mirror(_Product(matrix)(*tangents.stacks))
        with levels.outside_inference_mode(), torch.no_grad():
            outs, result = allocate_products(tangents, likes)
            if tangents.count:
                matrix.write(outs, [stack.detach() for stack in tangents.stacks])
        return result

    def __add__(self, other: "Operator") -> "Operator":
        if not isinstance(other, Operator):
            raise TypeError(
                f"Cannot add a {type(other).__name__} to an Operator. For a multiple of the identity, use .damped()."
            )
        a, b = self._sum, other._sum
        if a.space.size != b.space.size or not (a.space.matches(b.space) or a.space.is_vector or b.space.is_vector):
            raise ValueError(
                f"Cannot add {self!r} and {other!r}: their parameters differ in names, order or shapes. Make both with "
                f"the same params=."
            )
        return from_sum(Sum(b.space if a.space.is_vector else a.space, a.parts + b.parts, a.shift + b.shift))

    def __radd__(self, other: Any) -> "Operator":
        # `sum` starts from zero.
        return self if isinstance(other, int) and other == 0 else self + other

    def __mul__(self, factor: float) -> "Operator":
        factor, (space, parts, shift) = _number(factor, "The factor"), self._sum
        return from_sum(Sum(space, tuple((scale * factor, part) for scale, part in parts), shift * factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Operator":
        return self * (1 / _number(divisor, "The divisor"))

    def __neg__(self) -> "Operator":
        return self * -1

    def __sub__(self, other: "Operator") -> "Operator":
        return self + -other

    def damped(self, amount: float) -> "Operator":
        """This matrix plus `amount` times the identity."""
        return from_sum(self._sum._replace(shift=self._sum.shift + _number(amount, "amount")))

    def to_dense(self, *, chunk_size: int | None = None, progress: bool = False) -> Tensor:
        """The matrix `(n, n)`, from products with `chunk_size` unit vectors at a time."""
        check_chunk_size(chunk_size)
        space, n = self._sum.space, self.shape[0]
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

    def to_scipy(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator`, in float32 or better."""
        with needing_extra("scipy", "to_scipy"):
            from scipy.sparse.linalg import LinearOperator
        dtype = torch.promote_types(self.dtype, torch.float32)

        def product(x: Any) -> Any:
            if np.iscomplexobj(x):
                return product(x.real) + 1j * product(x.imag)
            return (self @ np.asarray(x)).to("cpu", dtype).numpy()

        numpy_dtype = torch.zeros(0, dtype=dtype, device="cpu").numpy().dtype
        return LinearOperator(self.shape, product, product, product, numpy_dtype, product)

    def save(self, file: Any) -> None:
        """Write the operator to a path, atomically, or to a binary buffer. The file reveals the data and weights."""
        self._sum.parts[0][1].save(self._sum, file)

    def _fields(self) -> list[tuple[str, str]]:
        parts = [repr(part) if scale == 1 else f"{scale:g} * {part!r}" for scale, part in self._sum.parts]
        shift = [f"{self._sum.shift:g} * I"] if self._sum.shift else []
        return [
            ("shape", "{:,} x {:,}".format(*self.shape)),
            ("dtype", str(self.dtype).removeprefix("torch.")),
            ("device", str(self.device)),
            ("matrix", " + ".join(parts + shift)),
        ]

    def __repr__(self) -> str:
        return f"Operator({', '.join(text for _, text in self._fields())})"

    def _repr_html_(self) -> str:
        return html_table("Operator", self._fields())


def from_sum(matrix: Sum) -> Operator:
    op = Operator.__new__(Operator)
    op._sum = matrix  # noqa: SLF001
    return op


def sum_of(op: Any, name: str = "op") -> Sum:
    if not isinstance(op, Operator):
        raise TypeError(
            f"{name} is a {type(op).__name__}. Pass an Operator: funcgrad.hessian_operator(f), or for a product of "
            f"your own funcgrad.Operator(lambda v: matrix @ v, like=matrix[0])."
        )
    return op._sum  # noqa: SLF001


def read_vectors(V: Any, space: Space, name: str) -> Tangents:
    """As in `hvp`, except that a square matrix is read as columns, as `@` does everywhere."""
    is_square = space.is_vector and tuple(getattr(V, "shape", ())) == (space.size, space.size)
    return read_tangents(V, space.likes, space.spec, "flat" if is_square else "auto", name)


def _number(value: Any, name: str) -> float:
    if not (isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a real number; for a matrix product, use @.")
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{name} is {number}. Pass a finite number.")
    return number


@dataclass(frozen=True, eq=False)
class _Product(Foldable):
    """The product under a transform. It is linear and symmetric, so it is its own derivative in both modes."""

    matrix: Sum

    def run(self, *inputs: Any) -> tuple[Any, ...]:
        likes = self.matrix.space.likes
        count = math.prod(inputs[0].shape[: inputs[0].ndim - likes[0].ndim])
        outs = [like.new_empty(t.shape) for t, like in zip(inputs, likes)]
        stacks = ([t.reshape(count, *like.shape) for t, like in zip(side, likes)] for side in (outs, inputs))
        with torch.no_grad():
            self.matrix.write(*stacks)
        return tuple(outs)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(*(torch.zeros_like(like) if t is None else t for t, like in zip(tangents, saved)))

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return self.jvp(saved, cotangents)
