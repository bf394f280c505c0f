"""A recorded product as a graph, and the rewrites that shorten it. Every node is linear in the tangent."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from funcgrad._programs.operands import Argument, mapped, mapped_call, within
from funcgrad._programs.steps import operation

INPUT = "input"
"""The operation of a node that is a part of the tangent itself."""

_numbers = itertools.count()


class Constant:
    """A value that does not depend on the tangent. The recorder moves it when its memory is about to change."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tensor.shape
        self.dtype = tensor.dtype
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
    """The result of an operation, with the shape and dtype of `like`. One with several results has no dtype."""

    def __init__(self, op: str, args: Iterable[Argument], kwargs: dict[str, Argument], like: object) -> None:
        self.op = op
        self.args = list(args)
        self.kwargs = kwargs
        self.number = next(_numbers)
        self.shape: tuple[int, ...] = getattr(like, "shape", ())
        self.dtype: torch.dtype | None = getattr(like, "dtype", None)

    @property
    def short_op(self) -> str:
        """As in "add" for "aten.add.Tensor"."""
        return self.op.split(".")[1] if self.op.startswith("aten.") else self.op

    @property
    def nbytes(self) -> int:
        return 0 if self.dtype is None else math.prod(self.shape) * self.dtype.itemsize

    def become(self, op: str, *args: Argument, **kwargs: Argument) -> None:
        self.op = op
        self.args = list(args)
        self.kwargs = kwargs


Value = Node | Constant
Factor = Constant | complex
Rewrite = Callable[[Node, Counter[Node]], Node | None]
"""Gets a node and how often each node is used. It changes the node in place, or returns an equal one to use instead."""


def needed(roots: Iterable[Node]) -> tuple[list[Node], Counter[Node]]:
    """The nodes that the roots depend on, in order, and how often each is used."""
    uses = Counter(roots)
    pending = list(uses)
    while pending:
        node = pending.pop()
        for operand in within([*node.args, *node.kwargs.values()], Node):
            if operand not in uses:
                pending.append(operand)
            uses[operand] += 1
    return sorted(uses, key=lambda node: node.number), uses


def precision(roots: Iterable[Node]) -> float:
    """The machine epsilon of the coarsest dtype. Hugging Face models use float32 inside, even in float64."""
    dtypes = {node.dtype for node in needed(roots)[0]}
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype and dtype.is_floating_point), default=0.0)


def simplify(roots: list[Node]) -> list[Node]:
    """Rewrite the graph in place, and return what stands for each root."""
    for rewrite in (_tidy, _Slopes(), _fold_factors, _fuse_sums):
        roots = _rewritten(roots, rewrite)
    return roots


def _rewritten(roots: list[Node], rewrite: Rewrite) -> list[Node]:
    """Apply a rewrite to each node, after its operands."""
    nodes, uses = needed(roots)
    replaced: dict[Node, Node] = {}

    def current(value: Argument) -> Argument:
        return replaced.get(value, value) if isinstance(value, Node) else value

    for node in nodes:
        node.args, node.kwargs = mapped_call(current, node.args, node.kwargs)
        equal = rewrite(node, uses)
        if equal is not None:
            replaced[node] = equal
    return mapped(current, roots)


_MUL = "aten.mul.Tensor"
_ADD = "aten.add.Tensor"
_SUB = "aten.sub.Tensor"
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_COSTLY_SLOPES = {"gelu_backward", "silu_backward", "elu_backward", "softplus_backward", "mish_backward"}


def _alike(operand: Argument, node: Node) -> bool:
    return isinstance(operand, Node) and (operand.shape, operand.dtype) == (node.shape, node.dtype)


def _orders_of_sum(node: Node) -> list[list[Argument]]:
    """The operands of `a + b` in both orders, and those of `a - b` in their own. Any other node has none."""
    if node.op not in (_ADD, _SUB) or node.kwargs:
        return []
    return [node.args, node.args[::-1]] if node.op == _ADD else [node.args]


def _tidy(node: Node, uses: Counter[Node]) -> Node | None:
    """These share a pass, since a sum that is dropped can bring two reshapes together."""
    _use_linear(node)
    return _drop_copies(node) or _drop_zero_terms(node)


def _drop_copies(node: Node) -> Node | None:
    """A copy of x is x, and a chain of reshapes is one."""
    if not node.args:
        return None
    name = node.short_op
    source = node.args[0]
    if name in _RESHAPES and source.dtype == node.dtype:
        if source.op == "reshape":
            source = source.args[0]
        node.become("reshape", source, list(node.shape))
        return source if _alike(source, node) else None
    if name == "clone" and node.kwargs.get("memory_format") == torch.contiguous_format:
        node.become("contiguous", source)
        return None
    if name in ("clone", "detach", "alias") or (name in ("expand", "slice", "cast") and _alike(source, node)):
        return source
    return None


def _drop_zero_terms(node: Node) -> Node | None:
    """x + 0 = x."""
    for kept, term in _orders_of_sum(node):
        if isinstance(term, Constant) and term.is_zero and _alike(kept, node):
            return kept
    return None


def _use_linear(node: Node) -> None:
    """x W' = linear(x, W), which can take a faster kernel."""
    if node.short_op != "mm":
        return
    left, right = node.args[:2]
    if isinstance(right, Constant) and right.tensor.layout == torch.strided:
        node.become("linear", left, Constant(right.tensor.T))
    elif isinstance(right, Node) and right.op == "aten.t.default":
        node.become("linear", left, right.args[0])


class _Slopes:
    """The derivative of an activation at a constant point is worked out once, and is then a product."""

    def __init__(self) -> None:
        self.known: dict[str, Constant] = {}
        self.alive: list[list[Argument]] = []
        """The keys of `known` name constants by their addresses, which must not be used again."""

    def __call__(self, node: Node, uses: Counter[Node]) -> None:
        if node.short_op not in _COSTLY_SLOPES:
            return
        cotangent, *point = node.args
        if not _alike(cotangent, node) or any(within(point, Node)):
            return
        key = repr((node.short_op, point, node.kwargs))
        if key not in self.known:
            values = [value.tensor if isinstance(value, Constant) else value for value in point]
            ones = torch.ones_like(next(within(values, Tensor)))
            self.known[key] = Constant(operation(node.op).call(ones, *values, **node.kwargs))
            self.alive.append(point)
        node.become(_MUL, cotangent, self.known[key])


def _as_product(node: Node) -> tuple[Node, Factor] | None:
    """The node as another one times a number or a constant."""
    if node.kwargs or node.dtype not in (torch.float32, torch.float64):
        return None
    if node.short_op == "neg":
        return node.args[0], -1
    if node.short_op == "mul":
        for other, factor in (node.args, node.args[::-1]):
            if isinstance(other, Node) and other.dtype == node.dtype and not isinstance(factor, Node):
                return other, factor
    return None


def _fold_factors(node: Node, uses: Counter[Node]) -> None:
    """(x a) b = x (a b), unless a b is larger than both."""
    outer = _as_product(node)
    if outer is None:
        return
    scaled, b = outer
    inner = _as_product(scaled) if uses[scaled] == 1 else None
    if inner is None:
        return
    x, a = inner
    smaller, larger = sorted((getattr(factor, "shape", ()) for factor in (a, b)), key=math.prod)
    if any(own > limit for own, limit in itertools.zip_longest(smaller[::-1], larger[::-1], fillvalue=1)):
        return
    first, second = (factor.tensor.to(node.dtype) if isinstance(factor, Constant) else factor for factor in (a, b))
    product = first * second
    node.become(_MUL, x, Constant(product) if isinstance(product, Tensor) else product)


def _fuse_sums(node: Node, uses: Counter[Node]) -> None:
    """x + y c in one pass."""
    sign = 1 if node.op == _ADD else -1
    for x, term in _orders_of_sum(node):
        if not (_alike(x, node) and _alike(term, node) and uses[term] == 1):
            continue
        product = _as_product(term)
        if product is None:
            continue
        y, c = product
        if isinstance(c, Constant):
            node.become("aten.addcmul.default", x, y, c, value=sign)
        else:
            node.become(_ADD, x, y, alpha=sign * c)
        return
