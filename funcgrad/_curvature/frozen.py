"""Code and the tensors that it holds, as they are now, to be run again later."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from funcgrad._primitives.captures import Captures
from funcgrad._rules import scope
from funcgrad._runtime import autocast


class Frozen:
    """`replaced` are tensors that the caller puts others in place of anyway, so they need no copies."""

    def __init__(self, roots: Iterable[Any], replaced: list[Tensor], lock: AbstractContextManager[Any]) -> None:
        self.lock, skipped = lock, set(map(id, replaced))
        with lock:
            self.captures = Captures(roots)
            self.copies = {
                key: t.detach().clone().requires_grad_(t.requires_grad)
                for key, t in self.captures.tensors.items()
                if key not in skipped
            }
        self.autocast = autocast.as_now(t.device for t in (*replaced, *self.copies.values()))

    @contextmanager
    def restored(self) -> Iterator[None]:
        with self.lock, self.captures.restored(self.copies), scope.fresh(substitutes=self.copies), self.autocast():
            yield
