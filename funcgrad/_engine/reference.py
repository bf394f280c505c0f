"""The reference for verification and `check`: the model as the user would run it.

That is the real module with its real parameters, in plain autograd, with no rules. Buffers and the batch are copies,
and all state is put back afterwards. Only wrappers that change how a module runs, and not what it computes, are
passed over: `torch.compile`, and data parallelism.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from funcgrad._model.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._model.derived import Derived
from funcgrad._model.loss import criterion, predict
from funcgrad._model.stand_ins import Borrowed, private_copies, private_copy
from funcgrad._primitives.checkpoint import Substituting
from funcgrad._rules import registry, scope, wrappers
from funcgrad._runtime.autocast import without_cast_cache
from funcgrad._runtime.interrupts import Undo
from funcgrad._runtime.random import note_draw
from funcgrad._torch import calls, levels, modules, redirect

Gradient = dict[str, Tensor]


def _not_reentrant(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The reentrant checkpoint refuses `autograd.grad`, and `backward` would run the user's hooks for training."""
    return original(*args, **{**kwargs, "use_reentrant": False})


class Reference:
    def __init__(self, bound: BoundModel, copies: bool) -> None:
        """With `copies` it runs on copies of the parameters, as it must for a model that writes to them."""
        self.bound = bound
        self.copies = copies

    @contextmanager
    def running(
        self, batch: Batch, values: Mapping[str, Tensor] | None = None
    ) -> Iterator[tuple[Callable[[], Tensor], Gradient]]:
        """The function that computes the loss, and the parameters that it depends on: the real ones, or `values`."""
        bound = self.bound
        with ExitStack() as stack:
            stack.enter_context(levels.outside_inference_mode())
            stack.enter_context(torch.enable_grad())
            stack.enter_context(calls.without_function_modes())
            state = stack.enter_context(bound.borrowed([batch]))
            scope.note_generators(state.snapshot.generators)
            stand_ins = self.stand_ins(state, values)
            params = {name: stand_ins.get(id(p), p) for name, p in bound.originals.items()}
            stack.enter_context(state.swapped(stand_ins))
            stack.enter_context(_trainable(params.values()))
            stack.enter_context(only_wrappers_redirected())
            stack.enter_context(_without_any_cast_cache())
            stack.enter_context(scope.fresh(substitutes={id(p): p for p in params.values()}))
            note_draw()
            batch = batch.copied(private_copy(t, False) for t in batch.tensors)

            def loss() -> Tensor:
                with Substituting(stand_ins) if self.copies or values is not None else ExitStack():
                    value = batch.value()
                    output = predict(bound.model, value, bound.forward)
                    return criterion(output, value, batch, bound.loss, bound.allows_terms).sum()

            yield loss, params

    def stand_ins(self, state: Borrowed, values: Mapping[str, Tensor] | None) -> dict[int, Tensor]:
        originals = self.bound.originals
        # What has a graph may lead to a parameter, and so stays itself.
        held = state.snapshot.tensors.values() if self.copies else state.buffers
        found = private_copies([t for t in held if t.grad_fn is None], False)
        if self.copies or values is not None:
            for name, value in (originals if values is None else values).items():
                found[id(originals[name])] = with_hooks_of(originals[name], value.detach().clone().requires_grad_())
            found |= Derived({id(p): p for p in originals.values()}, state.snapshot.tensors, found).stand_ins
        return found

    def gradient(self, batch: Batch, values: Mapping[str, Tensor] | None = None) -> tuple[Tensor, Gradient]:
        with self.running(batch, values) as (compute, params):
            loss = compute()
            return loss.detach(), gradient_of(loss, params)

    def loss(self, batch: Batch, values: Mapping[str, Tensor] | None = None) -> Tensor:
        with self.running(batch, values) as (compute, _):
            return compute().detach()


def with_hooks_of(original: Tensor, leaf: Tensor) -> Tensor:
    for hook in modules.gradient_hooks(original):
        leaf.register_hook(hook)
    return leaf


def gradient_of(loss: Tensor, params: Gradient) -> Gradient:
    leaves = list(params.values())
    grads = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else [None] * len(leaves)
    found = {}
    for (name, p), grad in zip(params.items(), grads):
        # A Function whose backward calls backward(), as in reversible nets, leaves its part in `.grad`.
        parts = [part.to_dense() for part in (grad, p.grad) if part is not None]
        found[name] = sum(parts[1:], parts[0]) if parts else p.new_zeros(()).expand(p.shape)
    return found


@contextmanager
def _trainable(params: Iterable[Tensor]) -> Iterator[None]:
    """For a while they require grad, and have no `.grad` that the run could add to."""
    before = [(p, p.requires_grad, p.grad, set(modules.gradient_hook_table(p) or ())) for p in params]

    def restore() -> None:
        for p, requires_grad, grad, hooks in before:
            p.grad = grad
            p.requires_grad_(requires_grad)
            table = modules.gradient_hook_table(p) or {}
            for added in table.keys() - hooks:
                del table[added]

    with Undo(restore):
        for p, *_ in before:
            p.requires_grad_(True).grad = None
        yield


@contextmanager
def _without_any_cast_cache() -> Iterator[None]:
    """Also in the model's own autocast. Under torch 2.9, a cast that was kept under `no_grad` has no gradient."""

    def enter(original: Callable[..., Any], /, context: torch.autocast) -> Any:
        result = original(context)
        torch.set_autocast_cache_enabled(False)
        return result

    entering: Any = torch.autocast.__enter__
    with without_cast_cache(), redirect.redirected([(redirect.of_function(entering), enter)]):
        yield


@contextmanager
def only_wrappers_redirected() -> Iterator[None]:
    before = redirect.active()
    stock_checkpoint = redirect.of_function(calls.checkpoint_function())
    with Undo(lambda: redirect.activate(before)):
        redirect.activate({**dict(registry.handlers_of(wrappers)), stock_checkpoint: _not_reentrant})
        yield
