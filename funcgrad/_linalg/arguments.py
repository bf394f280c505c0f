"""Vectors and numbers as users pass them to an operator or a solver."""

import math
import numbers
from collections.abc import Mapping

import torch
from torch import Tensor

from funcgrad._linalg.coefficients import Scalar, needs_derivative
from funcgrad._linalg.linear_maps import plain_arithmetic
from funcgrad._linalg.space import Space
from funcgrad._linalg.vectors import as_like
from funcgrad._torch import levels
from funcgrad._trees.layouts import Tangents, read_tangents
from funcgrad._trees.tree import PyTree, matching_name, tensors


def read_vectors(V: PyTree, space: Space, name: str) -> Tangents:
    """As in `hvp`, except that a square matrix is read as columns, as `@` does everywhere."""
    if space.sharded is not None:
        if levels.depth() or any(map(needs_derivative, tensors(V))):
            raise ValueError(
                f"An operator of a model under fully_shard (FSDP2) has no derivative in {name}. Detach {name}, and "
                f"call this outside torch.func transforms."
            )
        return space.sharded.read(V, "auto", name)
    is_square = space.is_vector and tuple(getattr(V, "shape", ())) == (space.size, space.size)
    return read_tangents(V, space.likes, space.spec, "flat" if is_square else "auto", name)


def flat_copy(given: Tangents, space: Space, name: str) -> Tensor:
    """A flat copy without history, in the solvers' dtype."""
    if given.count != 1 or any(map(levels.is_batched, given.stacks)):
        raise ValueError(f"{name} has {'several' if given.count else 'no'} vectors. Pass one.")
    with plain_arithmetic(space.widest.device):
        like = space.solver_like()
        return torch.cat([as_like(levels.physical(stack).detach(), like).flatten() for stack in given.stacks])


def read_amounts(amount: Scalar | Mapping[str, Scalar], space: Space) -> list[tuple[str, Scalar]]:
    """One for each parameter, with what the caller knows it as."""
    names = space.names()
    if not isinstance(amount, Mapping):
        return [("amount", amount)] * len(names)
    by_name = {matching_name(str(name), names): value for name, value in amount.items()}
    if unknown := [name for name in by_name if name not in names]:
        raise ValueError(f"amount has an entry for {unknown[0]!r}, which is no parameter. Use the names in op.blocks.")
    if missing := [name for name in names if name not in by_name]:
        raise ValueError(f"amount has no entry for {missing[0]!r}. Give each parameter one, with 0 for no damping.")
    return [(f"amount[{name!r}]", by_name[name]) for name in names]


def read_number(value: Scalar, name: str) -> float:
    if not (isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a real number; for a matrix product, use @.")
    if isinstance(value, Tensor) and levels.is_batched(value):
        raise ValueError(f"{name} varies under vmap, but an Operator is one fixed matrix. Loop over the values.")
    number = float(value.detach() if isinstance(value, Tensor) else value)
    if not math.isfinite(number):
        raise ValueError(f"{name} is {number}. Pass a finite number.")
    return number
