"""Inspect the first run of a checkpointed function: what it reads, and whether running it again would be the same."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from funcgrad._state.random import RandomState
from funcgrad._state.snapshot import Snapshot
from funcgrad._torch import calls, levels, saved
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

_UNKNOWN_TENSOR = "uses a tensor that is neither among its arguments nor held by it or its modules"


def _modified_arguments(
    func: Callable[..., object], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> list[object]:
    if calls.writes_values(func) or kwargs.get("inplace") or (func is F.embedding and kwargs.get("max_norm")):
        return [args[1] if func is F.embedding else args[:1]]
    if func in (F.batch_norm, F.instance_norm) and (kwargs.get("training") or kwargs.get("use_input_stats")):
        return [args[1:3], kwargs.get("running_mean")]
    return [kwargs["out"]] if "out" in kwargs else []


class CheckpointProbe(TorchFunctionMode):
    """The mode only observes, so the results of the run are valid whatever it finds."""

    def __init__(self, passed: Iterable[Tensor], snapshot: Snapshot, state: RandomState) -> None:
        super().__init__()
        self.reachable = snapshot.tensors
        self.assignable = snapshot.assignable()
        self.state = state
        self.inputs = {id(t): t for t in passed} | {key: snapshot.tensors[key] for key in snapshot.scripted}
        """The tensors from outside that it uses."""
        self.made: set[int] = set()
        """The `id`s of the tensors that it has computed."""
        self.obstacle: str | None = None
        self.first_node = saved.next_node_number()
        self.depth = levels.depth()
        """Deeper transforms are the function's own."""
        self.targets: set[int] = set()
        """The `id`s of what it passed to `torch.autograd.grad` as `inputs`, outside transforms of its own."""

    def __torch_function__(
        self, func: Callable[..., PyTree], kinds: object, args: tuple[PyTree, ...] = (), kwargs: PyTree = None
    ) -> PyTree:
        kwargs = kwargs or {}
        with calls.disable_torch_function():
            self.inspect(func, args, kwargs)
        result = func(*args, **kwargs)
        results = map(self.unwrapped, tree.tensors(result))
        self.made.update(id(t) for t in results if id(t) not in self.inputs)
        return result

    def unwrapped(self, tensor: Tensor) -> Tensor:
        """Without the wrappers of the function's own transforms."""
        return next(layer for layer in levels.layers(tensor) if levels.level_of(layer) <= self.depth)

    def inspect(self, func: Callable[..., object], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> None:
        for argument in tree.tensors((args, kwargs)):
            tensor = self.unwrapped(argument)
            if id(tensor) not in self.made and id(tensor) not in self.inputs:
                self.note_outside_tensor(tensor)
            # No mode sees a transform wrap its argument, so a replay could not put a substitute there.
            is_fixed = tensor is not argument and id(tensor) in self.reachable and id(tensor) not in self.assignable
            if is_fixed and (levels.is_wrapped(tensor) or tensor.requires_grad):
                self.obstacle = _UNKNOWN_TENSOR
        if targets := tree.tensors(_modified_arguments(func, args, kwargs)):
            outside = set(map(levels.storage_key, self.inputs.values())) - {0}
            if any(levels.storage_key(target) in outside for target in targets):
                self.obstacle = "changes its input or a buffer in place, as BatchNorm does in training mode"
        if func in (torch.autograd.backward, Tensor.backward):
            self.obstacle = "calls backward()"
        if func is torch.autograd.grad and levels.depth() <= self.depth:
            self.targets.update(map(id, args[1]))
            if self.has_path_outside(args[1]):
                self.obstacle = "takes a gradient through operations that ran before it"
        if kwargs.get("generator") is not None:
            self.obstacle = "draws from a random generator of its own"

    def note_outside_tensor(self, tensor: Tensor) -> None:
        if id(tensor) in self.reachable:
            self.inputs[id(tensor)] = tensor
            # Inside a Function's forward, where grad mode is off, a substitute would not be tied to the Function.
            if not torch.is_grad_enabled() and id(tensor) not in self.assignable and levels.is_tracked(tensor):
                self.obstacle = _UNKNOWN_TENSOR
        elif levels.is_wrapped(tensor) or tensor.requires_grad:
            # The result of a call that no mode sees, such as TorchScript, has a new node.
            nodes = [layer.grad_fn for layer in levels.layers(tensor) if layer.grad_fn]
            if not any(saved.node_number(node) >= self.first_node for node in nodes):
                self.obstacle = _UNKNOWN_TENSOR

    def has_path_outside(self, targets: Sequence[Tensor | GradientEdge]) -> bool:
        """Whether an input was computed from one of the targets. A replay would take the two to be independent."""
        tensors = [target for target in targets if isinstance(target, Tensor)]
        if len(tensors) < len(targets):
            return True
        edges = {get_gradient_edge(t)[:2] for t in tensors if id(t) in self.inputs and t.requires_grad}
        oldest = min((saved.node_number(node) for node, _ in edges), default=self.first_node)
        ancestors = saved.nodes_since(oldest, [t.grad_fn for t in self.inputs.values()])
        return any(edge in edges for node in ancestors for edge in node.next_functions)

    def obstacle_to_replay(self, outputs: Iterable[Tensor]) -> str | None:
        """Why the function cannot be run again, or None."""
        if self.state.has_moved_outside_torch():
            return "draws random numbers from Python or NumPy"
        return self.obstacle or (_UNKNOWN_TENSOR if self.has_unknown_input(outputs) else None)

    def has_unknown_input(self, outputs: Iterable[Tensor]) -> bool:
        """Whether, at any level, the graph of the outputs leaves the function other than through a known input."""
        layers = [layer for tensor in self.inputs.values() for layer in levels.layers(tensor) if layer.requires_grad]
        edges = {(t.grad_fn, t.output_nr) for t in layers}
        leaves = {id(t) for t in layers if t.is_leaf} | (self.targets & self.made)
        roots = [layer.grad_fn for tensor in outputs for layer in levels.layers(tensor)]
        return any(
            saved.node_number(edge[0]) < self.first_node
            and edge not in edges
            and id(getattr(edge[0], "variable", None)) not in leaves
            for node in saved.nodes_since(self.first_node, roots)
            for edge in node.next_functions
            if edge[0] is not None
        )
