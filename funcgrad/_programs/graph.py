"""A recorded product as a graph, and the rewrites that shorten it. Every node is linear in the tangent."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from funcgrad._programs.operands import mapped, within
from funcgrad._programs.steps import operation

_numbers = itertools.count()


class Constant:
    """A value that does not depend on the tangent. The recorder moves it when its memory is about to change."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor, tensor.shape, tensor.dtype
        self.is_zero = _is_worth_reading(tensor) and is_zero(tensor)


def _is_worth_reading(tensor: Tensor) -> bool:
    """Each read waits for an accelerator. There, only a broadcast number is read, which is what a zero tangent is."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return tensor.is_cpu or (tensor.layout == torch.strided and tensor.numel() > 1 and not any(tensor.stride()))


def is_zero(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.numel():
        return False
    return not tensor[(0,) * tensor.ndim] and not tensor.any()


class Node:
    """The result of an operation, which is None for an input. `shape` and `dtype` are None for several results."""

    def __init__(self, op: Any, args: Iterable[Any], kwargs: dict[str, Any], like: Any) -> None:
        self.op, self.args, self.kwargs, self.number = op, list(args), kwargs, next(_numbers)
        self.shape: Any = getattr(like, "shape", None)
        self.dtype: Any = getattr(like, "dtype", None)

    def become(self, op: str, *args: Any, **kwargs: Any) -> None:
        self.op, self.args, self.kwargs = op, list(args), kwargs


def needed(roots: Iterable[Node]) -> tuple[list[Node], Counter[Node]]:
    """The nodes that the roots depend on, in order, and how often each is used."""
    uses = Counter(roots)
    pending = list(uses)
    while pending:
        node = pending.pop()
        for operand in within([*node.args, *node.kwargs.values()], Node):
            uses[operand] += 1
            pending += [operand] * (uses[operand] == 1)
    return sorted(uses, key=lambda node: node.number), uses


def precision(roots: Iterable[Node]) -> float:
    """The machine epsilon of the coarsest dtype. Hugging Face models use float32 inside, even in float64."""
    dtypes = {node.dtype for node in needed(roots)[0]}
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype and dtype.is_floating_point), default=0.0)


def simplify(roots: list[Node]) -> list[Node]:
    """Rewrite the graph in place, and return what stands for each root."""
    for rewrite in (_drop_copies, _Slopes(), _fold_factors, _fuse_sums):
        (nodes, uses), replaced = needed(roots), dict[Node, Node]()

        def current(value: Any, replaced: dict[Node, Node] = replaced) -> Any:
            return replaced.get(value, value) if isinstance(value, Node) else value

        for node in nodes:
            node.args = mapped(current, node.args)
            node.kwargs = {key: mapped(current, value) for key, value in node.kwargs.items()}
            if (same := rewrite(node, uses)) is not None:
                replaced[node] = same
        roots = mapped(current, roots)
    return roots


_MUL, _ADD, _SUB = "aten.mul.Tensor", "aten.add.Tensor", "aten.sub.Tensor"
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_COSTLY_SLOPES = {"gelu_backward", "silu_backward", "elu_backward", "softplus_backward", "mish_backward"}


def _short(node: Node) -> str:
    return node.op.split(".")[1] if node.op and node.op.startswith("aten.") else node.op


def _alike(a: Any, b: Node) -> bool:
    return isinstance(a, Node) and (a.shape, a.dtype) == (b.shape, b.dtype)


def _drop_copies(node: Node, uses: Counter[Node]) -> Node | None:
    name = _short(node)
    first: Any = node.args[0] if node.args else None
    if name in _RESHAPES and first.dtype == node.dtype:
        first = first.args[0] if first.op == "reshape" else first
        node.become("reshape", first, list(node.shape))
        return first if _alike(first, node) else None
    if name == "clone" and node.kwargs.get("memory_format") == torch.contiguous_format:
        node.become("contiguous", first)
    elif name in ("clone", "detach", "alias") or (name in ("expand", "slice", "cast") and _alike(first, node)):
        return first
    elif node.op in (_ADD, _SUB) and not node.kwargs:
        for kept, other in [node.args] + [node.args[::-1]] * (node.op == _ADD):
            if getattr(other, "is_zero", False) and _alike(kept, node):
                return kept
    elif name == "mm":
        second = node.args[1]
        if isinstance(second, Constant):
            node.become("linear", first, Constant(second.tensor.T)) if second.tensor.layout == torch.strided else None
        elif second.op == "aten.t.default":
            node.become("linear", first, second.args[0])
    return None


class _Slopes:
    """The derivative of an activation at a constant point is worked out once, and is then a product."""

    def __init__(self) -> None:
        self.known: dict[str, Constant] = {}
        self.alive: list[Any] = []

    def __call__(self, node: Node, uses: Counter[Node]) -> None:
        name, rest = _short(node), node.args[1:]
        if name in _COSTLY_SLOPES and _alike(node.args[0], node) and not any(within(rest, Node)):
            if (key := repr((name, rest, node.kwargs))) not in self.known:
                values = [value.tensor if isinstance(value, Constant) else value for value in rest]
                ones = torch.ones_like(next(within(values, Tensor)))
                self.known[key] = Constant(operation(node.op).call(ones, *values, **node.kwargs))
                self.alive.append(rest)
            node.become(_MUL, node.args[0], self.known[key])


def _as_product(node: Any) -> tuple[Node, Any] | None:
    """The node as another one times a number or a constant."""
    if not isinstance(node, Node) or node.kwargs or node.dtype not in (torch.float32, torch.float64):
        return None
    if (name := _short(node)) == "neg":
        return node.args[0], -1
    for other, factor in (node.args, node.args[::-1]) if name == "mul" else ():
        if isinstance(other, Node) and other.dtype == node.dtype and not isinstance(factor, Node):
            return other, factor
    return None


def _fold_factors(node: Node, uses: Counter[Node]) -> None:
    """(x a) b = x (a b), unless a b is larger than both."""
    if (outer := _as_product(node)) and uses[outer[0]] == 1 and (inner := _as_product(outer[0])):
        a, b = (f.tensor.to(node.dtype) if isinstance(f, Constant) else f for f in (inner[1], outer[1]))
        shapes = [getattr(factor, "shape", ()) for factor in (a, b)]
        if all(
            i >= j for i, j in itertools.zip_longest(*(s[::-1] for s in sorted(shapes, key=_size)[::-1]), fillvalue=1)
        ):
            node.become(_MUL, inner[0], Constant(product) if isinstance(product := a * b, Tensor) else product)


def _size(shape: Any) -> int:
    return torch.Size(shape).numel()


def _fuse_sums(node: Node, uses: Counter[Node]) -> None:
    """x + y c in one pass."""
    if node.op not in (_ADD, _SUB) or node.kwargs:
        return
    sign = 1 if node.op == _ADD else -1
    for base, term in [node.args] + [node.args[::-1]] * (sign == 1):
        if _alike(base, node) and _alike(term, node) and uses[term] == 1 and (product := _as_product(term)):
            other, factor = product
            if isinstance(factor, Constant):
                return node.become("aten.addcmul.default", base, other, factor, value=sign)
            return node.become(_ADD, base, other, alpha=sign * factor)
