"""What a recorder needs to know about the arguments of an operator."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from funcgrad._torch import operators

T = TypeVar("T")

Argument = Any
"""What an operator takes: a tensor or what stands for one, a number, a setting such as a dtype, or a list of these."""

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
"""Operators whose result is uninitialised."""
FILLED = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
FILLED |= {"_new_zeros_with_same_feature_meta"}
"""Operators that take only a shape, a dtype and a device from their arguments."""
ASK_SHAPES = {"_has_same_storage_numel", "is_same_size"}
IGNORE_VALUES = UNINITIALISED | FILLED | ASK_SHAPES


class Geometry(NamedTuple):
    """How a tensor reads its storage."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, t: Tensor) -> "Geometry":
        if t.layout != torch.strided:
            return cls(0, t.shape, (), t.dtype, t.device)
        return cls(int(t.storage_offset()), t.shape, t.stride(), t.dtype, t.device, t.is_conj(), t.is_neg())

    def relative_to(self, base: "Geometry") -> "Geometry":
        """With the offset counted from the first element of a tensor on the same storage."""
        if base.dtype != self.dtype:
            return self._replace(offset=0)
        return self._replace(offset=self.offset - base.offset)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_lazy(self) -> bool:
        """Whether conjugation or negation is pending."""
        return self.is_conj or self.is_neg

    @property
    def window(self) -> tuple[int, list[int], list[int]]:
        return self.offset, list(self.shape), list(self.stride)

    @property
    def encoding(self) -> tuple[torch.dtype, bool, bool]:
        """What `as_strided` cannot change."""
        return self.dtype, self.is_conj, self.is_neg


def instances_in(values: Iterable[Argument], kind: type[T]) -> Iterator[T]:
    """The instances of a class among some arguments and the lists in them."""
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, list | tuple):
            yield from instances_in(value, kind)


def mapped(fn: Callable[[Argument], Argument], value: Argument) -> Argument:
    """An argument, with `fn` applied to what is not a list."""
    return [mapped(fn, item) for item in value] if isinstance(value, list | tuple) else fn(value)


def mapped_call(
    fn: Callable[[Argument], Argument], args: Sequence[Argument], kwargs: Mapping[str, Argument]
) -> tuple[list[Argument], dict[str, Argument]]:
    """All arguments of a call, `mapped`."""
    return [mapped(fn, value) for value in args], {key: mapped(fn, value) for key, value in kwargs.items()}


def materialize_zeros(value: Argument) -> Argument:
    """Materialise symbolic zeros. Below a dispatch mode nothing else does, and a kernel that reads one crashes."""
    if isinstance(value, list):
        return list(map(materialize_zeros, value))
    if isinstance(value, Tensor) and operators.is_symbolic_zero(value):
        return torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape)
    return value


def written(func: Argument, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> list[Argument]:
    """The arguments that an operator writes to."""
    facts = operators.facts(func)
    targets = [args[position] if position < len(args) else kwargs.get(name) for position, name in facts.written]
    if facts.statistics and (facts.training is None or args[facts.training]):
        targets += [args[position] for position in facts.statistics]
    return targets


def fills_storage(tensor: Tensor) -> bool:
    """Whether each element of the storage is in the tensor exactly once."""
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size != 1:
            if stride != step:
                return False
            step *= size
    return tensor.nbytes == tensor.untyped_storage().nbytes()
