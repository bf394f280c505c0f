"""The matrices that an `Operator` adds up."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcgrad._linalg.space import Space, joined
from funcgrad._runtime.ranks import Ranks
from funcgrad._trees.layouts import Layout, Tangents, read_tangents


class LinearMap:
    space: Space
    precision: float
    """The machine epsilon of the coarsest arithmetic in a product."""
    ranks: Ranks | None = None

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        """Overwrite `outs` with `scale` times the products. Each row of an out is contiguous."""
        raise NotImplementedError

    def save(self, matrix: "Sum", file: Any) -> None:
        """Write a whole sum, of which this is the first part."""
        raise ValueError(
            "An Operator made from a function cannot be saved, since a file holds no code. Save the operators that "
            "hessian_operator, ggn_operator and empirical_fisher_operator return, or the tensor from to_dense()."
        )


class Sum(NamedTuple):
    """`shift` times the identity, plus each part times its scale."""

    space: Space
    parts: tuple[tuple[float, LinearMap], ...]
    shift: float = 0.0

    @property
    def ranks(self) -> Ranks | None:
        return next((part.ranks for _, part in self.parts if part.ranks), None)

    @property
    def precision(self) -> float:
        return max(part.precision for _, part in self.parts)

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor]) -> None:
        for i, (scale, part) in enumerate(self.parts):
            fits = part.space.shapes == self.space.shapes
            if fits and i == 0:
                part.write(outs, stacks, scale)
                continue
            if fits:
                products = [out.new_empty(out.shape) for out in outs]
                part.write(products, stacks, scale)
            else:
                rows = outs[0].new_empty(len(outs[0]), self.space.size)
                part.write(part.space.split(rows), part.space.split(joined(stacks)), scale)
                products = self.space.split(rows)
            for out, product in zip(outs, products):
                out.add_(product) if i else out.copy_(product)
        for out, stack in zip(outs, stacks) if self.shift else ():
            out.add_(stack.to(out), alpha=self.shift)


class Function(LinearMap):
    """A user's own product."""

    def __init__(self, product: Callable[[Any], Any], space: Space, layout: Layout) -> None:
        self.product, self.space, self.layout = product, space, layout
        self.precision = max(torch.finfo(like.dtype).eps for like in space.likes)

    def write(self, outs: list[Tensor], stacks: Sequence[Tensor], scale: float) -> None:
        likes, spec, count = self.space.likes, self.space.spec, len(stacks[0])
        step = 1 if self.layout == "single" else count
        for start in range(0, count, step):
            # Copies, since the function may write to its argument.
            own = [stack[start : start + step].to(like, copy=True) for stack, like in zip(stacks, likes)]
            vectors = Tangents(own, self.layout, self.layout != "single", spec, list(range(len(own)))).mirror(own)
            with torch.enable_grad():
                result = self.product(vectors)
            products = read_tangents(result, likes, spec, self.layout, "product(V)")
            if products.count != step:
                raise ValueError(f"product(V) gave {products.count} vectors for {step}. Return one for each.")
            for out, product in zip(outs, products.stacks):
                out[start : start + step].copy_(product.detach()).mul_(scale)

    def __repr__(self) -> str:
        return getattr(self.product, "__name__", type(self.product).__name__)
