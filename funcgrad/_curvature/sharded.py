"""The loss of a model under `fully_shard`, and its products with vectors of which each rank holds a shard.

A product runs as on a plain model, with lazy tensors for parameters and tangents, and one vector at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad._curvature.hessian import HESSIAN, HESSIAN_AND_GRADIENT
from funcgrad._curvature.losses import weighted_losses
from funcgrad._curvature.products import Products, Stack
from funcgrad._curvature.reduce_scatter import ProductSums
from funcgrad._curvature.stream import ObjectiveSource, TermStream, check_params
from funcgrad._curvature.term_products import term_products
from funcgrad._model.parameters import Selection
from funcgrad._model.sharded import ShardedModel
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import Group
from funcgrad._runtime.sharded_vectors import ShardedSpace
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch import levels
from funcgrad._trees.tree import PyTree, matching_name
from funcgrad._verify.sharded import verified_names


class ShardedSource(Unwatched):
    """What an objective is made of. `make(params)` gives it for the model as a plain one."""

    def __init__(
        self,
        sharded: ShardedModel,
        holders: Sequence[object],
        make: Callable[[Selection], ObjectiveSource],
        group: Group,
    ) -> None:
        self.model = sharded.model
        self.holders = holders
        self.group = group
        self.ranks = sharded.ranks
        self.names = list(sharded.values)
        self.given = {
            name: p for name, p in sharded.values.items() if p is not sharded.in_shards(sharded.originals[name])
        }
        """The values that are not the model's own."""
        with sharded.as_plain(holders) as params:
            self.plain = make(params).in_group(sharded.ranks)

    def now(self) -> ShardedModel:
        return ShardedModel(self.model, self.names, self.group)

    def params(self) -> dict[str, Tensor]:
        values = self.now().values
        return {name: self.given[name] if name in self.given else values[name].detach() for name in self.names}

    def check(self, params: PyTree) -> list[str]:
        """The names of the parameters that `params` gives."""
        check_params(params, self.plain.bound.values)
        return [matching_name(name, self.names) for name in params]

    @contextmanager
    def at(self, params: PyTree, copies: bool = False) -> Iterator["ShardedPass"]:
        sharded = self.now()
        names = self.check(params)
        values = {**self.given, **dict(zip(names, params.values()))}
        with sharded.as_plain(self.holders, values, copies) as lazy, levels.outside_inference_mode():
            bound = self.plain.bound.with_values(lazy, originals=lazy)
            point = {name: lazy[name].detach() for name in names}
            defaults = {name: p.detach() for name, p in lazy.items()}
            source = replace(self.plain, bound=bound, ranks=sharded.ranks)
            yield ShardedPass(TermStream(source, defaults, point, attached=False), point, sharded.space(params))


@dataclass(frozen=True)
class ShardedPass:
    """One pass over the data at the lazy parameters `point`."""

    stream: TermStream
    point: dict[str, Tensor]
    space: ShardedSpace

    def as_params(self, leaves: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.point, leaves))

    def scalar(self) -> Tensor:
        """A zero for adding up losses."""
        return max((own.empty(0) for own in self.space.shardings), key=Tensor.element_size).new_zeros(())

    def lazy_stacks(self, stacks: Sequence[Tensor]) -> list[Stack]:
        pairs = zip(self.space.shardings, stacks)
        return [_LazyStack([sharding.lazy(shard)[None] for shard in stack]) for sharding, stack in pairs]

    def products(self) -> Products:
        return Products(list(self.point.values()), 1, False, self.stream.model)

    def sums(self) -> ProductSums:
        # Verification reads a product's whole gradients from its outcome only if it has room for them all.
        has_room = len(verified_names(self.stream.source.bound, self.point)) == len(self.point)
        return ProductSums(self.space, list(self.point.values()), has_room)

    def value(self) -> Tensor:
        total = self.scalar()
        with torch.no_grad():
            for loss, weight in weighted_losses(self.stream, self.point, total):
                total += loss.to(total) * weight if weight else 0
        self.stream.all_reduce([total])
        return total / self.stream.divisor()

    def hvp(self, stacks: Sequence[Tensor], with_gradient: bool, progress: bool = False) -> tuple[Tensor, list[Tensor]]:
        """The loss, and the shards of the products. With `with_gradient`, the gradient follows as one more row."""
        stream, count = self.stream, len(stacks[0])
        matrix = HESSIAN_AND_GRADIENT if with_gradient else HESSIAN
        vectors = self.lazy_stacks(stacks)
        products = self.products()
        sums = self.sums()
        value = self.scalar()
        batches = stream.source.batch_count()

        def add_products() -> None:
            value.zero_()
            terms = (sums.term(term, matrix, applies_weight=True) for term in stream)
            with (
                products.differentiator.grad_mode(),
                progress_bar(progress, batches and batches * count, "product") as advance,
            ):
                for done, weight in term_products(products, matrix, terms, self.as_params, vectors, advance):
                    sums.add(done.result.uses, weight)
                    if done.items.start == 0:
                        value.add_(done.result.values[0][0].to(value) * weight)
            stream.all_reduce([value])

        shardings = self.space.shardings
        totals = sums.fill([own.empty(count + with_gradient) for own in shardings], count, add_products)
        divisor = stream.divisor()
        return value / divisor, [total.div_(divisor).to(own.dtype) for total, own in zip(totals, shardings)]


@dataclass(frozen=True)
class _LazyStack:
    """One parameter's lazy stacks of one vector each. Torch would copy a tangent that is a part of a larger one."""

    rows: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, vectors: slice) -> Tensor:
        (row,) = self.rows[vectors]
        return row
