"""Move a program's checks of values onto the device, so that the host waits once for all of them, or not at all.

Nodes then run before the checks ahead of them are known to hold. An index out of range would end a CUDA context, or
a compiled kernel's process, so indices are clamped and checked too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from funcgrad._programs import graph
from funcgrad._programs.graph import GuardFailure, add_call, geometry
from funcgrad._programs.operands import Argument
from funcgrad._torch.replaying import Operator

_aten = torch.ops.aten
_ALONG_AN_AXIS = {"gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"}
_WITH_INDEX_LISTS = {"index", "index_put", "_index_put_impl"}


def confirm(holds: Tensor) -> None:
    """Raise `GuardFailure` unless all checks hold. This is the program's only device synchronisation."""
    if not holds.item():
        raise GuardFailure


def move_to_device(program: Graph, for_compiler: bool) -> None:
    """`for_compiler` includes the CPU's checks, and guards every index. Otherwise the CPU checks each value at once."""
    mover = _CheckMover(program, for_compiler)
    for node in list(program.nodes):
        with program.inserting_before(node):
            mover.visit(node)
    mover.add_confirmations(program.output_node())


class _CheckMover:
    def __init__(self, program: Graph, for_compiler: bool) -> None:
        self.program = program
        self.for_compiler = for_compiler
        self.pending: dict[torch.device, list[Node]] = {}
        """The boolean scalars that must all be true."""
        self.written = {graph.owner(target) for node in program.nodes for target in graph.written(node)}
        self.derived: dict[tuple[object, ...], Argument] = {}
        """Nodes computed from tensors that nothing writes to, cached for reuse."""

    def call(self, target: Operator, *args: Argument, **kwargs: Argument) -> Node:
        return add_call(self.program, target, args, kwargs)

    def applies_to(self, tensor: Argument) -> bool:
        return "geometry" in tensor.meta and (self.for_compiler or geometry(tensor).device.type != "cpu")

    def require(self, holds: Node, like: Node) -> None:
        """`holds` is a boolean tensor on the device of `like`."""
        self.pending.setdefault(geometry(like).device, []).append(self.call(_aten.all.default, holds))

    def add_confirmations(self, before: Node) -> None:
        """Confirm as late as possible: at the end, or before the first write to an input after the last check."""
        for flags in self.pending.values():
            place = flags[-1]
            while place is not before and not any(graph.is_input(graph.owner(t)) for t in graph.written(place)):
                place = place.next
            with self.program.inserting_before(place):
                holds = flags[0]
                if len(flags) > 1:
                    holds = self.call(_aten.all.default, self.call(_aten.stack.default, flags))
                add_call(self.program, confirm, [holds], has_effect=True)
        self.pending.clear()

    def visit(self, node: Node) -> None:
        args: Argument = node.args
        if graph.is_of_other_library(node):
            # Another library's operator may have effects that cannot be undone.
            self.add_confirmations(node)
        elif node.target is graph.expect_values:
            self.move_values(node, _before_download(args[0], self.written), args[1].meta["value"])
        elif node.target is graph.expect_result:
            self.move_comparison(node, args[0], args[1])
        elif node.target is graph.expect_shape:
            self.move_size(node, args[0])
        elif graph.short_name(node) == "_linalg_check_errors" and self.applies_to(args[0]):
            self.require(self.call(_aten.eq.Scalar, args[0], 0), args[0])
            self.program.erase_node(node)
        elif self.for_compiler or self.pending:
            self.guard_indices(node)

    def move_values(self, check: Node, tensor: Node, values: object) -> None:
        if self.applies_to(tensor):
            like = geometry(tensor)
            expected = torch.tensor(values, dtype=like.dtype, device="cpu").reshape(like.shape).to(like.device)
            self.require(self.call(_aten.eq.Tensor, tensor, graph.add_constant(self.program, expected)), tensor)
            self.program.erase_node(check)

    def move_comparison(self, check: Node, comparison: Node, expected: object) -> None:
        name, operands = graph.short_name(comparison), comparison.all_input_nodes
        if name not in ("equal", "allclose") or not self.applies_to(operands[0]):
            return
        if name == "allclose" or len({geometry(operand).shape for operand in operands}) == 1:
            elementwise = _aten.eq.Tensor if name == "equal" else _aten.isclose.default
            outcome = self.call(_aten.all.default, self.call(elementwise, *comparison.args, **comparison.kwargs))
            self.require(outcome if expected else self.call(_aten.logical_not.default, outcome), operands[0])
        self.program.erase_node(check)

    def move_size(self, check: Node, result: Node) -> None:
        """Ask for as many entries as the recording found, and check that there are that many."""
        name, shape = graph.short_name(result), geometry(result).shape
        args: Argument = result.args
        if not self.applies_to(result) or not name:
            return
        with self.program.inserting_before(result):
            if name == "nonzero":
                # Later views count on the strides that `nonzero` gave.
                found = self.static_nonzero(args[0], shape[0])
                is_by_rows = geometry(result).stride[1] == 1 or 1 in shape
                columns = found if is_by_rows else self.call(_aten.t.default, found)
                dense = self.call(_aten.clone.default, columns, memory_format=torch.contiguous_format)
                result.target, result.args = _aten.alias.default if is_by_rows else _aten.t.default, (dense,)
            elif name == "masked_select" and geometry(args[0]).shape == geometry(args[1]).shape != ():
                result.target, result.args = _aten.index.Tensor, (args[0], self.indices_of(args[1], shape[0]))
            elif name == "index" and all(index is None for index in args[1][:-1]) and geometry(args[1][-1]).shape:
                *skipped, mask = args[1]
                result.args = args[0], [*skipped, *self.indices_of(mask, shape[len(skipped)])]
            else:
                return
        self.program.erase_node(check)

    def static_nonzero(self, mask: Node, count: int) -> Node:
        self.require(self.call(_aten.eq.Scalar, self.call(_aten.count_nonzero.default, mask), count), mask)
        return self.call(_aten.nonzero_static.default, mask, size=count, fill_value=0)

    def indices_of(self, mask: Node, count: int) -> list[Node]:
        places = self.static_nonzero(mask, count)
        indices = [self.call(_aten.select.int, places, 1, axis) for axis in range(len(geometry(mask).shape))]
        if graph.owner(mask) not in self.written:
            self.derived["indices", mask] = indices
        return indices

    def guard_indices(self, node: Node) -> None:
        name = graph.short_name(node).removesuffix("_")
        args: list[Argument] = list(node.args)
        if not (args and isinstance(args[0], Node) and self.applies_to(args[0])):
            return
        shape = geometry(args[0]).shape
        if name == "embedding":
            args[1] = self.clamped(args[1], 0, shape[0])
        elif name == "embedding_dense_backward":
            args[1] = self.clamped(args[1], 0, args[2])
        elif name in _ALONG_AN_AXIS and shape:
            args[2] = self.clamped(args[2], 0, shape[args[1]])
        elif name in ("nll_loss_forward", "nll_loss2d_forward"):
            args[1] = self.clamped(args[1], 0, shape[len(shape) > 1], ignored=args[4])
        elif name in ("nll_loss_backward", "nll_loss2d_backward"):
            shape = geometry(args[1]).shape
            args[2] = self.clamped(args[2], 0, shape[len(shape) > 1], ignored=args[5])
        elif name in _WITH_INDEX_LISTS:
            args[1] = self.guarded_list(args[1], shape, is_read=name == "index")
        else:
            return
        node.args = tuple(args)

    def guarded_list(self, indices: Sequence[Node | None], shape: tuple[int, ...], is_read: bool) -> list[Node | None]:
        found: list[Node | None] = []
        axis = 0
        for index in indices:
            if index is not None and geometry(index).dtype in (torch.bool, torch.uint8):
                # The backward pass of `x[mask]` can do without a wait too.
                found += [index] if is_read else self.derived.get(("indices", index), [index])
                axis += len(geometry(index).shape)
            else:
                found.append(index and self.clamped(index, -shape[axis], shape[axis]))
                axis += 1
        return found

    def clamped(self, index: Node, start: int, stop: int, ignored: int | None = None) -> Node:
        owner = graph.owner(index)
        if graph.is_constant(owner) or not self.applies_to(index) or start == stop:
            return index
        key = "clamped", index, start, stop, ignored
        if owner in self.written or key not in self.derived:
            safe = self.call(_aten.clamp.default, index, start, stop - 1)
            if ignored is not None:
                safe = self.call(_aten.where.self, self.call(_aten.eq.Scalar, index, ignored), index, safe)
            self.require(self.call(_aten.eq.Tensor, safe, index), index)
            self.derived[key] = safe
        found: Node = self.derived[key]
        return found


def _before_download(tensor: Node, written: set[Node]) -> Node:
    """The tensor on the device, if this one is only its copy on the host."""
    source: Argument = tensor.args[0] if graph.short_name(tensor) == "_to_copy" else tensor
    is_copy = geometry(source).dtype == geometry(tensor).dtype and not {tensor, graph.owner(source)} & written
    found: Node = source if is_copy else tensor
    return found
