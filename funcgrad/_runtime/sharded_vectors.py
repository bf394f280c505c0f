"""Vectors in the parameter space of a sharded model, as users pass them and as each rank holds them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._runtime.sharded_ranks import ShardedRanks
from funcgrad._runtime.shards import Sharding
from funcgrad._torch.parallel import is_dtensor
from funcgrad._trees.layouts import Layout, Tangents, read_tangents, split_rows, tensor_leaves
from funcgrad._trees.tree import PyTree, Spec, flatten


@dataclass(frozen=True)
class ShardedTangents(Tangents):
    """Its stacks are this rank's shards. Every rank must call `mirror`, and only on stacks that are filled."""

    shardings: Sequence[Sharding]

    def mirror(self, stacks: Sequence[Tensor]) -> PyTree:
        pairs = list(zip(self.shardings, stacks))
        if self.layout == "flat":
            return super().mirror([sharding.gathered(stack) for sharding, stack in pairs])
        leaves = [sharding.as_parameter(stack if self.has_axis else stack[0]) for sharding, stack in pairs]
        return self.spec.unflatten([leaves[i] for i in self.order])


@dataclass(frozen=True)
class ShardedSpace:
    """Some parameters of a sharded model."""

    shardings: Sequence[Sharding]
    spec: Spec

    @property
    def ranks(self) -> ShardedRanks:
        return self.shardings[0].ranks

    def whole_likes(self) -> list[Tensor]:
        """One for each parameter, with no memory of its own."""
        device = self.ranks.mesh.device
        return [torch.zeros((), dtype=own.dtype, device=device).expand(own.shape) for own in self.shardings]

    def read(self, V: PyTree, layout: Layout, name: str) -> ShardedTangents:
        """As `read_tangents`, for leaves that are DTensors, or plain tensors that are the same on all ranks."""
        leaves, spec = tensor_leaves(V, name)
        if any(is_dtensor(leaf) and leaf.device_mesh != self.ranks.mesh.device_mesh for leaf in leaves):
            raise ValueError(f"{name} has a DTensor on another mesh than the model's. Make it like the parameters.")
        shapes = spec.unflatten([torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") for leaf in leaves])
        whole = read_tangents(shapes, self.whole_likes(), self.spec, layout, name)
        if whole.layout == "flat":
            if is_dtensor(leaves[0]):
                raise ValueError(f"{name} is a flat DTensor. Pass a dict of DTensors like the parameters.")
            leaves = split_rows(leaves[0].t(), [own.shape for own in self.shardings])
        else:
            leaves = [leaf for _, leaf in sorted(zip(whole.order, leaves), key=lambda pair: pair[0])]
        shards = [sharding.shard_of(leaf) for sharding, leaf in zip(self.shardings, leaves)]
        self.ranks.require_equal_copies(shards, flatten(V)[0], f"The tensors of {name}")
        stacks = shards if whole.has_axis else [shard[None] for shard in shards]
        return ShardedTangents(stacks, whole.layout, whole.has_axis, whole.spec, whole.order, self.shardings)

    def lazy(self, V: PyTree, layout: Layout, name: str) -> PyTree:
        """`V` by parameter, as whole tensors in float32 or better that are gathered when they are read."""
        given = self.read(V, layout, name)
        shards = given.stacks if given.has_axis else [stack[0] for stack in given.stacks]
        return self.spec.unflatten([own.lazy(shard, own.sum_dtype) for own, shard in zip(self.shardings, shards)])

    def as_parameters(self, shards: Sequence[Tensor]) -> PyTree:
        return self.spec.unflatten([sharding.as_parameter(own) for sharding, own in zip(self.shardings, shards)])

    def own_part(self, rows: Tensor) -> Tensor:
        """From whole flat rows `(k, n)` to this rank's."""
        stacks = split_rows(rows, [own.shape for own in self.shardings])
        return torch.cat([own.own_part(stack).flatten(1) for own, stack in zip(self.shardings, stacks)], 1)

    def gathered(self, rows: Tensor) -> Tensor:
        """The inverse of `own_part`."""
        stacks = split_rows(rows, [torch.Size(own.local_shape) for own in self.shardings])
        wholes = [own.gathered(stack) for own, stack in zip(self.shardings, stacks)]
        return torch.cat([whole.reshape(len(rows), -1) for whole in wholes], 1)
