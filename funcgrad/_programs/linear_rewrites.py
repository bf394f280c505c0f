"""The rewrites that shorten a linearised product. Every node is linear in the tangent, and none writes."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from funcgrad._programs import graph
from funcgrad._programs.constants import is_zero
from funcgrad._programs.graph import add_constant
from funcgrad._programs.operands import Argument, instances_in
from funcgrad._programs.steps import Operation, operation

Factor = Node | complex
"""A constant or a number."""
Rewrite = Callable[[Node], Node | None]
"""It changes the node in place, or returns an equal one to use instead."""

_MUL = "aten.mul.Tensor"
_ADD = "aten.add.Tensor"
_SUB = "aten.sub.Tensor"
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_COSTLY_BACKWARDS = {"gelu_backward", "silu_backward", "elu_backward", "softplus_backward", "mish_backward"}


def simplify(product: Graph) -> None:
    rewrites: list[Rewrite] = [_remove_redundancy, _CacheActivationDerivatives(), _fold_factors, _fuse_sums]
    for rewrite in rewrites:
        drop_unused(product)
        for node in list(product.nodes):
            if node.op == "call_function":
                with product.inserting_before(node):
                    equal = rewrite(node)
                if equal is not None:
                    node.replace_all_uses_with(equal)
    drop_unused(product)


def drop_unused(product: Graph) -> None:
    for node in reversed(product.nodes):
        if not node.users and node.op in ("call_function", "get_attr"):
            node.meta.clear()
            product.erase_node(node)


def _name(node: Node) -> str:
    return node.target.name if isinstance(node.target, Operation) else ""


def _short_name(node: Node) -> str:
    """As in "add" for "aten.add.Tensor"."""
    name = _name(node)
    return name.split(".")[1] if name.startswith("aten.") else name


def _replace_call(node: Node, name: str, *args: Argument, **kwargs: Argument) -> None:
    node.target = operation(name)
    node.args = args
    node.kwargs = kwargs


def _depends_on_tangent(value: Argument) -> bool:
    return isinstance(value, Node) and not graph.is_constant(value)


def _shape(value: Argument) -> tuple[int, ...]:
    return tuple(graph.geometry(value).shape) if isinstance(value, Node) and "geometry" in value.meta else ()


def _dtype(node: Node) -> torch.dtype | None:
    return graph.geometry(node).dtype if "geometry" in node.meta else None


def _tensor(value: Argument) -> Argument:
    return value.meta["value"] if isinstance(value, Node) else value


def _is_tangent_like(operand: Argument, node: Node) -> bool:
    return _depends_on_tangent(operand) and (_shape(operand), _dtype(operand)) == (_shape(node), _dtype(node))


def _is_used_once(node: Node) -> bool:
    return [
        operand for user in node.users for operand in instances_in([*user.args, *user.kwargs.values()], Node)
    ].count(node) == 1


def _orders_of_sum(node: Node) -> list[tuple[Argument, ...]]:
    """The operands of `a + b` in both orders, and those of `a - b` in their own. Any other node has none."""
    if _name(node) not in (_ADD, _SUB) or node.kwargs:
        return []
    return [node.args, node.args[::-1]] if _name(node) == _ADD else [node.args]


def _remove_redundancy(node: Node) -> Node | None:
    """These share a pass, since a sum that is dropped can bring two reshapes together."""
    _use_linear(node)
    return _drop_copies(node) or _drop_zero_terms(node)


def _drop_copies(node: Node) -> Node | None:
    """A copy of x is x, and a chain of reshapes is one."""
    if not node.args:
        return None
    name = _short_name(node)
    source: Argument = node.args[0]
    if name in _RESHAPES and _dtype(source) == _dtype(node):
        if _name(source) == "reshape":
            source = source.args[0]
        _replace_call(node, "reshape", source, list(_shape(node)))
        return source if _is_tangent_like(source, node) else None
    if name == "clone" and node.kwargs.get("memory_format") == torch.contiguous_format:
        _replace_call(node, "contiguous", source)
        return None
    if name in ("clone", "detach", "alias") or (name in ("expand", "slice", "cast") and _is_tangent_like(source, node)):
        return source
    return None


def _drop_zero_terms(node: Node) -> Node | None:
    """x + 0 = x."""
    for kept, term in _orders_of_sum(node):
        if _is_tangent_like(kept, node) and is_zero(term):
            return kept
    return None


def _use_linear(node: Node) -> None:
    """x W' = linear(x, W), which can take a faster kernel."""
    if _name(node) != "aten.mm.default":
        return
    left, right = instances_in(node.args, Node)
    if graph.is_constant(right) and _tensor(right).layout == torch.strided:
        _replace_call(node, "linear", left, add_constant(node.graph, _tensor(right).T))
    elif _name(right) == "aten.t.default":
        _replace_call(node, "linear", left, right.args[0])


class _CacheActivationDerivatives:
    """Compute an activation's derivative at a constant point once, and replace its backward by a multiplication."""

    def __init__(self) -> None:
        self.known: dict[str, Node] = {}

    def __call__(self, node: Node) -> None:
        if _short_name(node) not in _COSTLY_BACKWARDS:
            return
        cotangent, *point = node.args
        if not _is_tangent_like(cotangent, node) or any(map(_depends_on_tangent, point)):
            return
        key = repr((_short_name(node), point, node.kwargs))
        if key not in self.known:
            values = list(map(_tensor, point))
            ones = torch.ones_like(next(instances_in(values, Tensor)))
            self.known[key] = add_constant(node.graph, operation(_name(node))(ones, *values, **node.kwargs))
        _replace_call(node, _MUL, cotangent, self.known[key])


def _as_product(node: Node) -> tuple[Node, Factor] | None:
    """The node as another one times a number or a constant."""
    args: Argument = node.args
    if node.kwargs or _dtype(node) not in (torch.float32, torch.float64):
        return None
    if _short_name(node) == "neg":
        return args[0], -1
    if _short_name(node) == "mul":
        for other, factor in (args, args[::-1]):
            if _depends_on_tangent(other) and _dtype(other) == _dtype(node) and not _depends_on_tangent(factor):
                return other, factor
    return None


def _fold_factors(node: Node) -> None:
    """(x a) b = x (a b), unless a b is larger than both."""
    outer = _as_product(node)
    if outer is None:
        return
    scaled, b = outer
    inner = _as_product(scaled) if _is_used_once(scaled) else None
    if inner is None:
        return
    x, a = inner
    smaller, larger = sorted((_shape(a), _shape(b)), key=math.prod)
    if any(own > limit for own, limit in itertools.zip_longest(smaller[::-1], larger[::-1], fillvalue=1)):
        return
    first, second = (_tensor(factor).to(_dtype(node)) if isinstance(factor, Node) else factor for factor in (a, b))
    product = first * second
    _replace_call(node, _MUL, x, add_constant(node.graph, product) if isinstance(product, Tensor) else product)
    scaled.meta.clear()
    node.graph.erase_node(scaled)


def _fuse_sums(node: Node) -> None:
    """x + y c in one pass."""
    sign = 1 if _name(node) == _ADD else -1
    for x, term in _orders_of_sum(node):
        if not (_is_tangent_like(x, node) and _is_tangent_like(term, node) and _is_used_once(term)):
            continue
        product = _as_product(term)
        if product is None:
            continue
        y, c = product
        if isinstance(c, Node):
            _replace_call(node, "aten.addcmul.default", x, y, c, value=sign)
        else:
            _replace_call(node, _ADD, x, y, alpha=sign * c)
        return
