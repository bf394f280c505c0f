"""Run a model under `fully_shard` as a plain one, whose parameters are gathered only while an operation reads them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn

from funcgrad._model import parameters
from funcgrad._model.parallelism import require_no_other_library
from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.interrupts import Undo
from funcgrad._runtime.mesh import Mesh
from funcgrad._runtime.ranks import Group, Ranks
from funcgrad._runtime.sharded_ranks import ShardedRanks, working_bytes
from funcgrad._runtime.sharded_vectors import ShardedSpace
from funcgrad._runtime.shards import Sharding
from funcgrad._state import module_locks
from funcgrad._state.snapshot import Snapshot
from funcgrad._torch import fsdp, levels, parallel
from funcgrad._torch.fsdp import ManagedParameter
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree, matching_name


def is_sharded(model: object) -> TypeGuard[nn.Module]:
    is_distributed = dist.is_available() and dist.is_initialized()
    return is_distributed and isinstance(model, nn.Module) and any(map(parallel.is_fsdp2, model.modules()))


def ranks_of(model: object, group: Group) -> Ranks | None:
    """Those that make a call on the model together, whatever its other arguments are."""
    if is_sharded(model):
        return ShardedRanks(_mesh_of(model, fsdp.managed_parameters(model)), cache_bytes=0)
    return Ranks.of(group, model)


def _mesh_of(model: nn.Module, managed: Mapping[int, ManagedParameter]) -> Mesh:
    """What this refuses is the same on all ranks, so none waits for another."""
    if not managed:
        raise ValueError("fully_shard (FSDP2) manages none of the model's parameters. Pass a model without it.")
    first = next(iter(managed.values()))
    for name, parameter in model.named_parameters():
        own = managed.get(id(parameter))
        if parallel.is_dtensor(parameter) if own is None else own.is_tensor_parallel:
            raise ValueError(
                f"{name} is under tensor parallelism, which funcgrad does not support. Shard the model by fully_shard "
                f"alone."
            )
        if own and (own.sharded.device_mesh != first.sharded.device_mesh or not own.sharded.placements[-1].is_shard()):
            raise ValueError(
                f"{name} is not sharded over the mesh of the other parameters. Give every fully_shard call the same "
                f"mesh."
            )
    return Mesh(first.sharded.device_mesh, first.device)


class ShardedModel:
    """The model as it is now, with some of its parameters selected. Making one takes no collective."""

    def __init__(self, model: nn.Module, params: parameters.Selection, group: Group) -> None:
        # The marks of other libraries do not pass to the lazy parameters.
        for name, module in model.named_modules():
            require_no_other_library(name, module)
        self.model = model
        self.managed = fsdp.managed_parameters(model)
        self.originals, values = parameters.select(model, params)
        self.values = {name: self.in_shards(value) for name, value in values.items()}
        """DTensors, but for parameters that FSDP leaves whole."""
        selected = set(map(id, self.originals.values()))
        self.held = [p for p in model.parameters() if id(p) in self.managed or id(p) in selected]
        """The parameters that become lazy."""
        sizes = [p.numel() * self.compute_dtype(p).itemsize for p in self.held]
        self.ranks = ShardedRanks(self.supported_mesh(group), working_bytes(sizes))

    def space(self, params: Mapping[str, Tensor]) -> ShardedSpace:
        """That of some of the selected parameters, with the keys of `params`."""
        originals = [self.originals[matching_name(name, self.originals)] for name in params]
        return ShardedSpace(list(map(self.sharding_of, originals)), tree.flatten(dict(params))[1])

    def compute_dtype(self, parameter: Tensor) -> torch.dtype:
        return self.managed[id(parameter)].compute_dtype if id(parameter) in self.managed else parameter.dtype

    def in_shards(self, value: Tensor) -> Tensor:
        return self.managed[id(value)].sharded if id(value) in self.managed else value

    def supported_mesh(self, group: Group) -> Mesh:
        mesh = _mesh_of(self.model, self.managed)
        for name, parameter in self.model.named_parameters():
            if reason := self.obstacle(parameter, name in self.originals):
                raise ValueError(f"{name} {reason}.")
        members = dist.get_process_group_ranks
        if group is not None and not (isinstance(group, dist.ProcessGroup) and members(group) == members(mesh.group)):
            raise ValueError(
                "The model is sharded by fully_shard (FSDP2), so the group is its mesh's. Leave out group=."
            )
        return mesh

    def obstacle(self, parameter: Tensor, is_selected: bool) -> str | None:
        own = self.managed.get(id(parameter))
        if is_selected and parameter.is_complex():
            return "is complex, which funcgrad does not support in a sharded model. Leave it out with params="
        if own is None:
            return None
        if own.sharded.is_meta:
            return "is on the meta device. Call model.to_empty() and load its values first"
        if not own.has_plain_shard:
            return "is a tensor subclass, as in float8 training, which funcgrad cannot gather. Shard plain tensors"
        if is_selected and own.is_offloaded:
            return "is offloaded by FSDP's CPUOffloadPolicy. Shard it without that, or leave it out with params="
        return None

    def sharding_of(self, parameter: Tensor) -> Sharding:
        own = self.managed.get(id(parameter))
        dtype = self.compute_dtype(parameter)
        if own is None:
            return Sharding(self.ranks, parameter.shape, None, dtype, dtype, wide_dtype(dtype))
        sum_dtype = wide_dtype(torch.promote_types(dtype, own.reduce_dtype or dtype))
        axis = own.sharded.placements[-1].dim  # type: ignore[attr-defined]
        return Sharding(self.ranks, own.sharded.shape, axis, own.sharded.dtype, dtype, sum_dtype)

    @contextmanager
    def as_plain(
        self, holders: Iterable[object], values: Mapping[str, Tensor] = {}, copies: bool = False
    ) -> Iterator[dict[str, Tensor]]:
        """Inside, the model and the `holders` have lazy tensors for parameters. It gives the selected ones.

        `values` replace some of them. With `copies`, later changes to the model do not reach the lazy tensors.
        """
        if levels.depth():
            raise ValueError("A call on a model under fully_shard (FSDP2) cannot run inside a torch.func transform.")
        substitutes = self.lazy_parameters(values, copies)
        with module_locks.held(list(self.model.modules())), self.ranks.temporarily():
            detachment = fsdp.Detachment(self.model, _cast)
            with Undo(detachment.undo):
                detachment.apply()
                snapshot = Snapshot([self.model, *holders])
                with Undo(snapshot.restore):
                    snapshot.substitute(substitutes)
                    yield {name: substitutes[id(p)] for name, p in self.originals.items()}
                    # Other ranks may still need this one's shards.
                    self.ranks.barrier("end of pass")

    def lazy_parameters(self, values: Mapping[str, Tensor], copies: bool) -> dict[int, Tensor]:
        """By the `id` of each parameter, and of its sharded form."""
        given = {id(self.originals[name]): value for name, value in {**self.values, **values}.items()}
        shardings = list(map(self.sharding_of, self.held))
        substitutes: dict[int, Tensor] = {}
        with levels.outside_inference_mode():
            wanted = [given.get(id(p), self.in_shards(p)) for p in self.held]
            shards = [sharding.shard_of(value) for sharding, value in zip(shardings, wanted)]
            self.ranks.require_equal_copies(shards, wanted, "The parameters")
            for parameter, sharding, shard in zip(self.held, shardings, shards):
                lazy = sharding.lazy(shard.clone() if copies else shard)
                substitute = nn.Parameter(lazy, self.in_shards(parameter).requires_grad)
                substitutes[id(parameter)] = substitutes[id(self.in_shards(parameter))] = substitute
        return substitutes


def _cast(values: PyTree, dtype: torch.dtype | None, device: torch.device | None) -> PyTree:
    if not (dtype or device):
        return values
    changed = {}
    for tensor in tree.tensors(values):
        moved = tensor.to(device or tensor.device, dtype if dtype and tensor.is_floating_point() else tensor.dtype)
        if moved is not tensor:
            changed[id(tensor)] = moved
    return tree.map_tensors(lambda t: changed.get(id(t), t), values) if changed else values
