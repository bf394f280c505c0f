"""A recorded call: its kernels in order, on windows of numbered values.

Views are not steps. An operand is a window on the value that owns its memory, so a chain of views is one window. Writes
stay writes, and steps keep their order.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from funcgrad._programs.operands import Argument, within
from funcgrad._torch.replaying import Operator


@dataclass(frozen=True, slots=True)
class Window:
    """An operand."""

    value: int
    offset: int
    """From the value's own first element."""
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Seeded:
    """An operand: a generator that the call has made for itself, as it was before a draw."""

    device: torch.device
    state: bytes

    def generator(self) -> torch.Generator:
        state = torch.frombuffer(bytearray(self.state), dtype=torch.uint8)
        return torch.Generator(self.device).set_state(state)


class Origin(enum.Enum):
    ARGUMENT = enum.auto()
    CAPTURED = enum.auto()
    """A tensor that the function reaches by itself, such as a parameter. Each replay reads it anew."""
    CONSTANT = enum.auto()
    RESULT = enum.auto()
    ALIAS = enum.auto()
    """The result of a view that no window can express: it changes the dtype, conjugates, or is a new object."""


@dataclass(frozen=True, slots=True)
class Value:
    origin: Origin
    owner: int
    """The value whose memory it uses: itself, unless it is an alias."""
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def is_outside(self) -> bool:
        return self.origin in (Origin.ARGUMENT, Origin.CAPTURED)


class Action(enum.Enum):
    """The steps that are not operators."""

    READ = enum.auto()
    """A tensor's values go to Python."""
    ALLOCATE = enum.auto()
    SAVE_DRAWS = enum.auto()
    RESTORE_DRAWS = enum.auto()
    """Both take the index of a random stream and a label for its state."""


class Guard(enum.Enum):
    """What a step must repeat, or else the rest of the trace does not apply."""

    NONE = enum.auto()
    RESULT = enum.auto()
    SHAPES = enum.auto()


@dataclass(slots=True)
class Step:
    op: Operator | Action
    args: list[Argument]
    kwargs: dict[str, Argument] = field(default_factory=dict)
    results: Argument = None
    """Nested as the operator's result is, with the number of each new value, and None for all else."""
    writes: list[Window] = field(default_factory=list)
    guard: Guard = Guard.NONE
    expected: object = None
    draws: bool = False
    has_effect: bool = False
    """Whether it must run even if nothing uses what it gives or writes."""

    def operands(self) -> Iterator[Window]:
        return within([*self.args, *self.kwargs.values()], Window)

    def made(self) -> Iterator[int]:
        return within([self.results], int)


@dataclass
class Trace:
    values: list[Value] = field(default_factory=list)
    """The arguments come first."""
    tensors: dict[int, Tensor] = field(default_factory=dict)
    """The captured and the constant values."""
    steps: list[Step] = field(default_factory=list)
    outputs: list[Window] = field(default_factory=list)

    def add(self, tensor: Tensor, origin: Origin, owner: int | None = None) -> int:
        """The number of a new value that is laid out as this tensor is."""
        number = len(self.values)
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device
        self.values.append(Value(origin, number if owner is None else owner, *layout))
        if origin in (Origin.CAPTURED, Origin.CONSTANT):
            self.tensors[number] = tensor
        return number

    def whole(self, number: int) -> Window:
        return Window(number, 0, self.values[number].shape, self.values[number].stride)

    def owner(self, window: Window) -> int:
        return self.values[window.value].owner

    def captured(self) -> list[Tensor]:
        return [tensor for number, tensor in self.tensors.items() if self.values[number].origin is Origin.CAPTURED]

    def difference(self, other: "Trace") -> str | None:
        """In what way two traces are not the same program, if they are not."""
        for ours, theirs in zip(self.steps, other.steps):
            # A NaN among the arguments is not equal to itself.
            if ours != theirs and repr(ours) != repr(theirs):
                if ours.op is theirs.op and ours.guard is not Guard.NONE:
                    return "Python reads a value or a size from a tensor, and it differs between calls"
                return "the operations, or the Python numbers in them, differ between calls"
        if (len(self.steps), self.values, self.outputs) != (len(other.steps), other.values, other.outputs):
            return "the operations differ between calls"
        for number, tensor in self.tensors.items():
            if self.values[number].origin is Origin.CAPTURED:
                if tensor is not other.tensors[number]:
                    return "it uses a tensor that is neither an argument nor the same in each call"
            elif not _same_bytes(tensor, other.tensors[number]):
                return "it makes a tensor from Python or NumPy values that differ between calls"
        return None


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    flat = [t.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format) for t in (a, b)]
    return a.numel() == 0 or torch.equal(flat[0].view(torch.uint8), flat[1].view(torch.uint8))
