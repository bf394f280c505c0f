"""Each graph's loss, from one forward pass on a whole batch of graphs.

The prediction and the target are cut into graphs by their first axes, and the criterion is applied to each part. The
cuts are guesses, which the route that uses them has to check.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._errors import TransformError
from funcgrad._model.loss import Loss, criterion
from funcgrad._rules import scope
from funcgrad._rules.registry import built_in
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

_STOCK_LOSSES = (
    F.cross_entropy,
    F.nll_loss,
    F.mse_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
)


class _StockCall(NamedTuple):
    result: Tensor
    criterion: Callable[[Tensor, Tensor], Tensor]
    input: Tensor
    target: Tensor


class GraphLosses:
    """A replacement for `loss`. After a call, `each` holds the loss of each graph."""

    each: Tensor

    def __init__(self, batch: Batch, loss: Loss | None) -> None:
        self.batch = batch
        self.loss = loss
        self.count = batch.size or 0
        starts = getattr(batch.leaves[batch.graphs[0]], "ptr", None)
        self.nodes: list[int] = starts.diff().tolist() if isinstance(starts, Tensor) else []
        """The number of nodes of each graph. Empty for heterogeneous graphs."""
        self.last_call: _StockCall | None = None

    def rules(self) -> dict[scope.TorchFunction, scope.Rule]:
        """For a forward pass that ends in one of torch's losses, whose arguments can be cut into graphs."""
        return {func: functools.partial(self.note_call, func) for func in _STOCK_LOSSES}

    def note_call(
        self, func: scope.TorchFunction, input: Tensor, target: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        result: Tensor = built_in(func, input, target, *args, **kwargs)
        self.last_call = _StockCall(result, lambda x, y: func(x, y, *args, **kwargs), input, target)
        return result

    def __call__(self, output: PyTree, target: PyTree) -> Tensor:
        call = self.last_call
        self.last_call = None
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if self.loss is None and call is not None and own is call.result and own.ndim == 0:
            of_graph = call.criterion
            output = call.input
            target = call.target
        else:
            of_graph = self.of_graph
        others = {func: rules for func, rules in scope.current().rules.items() if func not in _STOCK_LOSSES}
        with scope.changed(rules=others):
            self.each = self.applied(of_graph, output, target)
        return self.each.sum()

    def of_graph(self, output: PyTree, target: PyTree) -> Tensor:
        return criterion(output, (target,), self.batch, self.loss)

    def applied(self, of_graph: Callable[[PyTree, PyTree], Tensor], output: PyTree, target: PyTree) -> Tensor:
        leaves, spec = tree.flatten((output, target))
        if not all(leaf is None or (isinstance(leaf, Tensor) and leaf.ndim) for leaf in leaves):
            raise TransformError("Only tensors with an axis can be cut into graphs.")
        tensors = [leaf for leaf in leaves if leaf is not None]

        def of_parts(*parts: Tensor) -> Tensor:
            remaining = iter(parts)
            return of_graph(*spec.unflatten([None if leaf is None else next(remaining) for leaf in leaves]))

        # Each graph's target may have any one length, as when several of its numbers are stored as a vector.
        is_of_graphs = all(len(t) == self.count for t in tree.tensors(output))
        if is_of_graphs and all(len(t) % self.count == 0 and len(t) != self.uneven_nodes() for t in tensors):
            return torch.vmap(of_parts)(*(t.unflatten(0, (self.count, -1)) for t in tensors))
        return torch.stack([of_parts(*parts) for parts in zip(*map(self.parts, tensors))])

    def uneven_nodes(self) -> int | None:
        """The number of nodes, unless each graph has an equal share."""
        return sum(self.nodes) if len(set(self.nodes)) > 1 else None

    def parts(self, tensor: Tensor) -> tuple[Tensor, ...]:
        if len(tensor) == self.count:
            return tensor.split(1)
        if self.nodes and len(tensor) == sum(self.nodes):
            return tensor.split(self.nodes)
        raise TransformError("A tensor has a row neither for each graph nor for each node.")
