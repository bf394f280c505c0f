"""Contexts that keep a verification and the call that it verifies from affecting each other."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._rules import scope
from funcgrad._runtime import autocast
from funcgrad._runtime.interrupts import Undo
from funcgrad._state import module_locks
from funcgrad._state.random import RandomState
from funcgrad._torch import calls, dispatch_modes, levels, modules


class _GeneratorCollector(scope.SuppressWarnings):
    def __init__(self, random: RandomState) -> None:
        self.random = random

    def reaches(self, generators: Iterable[object]) -> None:
        self.random.include(generators)


@contextmanager
def without_side_effects(bound: BoundModel) -> Iterator[RandomState]:
    """Passes in here are not recorded, give no warning, call no parameter's hook and use up no random numbers."""
    params = list(bound.originals.values())
    random = RandomState(params)
    with ExitStack() as stack:
        stack.enter_context(module_locks.held(bound.members))
        stack.enter_context(dispatch_modes.unrecorded())
        stack.enter_context(autocast.context_factory(p.device for p in params)())
        stack.enter_context(scope.changed(observers=(_GeneratorCollector(random),)))
        stack.enter_context(without_gradient_hooks(params))
        stack.enter_context(Undo(random.rewind))
        yield random


@contextmanager
def outside_the_call() -> Iterator[None]:
    """Without the transforms, modes and rules of the call in progress."""
    with (
        levels.outside_transforms(),
        calls.without_function_modes(),
        levels.outside_inference_mode(),
        torch.no_grad(),
        scope.fresh(observers=scope.current().observers),
    ):
        yield


@contextmanager
def isolated(bound: BoundModel) -> Iterator[RandomState]:
    """`without_side_effects` and `outside_the_call` together."""
    with without_side_effects(bound) as random, outside_the_call():
        yield random


@contextmanager
def without_gradient_hooks(params: Sequence[Tensor]) -> Iterator[None]:
    """A parameter's hooks are for the gradients that the user has asked for, and may count them or add noise."""
    tables = [(table, table.copy()) for table in map(modules.gradient_hook_table, params) if table]

    def restore() -> None:
        for table, hooks in tables:
            table.update(hooks)

    with Undo(restore):
        for table, _ in tables:
            table.clear()
        yield


def plain_tensor(tensor: Tensor) -> Tensor:
    """The detached value, at index 0 of each enclosing `vmap`."""
    with levels.outside_transforms():
        return levels.first_sample(tensor).detach()


def plain_batch(batch: Batch) -> Batch:
    """The batch outside the transforms that the call is in."""
    if not any(map(levels.is_wrapped, batch.tensors)):
        return batch
    plain = batch.with_tensors(map(plain_tensor, batch.tensors))
    return replace(plain, uncut=batch.uncut and plain_batch(batch.uncut))
