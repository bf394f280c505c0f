"""The linear maps that an `Operator` adds up, and what each may know in closed form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._linalg.space import Space, joined
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.ranks import Ranks
from funcgrad._torch import levels
from funcgrad._torch.levels import has_tangent
from funcgrad._trees.layouts import Layout, Tangents, read_tangents
from funcgrad._trees.tree import PyTree


class SpectrumError(ValueError):
    """The matrix has an eigenvalue at which the function asked for is not defined."""


class LinearMap:
    """A symmetric matrix M. Only `write` is required. A closed form gives None where the map has none.

    `scale` and `shifts` stand for the matrix `scale * M + S`, where S is diagonal with one number for each parameter.
    """

    space: Space
    precision: float
    """The machine epsilon of the coarsest dtype in a product."""
    ranks: Ranks | None = None

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        """Overwrite `outs` with `scale` times the products. Each row of an out is contiguous."""
        raise NotImplementedError

    def diagonal(self) -> Tensor | None:
        """`(n,)`, in memory of its own."""
        return None

    def trace(self) -> float | None:
        return None

    def power(self, exponent: float, scale: float, shifts: Sequence[float]) -> "LinearCombination | None":
        """An exponent of -1 gives the inverse, and with it `solve`."""
        return None

    def logdet(self, scale: float, shifts: Sequence[float]) -> float | None:
        return None

    def forms(self) -> list[str] | None:
        """The structure of each parameter's block, in words."""
        return None

    def require_fixed(self) -> None:
        """Raise if the matrix depends on a value that an active transform follows."""


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """For work on an operator's own tensors, which the caller's modes and transforms must not reach."""
    with levels.outside_transforms(), levels.outside_inference_mode(), torch.no_grad(), without_autocast(device):
        yield


class LinearCombination(NamedTuple):
    """Each part times its scale, plus a diagonal that is constant within each parameter."""

    space: Space
    parts: tuple[tuple[float, LinearMap], ...]
    shifts: tuple[float, ...]
    """What is added to each parameter's diagonal."""

    @classmethod
    def of(cls, part: LinearMap) -> "LinearCombination":
        return cls(part.space, ((1.0, part),), (0.0,) * len(part.space.likes))

    @property
    def ranks(self) -> Ranks | None:
        return next((part.ranks for _, part in self.parts if part.ranks), None)

    @property
    def precision(self) -> float:
        return max(part.precision for _, part in self.parts)

    def scaled(self, factor: float) -> "LinearCombination":
        parts = tuple((scale * factor, part) for scale, part in self.parts)
        return LinearCombination(self.space, parts, tuple(shift * factor for shift in self.shifts))

    def damped(self, amounts: Sequence[float]) -> "LinearCombination":
        """With one more amount on each parameter's diagonal."""
        return self._replace(shifts=tuple(shift + amount for shift, amount in zip(self.shifts, amounts, strict=True)))

    def plus(self, other: "LinearCombination") -> "LinearCombination":
        """The spaces match, or one is a plain vector, which takes the structure of the other."""
        space = other.space if self.space.is_vector else self.space
        ours, theirs = (m.shifts * len(space.likes) if m.space.is_vector else m.shifts for m in (self, other))
        return LinearCombination(space, self.parts + other.parts, ours).damped(theirs)

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor]) -> None:
        """Overwrite `outs` with the products."""
        (first_scale, first), *others = self.parts
        if first.space.shapes == self.space.shapes:
            first.write(outs, stacks, first_scale)
        else:
            for out, product in zip(outs, self._products(first, first_scale, outs, stacks)):
                out.copy_(product)
        for scale, part in others:
            for out, product in zip(outs, self._products(part, scale, outs, stacks)):
                out.add_(product)
        for out, stack, shift in zip(outs, stacks, self.shifts):
            if shift:
                out.add_(stack.to(out), alpha=shift)

    def _products(self, part: LinearMap, scale: float, likes: list[Tensor], stacks: Sequence[Tensor]) -> list[Tensor]:
        if part.space.shapes == self.space.shapes:
            products = [like.new_empty(like.shape) for like in likes]
            part.write(products, stacks, scale)
            return products
        rows = likes[0].new_empty(len(likes[0]), self.space.size)
        part.write(part.space.split(rows), part.space.split(joined(stacks)), scale)
        return self.space.split(rows)

    def sole_part(self) -> tuple[float, LinearMap] | None:
        """The one part with its scale. Powers and determinants do not distribute over several."""
        if len(self.parts) == 1 and self.parts[0][1].space.shapes == self.space.shapes:
            return self.parts[0]
        return None

    def diagonal(self) -> Tensor | None:
        with plain_arithmetic(self.space.widest.device):
            total = None
            for scale, part in self.parts:
                entries = part.diagonal()
                if entries is None:
                    return None
                total = entries.mul_(scale) if total is None else total.add_(entries, alpha=scale)
            assert total is not None
            for entries, shift in zip(self.space.split(total), self.shifts):
                entries.add_(shift)
        return total

    def trace(self) -> float | None:
        total = sum(shift * like.numel() for shift, like in zip(self.shifts, self.space.likes))
        with plain_arithmetic(self.space.widest.device):
            for scale, part in self.parts:
                value = part.trace()
                if value is None:
                    return None
                total += scale * value
        return total

    def power(self, exponent: float) -> "LinearCombination | None":
        if (sole := self.sole_part()) is None:
            return None
        scale, part = sole
        with plain_arithmetic(self.space.widest.device):
            return part.power(exponent, scale, self.shifts)

    def logdet(self) -> float | None:
        if (sole := self.sole_part()) is None:
            return None
        scale, part = sole
        with plain_arithmetic(self.space.widest.device):
            return part.logdet(scale, self.shifts)

    def require_fixed(self) -> None:
        for _, part in self.parts:
            part.require_fixed()

    def __str__(self) -> str:
        terms = [repr(part) if scale == 1 else f"{scale:g} * {part!r}" for scale, part in self.parts]
        if len(set(self.shifts)) > 1:
            terms.append(f"damping from {min(self.shifts):g} to {max(self.shifts):g}")
        elif self.shifts[0]:
            terms.append(f"{self.shifts[0]:g} * I")
        return " + ".join(terms)


class FunctionMap(LinearMap):
    """A user's own product."""

    def __init__(self, product: Callable[[PyTree], PyTree], space: Space, layout: Layout) -> None:
        self.product = product
        self.space = space
        self.layout = layout
        self.precision = max(torch.finfo(like.dtype).eps for like in space.likes)

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        count = len(stacks[0])
        step = 1 if self.layout == "single" else count
        for start in range(0, count, step):
            products = self.multiply([stack[start : start + step] for stack in stacks])
            for out, product in zip(outs, products):
                out[start : start + step].copy_(product.detach()).mul_(scale)

    def multiply(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        """One call of the function."""
        likes = self.space.likes
        # The function may write to its argument.
        copies = [stack.to(like, copy=True) for stack, like in zip(stacks, likes)]
        vectors = Tangents(copies, self.layout, self.layout != "single", self.space.spec, list(range(len(copies))))
        with torch.enable_grad():
            result = self.product(vectors.mirror(copies))
        products = read_tangents(result, likes, self.space.spec, self.layout, "product(V)")
        if products.count != vectors.count:
            raise ValueError(f"product(V) gave {products.count} vectors for {vectors.count}. Return one for each.")
        return products.stacks

    def require_fixed(self) -> None:
        """Products run below all transforms, which would lose such a dependence. So one is run within them."""
        products = []
        # A function that cannot run within a transform, such as one in NumPy, cannot use its values either.
        with suppress(RuntimeError):
            products = self.multiply(
                [torch.ones((1, *t.shape), dtype=t.dtype, device=t.device) for t in self.space.likes]
            )
        for product in products:
            wrappers = list(levels.layers(product))[:-1]
            if levels.is_batched(product) or has_tangent(product) or any(own.requires_grad for own in wrappers):
                raise ValueError(
                    "An Operator is one fixed matrix, but this product function uses a value that a torch.func "
                    "transform follows. Make the Operator outside the transform, or from detached values."
                )

    def __repr__(self) -> str:
        return getattr(self.product, "__name__", type(self.product).__name__)
