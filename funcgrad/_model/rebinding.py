"""Update a `BoundModel` after its model's parameters, their memory or its submodules have been replaced."""

import itertools
import operator

from torch import Tensor

from funcgrad._model import parameters
from funcgrad._model.bound import BoundModel
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._state import module_locks
from funcgrad._torch import modules


class BindingCheck(Unwatched):
    """Tells whether a model still has the very tensors that it had when it was bound."""

    def __init__(self, bound: BoundModel) -> None:
        self.tables = [table for table in modules.structure_tables(bound.members) if isinstance(table, dict)]
        self.parameters = list(bound.originals.values())
        self.entries = self.present_entries()
        self.memory = self.present_memory()

    def present_entries(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(dict.values, self.tables)))

    def present_memory(self) -> list[object]:
        """The addresses and strides. Assigning to `.data` changes them, and makes earlier detached tensors stale."""
        try:
            return [*map(Tensor.data_ptr, self.parameters), *map(Tensor.stride, self.parameters)]
        except RuntimeError:
            # Sparse tensors and those of a transform have no address.
            return []

    def holds(self) -> bool:
        entries = self.present_entries()
        is_same = len(entries) == len(self.entries) and all(map(operator.is_, entries, self.entries))
        return is_same and self.present_memory() == self.memory


def rebound(bound: BoundModel, check: BindingCheck) -> tuple[BoundModel, BindingCheck] | None:
    """The same names, bound to the model's present parameters. None if those are the ones that it has already."""
    # Inside a call on the model, what it holds are stand-ins.
    if check.holds() or module_locks.is_claimed_here(bound.model):
        return None
    with module_locks.claimed(lambda: list(bound.model.modules()), iter):
        # Another thread's stand-ins may have been in place until now.
        if check.holds():
            return None
        named = parameters.by_name(bound.model)
        if gone := [name for name in bound.originals if name not in named]:
            raise ValueError(f'The model no longer has the parameter "{gone[0]}". Call funcgrad.objective on it again.')
        values = {name: named[name] if p is bound.originals[name] else p for name, p in bound.values.items()}
        present = BoundModel(
            bound.model, bound.loss, bound.forward, values, bound.verify, allows_terms=bound.allows_terms
        )
        return present, BindingCheck(present)
