"""The reference: a model's loss and gradient by stock autograd, as it is and in float64."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._engine.reference import Reference, gradient_of, with_hooks_of
from funcgrad._model.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._model.derived import Derived
from funcgrad._model.loss import criterion, predict
from funcgrad._model.stand_ins import usable
from funcgrad._rules import checkpoint, registry, scope, wrappers
from funcgrad._rules.mode import composable
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.random import RandomState, note_draw
from funcgrad._torch import calls, levels, redirect
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

Gradient = dict[str, Tensor]

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_DRAWS = {"rand", "randn", "rand_like", "randn_like", "normal_", "uniform_", "exponential_"}
_STOPS = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


def _retyped(values: PyTree, kinds: tuple[torch.dtype, ...], dtype: torch.dtype) -> PyTree:
    """Arguments in which tensors and dtypes of these kinds have become another."""
    if type(values) in (list, tuple):
        return type(values)(_retyped(value, kinds, dtype) for value in values)
    if type(values) is dict:
        return {key: _retyped(value, kinds, dtype) for key, value in values.items()}
    if isinstance(values, Tensor):
        return values.to(dtype) if values.dtype in kinds else values
    return dtype if isinstance(values, torch.dtype) and values in kinds else values


def _ordinary_copies(values: list[Any]) -> dict[int, Tensor]:
    """Autograd cannot save a tensor that was made in inference mode."""
    return {id(t): t.clone() for t in values if isinstance(t, Tensor) and t.is_inference()}


class Constants:
    """What a first run cut off from autograd. Later runs get the same values, so differences see constants too."""

    def __init__(self) -> None:
        self.values: list[Tensor] = []
        self.at = 0

    def held(self, value: Tensor) -> Tensor:
        if self.at == len(self.values):
            self.values.append(value.detach().clone())
            self.at += 1
            return value
        first, self.at = self.values[self.at], self.at + 1
        # One that is the same stays itself, so that a write through it still arrives.
        return value if first.shape != value.shape or first.equal(value) else first.clone()


class _Adjusted(TorchFunctionMode):
    """Puts in the stand-ins, and for differences, keeps everything in float64 and constants constant."""

    def __init__(self, stand_ins: dict[int, Tensor], widens: torch.dtype | None, constants: Constants | None) -> None:
        super().__init__()
        self.stand_ins = stand_ins
        self.widens = widens
        self.constants = constants

    def __torch_function__(self, func: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        args, kwargs = tree.substitute_arguments(args, kwargs or {}, self.stand_ins)
        args, kwargs = tree.substitute_arguments(args, kwargs, _ordinary_copies([*args, *kwargs.values()]))
        result = func(*args, **kwargs) if self.widens is None else self.widely(func, args, kwargs, self.widens)
        if self.constants is None or calls.writes(func) or levels.depth() or not isinstance(result, Tensor):
            return result
        if not (result.is_floating_point() and result.layout == torch.strided and levels.is_forward_grad_enabled()):
            return result
        if func is torch.nn.functional.embedding and (padding := kwargs.get("padding_idx")) is not None:
            is_padding = (args[0] == padding % len(args[1])).unsqueeze(-1)
            return result + is_padding * (self.constants.held(result) - result).detach()
        is_constant = func in _STOPS or not (torch.is_grad_enabled() or any(result is arg for arg in args))
        return self.constants.held(result) if is_constant else result

    def widely(self, func: Any, args: tuple[Any, ...], kwargs: Any, own: torch.dtype) -> Any:
        if calls.name_of(func) in _DRAWS:
            # The numbers drawn depend on the dtype.
            narrow_args, narrow_kwargs = _retyped((args, kwargs), (torch.float64,), own)
            drawn = func(*narrow_args, **narrow_kwargs)
            return args[0].copy_(drawn) if calls.writes(func) else drawn.double()
        args, kwargs = _retyped((args, kwargs), _NARROW, torch.float64)
        result = (Tensor.double if func in _CASTS else func)(*args, **kwargs)
        return _retyped(result, _NARROW, torch.float64) if isinstance(result, Tensor) else result


class Plain:
    """Every run draws the same random numbers, and leaves the model as it was."""

    def __init__(self, bound: BoundModel, state: RandomState) -> None:
        self.bound, self.state = bound, state
        self.first = next(iter(bound.values.values()))
        self._writes: bool | None = None
        self.needs_rules = False
        """Whether stock autograd raises on this model, as it does on a loop that writes in place."""

    @contextlib.contextmanager
    def running(
        self, batch: Batch, shift: Mapping[str, Tensor] | None = None, constants: Constants | None = None
    ) -> Iterator[tuple[Callable[[], Tensor], Gradient]]:
        """Give the function that computes the loss, and the parameters. With a `shift` of them, it runs in float64."""

        def copy(t: Tensor) -> Tensor:
            return t.detach().to(torch.float64 if shift is not None and t.is_floating_point() else t.dtype, copy=True)

        self.state.rewind()
        note_draw()
        bound = self.bound
        if shift is None and constants is None and not self.needs_rules:
            is_own = all(p is bound.originals[name] for name, p in bound.values.items())
            reference = Reference(bound, self.writes_parameters(batch))
            with (
                reference.running(batch, None if is_own else bound.values) as running,
                redirect.redirected([checkpoint.bypass()]),
                scope.changed(rules=checkpoint.without_checkpoints()),
            ):
                yield running
            return
        if constants is not None:
            constants.at = 0
        with levels.outside_inference_mode(), torch.enable_grad(), bound.borrowed([batch]) as state:
            params = {n: (copy(p) + (shift or {}).get(n, 0)).requires_grad_() for n, p in bound.values.items()}
            tensors = state.snapshot.tensors
            stand_ins = {
                id(t): copy(t).requires_grad_(t.requires_grad) for t in (*state.parameters.values(), *state.buffers)
            }
            stand_ins |= {id(bound.originals[name]): p for name, p in params.items()}
            stand_ins |= Derived({id(p): p for p in bound.originals.values()}, tensors, stand_ins).stand_ins
            batch = batch.copied(copy(t).requires_grad_(t.requires_grad) for t in batch.tensors)

            def loss() -> Tensor:
                with (
                    composable() if self.needs_rules else contextlib.nullcontext(),
                    redirect.redirected([*registry.handlers_of(wrappers), checkpoint.bypass()]),
                    _Adjusted(stand_ins, None if shift is None else self.first.dtype, constants),
                ):
                    value = batch.value()
                    return criterion(predict(bound.model, value, bound.forward), value, batch, bound.loss)

            if shift is None:
                for name, p in params.items():
                    with_hooks_of(bound.originals[name], p)
            with (
                contextlib.nullcontext() if shift is None else without_autocast(self.first.device),
                state.swapped(stand_ins),
                scope.fresh(substitutes=stand_ins),
                scope.changed(rules=checkpoint.without_checkpoints()),
            ):
                yield loss, params

    def writes_parameters(self, batch: Batch) -> bool:
        """Whether the real parameters would not be safe. The first call finds out, on stand-ins that are guarded."""
        if self._writes is None:
            bound = self.bound
            params = {name: usable(p, False).detach().requires_grad_() for name, p in bound.values.items()}
            try:
                with (
                    self.state.replayed(),
                    scope.fresh(order=1, observers=(scope.Silent(),)),
                    torch.enable_grad(),
                    bound.borrowed([batch]) as state,
                    bound.evaluated(state, params, batch, attached=False, copies=False),
                ):
                    self._writes = bool(state.snapshot.scripted) or any(p.is_inference() for p in bound.values.values())
            except Exception:
                self._writes = True
        return self._writes

    def gradient(
        self, batch: Batch, shift: Mapping[str, Tensor] | None = None, constants: Constants | None = None
    ) -> tuple[Tensor, Gradient]:
        with self.running(batch, shift, constants) as (compute, params):
            loss = compute()
            return loss.detach(), gradient_of(loss, params)

    def first_gradient(self, batch: Batch) -> tuple[Tensor, Gradient]:
        """Find out whether it needs the rules. An error that remains with them is the model's own."""
        with contextlib.suppress(RuntimeError):
            return self.gradient(batch)
        self.needs_rules = True
        return self.gradient(batch)
