"""The objective of a sharded model as a differentiable function.

No rank could keep a graph of the whole model. So the loss, its gradient and its Hessian product are three kernels on
the shards of the parameters. Each is the derivative of the one before, and makes its own pass over the data.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._curvature.sharded import ShardedSource
from funcgrad._errors import TransformError
from funcgrad._primitives.collectives import all_reduce_sum, shared
from funcgrad._primitives.kernel import BatchedKernel, Kernel, Tensors, VmapInfo, batch_axis_first
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.ranks import fail_together
from funcgrad._runtime.shards import Sharding
from funcgrad._state.random import RandomState
from funcgrad._torch import levels
from funcgrad._torch.parallel import is_dtensor
from funcgrad._trees import tree
from funcgrad._verify.isolation import outside_the_call


def sharded_loss(source: ShardedSource, params: Mapping[str, Tensor]) -> Tensor:
    if not (levels.depth() or levels.in_plain_forward_mode() or any(map(levels.is_tracked, tree.tensors(params)))):
        with source.at(params) as sharded_pass:
            return sharded_pass.value()
    point = _Point(source, source.check(params))
    return _Loss(point)(*map(_local_shard, point.shardings, params.values()))[0]


@dataclass(frozen=True)
class _Reshard(BatchedKernel):
    """Either takes the shard of a DTensor or a whole tensor, or makes that again. The gradient of each is the other."""

    sharding: Sharding
    takes_shard: bool
    is_whole: bool
    """Whether the parameter is given as a plain tensor."""

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with fail_together(self.sharding.ranks):
            if self.takes_shard:
                return (self.sharding.shard_of(inputs[0]).clone(),)
            join = self.sharding.gathered if self.is_whole else self.sharding.as_parameter
            return (join(inputs[0]).clone(),)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return _Reshard(self.sharding, not self.takes_shard, self.is_whole)(*cotangents)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self(*tangents)


def _local_shard(sharding: Sharding, value: Tensor) -> Tensor:
    return _Reshard(sharding, takes_shard=True, is_whole=not is_dtensor(levels.physical(value)))(value)[0]


class _Point:
    """What the three kernels of one call share."""

    def __init__(self, source: ShardedSource, names: list[str]) -> None:
        sharded = source.now()
        self.source = source
        self.names = names
        self.shardings = [sharded.sharding_of(sharded.originals[name]) for name in names]
        self.ranks = sharded.ranks
        self.shard_group = sharded.ranks.mesh.shard_group
        self.random = RandomState(sharded.originals.values())
        self.autocast = autocast.context_factory([sharded.ranks.mesh.device])
        self.values: list[float] = []

    @contextmanager
    def isolated(self, shards: Tensors) -> Iterator[dict[str, Tensor]]:
        with outside_the_call(), fail_together(self.ranks), self.autocast():
            yield {name: own.as_parameter(shard) for name, own, shard in zip(self.names, self.shardings, shards)}

    def value(self, shards: Tensors) -> Tensor:
        self.random.rewind()
        with self.isolated(shards) as params, self.source.at(params) as sharded_pass:
            value = sharded_pass.value()
            self.values.append(float(value))
        return value

    def derivatives(self, shards: Tensors, vector: Tensors, with_gradient: bool) -> tuple[Tensor, ...]:
        """The gradient, or else the product."""
        with self.random.replayed(), self.isolated(shards) as params, self.source.at(params) as sharded_pass:
            value, stacks = sharded_pass.hvp([part[None] for part in vector], with_gradient)
            eps = max(
                torch.finfo(dtype).eps for dtype in autocast.dtypes_used(sharded_pass.point.values(), value.device)
            )
            if value.isfinite() and not any(math.isclose(value, own, rel_tol=eps**0.5) for own in self.values):
                raise TransformError(
                    "The loss of a sharded model is computed again for its derivative, and has changed since the call. "
                    "Differentiate it before the model or the data change, or call funcgrad.grad_and_hvp."
                )
            return tuple(stack[-1].clone() for stack in stacks)


class _OnShards(Kernel):
    def __init__(self, point: _Point) -> None:
        self.point = point

    def vmap(self, info: VmapInfo, in_dims: Sequence[int | None], inputs: Tensors) -> Tensors:
        with fail_together(self.point.ranks):
            stacks = [batch_axis_first(t, axis, info.batch_size) for t, axis in zip(inputs, in_dims)]
            return [torch.stack(results) for results in zip(*(self(*entry) for entry in zip(*stacks)))]


class _Loss(_OnShards):
    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (self.point.value(inputs),)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        with fail_together(self.point.ranks):
            (factor,) = shared(self.point.ranks, self.point.shard_group, cotangents)
            return [part * factor.to(part) for part in _Gradient(self.point)(*saved)]

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return _Dot(self.point)(*_Gradient(self.point)(*saved), *_or_zeros(tangents, saved))


class _Dot(Kernel):
    """(two vectors' shards) -> their inner product"""

    def __init__(self, point: _Point) -> None:
        self.point = point

    def formula(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(inputs) // 2
        with fail_together(self.point.ranks):
            parts = [(a * b).sum(dtype=wide_dtype(a.dtype)) for a, b in zip(inputs, inputs[count:])]
            return (all_reduce_sum(self.point.ranks, self.point.shard_group, torch.stack(parts).sum()),)


class _Gradient(_OnShards):
    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.point.derivatives(inputs, inputs, with_gradient=True)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return self.jvp(saved, cotangents)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        with fail_together(self.point.ranks):
            return _HessianProduct(self.point)(*saved, *_or_zeros(tangents, saved))


class _HessianProduct(_OnShards):
    """(parameters, vector) -> product"""

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(inputs) // 2
        return self.point.derivatives(inputs[:count], inputs[count:], with_gradient=False)

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        return self.jvp(saved, cotangents)

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        raise TransformError(
            "The objective of a model under fully_shard (FSDP2) has two derivatives and no more. For a third, give "
            "each rank the whole model and pass group=."
        )


def _or_zeros(tangents: Tensors, likes: Tensors) -> list[Tensor]:
    return [torch.zeros_like(like) if tangent is None else tangent for tangent, like in zip(tangents, likes)]
