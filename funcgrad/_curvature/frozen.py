"""A copy of the state that some code can reach, so that the code can run again later as it would now."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from funcgrad._model.model_state import copy_attributes, private_copies, saved_state
from funcgrad._rules import scope
from funcgrad._runtime import autocast
from funcgrad._state import module_locks
from funcgrad._torch import saved


class FrozenState:
    """The caller substitutes other tensors for those in `replaced`, so they and their views need no copies."""

    def __init__(self, roots: Iterable[object], replaced: list[Tensor]) -> None:
        self.replaced = replaced
        skipped = set(map(id, replaced))
        with saved_state(roots) as state:
            self.snapshot = state.snapshot
            tensors = self.snapshot.tensors
            copies = private_copies([t for t in tensors.values() if not {id(t), id(saved.base_of(t))} & skipped], False)
        self.copies = {key: copy_attributes(copy, tensors[key]) for key, copy in copies.items()}
        self.autocast = autocast.context_factory(t.device for t in (*replaced, *self.copies.values()))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the code's state back for a while."""
        with (
            module_locks.held(self.snapshot.modules),
            self.snapshot.revisited(self.copies),
            scope.fresh(substitutes=self.copies),
            self.autocast(),
        ):
            yield
