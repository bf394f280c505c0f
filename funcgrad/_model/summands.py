"""Read a loss from its autograd graph as a sum of summands, each with the numbers that divide it.

The walk starts at the loss and follows the linear operations: sums, means, masks, casts, views, and products with
constants. Each path ends at the first operation of another kind, and is one summand.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import NotImplementedType
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from funcgrad._rules import scope
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import calls, nodes, saved
from funcgrad._torch.nodes import Edge

_KEEPS_ENTRIES = {
    *("Sum", "Nansum", "NanToNum", "Stack", "Cat", "Alias", "Clone", "ToCopy", "Permute", "T", "Transpose"),
    *nodes.RESHAPES,
}
_PICKS_ENTRIES = {
    *("Select", "Slice", "Split", "SplitWithSizes", "Unbind", "Index", "IndexSelect", "Gather", "MaskedSelect"),
    *("Where", "MaskedFill", "Expand", "Repeat", "Diagonal", "Trace", "Tril", "Triu"),
}
_CONTRACTIONS = {"Dot", "Mv", "Mm", "Addmm", "Bmm"}
_OPAQUE = {nodes.FUNCTION, "CopySlices", "IndexPut"}
_SIGNS = {"Neg": (-1,), "Add": (1, 1), "Sub": (1, -1), "Rsub": (-1, 1)}
_ADDITIONS = torch.add, torch.sub, torch.stack, Tensor.add, Tensor.add_, Tensor.sub, Tensor.sub_, Tensor.__rsub__
_MEAN = 1  # As torch's kernels number the reductions.
_MASKED_LOGIT = 9e3
# A linear recurrence can have exponentially many paths.
_MOST_VISITS_PER_NODE = 100


class Divisor(NamedTuple):
    value: float | None
    """None if it is no single number, as for a mask."""
    source: Literal["shape", "number", "tensor", "fixed"]
    """A "fixed" one keeps the loss linear only if it is the same for any batch: a learnt weight, or a ranked axis."""
    eps: float = 0.0


@dataclass(frozen=True)
class Summand:
    scalar: int
    """It numbers the last scalar of known value on the path. Summands that are added before a reduction share it."""
    value: float
    """What that scalar adds to the loss."""
    path: tuple[str, ...] = ()
    """The operations that gave the divisors, and then the one that ends the path."""
    divisors: tuple[Divisor, ...] = ()
    entries: int = 0
    """The number of entries of all tensors on its path. It grows with the batch if samples are reduced linearly."""
    entries_behind: int = 0
    """A measure of the graph behind it, which grows with the batch if the summand depends on the data."""
    is_opaque: bool = False
    """Whether the graph does not show what its last operation does."""
    is_blank: bool = False
    """Whether it has nothing to add up, as when all labels are ignored."""
    end: int = 0
    """It numbers the tensor that the path ends in."""
    magnitude: float = 0.0
    """That of the values in its last operation, before any weight, mask or divisor applies to them."""
    gradient_norm: float = 0.0
    """That of its scalar, if it has been asked for."""


class _Step(NamedTuple):
    operand: Edge
    scale: float | None = 1.0
    """What it multiplies every entry by. None if it does not treat all alike."""
    divisor: Divisor | None = None


def _fingerprint(tensor: Tensor) -> tuple[int, float]:
    """The size and sum of squares. They identify a tensor across views, casts and the removal of NaN."""
    return tensor.numel(), float(tensor.detach().nan_to_num(0, 0, 0).float().square().sum())


def magnitude(tensor: Tensor) -> float:
    """The sum of the absolute values. Huge ones are left out, since they only mask logits."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0.0
    sizes = tensor.detach().abs()
    return float(sizes.where(sizes < _MASKED_LOGIT, 0).sum(dtype=wide_dtype(sizes.dtype)))


def _magnitude_at(node: Node) -> float:
    """Of the result if the node has saved it, and otherwise of its input and of how that differs from the other."""
    result, input, other, target = (nodes.argument(node, name) for name in ("result", "self", "other", "target"))
    if isinstance(result, Tensor):
        return magnitude(result)
    if not isinstance(input, Tensor):
        return 0.0
    pairs = [t for t in (other, target) if isinstance(t, Tensor) and t.shape == input.shape and t.is_floating_point()]
    return magnitude(input) + sum(magnitude(input - t) for t in pairs)


def _inverse(number: float) -> float:
    return 1 / number if number else math.inf


class SummandReader:
    """For one forward pass in plain autograd, which runs under `rules`. Those note what the graph does not keep."""

    def __init__(self, with_magnitudes: bool) -> None:
        self.with_magnitudes = with_magnitudes
        self.scalars: dict[Edge, Tensor] = {}
        self.tensor_divisors: list[Tensor] = []
        self.normalised: list[tuple[tuple[int, float], Divisor]] = []
        """Constants that were scaled by one number, as in `mask / mask.sum()`."""

    def rules(self) -> dict[scope.TorchFunction, scope.Rule]:
        divisions = torch.div, torch.true_divide, Tensor.div, Tensor.div_
        return {
            **dict.fromkeys(_ADDITIONS, self.note_scalars),
            **dict.fromkeys(divisions, functools.partial(self.note_scaling, True)),
            **dict.fromkeys((torch.mul, Tensor.mul, Tensor.mul_), functools.partial(self.note_scaling, False)),
            # Its built-in rule picks a kernel by size, so a batch and its parts could have different graphs.
            calls.cross_entropy: calls.cross_entropy,
        }

    def note_scalars(self, *args: object, **kwargs: object) -> NotImplementedType:
        for operand in args[0] if args and isinstance(args[0], list | tuple) else args:
            if isinstance(operand, Tensor) and operand.grad_fn is not None and not operand.ndim:
                self.scalars[operand.grad_fn, operand.output_nr] = operand.detach().clone()
        return NotImplemented

    def note_scaling(
        self, divides: bool, /, input: object = None, other: object = None, **kwargs: object
    ) -> NotImplementedType:
        for values, number in [(input, other)] if divides else [(input, other), (other, input)]:
            if isinstance(number, Tensor) and number.numel() == 1 and not number.is_complex():
                self.tensor_divisors.append(number)
            elif not (divides and isinstance(number, int | float)):
                continue
            if isinstance(values, Tensor) and _is_real_constant(values):
                scaled = values / number if divides else values * number
                self.normalised.append((_fingerprint(scaled), self.divisor(number, divides)))
        return NotImplemented

    def divisor(self, number: Tensor | float, divides: bool) -> Divisor:
        if not isinstance(number, Tensor):
            return Divisor(number if divides else _inverse(number), "number")
        eps = torch.finfo(number.dtype).eps if number.is_floating_point() else 0.0
        if number.numel() == 1 and not number.is_complex():
            value = float(number.detach()) if divides else _inverse(float(number.detach()))
            if number.requires_grad:
                return Divisor(value, "fixed", eps)
            # The graph saves a Python number as a tensor too.
            return Divisor(value, "tensor" if any(number is noted for noted in self.tensor_divisors) else "number", eps)
        if self.normalised and not divides and _is_real_constant(number):
            size, squares = _fingerprint(number)
            for (its_size, its_squares), divisor in reversed(self.normalised):
                if size == its_size and math.isclose(squares, its_squares, rel_tol=max(2 * eps, 1e-6)):
                    return divisor
        return Divisor(None, "tensor")

    def summands(self, loss: Tensor, gradient_norm: Callable[[Edge], float] = lambda scalar: 0.0) -> list[Summand]:
        if loss.grad_fn is None:
            return []
        behind = _entries_behind(loss.grad_fn)
        root = loss.grad_fn, loss.output_nr
        gradient_norm = functools.cache(gradient_norm)
        pending: list[tuple[Edge, Summand, float | None]] = [(root, Summand(0, float(loss.detach())), 1.0)]
        scalars = [root]
        ends: dict[Edge, int] = {}
        visits = 0
        found = []
        while pending:
            visits += 1
            if visits > _MOST_VISITS_PER_NODE * len(behind):
                raise ValueError(
                    "The loss is linear in a long recurrence, so its graph does not show what it averages over. Pass "
                    "weight=lambda batch: (that count), or pass the data as one batch."
                )
            edge, summand, scale = pending.pop()
            summand = replace(summand, entries=summand.entries + nodes.entries(edge))
            if scale is not None and edge in self.scalars:
                summand = replace(summand, scalar=len(scalars), value=scale * float(self.scalars[edge].real))
                scalars.append(edge)
            steps = list(self.linear_steps(edge))
            if not steps:
                summand = _with_last_operation(summand, edge)
                if self.with_magnitudes:
                    norm = gradient_norm(scalars[summand.scalar])
                    end = ends.setdefault(edge, len(ends))
                    summand = replace(summand, end=end, magnitude=_magnitude_at(edge[0]), gradient_norm=norm)
                found.append(replace(summand, entries_behind=behind[edge[0]], is_blank=_is_blank(summand, edge, loss)))
            elif nodes.operation(edge[0]) in ("Sum", "Mean") and nodes.operation(steps[0].operand[0]) != "Stack":
                # What lies below is a scalar only by chance, as in a squeezed batch of one.
                scale = None
            for step in reversed(steps):
                if step.scale != 0:
                    longer = summand if step.divisor is None else _with_divisor(summand, edge[0], step.divisor)
                    pending.append((step.operand, longer, scale and step.scale and scale * step.scale))
        return found

    def linear_steps(self, edge: Edge) -> Iterator[_Step]:
        """The steps to the operands. Nothing is yielded if the operation is not linear."""
        node = edge[0]
        operation, operands = nodes.operation(node), nodes.operands(node)
        if operation in _KEEPS_ENTRIES or operation in _PICKS_ENTRIES:
            yield from (_Step(operand, 1.0 if operation in _KEEPS_ENTRIES else None) for operand in operands)
        elif operation in _SIGNS:
            alpha = nodes.argument(node, "alpha")
            for sign, (child, number) in zip(_SIGNS[operation], node.next_functions):
                if child is not None:
                    is_alike = alpha in (None, 1) and nodes.entries((child, number)) == nodes.entries(edge)
                    yield _Step((child, number), sign if is_alike else None)
        elif operation == "Mean":
            count = nodes.entries(operands[0]) / max(1, nodes.entries(edge))
            yield _Step(operands[0], _inverse(count), Divisor(count, "shape"))
        elif operation in ("NllLoss", "NllLoss2D"):
            total = nodes.argument(node, "total_weight") if nodes.argument(node, "reduction") == _MEAN else None
            yield _Step(operands[0], None, None if total is None else self.divisor(total, divides=True))
        elif operation in ("Mul", "Div", "Dot") and (place := _scaled_operand(node)) is not None:
            factor = nodes.argument(node, "self" if place else "tensor" if operation == "Dot" else "other")
            assert factor is not None, "a product saves the other factor"
            divisor = self.divisor(factor, divides=operation == "Div")
            is_number = divisor.value is not None and not (isinstance(factor, Tensor) and factor.ndim)
            operand = operands[min(place, len(operands) - 1)]
            yield _Step(operand, _inverse(divisor.value or 0) if is_number else None, divisor)


def _is_real_constant(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex())
    return is_plain and tensor.ndim > 0 and not tensor.requires_grad


def _scaled_operand(node: Node) -> int | None:
    """Which operand of a product or quotient is only scaled by the other: by a constant, or by a learnt weight."""
    children = [child for child, _ in node.next_functions]
    is_scale = [child is None for child in children]
    if len(children) > 1 and not any(is_scale):
        is_scale = [not _depends_on_matrices(child) for child in children]
    places = [place for place, scales in enumerate(is_scale) if not scales]
    return places[0] if places == [0] or (places == [1] and nodes.operation(node) != "Div") else None


def _depends_on_matrices(root: Node | None) -> bool:
    """A model's output depends on matrices. A learnt variance, or the weights of several tasks, do not."""
    return any(len(nodes.shape(edge)) > 1 for node in saved.nodes_since(-1, [root]) for edge in nodes.operands(node))


def _with_divisor(summand: Summand, node: Node, divisor: Divisor) -> Summand:
    return replace(summand, path=(*summand.path, nodes.operation(node)), divisors=(*summand.divisors, divisor))


def _with_last_operation(summand: Summand, edge: Edge) -> Summand:
    """With what the path's last operation does. Some of those end in a sum or a mean themselves."""
    node = edge[0]
    operation, operands = nodes.operation(node), nodes.operands(node)
    summed: Sequence[Edge] = ()
    if operation in _CONTRACTIONS:
        summed = operands
    elif operation == "Pow" and _is_norm_to_its_order(node):
        summed = nodes.operands(operands[0][0])
    elif operation != nodes.FUNCTION and (reduction := nodes.argument(node, "reduction")) is not None:
        summed = operands[:1]
        if reduction == _MEAN:
            summand = _with_divisor(summand, node, Divisor(nodes.entries(operands[0]), "shape"))
    elif operation in ("Topk", "Sort"):
        sizes = nodes.shape(operands[0]) or [1]
        summand = _with_divisor(summand, node, Divisor(sizes[nodes.axes(node, "dim", len(sizes))[0]], "fixed"))
    # A large product may run as a Function of ours where a small one does not.
    name = "" if operation in _CONTRACTIONS or operation in _OPAQUE else operation
    entries = summand.entries + sum(map(nodes.entries, summed))
    return replace(summand, path=(*summand.path, name), entries=entries, is_opaque=operation in _OPAQUE)


def _is_norm_to_its_order(power: Node) -> bool:
    norm, exponent = nodes.operands(power)[0][0], nodes.argument(power, "exponent")
    order = {"LinalgVectorNorm": "ord", "Norm": "p"}.get(nodes.operation(norm))
    return order is not None and not isinstance(exponent, Tensor) and nodes.argument(norm, order) == exponent


def _is_blank(summand: Summand, end: Edge, loss: Tensor) -> bool:
    if any(divisor.value == 0 for divisor in summand.divisors):
        return True
    if summand.value != 0:
        return False
    # A loss at its minimum may be zero too, but then its entries still count. This passes linear operations only.
    (weights,) = torch.autograd.grad(loss, [GradientEdge(*end)], retain_graph=True, allow_unused=True)
    return weights is None or not weights.any()


def _entries_behind(root: Node) -> dict[Node, int]:
    """For each node, the entries of the tensors on all paths from it to a parameter."""
    behind: dict[Node, int] = {}
    for node in sorted(saved.nodes_since(-1, [root]), key=saved.node_number):
        behind[node] = sum(nodes.entries(edge) + behind.get(edge[0], 0) for edge in nodes.operands(node))
    return behind
