"""Where a forward pass divides into a prediction and a criterion, also if the model computes its own loss.

The criterion is the part of autograd's graph between the loss and the first outputs of the model that lie behind it.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from funcgrad._model.loss import logits_or_all
from funcgrad._rules import scope
from funcgrad._torch import calls
from funcgrad._trees import tree

Edge = tuple[Node, int]


class Output(NamedTuple):
    tensor: Tensor
    edge: GradientEdge
    """Where it entered the graph when the model returned it, whatever the loss then did to it in place."""

    @property
    def key(self) -> Edge:
        return self.edge.node, self.edge.output_nr


class Prediction:
    def __init__(self, output: tree.PyTree) -> None:
        self.output = output
        with calls.unobserved():
            tensors = [output] if isinstance(output, Tensor) else tree.tensors(output)
            outputs = [Output(t, get_gradient_edge(t)) for t in tensors if t.requires_grad and t.grad_fn is not None]
        self.outputs = {output.key: output for output in outputs}

    def inputs_of(self, loss: Tensor) -> list[Output]:
        """The outputs that the loss is a function of. It raises if the loss has another way to the parameters."""
        candidates = dict(self.outputs)
        if (loss.grad_fn, loss.output_nr) in candidates:
            candidates = self._without_terms(loss)
        found, has_way_around = _first_behind([(loss.grad_fn, loss.output_nr)], candidates)
        if has_way_around:
            raise ValueError(
                "The loss depends on the parameters other than through the model's output, so it has no "
                "Gauss-Newton matrix. Let forward= return the output and pass loss= apart. Pass a penalty as "
                "objective(..., penalty=), or add .damped(amount)."
            )
        return [candidates[edge] for edge in found]

    def _without_terms(self, loss: Tensor) -> dict[Edge, Output]:
        """A model that computes its loss may also return terms of it, for logging. Those belong to the criterion."""
        candidates = {edge: output for edge, output in self.outputs.items() if output.tensor.ndim}
        logits = logits_or_all(self.output)
        named = {edge for edge, output in candidates.items() if output.tensor is logits}
        for edge in candidates.keys() - named:
            behind = _first_behind(edge[0].next_functions, named or self.outputs)[0]
            if behind and (named or _is_linear_in(loss, candidates[edge])):
                del candidates[edge]
        return candidates


def _is_linear_in(loss: Tensor, output: Output) -> bool:
    with scope.within(scope.OWN_GRADIENT):
        (slope,) = torch.autograd.grad(loss, [output.edge], retain_graph=True, create_graph=True, allow_unused=True)
    return slope is None or not slope.requires_grad


def _first_behind(start: Iterable[tuple[Node | None, int]], stops: Iterable[Edge]) -> tuple[list[Edge], bool]:
    """The stops that paths from these edges meet first, and whether some path ends in a leaf without meeting one."""
    stops = set(stops)
    pending = list(dict.fromkeys(start))
    seen = set(pending)
    found = []
    has_way_around = False
    while pending:
        node, number = pending.pop()
        if node is None:
            continue
        if (node, number) in stops:
            found.append((node, number))
        else:
            has_way_around |= hasattr(node, "variable")
            # A node lists an edge once for each of its arguments, so `r * r` has the same edge twice.
            pending += [child for child in dict.fromkeys(node.next_functions) if child not in seen]
            seen.update(node.next_functions)
    return found, has_way_around


@contextmanager
def as_independent(outputs: Sequence[Output]) -> Iterator[None]:
    """Inside, a backward pass ends at these outputs, so one that lies behind another gets its partial derivative."""

    def without(number: int, cotangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(None if i == number else cotangent for i, cotangent in enumerate(cotangents))

    with ExitStack() as hooks:
        for output in outputs:
            node, number = output.key
            hooks.enter_context(node.register_prehook(functools.partial(without, number)))
        yield
