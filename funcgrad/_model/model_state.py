"""Run the user's code with substitutes for its tensors, and restore all the state that it can reach."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from funcgrad._model import conversion  # noqa: F401 (it adds a rule)
from funcgrad._model.derived import DerivedTensors
from funcgrad._model.parallelism import require_unsharded
from funcgrad._primitives.attention import is_causal_bias
from funcgrad._rules import registry, scope
from funcgrad._rules.mode import composable
from funcgrad._runtime.interrupts import Undo
from funcgrad._state import module_locks
from funcgrad._state.snapshot import Snapshot
from funcgrad._torch import calls, levels, modules, reads


class WritesHeldTensor(Exception):
    """The code was about to change a parameter, or another tensor that it holds. It has to run on copies."""


def as_autograd_input(tensor: Tensor, attached: bool) -> Tensor:
    """The tensor as autograd can save it, and cut off from the caller's graph unless `attached`."""
    if levels.is_wrapped(tensor):
        return tensor
    if tensor.is_inference():
        return tensor.clone()
    return tensor if attached or not tensor.requires_grad else tensor.detach()


@contextmanager
def saved_state(roots: Iterable[object]) -> Iterator["ModelState"]:
    """Snapshot all that the roots can reach, and lock its modules for this thread."""
    roots = list(roots)
    with module_locks.claimed(lambda: Snapshot(roots), lambda snapshot: snapshot.modules) as snapshot:
        yield ModelState(snapshot)
        # The snapshot may be kept for long, and must not keep the variables of other threads with it.
        snapshot.other_frames.clear()


class ModelState:
    """The modules, containers and tensors of some code. Each run starts from the state that they had at first."""

    def __init__(self, snapshot: Snapshot) -> None:
        # The loss, or a plain function, may reach another model than the one that was passed.
        require_unsharded(("", module) for module in snapshot.modules)
        self.snapshot = snapshot
        self.parameters = {id(p): p for p in modules.parameters_of(snapshot.modules)}
        held = [t for t in modules.buffers_of(snapshot.modules) if id(t) in snapshot.tensors]
        self.buffers = [t for t in held if id(t) not in self.parameters]

    @contextmanager
    def swapped(self, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
        """With the stand-ins, by the `id` of the tensors that they replace, wherever those are held."""
        with Undo(self.snapshot.restore):
            self.snapshot.substitute(stand_ins)
            # Only now do the attributes of the originals hold stand-ins too.
            for key, stand_in in stand_ins.items():
                copy_attributes(stand_in, self.snapshot.tensors[key])
            yield

    @contextmanager
    def running(self, given: Mapping[int, Tensor], *, attached: bool, copies: bool) -> Iterator["Run"]:
        """With the `given` stand-ins, and others that keep the code from changing or differentiating the rest.

        Buffers are always copied, as kernels write to them unseen. With `copies` all other tensors are too, and
        without, a write to one raises `WritesHeldTensor`. With `attached` they keep their graphs.
        """
        # Writes inside TorchScript cannot be seen.
        copies = copies or bool(self.snapshot.scripted)
        tensors = self.snapshot.tensors
        with calls.disable_torch_function():
            stand_ins = {
                key: registry.call_with_all_rules(Tensor.clone, t) if copies else t for key, t in given.items()
            }
            derived = DerivedTensors({key: tensors[key] for key in given if key in tensors}, tensors, stand_ins)
            stand_ins |= derived.stand_ins
            writable = tensors.values() if copies else self.buffers
            copied = [t for t in writable if id(t) not in stand_ins]
            stand_ins |= private_copies(copied, attached)
            for key, parameter in self.parameters.items():
                if key not in stand_ins:
                    stand_ins[key] = as_autograd_input(parameter, attached)
            stand_ins = {key: t for key, t in stand_ins.items() if key in tensors}
        guard = _WriteGuard([] if copies else [*tensors.values(), *given.values()])
        with self.swapped(stand_ins):
            yield Run(stand_ins, given.keys() & stand_ins.keys(), self.snapshot, guard, derived)


class Run:
    """One run of the model, while the substitutes are in place."""

    def __init__(
        self,
        stand_ins: dict[int, Tensor],
        given: set[int],
        snapshot: Snapshot,
        guard: "_WriteGuard",
        derived: DerivedTensors,
    ) -> None:
        self.stand_ins = stand_ins
        self.snapshot = snapshot
        self.given = {id(stand_ins[key]): key for key in given}
        """For each tensor that stands for a differentiated parameter, the `id` of that parameter."""
        self.substitutes: dict[int, Tensor] = {}
        self.frozen: dict[int, Tensor] = {}
        self.grads: dict[int, Tensor | None] = {}
        """By the `id` of a stand-in, a copy of the `.grad` of its parameter. None once the code has set its own."""
        self.generators = snapshot.generators
        self.guard = guard
        self.derived = derived
        originals = snapshot.tensors
        self.trainable = {id(t) for key, t in stand_ins.items() if originals[key].requires_grad and not t.requires_grad}
        self.leaves = {id(t) for key, t in stand_ins.items() if not t.is_leaf and originals[key].is_leaf}

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """The user's code runs inside this, under the rules."""
        scope.note_generators(self.generators)
        flags = [
            ("requires_grad", self.trainable, True),
            ("is_leaf", self.leaves, True),
            ("grad_fn", self.leaves, None),
        ]
        rules: dict[scope.TorchFunction, scope.Rule] = dict.fromkeys(
            scope.SETTERS_OF_REQUIRES_GRAD, self.set_requires_grad
        )
        for name, ids, value in flags:
            if ids:
                rules[getattr(Tensor, name).__get__] = functools.partial(_as_original, ids, value)
        rules |= {Tensor.grad.__get__: self.read_grad, Tensor.grad.__set__: self.write_grad}  # type: ignore[union-attr]
        # The substitutes reach a tensor that has no place to swap, such as one in a tuple.
        self.substitutes = {**scope.current().substitutes, **self.stand_ins}
        with (
            scope.changed(
                substitutes=self.substitutes,
                observers=scope.with_observer(self.guard),
                rules=scope.with_rules(rules),
            ),
            composable(),
        ):
            yield
        if self.guard.has_seen_write:
            raise WritesHeldTensor

    def read_grad(self, tensor: Tensor) -> Tensor:
        """Code may read the gradient of an earlier step, as importance penalties do."""
        if id(tensor) not in self.grads:
            original = self.originals.get(id(tensor))
            if original is None:
                return NotImplemented
            grad = reads.grad_of(original)
            self.grads[id(tensor)] = None if grad is None else grad.detach().clone()
        found = self.grads[id(tensor)]
        return NotImplemented if found is None else found

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> object:
        self.grads[id(tensor)] = None
        return NotImplemented

    @functools.cached_property
    def originals(self) -> dict[int, Tensor]:
        """By the `id` of its stand-in, each parameter."""
        held = self.snapshot.tensors
        return {id(t): held[key] for key, t in self.stand_ins.items() if isinstance(held[key], nn.Parameter)}

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        """Code may freeze parameters for a part of its pass, as a GAN's does. They are constants meanwhile."""
        if (key := self.given.get(id(tensor))) is None:
            return NotImplemented
        chosen = own = self.stand_ins[key]
        if not requires_grad:
            chosen = self.frozen.setdefault(key, copy_attributes(own.detach(), own))
            self.given[id(chosen)] = key
        self.substitutes.update({known: chosen for known, owner in self.given.items() if owner == key})
        self.substitutes[key] = chosen
        self.snapshot.substitute({key: chosen})
        return chosen


def _as_original(ids: set[int], value: object, tensor: Tensor) -> object:
    """Code that picks out trainable parameters or leaves must find the same ones, whichever are differentiated."""
    return value if id(tensor) in ids else NotImplemented


class _WriteGuard(scope.Observer):
    """Raises on an in-place write to the memory of one of these tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.storages: set[int] | None = None
        self.has_seen_write = False

    def writes(self, target: Tensor) -> None:
        if self.storages is None:
            self.storages = set(map(levels.storage_key, self.tensors)) - {0}
        if levels.storage_key(target) in self.storages:
            self.has_seen_write = True
            raise WritesHeldTensor

    def sets_requires_grad(self, target: Tensor) -> None:
        self.writes(target)


def private_copy(tensor: Tensor, attached: bool) -> Tensor:
    """A copy that the model may write to. One that requires grad still does, for a model that differentiates it."""
    if is_causal_bias(tensor):
        return tensor
    copy = as_autograd_input(tensor, attached).clone()
    if levels.is_tracked(tensor) and not copy.requires_grad and levels.transforms()[-1:] in ([], ["grad"]):
        with levels.allow_requires_grad(True):
            return copy.requires_grad_()
    return copy


def private_copies(tensors: Iterable[Tensor], attached: bool) -> dict[int, Tensor]:
    """A copy of each, by its `id`. Those that share memory still do, so that a write to one shows in the other."""
    sharing_memory = defaultdict(list)
    for tensor in {id(t): t for t in tensors}.values():
        is_plain = type(tensor) is Tensor and not (levels.is_wrapped(tensor) or tensor.requires_grad)
        storage = levels.storage_key(tensor) if is_plain else 0
        sharing_memory[storage or id(tensor), tensor.dtype].append(tensor)
    copies = {}
    for first, *others in sharing_memory.values():
        if not others:
            copies[id(first)] = private_copy(first, attached)
            continue
        with levels.outside_transforms():
            storage_view = first.as_strided((first.untyped_storage().nbytes() // first.element_size(),), (1,), 0)
        whole = storage_view.clone()
        for tensor in (first, *others):
            copies[id(tensor)] = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copies


def copy_attributes(stand_in: Tensor, original: Tensor) -> Tensor:
    """The stand-in, with the class and the Python attributes of the tensor that it replaces."""
    is_own = stand_in is not original and type(stand_in) is Tensor
    if is_own and vars(original):
        vars(stand_in).update(vars(original))
    if is_own and isinstance(original, nn.Parameter) and _only_adds_methods(type(original)):
        with suppress(TypeError):
            stand_in.__class__ = type(original)
    return stand_in


def _only_adds_methods(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
