"""The reference for verification and `check`: the model as the user would run it.

That is the real module with its real parameters, in plain autograd, with no rules. Buffers and the batch are copies,
and all state is put back afterwards. Only wrappers that change how a module runs, and not what it computes, are
passed over: `torch.compile`, and data parallelism. `flex_attention`, which needs the compiler, runs as its formula.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn.attention import SDPBackend, sdpa_kernel

from funcgrad._data.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._model.derived import DerivedTensors
from funcgrad._model.loss import criterion, predict
from funcgrad._model.model_state import ModelState, as_autograd_input, private_copies, private_copy
from funcgrad._model.prediction import Prediction
from funcgrad._rules import checkpoint, flex_attention, higher_order, registry, scope, wrappers
from funcgrad._rules.mode import composable
from funcgrad._runtime import autocast
from funcgrad._runtime.interrupts import Undo
from funcgrad._state.random import RandomState, note_draw
from funcgrad._torch import calls, dispatch_modes, levels, locks, modules, redirect, saved
from funcgrad._verify.isolation import plain_tensor
from funcgrad._verify.reference_mode import DetachedValues, ReferenceMode

NamedTensors = dict[str, Tensor]

# The choice of attention's kernel is the whole process's.
_attention_lock = locks.new_lock()


class Variant(NamedTuple):
    """How a run differs from the unmodified model, to measure rounding or take finite differences. It uses copies."""

    dtype: torch.dtype | None = None
    """Everything is computed in this dtype, without autocast."""
    shift: Mapping[str, Tensor] = {}
    """What is added to the parameters of these names."""
    first_run: DetachedValues | None = None
    """Keeps stop-gradients at the values of an earlier run."""
    draws_anew: bool = False


class ReferencePass(NamedTuple):
    """One forward pass of the reference, with its graph."""

    loss: Tensor
    terms: Tensor
    """What the criterion gave: the loss, or what it is the sum of."""
    prediction: Prediction
    variables: NamedTensors
    """What is differentiated: by default the selected parameters."""


@dataclass(frozen=True)
class Reference:
    """The model at `bound.values`."""

    bound: BoundModel
    copies: bool
    """Whether it is to run on copies of the parameters, as it must if the model writes to them."""
    random: RandomState | None = None
    """Each run starts from this state."""
    checkpoints: bool = True
    math_attention: bool = False
    """Fused attention has no second derivative."""
    compiled_control_flow: bool = True
    """Without it, `torch.cond` and the like run as Python. Their stock double backward is silently wrong."""
    uses_rules: bool = False
    """For `check` on a model that stock autograd cannot differentiate."""
    state: ModelState | None = None
    """A snapshot that the caller holds already. Otherwise each run takes its own."""

    @functools.cached_property
    def needs_copies(self) -> bool:
        return self.copies or needs_copies(self.bound)

    @functools.cached_property
    def other_values(self) -> NamedTensors:
        """The parameter values that differ from the model's own."""
        own = self.bound.originals
        given = {name: plain_tensor(p) for name, p in self.bound.values.items() if p is not own[name]}
        return {name: as_autograd_input(p, False) for name, p in given.items() if not torch.equal(p, own[name])}

    @contextmanager
    def running(self, batch: Batch, variant: Variant | None = None, attached: bool = False) -> Iterator[ReferencePass]:
        """The model stays as it is in the pass until this ends. With `attached`, the graph leads to the batch."""
        bound = self.bound
        if self.random is not None and not (variant and variant.draws_anew):
            self.random.rewind()
        with ExitStack() as stack:
            stack.enter_context(levels.outside_inference_mode())
            stack.enter_context(torch.enable_grad())
            stack.enter_context(calls.without_function_modes())
            state = self.state or stack.enter_context(bound.saved_state([batch]))
            scope.note_generators(state.snapshot.generators)
            on_copies = self.needs_copies or variant is not None or self.has_stale_views(state)
            stand_ins = self.copies_of(state, variant) if on_copies else _copies_of_constants(state.buffers)
            params = {name: stand_ins.get(id(p), p) for name, p in bound.originals.items()}
            stack.enter_context(state.swapped(stand_ins))
            stack.enter_context(_trainable(params, bound.originals))
            if not on_copies:
                stack.enter_context(_with_values(params, self.other_values))
            stack.enter_context(scope.fresh(substitutes={id(p): p for p in params.values()}))
            stack.enter_context(self.settings(variant, on_copies))
            dtype = variant.dtype if variant else None
            batch = batch.copied(_widened(private_copy(t, attached), dtype) for t in batch.tensors)
            note_draw()
            with ExitStack() as modes:
                if self.uses_rules:
                    modes.enter_context(composable())
                if on_copies:
                    own_dtype = next(iter(bound.originals.values())).dtype
                    never_shifted = set(map(id, stand_ins.values())) - set(map(id, params.values()))
                    first_run = variant.first_run if variant else None
                    modes.enter_context(ReferenceMode(stand_ins, own_dtype, dtype, first_run, never_shifted))
                value = batch.value()
                prediction = Prediction(predict(bound.model, value, bound.forward))
                terms = criterion(prediction.output, value, batch, bound.loss, bound.allows_terms)
            for p in params.values():
                p.grad = None
            yield ReferencePass(terms.sum() if terms.ndim else terms, terms, prediction, params)

    @contextmanager
    def settings(self, variant: Variant | None, on_copies: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(only_wrappers_redirected())
            stack.enter_context(_without_any_cast_cache())
            # Stock control flow is compiled, which cannot be done under a mode.
            if on_copies or dispatch_modes.may_stop_compiler() or not self.compiled_control_flow:
                stack.enter_context(redirect.redirected(registry.handlers_of(higher_order)))
            # A checkpoint's replay would run outside the mode of a variant.
            if variant is not None or not self.checkpoints:
                stack.enter_context(redirect.redirected([checkpoint.bypass()]))
                stack.enter_context(scope.changed(rules=checkpoint.without_checkpoints()))
            if variant is not None and variant.dtype is not None:
                stack.enter_context(autocast.without_autocast(next(iter(self.bound.originals.values())).device))
            if self.math_attention:
                stack.enter_context(_attention_lock)
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield

    def has_stale_views(self, state: ModelState) -> bool:
        """Whether the model keeps a view of a parameter that is to have another value."""
        changed = {id(self.bound.originals[name]) for name in self.other_values}
        held = state.snapshot.tensors.values() if changed else ()
        return any(t.grad_fn is not None and id(saved.base_of(t)) in changed for t in held)

    def copies_of(self, state: ModelState, variant: Variant | None) -> dict[int, Tensor]:
        originals = self.bound.originals
        dtype, shift = (variant.dtype, variant.shift) if variant else (None, {})
        selected = {id(p): p for p in originals.values()}
        others = [t for key, t in state.snapshot.tensors.items() if key not in selected]
        found = _copies_of_constants(others if self.needs_copies or dtype else state.buffers)
        found = {key: _widened(copy, dtype) for key, copy in found.items()}
        for name, original in originals.items():
            value = _widened(self.other_values.get(name, original).detach(), dtype)
            leaf = (value + shift[name].to(value) if name in shift else value.clone()).requires_grad_()
            if variant is None:
                for hook in modules.gradient_hooks(original):
                    leaf.register_hook(hook)
            found[id(original)] = leaf
        return found | DerivedTensors(selected, state.snapshot.tensors, found).stand_ins

    def gradient(self, batch: Batch) -> tuple[Tensor, NamedTensors]:
        with self.running(batch) as run:
            return run.loss.detach(), gradient_of([run.loss], run.variables)

    def loss(self, batch: Batch) -> Tensor:
        with self.running(batch) as run:
            return run.loss.detach()


def needs_copies(bound: BoundModel) -> bool:
    """Whether the real parameters are unsafe, or cannot have a graph. Writes inside TorchScript cannot be seen."""
    is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in bound.members)
    return is_scripted or any(p.is_inference() for p in bound.model.parameters())


def backward(
    roots: Sequence[Tensor | GradientEdge | None],
    inputs: Sequence[Tensor | GradientEdge],
    cotangents: Sequence[Tensor | None] | None = None,
    *,
    retain_graph: bool = True,
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, in which a root, a cotangent or a result of None is zero. Scalars need no cotangents."""
    live = [i for i, root in enumerate(roots) if root is not None and getattr(root, "requires_grad", True)]
    if cotangents is not None:
        live = [i for i in live if cotangents[i] is not None]
    if not (live and inputs):
        return [None] * len(inputs)
    outputs = [roots[i] for i in live]
    seeds = None if cotangents is None else [cotangents[i] for i in live]
    # A device's own thread would replay checkpoints without this thread's redirects.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(outputs, inputs, seeds, retain_graph, create_graph, allow_unused=True)  # type: ignore[arg-type]


def gradient_of(
    roots: Sequence[Tensor | GradientEdge | None],
    variables: NamedTensors,
    cotangents: Sequence[Tensor | None] | None = None,
    retain_graph: bool = False,
) -> NamedTensors:
    """Dense, and with zeros where there is no path."""
    grads = backward(roots, list(variables.values()), cotangents, retain_graph=retain_graph)
    found = {}
    for (name, p), grad in zip(variables.items(), grads):
        # A Function whose backward calls backward(), as in reversible nets, leaves its part in `.grad`.
        parts = [part.to_dense() for part in (grad, p.grad) if part is not None]
        found[name] = (
            sum(parts[1:], parts[0]) if parts else torch.zeros((), dtype=p.dtype, device=p.device).expand(p.shape)
        )
        p.grad = None
    return found


def _copies_of_constants(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """A tensor with a graph may depend on a parameter, so it is not copied."""
    return private_copies([t for t in tensors if t.grad_fn is None], False)


def _widened(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


@contextmanager
def _trainable(params: NamedTensors, originals: NamedTensors) -> Iterator[None]:
    """Make the parameters require grad, with a copy of the user's `.grad`, which the model may read or change."""
    before = [(p, p.requires_grad, p.grad, set(modules.gradient_hook_table(p) or ())) for p in params.values()]

    def restore() -> None:
        for p, requires_grad, grad, hooks in before:
            p.grad = grad
            p.requires_grad_(requires_grad)
            table = modules.gradient_hook_table(p) or {}
            for added in table.keys() - hooks:
                del table[added]

    with Undo(restore):
        for name, p in params.items():
            grad = originals[name].grad
            p.requires_grad_(True).grad = None if grad is None else grad.detach().to(p.dtype, copy=True)
        yield


@contextmanager
def _with_values(params: NamedTensors, values: NamedTensors) -> Iterator[None]:
    """Temporarily point the parameters' `.data` at these values. Their own memory is not written to."""
    before = {name: params[name].data for name in values}

    def point_to(memory: NamedTensors) -> None:
        for name, tensor in memory.items():
            params[name].data = tensor

    with Undo(functools.partial(point_to, before)):
        point_to(values)
        yield


@contextmanager
def _without_any_cast_cache() -> Iterator[None]:
    """Disable the cache in the model's own autocast too.

    In torch 2.9, a cast cached under `no_grad` has no gradient.
    """

    def enter(original: Callable[[torch.autocast], object], /, context: torch.autocast) -> object:
        result = original(context)
        torch.set_autocast_cache_enabled(False)
        return result

    entering = vars(torch.autocast)["__enter__"]
    with autocast.without_cast_cache(), redirect.redirected([(redirect.of_function(entering), enter)]):
        yield


def _non_reentrant_checkpoint(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """The reentrant checkpoint refuses `autograd.grad`, and `backward` would run the user's hooks for training."""
    return original(*args, **{**kwargs, "use_reentrant": False})


@contextmanager
def only_wrappers_redirected() -> Iterator[None]:
    before = redirect.active()
    stock_checkpoint = redirect.of_function(calls.checkpoint_function())
    with Undo(lambda: redirect.activate(before)):
        handlers = dict([*registry.handlers_of(wrappers), *flex_attention.for_reference()])
        redirect.activate({**handlers, stock_checkpoint: _non_reentrant_checkpoint})
        yield
