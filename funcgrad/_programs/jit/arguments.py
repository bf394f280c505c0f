"""The arguments of one call: the tensors that a replay takes, and a key for everything else."""

import copy
import dataclasses
import types
from collections import UserDict
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from funcgrad._data.samples import Samples
from funcgrad._trees.tree import PyTree

SIMPLE = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
SIMPLE |= {np.bool_, np.int32, np.int64, np.float32, np.float64}
"""Types that hold nothing that could change."""
_ALIGNMENT = 16


def simple_key(value: object) -> Hashable:
    """Equal only for values that no code can tell apart, unlike 1 and 1.0, or 0.0 and -0.0."""
    return type(value), repr(value) if isinstance(value, float | complex | np.floating) else value


def layout_of(tensor: Tensor) -> Hashable:
    """All that can decide which operators a tensor goes through. An accelerator's kernels may need it aligned."""
    misalignment = 0 if tensor.is_cpu else tensor.storage_offset() * tensor.itemsize % _ALIGNMENT
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, misalignment


def _is_container(value: object) -> bool:
    if isinstance(value, nn.Module | type):
        return False
    kinds = tuple, list, dict, UserDict, Samples, types.SimpleNamespace
    return isinstance(value, kinds) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__"))


def _has_slots(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "__dict__")


class Arguments:
    """Calls with equal keys differ only in the values of `tensors`, and in the state of the `objects`.

    A tensor that requires grad counts as an object, known by identity: autograd may reach it by other ways too.
    """

    def __init__(self, values: PyTree) -> None:
        self.values = values
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []
        self.containers: list[object] = []
        self.places: dict[int, int] = {}
        self.key = self.describe(values)

    def describe(self, value: object) -> Hashable:
        kind = type(value)
        if kind in SIMPLE:
            return simple_key(value)
        if kind is tuple:
            return kind, *map(self.describe, value)  # type: ignore[call-overload]
        if id(value) in self.places:
            return self.places[id(value)]
        self.places[id(value)] = len(self.places)
        if kind is Tensor and isinstance(value, Tensor) and _is_plain(value):
            self.tensors.append(value)
            return layout_of(value)
        if kind is not nn.Parameter and (_is_container(value) or _has_slots(value)):
            self.containers.append(value)
            return kind, *self.describe_contents(value)
        self.objects.append(value)
        return "object", id(value)

    def describe_contents(self, container: object) -> list[Hashable]:
        parts: list[object] = []
        if isinstance(container, dict):
            parts += [tuple(container), *dict.values(container)]
        elif isinstance(container, list | tuple):
            parts += container
        if isinstance(container, PackedSequence):
            # Recurrent layers read these straight from memory.
            parts.append(tuple(container.batch_sizes.tolist()))
        if attributes := _attributes(container):
            parts += [tuple(attributes), *attributes.values()]
        return list(map(self.describe, parts))


def _is_plain(tensor: Tensor) -> bool:
    unusual = tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not (unusual or vars(tensor))


def _attributes(container: object) -> dict[str, object]:
    if type(container) in (dict, list) or not _has_slots(container):
        return getattr(container, "__dict__", {})
    return {field.name: getattr(container, field.name, None) for field in dataclasses.fields(container)}  # type: ignore[arg-type]


class ArgumentCopies:
    """A copy of the arguments in which each tensor is a new object on the same memory.

    The function may also reach an argument through a closure, in this call but not the next. The copy tells them apart.
    """

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.tensors = [tensor.detach() for tensor in arguments.tensors]
        copies: dict[int, object] = {id(thing): thing for thing in arguments.objects}
        copies.update(zip(map(id, arguments.tensors), self.tensors))
        self.values = copy.deepcopy(arguments.values, copies)
        originals = [*arguments.tensors, *arguments.containers]
        self.pairs = [(original, copies[id(original)]) for original in originals if id(original) in copies]
        self.originals = {id(alias): original for original, alias in self.pairs}
        self.before = Arguments(self.values)

    def original(self, value: object) -> object:
        return self.originals.get(id(value), value)

    def copy_changes_back(self) -> bool:
        """Apply the function's changes, other than in-place writes, to the real arguments. True if there were any."""
        for tensor, alias in zip(self.arguments.tensors, self.tensors):
            # Setting requires_grad on an argument does not count as a change that prevents a replay.
            if alias.is_leaf and alias.grad is None:
                alias.requires_grad_(False)
            if not alias.is_set_to(tensor) or alias.dtype != tensor.dtype:
                tensor.data = alias
        after = Arguments(self.values)
        if after.key == self.before.key and after.places == self.before.places:
            return False
        for original, copied in self.pairs:
            self.copy_contents(copied, original)
        return True

    def copy_contents(self, source: object, target: object) -> None:
        if isinstance(source, Tensor) and isinstance(target, Tensor) and source.is_leaf and source.grad is not None:
            target.requires_grad_().grad = source.grad
        elif isinstance(source, list) and isinstance(target, list):
            target[:] = map(self.original, source)
        elif isinstance(source, dict) and isinstance(target, dict):
            target.clear()
            for key, value in source.items():
                target[key] = self.original(value)
        for name, value in _attributes(source).items():
            object.__setattr__(target, name, self.original(value))
