"""Where a forward pass divides into a prediction and a criterion, also if the model computes its own loss.

The criterion is the part of autograd's graph between the loss and the nearest outputs of the model that it depends on.
A cast or a `log_softmax` at the end of the model belongs to the criterion too.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.distributions import Distribution

from funcgrad._data.batch import field_of
from funcgrad._rules import scope
from funcgrad._torch import calls, nodes
from funcgrad._torch.nodes import Edge
from funcgrad._trees import tree

_KEEPS_ORDER = {"ToCopy", "Clone", "Alias", *nodes.RESHAPES}
_REARRANGES = {*_KEEPS_ORDER, "T", "Transpose", "Permute", "Expand", "Select", "Slice", "Index", "Stack", "Cat"}
_DEEPEST_OBJECT = 6

_REMEDY = "Let forward= return the prediction, and pass loss= apart."


class Output(NamedTuple):
    tensor: Tensor
    """For the input of a `log_softmax`, it may be shifted along the classes."""
    edge: GradientEdge
    """Where it entered the graph when the model returned it, whatever the loss then did to it in place."""

    @property
    def key(self) -> Edge:
        return self.edge.node, self.edge.output_nr


class GraphWalk(NamedTuple):
    """The result of a backward traversal of the autograd graph that stops at given edges."""

    stops: list[Edge]
    """The stopping edges that were reached."""
    passed: list[Edge]

    @property
    def reaches_a_leaf(self) -> bool:
        return any(nodes.is_leaf(node) for node, _ in self.passed)


class Prediction:
    def __init__(self, output: tree.PyTree) -> None:
        self.output = output
        with calls.disable_torch_function():
            # Beside logits, other objects are such things as a cache of keys and values.
            has_logits = tree.is_record(output) and _logits_field(output) is not None
            tensors = _tensors_in(output, 0 if has_logits else _DEEPEST_OBJECT)
            outputs = [Output(t, get_gradient_edge(t)) for t in tensors if t.requires_grad]
        self.outputs = {output.key: output for output in outputs}
        self.inputs: list[Output] | None = None

    def is_overwritten(self) -> bool:
        """Whether the loss has changed an output in place."""
        return any(get_gradient_edge(output.tensor)[:2] != key for key, output in self.outputs.items())

    def inputs_of(self, loss: Tensor) -> list[Output]:
        """The outputs that the loss is a function of. It raises if the loss has another way to the parameters."""
        if self.inputs is None:
            found = [_before_log_softmax(output) for output in self._nearest_outputs(loss)]
            self.inputs = list({output.key: output for outputs in found for output in outputs}.values())
        return self.inputs

    def _nearest_outputs(self, loss: Tensor) -> list[Output]:
        root = [] if loss.grad_fn is None else [(loss.grad_fn, loss.output_nr)]
        # The model may have cast or reshaped an output after computing its loss from it.
        origins = {edge: output for key, output in self.outputs.items() for edge in _same_entries(key)} | self.outputs
        walk = walk_back(root, origins)
        own_loss = field_of(self.output, "loss")
        if any(origins[edge].tensor is own_loss or origins[edge].key in root for edge in walk.stops):
            origins = self._without_terms(loss, origins)
            walk = walk_back(root, origins)
            if not walk.reaches_a_leaf:
                self._require_clear_boundary(walk, origins)
        if walk.reaches_a_leaf:
            raise ValueError(
                f"The loss depends on the parameters other than through the model's output, so it has no Gauss-Newton "
                f"matrix. {_REMEDY} Pass a penalty as objective(..., penalty=), or add .damped(amount)."
            )
        return [_output_at(edge, origins[edge].tensor) for edge in walk.stops]

    def _without_terms(self, loss: Tensor, origins: dict[Edge, Output]) -> dict[Edge, Output]:
        """A model that computes its loss may also return terms of it, for logging. Those belong to the criterion."""
        logits = _logits_field(self.output)
        named = {edge for edge, output in origins.items() if output.tensor is logits}
        kept = {}
        for edge, output in origins.items():
            last = _same_entries(edge)[-1]
            if edge in named or nodes.is_leaf(last[0]):
                kept[edge] = output
            elif output.tensor.ndim:
                follows_others = walk_back(nodes.operands(last[0]), named or origins).stops
                if not (follows_others and (named or _is_linear_in(loss, edge))):
                    kept[edge] = output
        return kept

    def _require_clear_boundary(self, walk: GraphWalk, origins: dict[Edge, Output]) -> None:
        """With a frozen head, a hidden state may be mistaken for the prediction if the logits are not in the graph."""
        logits = _logits_field(self.output)
        if isinstance(logits, Tensor):
            is_clear = not walk.stops or any(origins[edge].tensor is logits for edge in walk.stops)
        else:
            inside = {edge for edge in walk.passed if nodes.shape(edge) and not origins.keys() & _same_entries(edge)}
            in_graph = {*walk.passed, *walk.stops}
            unused = [key for key in self.outputs if nodes.shape(key) and in_graph.isdisjoint(_same_entries(key))]
            is_clear = inside.isdisjoint(walk_back(unused, in_graph).stops)
        if not is_clear:
            raise ValueError(
                f"The model computes its loss from other tensors than the logits that it returns, so it is unclear "
                f"where the prediction ends and the loss begins. {_REMEDY}"
            )


def _logits_field(output: tree.PyTree) -> object:
    """A distribution would compute its `logits` on demand."""
    return None if isinstance(output, Distribution) else field_of(output, "logits")


def _tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    """In containers and distributions, and in the attributes of other objects down to this depth."""
    for leaf in [value] if isinstance(value, Tensor) else tree.flatten(value)[0]:
        if isinstance(leaf, Tensor):
            yield leaf
        elif not isinstance(leaf, nn.Module | type) and (depth > 0 or isinstance(leaf, Distribution)):
            slots = [name for kind in type(leaf).__mro__ for name in vars(kind).get("__slots__", ())]
            parts = [*getattr(leaf, "__dict__", {}).values(), *(getattr(leaf, name, None) for name in slots)]
            yield from _tensors_in(parts, depth - 1)


def _same_entries(edge: Edge) -> list[Edge]:
    """The edge, and those behind it that it is a cast, a copy or a reshape of."""
    chain = [edge]
    while nodes.operation(chain[-1][0]) in _KEEPS_ORDER and nodes.operands(chain[-1][0]):
        chain.append(nodes.operands(chain[-1][0])[0])
    return chain


def _output_at(edge: Edge, tensor: Tensor) -> Output:
    """The `Output` at this edge, from a tensor with the same entries."""
    if not tensor.is_nested and list(tensor.shape) != nodes.shape(edge):
        tensor = tensor.reshape(nodes.shape(edge))
    return Output(tensor.to(nodes.dtype(edge)), GradientEdge(*edge))


def _before_log_softmax(output: Output) -> list[Output]:
    """The logits, if the output holds log-probabilities: `NLLLoss` is linear in those, and has no curvature there."""
    pending, ends = [output.key], []
    while pending:
        edge = pending.pop()
        if nodes.operation(edge[0]) in _REARRANGES:
            pending += reversed(nodes.operands(edge[0]))
        else:
            ends.append(_logits_of(edge[0]))
    if not any(ends):
        return [output]
    if not all(ends):
        raise ValueError(
            "One tensor of the model's output joins log-probabilities with other values, so it is unclear where the "
            "prediction ends and the loss begins. Return them as separate tensors."
        )
    return [end for end in ends if end is not None]


def _logits_of(node: Node) -> Output | None:
    """The logits, if the node is a `log_softmax` or equivalent. `Categorical` subtracts a `logsumexp`."""
    operation, operands = nodes.operation(node), nodes.operands(node)
    if operation == "LogSoftmax":
        return _output_at(operands[0], nodes.tensor_argument(node, "result"))
    if operation == "Log" and nodes.operation(softmax := _same_entries(operands[0])[-1][0]) == "Softmax":
        return _output_at(nodes.operands(softmax)[0], nodes.tensor_argument(softmax, "result").log())
    if operation == "Sub" and len(operands) == 2:
        logits, total = _same_entries(operands[0])[-1], _same_entries(operands[1])[-1][0]
        if nodes.operation(total) == "Logsumexp" and _same_entries(nodes.operands(total)[0])[-1] == logits:
            return _output_at(logits, nodes.tensor_argument(total, "self"))
    return None


def _is_linear_in(loss: Tensor, edge: Edge) -> bool:
    with scope.within(scope.OWN_GRADIENT):
        (slope,) = torch.autograd.grad(
            loss, [GradientEdge(*edge)], retain_graph=True, create_graph=True, allow_unused=True
        )
    return slope is None or not slope.requires_grad


def walk_back(start: Iterable[Edge], stops: Collection[Edge]) -> GraphWalk:
    pending = list(dict.fromkeys(start))
    seen = set(pending)
    walk = GraphWalk([], [])
    while pending:
        edge = pending.pop()
        if edge in stops:
            walk.stops.append(edge)
        else:
            walk.passed.append(edge)
            # A node lists an edge once for each of its arguments, so `r * r` has the same edge twice.
            operands = dict.fromkeys(nodes.operands(edge[0]))
            pending += [operand for operand in operands if operand not in seen]
            seen.update(operands)
    return walk


@contextmanager
def as_independent(outputs: Sequence[Output]) -> Iterator[None]:
    """Inside, a backward pass ends at these outputs, so one that another depends on gets its partial derivative."""

    def without(number: int, cotangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(None if i == number else cotangent for i, cotangent in enumerate(cotangents))

    with ExitStack() as hooks:
        for output in outputs:
            node, number = output.key
            hooks.enter_context(node.register_prehook(functools.partial(without, number)))
        yield
