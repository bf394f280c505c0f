"""The loss of a model under `fully_shard`, and its products with vectors of which each rank holds a shard.

A product runs as on a plain model, with lazy tensors for parameters and tangents. It gives factors, from which one
parameter's part is materialised at a time and reduce-scattered.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad._curvature.hessian import HESSIAN, HESSIAN_AND_GRADIENT
from funcgrad._curvature.losses import weighted_losses
from funcgrad._curvature.products import Products
from funcgrad._curvature.stream import ObjectiveSource, TermStream, check_params
from funcgrad._curvature.term_products import term_products
from funcgrad._factors.factors import Uses, write_rows
from funcgrad._model.parameters import Selection
from funcgrad._model.sharded import ShardedModel
from funcgrad._rules import scope
from funcgrad._rules.checkpoint import without_checkpoints
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import Group
from funcgrad._runtime.sharded_ranks import ShardedSums
from funcgrad._runtime.sharded_vectors import ShardedSpace
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch import levels
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree, matching_name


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
        self.names = list(sharded.values)
        self.given = {
            name: p for name, p in sharded.values.items() if p is not sharded.in_shards(sharded.originals[name])
        }
        """The values that are not the model's own."""
        with sharded.as_plain(holders) as (ranks, params):
            self.plain = ranks.made_alike(lambda: make(params), lambda source: source.bound.identity())
            self.plain.join(ranks)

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
        names = self.check(params)
        sharded = self.now()
        values = {**self.given, **dict(zip(names, params.values()))}
        with sharded.as_plain(self.holders, values, copies) as (ranks, lazy), levels.outside_inference_mode():
            bound = self.plain.bound.with_values(lazy, originals=lazy)
            point = {name: lazy[name].detach() for name in names}
            defaults = {name: p.detach() for name, p in lazy.items()}
            stream = TermStream(replace(self.plain, bound=bound, ranks=ranks), defaults, point, attached=False)
            spec = tree.flatten(dict(params))[1]
            yield ShardedPass(stream, point, ShardedSpace(ranks, [sharded.shardings[name] for name in names], spec))


@dataclass(frozen=True)
class ShardedPass:
    """One pass over the data at the lazy parameters `point`."""

    stream: TermStream
    point: dict[str, Tensor]
    space: ShardedSpace

    def as_params(self, leaves: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.point, leaves))

    def all_reduce_on_exit(self, sums: Sequence[Tensor] = ()) -> AbstractContextManager[None]:
        return self.stream.all_reduce_on_exit(sums, [self.scalar()])

    def scalar(self) -> Tensor:
        """A zero for adding up losses."""
        return max((own.empty(0) for own in self.space.shardings), key=Tensor.element_size).new_zeros(())

    def lazy_vectors(self, stacks: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each vector, a stack of one for each parameter. Torch would copy a tangent that is part of more."""
        ranks, shardings = self.space.ranks, self.space.shardings
        return [[ranks.lazy(own, shard)[None] for own, shard in zip(shardings, vector)] for vector in zip(*stacks)]

    def products(self) -> Products:
        return Products(list(self.point.values()), 1, False, self.stream.model)

    @functools.cached_property
    def keeps_checkpoints(self) -> bool:
        """A checkpoint gives whole gradients in place of factors. They may take as much memory as a rank's shard."""
        whole = sum(p.nbytes for p in self.stream.model.parameters())
        return sum(p.nbytes for p in self.point.values()) <= whole / self.space.ranks.mesh.shards

    def product_rules(self) -> AbstractContextManager[object]:
        return scope.changed(rules=scope.current().rules if self.keeps_checkpoints else without_checkpoints())

    def value(self) -> Tensor:
        total = self.scalar()
        with torch.no_grad(), self.all_reduce_on_exit([total]):
            for loss, weight in weighted_losses(self.stream, self.point, total):
                total += loss.to(total) * weight if weight else 0
        return total / self.stream.divisor()

    def hvp(self, stacks: Sequence[Tensor], with_gradient: bool, progress: bool = False) -> tuple[Tensor, list[Tensor]]:
        """The loss, and the shards of the products. With `with_gradient`, the gradient follows as one more row."""
        stream, count = self.stream, len(stacks[0])
        lazy = [_LazyStack(rows) for rows in zip(*self.lazy_vectors(stacks))] if count else stacks
        matrix = HESSIAN_AND_GRADIENT if with_gradient else HESSIAN
        products = self.products()
        value = self.scalar()
        shardings = self.space.shardings
        sums = ShardedSums(self.space.ranks, shardings, [own.empty(count + with_gradient) for own in shardings])
        batches = stream.source.batch_count()
        with (
            products.differentiator.grad_mode(),
            progress_bar(progress, batches and batches * count, "product") as advance,
            self.product_rules(),
            self.all_reduce_on_exit([value]),
        ):
            for done, weight in term_products(products, matrix, stream, self.as_params, lazy, advance):
                values, uses = done.result
                add_factors(sums, [use for use in uses if use[0] >= 0], done.items.start, weight)
                if not done.items.start:
                    add_factors(sums, [(~i, factors) for i, factors in uses if i < 0], count, weight)
                    value += values[0][0].to(value) * weight
        divisor = stream.divisor()
        return value / divisor, [total.div_(divisor).to(own.dtype) for total, own in zip(sums.finish(), shardings)]


@dataclass(frozen=True)
class _LazyStack:
    """One parameter's lazy stacks of one vector each, for products that run one vector at a time."""

    rows: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, vectors: slice) -> Tensor:
        (row,) = self.rows[vectors]
        return row


def add_factors(sums: ShardedSums, uses: Uses, row: int, weight: float = 1.0) -> None:
    """A batch whose labels are all ignored has no weight, and may have factors of NaN."""
    if not weight:
        return
    by_parameter: Mapping[int, Uses] = defaultdict(list)
    for index, factors in uses:
        by_parameter[index].append((0, factors))
    for index in sorted(by_parameter):
        whole = sums.empty(index)
        with without_autocast(whole.device):
            write_rows(by_parameter[index], [whole[None]])
        sums.add(index, whole if weight == 1 else whole.mul_(weight), row)
        del whole
