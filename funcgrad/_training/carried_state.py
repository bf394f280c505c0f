"""The state that each training step leaves for the next, such as a step counter or a buffer.

Every pass restores the model. So a step's changes are recorded, and applied again for the passes of later steps. They
count as constants in the derivative, which is exact unless they depend on the parameters and also affect a result.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor, nn

from funcgrad._errors import TransformError
from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.interrupts import Undo
from funcgrad._runtime.sizes import norms_of
from funcgrad._state import module_locks
from funcgrad._state.snapshot import Snapshot, tensors_in
from funcgrad._state.state_holders import MISSING, Contents, DictTable, Table, differences, patched
from funcgrad._state.walker import ATOMIC_TYPES
from funcgrad._torch import levels
from funcgrad._verify.reference import NamedTensors

Changes = dict[Table, Contents]
"""For each table that a pass has changed, the new entries."""

# Two runs of one pass differ on an accelerator, which adds in no fixed order. This many times that difference is real.
_NOISE_FACTOR = 16


class PassChanges:
    """Make it at the end of a pass, while the stand-ins are in place.

    `params` are the values that the pass began with, by the `id` of the model's own parameters.
    """

    def __init__(self, snapshot: Snapshot, params: Mapping[int, Tensor]) -> None:
        self.snapshot = snapshot
        self.params = params
        self.parameters = [pair for pair in snapshot.originals.values() if isinstance(pair[1], nn.Parameter)]
        """Each stand-in with its parameter."""
        if list(map(type, snapshot.objects)) != snapshot.classes:
            _refuse("__class__")
        written = self.written_copies()
        self.changes = {table: self.entries_of(table, written) for table in snapshot.changed_tables(snapshot.tables)}
        for stand_in, parameter in self.parameters:
            if vars(stand_in):
                table = DictTable(vars(parameter), True)
                self.changes[table] = differences(table.saved, table.saved | vars(stand_in))

    def entries_of(self, table: Table, written: set[int]) -> Contents:
        """Those that have changed. A cast of a parameter is left out, as each pass makes it again."""
        found = {}
        for key, value in differences(table.saved, self.snapshot.contents_of(table, written)).items():
            old = table.saved.get(key)
            if not isinstance(old, nn.Parameter):
                found[key] = value
            elif self.has_changed(old, value):
                _refuse(key)
        return found

    def written_copies(self) -> set[int]:
        """The `id`s of the copies of tensors that the pass has written to."""
        found = set()
        for copy, original in self.snapshot.originals.values():
            if original.grad_fn is None and self.has_changed(original, copy):
                if isinstance(original, nn.Parameter) or id(original) not in self.snapshot.assignable():
                    _refuse(self.name_of(original))
                found.add(id(copy))
        return found

    def has_changed(self, original: Tensor, now: object) -> bool:
        before = self.params.get(id(original), original)
        if not isinstance(now, Tensor) or now.shape != before.shape:
            return True
        if before.is_meta or levels.storage_key(before) in (0, levels.storage_key(now)):
            return False
        before = before.to(now)
        return not (torch.equal(before, now) or torch.allclose(before, now, 0, 0, equal_nan=True))

    def name_of(self, tensor: Tensor) -> Hashable:
        names = (key for table, keys in self.snapshot.places.items() for key in keys if table.saved[key] is tensor)
        return next(names, "a tensor in a tuple")

    def to_carry(self) -> Changes:
        """Call it once the model is restored.

        An alias of a parameter is left out. It would follow the parameter in a plain loop, and here each pass makes it
        again.
        """
        storages = {levels.storage_key(stand_in) for stand_in, _ in self.parameters} - {0}

        def is_alias(value: object) -> bool:
            tensors = [] if type(value) in ATOMIC_TYPES else tensors_in([value])
            return any(levels.storage_key(t) in storages for t in tensors if id(t) not in self.snapshot.tensors)

        kept = {
            table: {key: value for key, value in changes.items() if not is_alias(value)}
            for table, changes in self.changes.items()
        }
        return {table: changes for table, changes in kept.items() if changes}


def _refuse(name: Hashable) -> NoReturn:
    raise TransformError(
        f'The forward pass changes "{name}", so each training step would depend on the earlier ones in a way that is '
        f"not differentiated. Put that module in eval mode, or turn off what updates it."
    )


@dataclass(frozen=True)
class CarriedState:
    """All that the steps so far have changed in a model with these modules."""

    modules: Collection[nn.Module]
    changes: Mapping[Hashable, tuple[Table, Contents]] = field(default_factory=dict)
    """By `Table.identity`, since each pass makes its own tables."""

    def followed_by(self, later: Changes) -> "CarriedState":
        merged = dict(self.changes)
        for table, changes in later.items():
            _, earlier = merged.pop(table.identity(), (table, {}))
            merged[table.identity()] = table, earlier | changes
        return CarriedState(self.modules, merged)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.changes:
                stack.enter_context(module_locks.held(self.modules))
            for table, changes in self.changes.values():
                stack.enter_context(_changed(table, changes))
            yield

    def entries(self) -> dict[tuple[Hashable, Hashable], object]:
        return {(place, key): value for place, (_, changes) in self.changes.items() for key, value in changes.items()}

    def keys_that_differ(self, other: "CarriedState") -> list[Hashable]:
        ours, theirs = self.entries(), other.entries()
        return [
            place[1] for place in ours | theirs if not _is_equal(ours.get(place, MISSING), theirs.get(place, MISSING))
        ]


def _is_equal(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in ATOMIC_TYPES and a == b)


@contextmanager
def _changed(table: Table, changes: Contents) -> Iterator[None]:
    before = table.read()
    applied = patched(before, changes)

    def undo() -> None:
        # The passes have undone their own changes, so any that are left are another thread's.
        table.write(patched(before, differences(applied, table.read())))

    with Undo(undo):
        table.write(applied)
        yield


def require_same_result(
    actual: CarriedState,
    control: CarriedState,
    compute: Callable[[CarriedState], NamedTensors],
    remedy: str,
    expected: NamedTensors | None = None,
) -> None:
    """Raise if it matters which state the computation runs in. `expected` is its result in the actual one, if known."""
    keys = actual.keys_that_differ(control)
    if not keys:
        return
    expected = expected or compute(actual)
    gap = _distance(expected, compute(control))
    if not gap:
        return
    rounding = max(torch.finfo(wide_dtype(t.dtype)).eps for t in expected.values()) * _distance(expected, {})
    if gap > _NOISE_FACTOR * max(rounding, _distance(expected, compute(actual))):
        raise TransformError(f"The forward pass changes {_listed(keys)}, and a later result depends on that. {remedy}")


def _distance(a: NamedTensors, b: NamedTensors) -> float:
    gaps = [a[name] - b[name] if name in a and name in b else tensor for name, tensor in (a | b).items()]
    return math.hypot(*norms_of(gap.to_dense() for gap in gaps))


def _listed(keys: Sequence[Hashable]) -> str:
    names = dict.fromkeys(f'"{key}"' if isinstance(key, str) else "a container" for key in keys)
    return " or ".join(list(names)[:4])
