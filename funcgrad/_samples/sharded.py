"""Reductions on a model under `fully_shard`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch.distributed as dist
from torch import Tensor

from funcgrad._model.sharded import ShardedModel, is_sharded, ranks_of
from funcgrad._runtime.ranks import fail_together
from funcgrad._runtime.sharded_vectors import ShardedSpace

P = ParamSpec("P")
T = TypeVar("T")


def accepts_sharded_model(reduction: Callable[P, T]) -> Callable[P, T]:
    """As `accepts_group`. The reduction sees a sharded model as a plain one, with a `ShardedSpace` as its group."""
    signature = inspect.signature(reduction)

    @functools.wraps(reduction)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        model = args[0] if args else kwargs.get("model")
        with fail_together(ranks_of(model, kwargs.get("group"))):  # type: ignore[arg-type]
            if not is_sharded(model):
                return reduction(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            given = bound.arguments
            sharded = ShardedModel(model, given.get("params"), given.get("group"))
            given["group"] = sharded.space(sharded.values)
            with sharded.as_plain([given.get("loss"), given.get("forward")]) as given["params"]:
                return reduction(*bound.args, **bound.kwargs)

    return call


class ShardedMoments:
    """This rank's shards of each parameter's mean and sum of squared deviations, over the samples of all ranks.

    Sets of samples are joined as by Chan et al.: their squared deviations add up, once each set's are taken from the
    joint mean, which adds `count * (mean - joint mean) ** 2` to them.
    """

    def __init__(self, space: ShardedSpace) -> None:
        self.ranks = space.ranks
        self.shardings = space.shardings
        self.counts = [0] * len(space.shardings)
        self.means = [sharding.empty().zero_() for sharding in space.shardings]
        self.deviations = [sharding.empty().zero_() for sharding in space.shardings]
        self.own_count = 0
        """The number of samples in this rank's request."""
        for sharding, mean in zip(self.shardings, self.means):
            sharding.reserve(mean, sharding.sum_dtype, 3)
        self.ranks.reducer = self._join

    def add(self, index: int, count: int, mean: Tensor, deviations: Tensor) -> None:
        """The whole moments of one parameter, over some of this rank's samples."""
        shape = self.shardings[index].shape
        self.own_count = count
        self.ranks.reduce(index, mean.view(shape), deviations.view(shape))

    def _join(self, index: int, tensors: Sequence[Tensor]) -> None:
        mesh, sharding = self.ranks.mesh, self.shardings[index]
        mean, deviations = tensors or (None, None)
        count = self.own_count if tensors else 0
        added = sum(mesh.all_gather_int(count, mesh.shard_group))
        earlier = self.counts[index]
        self.counts[index] += added
        for rows, (joint, squares, spare) in sharding.blocks(self.means[index], sharding.sum_dtype, 3):
            dist.all_reduce(sharding.pack(mean, rows, joint).mul_(count / added), group=mesh.shard_group)
            shift = sharding.pack(mean, rows, spare).sub_(joint)
            mesh.reduce_scatter(sharding.pack(deviations, rows, squares).addcmul_(shift, shift, value=count))
            running_mean, added_mean = sharding.own_rows(self.means[index], rows, joint)
            running_deviations, added_deviations = sharding.own_rows(self.deviations[index], rows, squares)
            shift = added_mean.sub_(running_mean)
            running_deviations.add_(added_deviations).addcmul_(shift, shift, value=earlier * added / (earlier + added))
            running_mean.add_(shift, alpha=added / (earlier + added))

    def finish(self) -> int:
        """Once all ranks have added their samples: join the replicas of hybrid sharding, and return the count."""
        self.ranks.barrier("finish moments")
        mesh, count = self.ranks.mesh, self.counts[0]
        if mesh.replica_group is None:
            return count
        total = sum(mesh.all_gather_int(count, mesh.replica_group))
        for mean, deviations in zip(self.means, self.deviations):
            joint = mean * (count / max(total, 1))
            self.ranks.barrier("join replicas")
            dist.all_reduce(joint, group=mesh.replica_group)
            shift = mean.sub_(joint)
            dist.all_reduce(deviations.addcmul_(shift, shift, value=count), group=mesh.replica_group)
            mean.copy_(joint)
        return total
