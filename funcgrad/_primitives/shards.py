"""From a parameter to this rank's shard of it, as a block that every transform can follow."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from funcgrad._primitives.kernel import BatchedKernel, Tensors
from funcgrad._runtime.shards import Sharding
from funcgrad._torch import levels
from funcgrad._torch.parallel import is_dtensor


@dataclass(frozen=True)
class _Reshard(BatchedKernel):
    """Either takes the shard of a DTensor or a whole tensor, or makes that again. The gradient of each is the other."""

    sharding: Sharding
    takes_shard: bool
    is_whole: bool
    """Whether the parameter is given as a plain tensor."""

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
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


def local_shard(sharding: Sharding, value: Tensor) -> Tensor:
    return _Reshard(sharding, takes_shard=True, is_whole=not is_dtensor(levels.physical(value)))(value)[0]
