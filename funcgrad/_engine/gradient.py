"""One reverse pass, to run under `vmap` for rows or under `jvp` for Hessian products, or by plain autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from funcgrad._engine.factors import Dense, Uses, tensors_of, with_tensors
from funcgrad._engine.taps import Taps
from funcgrad._model.bound import usable
from funcgrad._rules import scope
from funcgrad._runtime.random import RandomState
from funcgrad._torch import dispatch, graph, levels

Run = Callable[[Sequence[Tensor], Callable[[Tensor], Any]], Any]
"""`run(params, then)` computes a loss and returns `then(loss)`."""


class Differentiator:
    """How one call takes its derivatives. It remembers, from chunk to chunk, what the model has turned out to need."""

    def __init__(self, order: int, create_graph: bool, tally: Callable[[int], None]) -> None:
        outer = levels.derivatives()
        self.recording = create_graph or (bool(outer) and torch.is_grad_enabled())
        self.functional = create_graph or levels.depth() > 0
        """Whether results must be built by out-of-place operations, for an outer transform or graph."""
        self.order, self.tally = order + len(outer) + create_graph, tally
        self.tapping, self.hopeful = not self.functional, True

    @contextmanager
    def grad_mode(self) -> Iterator[None]:
        """Transforms turn grad mode on for themselves. Outside them it decides if a graph outlives the call."""
        own = scope.changed(copies_inference_tensors=torch.is_inference_mode_enabled(), warned=set())
        with own, levels.outside_inference_mode(), torch.set_grad_enabled(self.recording):
            yield

    def prepared(self, tensor: Tensor) -> Tensor:
        return usable(tensor, self.recording)

    def attempts(self, attempt: Callable[[Callable[[], None] | None], Any], params: Sequence[Tensor]) -> Any:
        """A derivative inside the forward pass raises the order, and reuses tapped weights where no tap sees."""

        def careful() -> Any:
            self.order, self.tapping, self.hopeful = self.order + self.hopeful, False, False
            return attempt(None)

        return scope.run_or_restart(attempt, careful, RandomState(params)) if self.hopeful else careful()

    def in_scope(
        self, run: Run, params: Sequence[Tensor], then: Callable[[Tensor], Any], give_up: Any, rules: dict[Any, Any]
    ) -> Any:
        outer = scope.current()

        def finish(loss: Tensor) -> Any:
            with scope.changed(before_inner_derivative=outer.before_inner_derivative, tally=outer.tally):
                return then(loss)

        with scope.changed(
            order=self.order, rules=scope.with_rules(rules), before_inner_derivative=give_up, tally=self.tally
        ):
            return run(params, finish)

    def factors(self, run: Run, params: Sequence[Tensor]) -> tuple[Tensor, Uses]:
        """The loss and the uses of the parameters, through `torch.func`. The tensors have no sample axis yet."""
        found: Uses = []

        def attempt(params: Sequence[Tensor], twins: Sequence[Tensor], give_up: Any) -> list[Tensor]:
            taps = Taps(params, twins)

            def backward(loss: Tensor) -> list[Tensor]:
                if not taps.inputs_are_intact():
                    give_up()
                grads = self.grad(loss, [*params, *taps.edges], retain_graph=False)
                found[:] = [(i, Dense(None, g)) for i, g in enumerate(grads[: len(params)]) if g is not None]
                for tap in taps.taps:
                    if (cotangent := grads[len(params) + tap.output]) is not None:
                        found.append((tap.parameter, tap.make(tap.input, cotangent)))
                return [loss, *tensors_of(found)]

            return self.in_scope(run, params, backward, give_up, taps.rules() if self.tapping else {})

        def inside(params: Sequence[Tensor], twins: Sequence[Tensor]) -> list[Tensor]:
            return self.attempts(lambda give_up: attempt(params, twins, give_up), params)

        loss, *tensors = dispatch.at_new_level(inside, list(params), list(params) if self.tapping else [])
        return loss, with_tensors(found, tensors)

    def grad(self, loss: Tensor, inputs: Sequence[Any], retain_graph: bool) -> Sequence[Any]:
        if not loss.requires_grad:
            return [None] * len(inputs)
        create_graph = self.order > 1
        if self.order == 2 and not self.functional and "jvp" in levels.transforms():
            create_graph = not graph.ignores_grad_mode([loss])
        # On an accelerator, autograd would use a thread of its own, which has no scope.
        with scope.changed(own_gradient=True), torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(loss, inputs, None, retain_graph, create_graph, allow_unused=True)

    def plainly(
        self, run: Run, params: Sequence[Tensor], then: Callable[[Tensor, Sequence[Tensor]], list[Tensor]]
    ) -> list[Tensor]:
        """`then(loss, leaves)` where `torch.autograd.grad` works and nothing is vmapped or in forward mode."""

        def inside(leaves: Sequence[Tensor]) -> list[Tensor]:
            return self.attempts(
                lambda give_up: self.in_scope(run, leaves, lambda loss: then(loss, leaves), give_up, {}), leaves
            )

        if levels.depth():
            return dispatch.at_new_level(inside, list(params))
        with torch.enable_grad():
            return inside([p.view_as(p) if p.requires_grad else p.detach().requires_grad_() for p in params])
