"""Run a model under `fully_shard` as a plain one, whose parameters are gathered only while an operation reads them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn

from funcgrad._model import parameters
from funcgrad._runtime.interrupts import Undo
from funcgrad._runtime.ranks import Group
from funcgrad._runtime.sharded_ranks import ShardedRanks, working_bytes
from funcgrad._runtime.shards import Mesh, Sharding
from funcgrad._state import module_locks
from funcgrad._state.snapshot import Snapshot
from funcgrad._torch import fsdp, levels, parallel
from funcgrad._torch.fsdp import ManagedParameter
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree


def is_sharded(model: object) -> TypeGuard[nn.Module]:
    is_distributed = dist.is_available() and dist.is_initialized()
    return is_distributed and isinstance(model, nn.Module) and any(map(parallel.is_fsdp2, model.modules()))


class ShardedModel:
    """The model as it is now, with some of its parameters selected. Making one takes no collective."""

    def __init__(self, model: nn.Module, params: parameters.Selection, group: Group) -> None:
        self.model = model
        self.managed = fsdp.managed_parameters(model)
        self.originals, values = parameters.select(model, params)
        self.values = {name: self.in_shards(value) for name, value in values.items()}
        """DTensors, but for parameters that FSDP leaves whole."""
        self.mesh = self.supported_mesh(group)
        self.shardings = {name: self.sharding_of(p) for name, p in self.originals.items()}

    def in_shards(self, value: Tensor) -> Tensor:
        return self.managed[id(value)].sharded if id(value) in self.managed else value

    def supported_mesh(self, group: Group) -> Mesh:
        if not self.managed:
            raise ValueError("fully_shard (FSDP2) manages none of the model's parameters. Pass a model without it.")
        first = next(iter(self.managed.values()))
        for name, parameter in self.model.named_parameters():
            if reason := self.obstacle(parameter, first, name in self.originals):
                raise ValueError(f"{name} {reason}.")
        mesh = Mesh(first.sharded.device_mesh, first.device)
        ranks_of = dist.get_process_group_ranks
        if group is not None and not (isinstance(group, dist.ProcessGroup) and ranks_of(group) == ranks_of(mesh.group)):
            raise ValueError(
                "The model is sharded by fully_shard (FSDP2), so the group is its mesh's. Leave out group=."
            )
        return mesh

    def obstacle(self, parameter: Tensor, first: ManagedParameter, is_selected: bool) -> str | None:
        own = self.managed.get(id(parameter))
        if parallel.is_dtensor(parameter) if own is None else own.is_tensor_parallel:
            return "is under tensor parallelism, which funcgrad does not support. Shard the model by fully_shard alone"
        if is_selected and parameter.is_complex():
            return "is complex, which funcgrad does not support in a sharded model. Leave it out with params="
        if own is None:
            return None
        if own.sharded.device_mesh != first.sharded.device_mesh or not own.sharded.placements[-1].is_shard():
            return "is not sharded over the mesh of the other parameters. Give every fully_shard call the same mesh"
        if own.sharded.is_meta:
            return "is on the meta device. Call model.to_empty() and load its values first"
        if not own.has_plain_shard:
            return "is a tensor subclass, as in float8 training, which funcgrad cannot gather. Shard plain tensors"
        if is_selected and own.is_offloaded:
            return "is offloaded by FSDP's CPUOffloadPolicy. Shard it without that, or leave it out with params="
        return None

    def sharding_of(self, parameter: Tensor) -> Sharding:
        own = self.managed.get(id(parameter))
        if own is None:
            wide = torch.promote_types(parameter.dtype, torch.float32)
            return Sharding(self.mesh, parameter.shape, None, parameter.dtype, parameter.dtype, wide)
        sharded = own.sharded
        wide = torch.promote_types(
            torch.promote_types(own.compute_dtype, torch.float32), own.reduce_dtype or torch.half
        )
        axis = sharded.placements[-1].dim  # type: ignore[attr-defined]
        return Sharding(self.mesh, sharded.shape, axis, sharded.dtype, own.compute_dtype, wide)

    @contextmanager
    def as_plain(
        self, holders: Iterable[object], values: Mapping[str, Tensor] = {}, copies: bool = False
    ) -> Iterator[tuple[ShardedRanks, dict[str, Tensor]]]:
        """Inside, the model and the `holders` have lazy tensors for parameters. It gives the selected ones.

        `values` replace some of them. With `copies`, later changes to the model do not reach the lazy tensors.
        """
        if levels.depth():
            raise ValueError("A call on a model under fully_shard (FSDP2) cannot run inside a torch.func transform.")
        given = {id(self.originals[name]): value for name, value in {**self.values, **values}.items()}
        held = [p for p in self.model.parameters() if id(p) in self.managed or id(p) in given]
        shardings = list(map(self.sharding_of, held))
        sizes = [own.shape.numel() * own.compute_dtype.itemsize for own in shardings]
        ranks = ShardedRanks(self.mesh, self.shardings, working_bytes(sizes))
        substitutes: dict[int, Tensor] = {}
        with levels.outside_inference_mode():
            wanted = [given.get(id(p), self.in_shards(p)) for p in held]
            read = lambda: [sharding.shard_of(value) for sharding, value in zip(shardings, wanted)]
            shards = ranks.read_alike(read, wanted, "The parameters")
            for parameter, sharding, shard in zip(held, shardings, shards):
                lazy = ranks.lazy(sharding, shard.clone() if copies else shard)
                substitute = nn.Parameter(lazy, self.in_shards(parameter).requires_grad)
                substitutes[id(parameter)] = substitutes[id(self.in_shards(parameter))] = substitute
        with module_locks.held(list(self.model.modules())), ranks.temporarily():
            detachment = fsdp.Detachment(self.model, _cast)
            with Undo(detachment.undo):
                detachment.apply()
                snapshot = Snapshot([self.model, *holders])
                with Undo(snapshot.restore):
                    snapshot.substitute(substitutes)
                    yield ranks, {name: substitutes[id(p)] for name, p in self.originals.items()}


def _cast(values: PyTree, dtype: torch.dtype | None, device: torch.device | None) -> PyTree:
    if not (dtype or device):
        return values
    changed = {}
    for tensor in tree.tensors(values):
        moved = tensor.to(device or tensor.device, dtype if dtype and tensor.is_floating_point() else tensor.dtype)
        if moved is not tensor:
            changed[id(tensor)] = moved
    return tree.map_tensors(lambda t: changed.get(id(t), t), values) if changed else values
