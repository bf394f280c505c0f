"""Snapshots of random generators: torch's, Python's, NumPy's, and those that a model keeps for itself."""

import copy
import pickle
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from funcgrad._torch import calls
from funcgrad._torch.dispatch_modes import unrecorded
from funcgrad._torch.levels import depth, outside_transforms

RandomSource = torch.device | torch.Generator | random.Random | np.random.Generator | np.random.RandomState | ModuleType
"""A device, for its default generator; a generator object; or the module `random` or `numpy.random`."""
GeneratorState = Any
"""A tensor for torch's generators, and else a value that `==` compares."""


class _Thread(threading.local):
    draws = 0


_thread = _Thread()


def note_draw() -> None:
    """Record that this thread makes a call that may draw from torch's default generators."""
    _thread.draws += 1


def _draws() -> tuple[int, int]:
    return threading.get_ident(), _thread.draws


def read_state(source: RandomSource) -> GeneratorState:
    if isinstance(source, torch.device):
        return torch.get_rng_state() if source.type == "cpu" else torch.get_device_module(source).get_rng_state(source)
    if isinstance(source, torch.Generator):
        return source.get_state()
    if isinstance(source, np.random.Generator):
        return pickle.dumps(source.bit_generator.state)
    if isinstance(source, random.Random) or source is random:
        return source.getstate()
    # NumPy's older interface. Its array is kept as bytes, which compare simply.
    state: GeneratorState = source.get_state()
    return state[0], state[1].tobytes(), *state[2:]


def write_state(source: RandomSource, state: GeneratorState) -> None:
    if isinstance(source, torch.device) and source.type == "cpu":
        torch.set_rng_state(state)
    elif isinstance(source, torch.device):
        torch.get_device_module(source).set_rng_state(state, source)
    elif isinstance(source, torch.Generator):
        source.set_state(state)
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = pickle.loads(state)
    elif isinstance(source, random.Random) or source is random:
        source.setstate(state)
    else:
        source.set_state((state[0], np.frombuffer(state[1], np.uint32), state[2], state[3], state[4]))


@contextmanager
def _unobserved() -> Iterator[None]:
    with unrecorded(), calls.disable_torch_function(), outside_transforms() if depth() else nullcontext():
        yield


def _has_changed(source: RandomSource, state: GeneratorState) -> bool:
    now = read_state(source)
    return not torch.equal(now, state) if isinstance(now, Tensor) else now != state


class RandomState:
    """The shared generators, with those of the devices that hold these tensors, as they are now.

    Other threads draw from the same generators, and must not see them rewound needlessly. So torch's count as moved
    only if this thread has made a call that may draw, or is the only one.
    """

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.devices = list({t.device for t in tensors if not (t.is_cpu or t.is_meta)})
        self.states: dict[RandomSource, GeneratorState] = {}
        self.draws = _draws()
        self.include([torch.device("cpu"), *self.devices, random, np.random])

    def include(self, sources: Iterable[object]) -> None:
        """Cover further generators, from where they are now."""
        with _unobserved():
            for source in cast("Iterable[RandomSource]", sources):
                if source not in self.states and not isinstance(source, random.SystemRandom):
                    self.states[source] = read_state(source)

    def moved(self) -> list[RandomSource]:
        """The generators that have been drawn from since the snapshot."""
        is_idle = self.draws == _draws() and threading.active_count() > 1
        with _unobserved():
            return [
                source
                for source, state in self.states.items()
                if not (is_idle and isinstance(source, torch.device)) and _has_changed(source, state)
            ]

    def has_moved(self) -> bool:
        return bool(self.moved())

    def has_moved_outside_torch(self) -> bool:
        """Whether Python or NumPy has drawn, which `vmap` cannot see."""
        return any(not isinstance(source, torch.device | torch.Generator) for source in self.moved())

    def rewind(self) -> None:
        """Go back to the snapshot."""
        for source in self.moved():
            with _unobserved():
                write_state(source, self.states[source])
            note_draw()

    def forget_unused(self) -> None:
        """Keep only the generators that have been drawn from, so that a later replay leaves the others alone."""
        self.states = {source: self.states[source] for source in self.moved()}

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from the snapshot, then go on from where the generators were."""
        now = copy.copy(self)
        now.states, now.draws = {}, _draws()
        now.include(self.states)
        try:
            self.rewind()
            yield
        finally:
            now.rewind()
