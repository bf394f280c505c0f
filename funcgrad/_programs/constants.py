"""The constants that a linearised product keeps: all that is combined with a tangent, such as activations."""

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Graph, Node

from funcgrad._programs import graph, operands
from funcgrad._programs.operands import Argument, Geometry, instances_in
from funcgrad._torch import operators
from funcgrad._torch.operators import OperatorInfo, memory_of, tensor_on_storage
from funcgrad._torch.replaying import Operator


def _holds_only_zeros(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.numel():
        return False
    return not tensor[(0,) * tensor.ndim] and not tensor.any()


def _is_worth_reading(tensor: Tensor) -> bool:
    """Reading a tensor synchronises an accelerator.

    There, only a broadcast scalar is read, as a zero tangent is one.
    """
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return tensor.is_cpu or (tensor.layout == torch.strided and tensor.numel() > 1 and not any(tensor.stride()))


def is_zero(value: Argument) -> bool:
    """Whether it is the node of a constant that is known to be zero."""
    if not (isinstance(value, Node) and graph.is_constant(value)):
        return False
    if "is_zero" not in value.meta:
        tensor = value.meta["value"]
        value.meta["is_zero"] = _is_worth_reading(tensor) and _holds_only_zeros(tensor)
    return bool(value.meta["is_zero"])


class Copies:
    """Private copies of memory that was there before a recording, shared between the recordings of one operator."""

    def __init__(self, own: Iterable[Tensor]) -> None:
        self.own = {memory_of(t) for t in own}
        self.copies: dict[Hashable, Tensor] = {}

    def of(self, tensor: Tensor) -> UntypedStorage:
        """A storage with the same contents as the tensor's."""
        if (key := memory_of(tensor)) in self.own:
            return tensor.untyped_storage()
        now = tensor_on_storage(tensor.untyped_storage(), tensor)
        if key not in self.copies or not torch.equal(self.copies[key].view(torch.uint8), now.view(torch.uint8)):
            self.copies[key] = now.clone()
        return self.copies[key].untyped_storage()


class FrozenValues:
    """The constants of one recording, in at most `room` bytes."""

    def __init__(self, copies: Copies, room: float) -> None:
        self.copies = copies
        self.room = room
        self.made: set[Hashable] = set()
        """The memory that was allocated during the recording, which needs no private copy."""
        self.nodes: dict[Hashable, dict[Geometry, Node]] = {}
        self.all_nodes: list[Node] = []

    @property
    def is_full(self) -> bool:
        return self.room < 0

    def node(self, into: Graph, t: Tensor) -> Node:
        """The constant that the tensor holds now."""
        key = memory_of(t)
        if key is None:
            return self.add(into, t.detach().clone())
        storage_bytes = t.untyped_storage().nbytes()
        if key not in self.nodes and key not in self.copies.own:
            self.room -= min(storage_bytes, 2 * t.nbytes)
        if self.is_full:
            return self.add(into, t)
        known = self.nodes.setdefault(key, {})
        geometry = Geometry.of(t)
        if geometry not in known:
            # A view of less than half of its storage is copied, so as not to keep the rest alive.
            if geometry.is_lazy or 2 * t.nbytes < storage_bytes:
                known[geometry] = self.add(into, t.detach().resolve_conj().resolve_neg().clone())
            else:
                storage = t.untyped_storage() if key in self.made else self.copies.of(t)
                known[geometry] = self.add(into, tensor_on_storage(storage, t, *geometry.window))
        return known[geometry]

    def add(self, into: Graph, tensor: Tensor) -> Node:
        self.all_nodes.append(graph.add_constant(into, tensor))
        return self.all_nodes[-1]

    def release(self) -> None:
        """Free the tensors. A graph has reference cycles, and would keep them until the next garbage collection."""
        for node in self.all_nodes:
            del node.meta["value"]
        self.all_nodes.clear()
        self.nodes.clear()

    def copy_before_write(self, target: Tensor) -> None:
        """Move the constants out of memory that is about to be written."""
        key = memory_of(target)
        copy = None
        for geometry, node in self.nodes.pop(key, {}).items():
            if memory_of(node.meta["value"]) != key:
                continue
            if copy is None:
                copy = target.untyped_storage().clone()
            node.meta["value"] = tensor_on_storage(copy, node.meta["value"], *geometry.window)

    def run(
        self, func: Operator, args: tuple[Argument, ...], kwargs: dict[str, Argument], tensors: list[Tensor]
    ) -> Argument:
        """Run an operator that reads no tangent."""
        facts = operators.facts(func)
        if not facts.reshapes_in_place:
            for target in instances_in(operands.written(func, args, kwargs), Tensor):
                self.copy_before_write(target)
        result = func(*args, **kwargs)
        self.note_made(result, tensors)
        # Uninitialised memory must not end up in a file.
        return result.zero_() if facts.short in operands.UNINITIALISED else result

    def note_made(self, result: Argument, tensors: Sequence[Tensor]) -> None:
        self.made.update({memory_of(t) for t in instances_in([result], Tensor)}.difference(map(memory_of, tensors)))

    def vanishes(self, node: Node, result: Argument) -> bool:
        """Whether a zero constant has made the result zero. What holds for a random tangent holds for almost all."""
        tensors = list(instances_in([result], Tensor))
        if not (tensors and any(map(is_zero, instances_in(node.args, Node))) and all(map(_holds_only_zeros, tensors))):
            return False
        self.note_made(result, [])
        return True

    def is_constant_result(self, node: Node, facts: OperatorInfo, targets: list[Tensor], result: Argument) -> bool:
        """Whether what an operator has given or written is constant, although it was passed a tangent."""
        if not targets:
            return self.vanishes(node, result)
        args: Argument = node.args
        is_constant = facts.short == "zero_" or (facts.short == "copy_" and graph.is_constant(args[1]))
        return is_constant and operands.fills_storage(targets[0])
