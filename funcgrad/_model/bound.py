"""A model with its loss, as a function of parameters and batch that leaves all three as they were."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad._model import parameters
from funcgrad._model.batch import Batch
from funcgrad._model.loss import Cut, Forward, Loss, compute_loss
from funcgrad._rules import scope
from funcgrad._rules.mode import composable
from funcgrad._runtime.random import RandomState
from funcgrad._runtime.ranks import checksum
from funcgrad._torch import levels, modules

_locks: dict[int, Any] = {}


def _lock_of(model: nn.Module) -> Any:
    """Parameters are swapped into the real module, so threads that share one take turns."""
    fresh = threading.RLock()
    lock = _locks.setdefault(id(model), fresh)
    if lock is fresh:
        weakref.finalize(model, _locks.pop, id(model), None)
    return lock


def usable(tensor: Tensor, attached: bool) -> Tensor:
    """The tensor as autograd can save it, and cut off from the caller's graph unless `attached`."""
    if levels.is_wrapped(tensor):
        return tensor
    if tensor.is_inference():
        return tensor.clone()
    return tensor if attached or not tensor.requires_grad else tensor.detach()


class BoundModel:
    """`bound(params, batch)` is the loss."""

    def __init__(
        self, model: nn.Module, loss: Loss | None, forward: Forward | None, params: parameters.Selection
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module; forward= says how to call it.")
        for name, fn in (("loss", loss), ("forward", forward)):
            if fn is not None and (not callable(fn) or isinstance(fn, type)):
                raise TypeError(
                    f"{name} is {fn!r}. Pass a function or an instance, such as loss=nn.CrossEntropyLoss()."
                )
        self.model, self.loss, self.forward = model, loss, forward
        self.lock = _lock_of(model)
        with self.lock:
            self.originals, self.values = parameters.select(model, params)
        self.writes_parameters = False

    def __call__(
        self,
        params: Mapping[str, Tensor],
        batch: Batch,
        then: Callable[[Tensor], Any] = lambda loss: loss,
        *,
        attached: bool = False,
        in_eval_mode: bool = False,
        cut: Cut | None = None,
    ) -> Any:
        """`then(loss)`, computed while the parameters are still swapped in.

        With `attached`, the loss keeps its graph to the batch and to the model's other trainable parameters.
        Buffers and the batch are always copied. Parameters are copied only once a first try has written to one.
        """

        def run(give_up: Callable[[], None] | None = None) -> Any:
            self.writes_parameters = give_up is None
            members = list(self.model.modules())
            # Writes inside TorchScript cannot be seen.
            give_up = None if any(isinstance(m, torch.jit.ScriptModule) for m in members) else give_up
            slots = modules.slots(members)
            stand_ins = self.stand_ins(slots, params, attached, copy_parameters=give_up is None)
            held = [stand_ins[id(slot.tensor)] for slot in slots if slot.is_parameter]
            copies = batch.copied(_copy(t, attached) for t in batch.tensors)
            with modules.swapped(members, [(slot, stand_ins[id(slot.tensor)]) for slot in slots]):
                for member in members if in_eval_mode else ():
                    vars(member)["training"] = False
                # The substitutes reach a parameter that a closure or a plain list refers to.
                substitutes = {**scope.current().substitutes, **stand_ins}
                with scope.changed(substitutes=substitutes, before_write=_guard(held, give_up)), composable():
                    loss = compute_loss(self.model, copies, self.forward, self.loss, cut)
                return then(loss)

        with self.lock:
            return run() if self.writes_parameters else scope.run_or_restart(run, run, RandomState(params.values()))

    def identity(self) -> Any:
        """What the ranks of a group must agree on."""
        return [(name, p.shape, p.dtype) for name, p in self.values.items()], checksum(
            [*self.values.values(), *self.model.parameters()]
        )

    def stand_ins(
        self, slots: list[modules.Slot], params: Mapping[str, Tensor], attached: bool, copy_parameters: bool
    ) -> dict[int, Tensor]:
        """By the `id` of each of the model's tensors, what the forward pass sees in its place."""
        found = {id(self.originals[name]): p.clone() if copy_parameters else p for name, p in params.items()}
        # Parameters go first, as a plain attribute may be a second name for one.
        for slot in sorted(slots, key=lambda slot: not slot.is_parameter):
            if id(slot.tensor) not in found:
                value = usable(slot.tensor, attached)
                found[id(slot.tensor)] = value.clone() if copy_parameters or not slot.is_parameter else value
        return found


def _guard(held: list[Tensor], give_up: Callable[[], None] | None) -> Callable[[Tensor], None] | None:
    """Give up before a write to the memory of one of these tensors."""
    outer = scope.current().before_write
    if give_up is None:
        return outer
    guarded = functools.cache(lambda: set(map(levels.storage_key, held)) - {0})

    def before_write(target: Tensor) -> None:
        if levels.storage_key(target) in guarded():
            give_up()
        if outer is not None:
            outer(target)

    return before_write


def _copy(leaf: Tensor, attached: bool) -> Tensor:
    """A copy that the model may write to. One that requires grad still does, for a model that differentiates it."""
    copy = usable(leaf, attached).clone()
    if levels.is_tracked(leaf) and not copy.requires_grad and levels.transforms()[-1:] in ([], ["grad"]):
        with levels.allow_requires_grad(True):
            copy.requires_grad_()
    return copy
