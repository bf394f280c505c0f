"""Keep training states for the way back through a run: in memory up to a limit, and beyond it in an encrypted file."""

from collections.abc import Callable

from funcgrad._runtime.spool import EncryptedFile
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree


class StateStore:
    """Dicts, lists and tuples of tensors that nothing writes to, by key."""

    def __init__(self, max_memory: float) -> None:
        self.room = max_memory
        self.in_memory: dict[object, PyTree] = {}
        self.on_disk: dict[object, Callable[[], PyTree]] = {}
        self.file = EncryptedFile()

    def put(self, key: object, value: PyTree) -> None:
        size = _bytes_of(value)
        if size <= self.room:
            self.room -= size
            self.in_memory[key] = value
        else:
            self.on_disk[key] = self.file.write(value)

    def get(self, key: object) -> PyTree:
        return self.in_memory[key] if key in self.in_memory else self.on_disk[key]()

    def pop(self, key: object) -> PyTree:
        value = self.get(key)
        self.remove(key)
        return value

    def remove(self, key: object) -> None:
        if key in self.in_memory:
            self.room += _bytes_of(self.in_memory.pop(key))
        else:
            del self.on_disk[key]

    def close(self) -> None:
        self.in_memory.clear()
        self.on_disk.clear()


def _bytes_of(value: PyTree) -> int:
    return sum(tensor.nbytes for tensor in tree.tensors(value))


class Checkpoints:
    """The state before every `interval`-th step.

    The interval doubles as the run goes on, so that it and the number of checkpoints both stay near the square root of
    the run's length, which need not be known.
    """

    def __init__(self, store: StateStore) -> None:
        self.store = store
        self.interval = 1
        self.steps: list[int] = []

    def offer(self, step: int, state: PyTree) -> None:
        if step == 2 * self.interval**2:
            for dropped in self.steps[1::2]:
                self.store.remove(dropped)
            self.steps = self.steps[::2]
            self.interval *= 2
        if step % self.interval == 0:
            self.steps.append(step)
            self.store.put(step, state)
