"""In-place writes, which break autograd when the old values are needed, and vmap when the target is not batched.

Nothing is copied until a write happens, and then only what a backward pass would have read from the written memory.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._rules.operands import Result, is_constant
from funcgrad._rules.registry import rule
from funcgrad._torch import calls, levels, saved
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

# Their backward needs no values, so on part of a tensor they can run as they are.
_SAVE_NOTHING = {"__setitem__", "copy_", "add_", "sub_", "fill_", "zero_", "masked_fill_", "index_add_", "scatter_add_"}
# Attributes of tensors: the depth of transforms where one was made, and the node number at its last write.
_CREATED_AT_DEPTH = "_funcgrad_depth"
_SAFE_BEFORE = "_funcgrad_safe_before"


class History:
    """Weak references to the results of torch calls. Every live node is reachable from one of them."""

    def __init__(self) -> None:
        self.results: list[tuple[int, weakref.ref[Tensor]]] = []
        self.limit = 1024

    def note(self, result: Tensor) -> None:
        self.results.append((saved.next_node_number(), weakref.ref(result)))
        if len(self.results) > self.limit:
            self.results = [entry for entry in self.results if entry[1]() is not None]
            self.limit = 2 * len(self.results) + 1024

    def protect(self, target: Tensor) -> None:
        """Give each node that has saved some of the target's memory a copy of its own."""
        base = saved.base_of(target)
        storage = levels.storage_key(target)
        # Nodes older than the last write, or than the tensor, were dealt with then or cannot have saved it.
        grad_fns = [saved.base_of(layer).grad_fn for layer in levels.layers(base)]
        oldest = min((saved.node_number(node) for node in grad_fns if node), default=vars(base).get(_SAFE_BEFORE, 0))
        roots = list(grad_fns)
        for number, reference in reversed(self.results):
            if number <= oldest:
                break
            if (result := reference()) is not None:
                roots += [layer.grad_fn for layer in levels.layers(result)]
        if storage:
            for node in saved.nodes_since(oldest, roots):
                saved.copy_saved_tensors(node, storage)
        if not any(grad_fns) and levels.is_wrapped(base):
            vars(base)[_SAFE_BEFORE] = saved.next_node_number()

    def write(
        self,
        func: scope.TorchFunction,
        args: tuple[PyTree, ...],
        kwargs: dict[str, object],
        call: Callable[[tuple[PyTree, ...]], PyTree],
    ) -> PyTree:
        """Run an in-place function through `call(args)`."""
        target = args[0] if args else None
        if not isinstance(target, Tensor) or not calls.writes_values(func) or target.layout != torch.strided:
            return call(args)
        if _updates_captured_state(target, (args[1:], kwargs)):
            self.protect(target)
            with levels.outside_transforms():
                args, kwargs = tree.map_tensors(levels.physical, (args, kwargs))
                with torch.no_grad():
                    return func(*args, **kwargs)
        recording = torch.is_grad_enabled() and not levels.in_plain_forward_mode()
        is_part = any(layer.numel() < saved.base_of(layer).numel() for layer in levels.layers(target))
        on_copy = recording and calls.name_of(func) not in _SAVE_NOTHING and is_part
        if on_copy and any(map(levels.is_tracked, tree.tensors((args, kwargs)))):
            # What an operation on a view saves is inaccessible inside a CopySlices node.
            copy = target.clone()
            self.note(call((copy, *args[1:])))
            return self.write(Tensor.copy_, (target, copy), {}, lambda args: args[0].copy_(args[1]))
        if recording:
            self.protect(target)
        if levels.depth():
            _add_vmapped_axes(target, tree.tensors((args[1:], kwargs)))
        result = call(args)
        self.note(saved.base_of(target))
        return result


def _updates_captured_state(target: Tensor, operands: PyTree) -> bool:
    """Whether constants are written to a tensor from outside the user's transforms, such as BatchNorm's counter.

    Stock torch refuses that. A funcgrad call has no need of it, as the model then holds copies.
    """
    if scope.current().order is not None or levels.is_wrapped(target) or not levels.derivatives():
        return False
    tensors = [target, *tree.tensors(operands)]
    if any(map(levels.is_batched, tensors)):
        return False
    if torch.is_grad_enabled():
        return all(map(is_constant, tensors))
    return not (levels.is_forward_grad_enabled() and any(map(levels.has_tangent, tensors)))


def _add_vmapped_axes(target: Tensor, operands: list[Tensor]) -> None:
    """Give a tensor that was made inside a vmap, such as `zeros(...)`, the vmapped axes of what is written to it."""
    missing = set().union(*map(levels.vmaps_of, operands)) - levels.vmaps_of(target)
    created_at = max(vars(target).get(_CREATED_AT_DEPTH, 0), levels.level_of(target))
    if missing and created_at >= max(missing) and not saved.has_aliases(target):
        widened = target
        # It is the same tensor to autograd, also if the write comes under no_grad.
        with torch.enable_grad(), levels.forward_grad_enabled(True):
            for operand in operands:
                if levels.vmaps_of(operand) - levels.vmaps_of(widened):
                    widened = torch.where(operand.new_ones((), dtype=torch.bool), widened, widened)
            widened = widened.contiguous()
        saved.swap_tensor_impl(target, widened)


@rule(
    *(torch.zeros, torch.ones, torch.empty, torch.full, Tensor.clone, torch.clone),
    *(torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like),
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full),
    takes_function=True,
)
def _new_tensor(func: scope.TorchFunction, /, *args: object, **kwargs: object) -> Result:
    """Record under which transforms it was made, for `_add_vmapped_axes`."""
    if not levels.depth() or kwargs.get("out") is not None:
        return NotImplemented
    tensor: Tensor = func(*args, **kwargs)
    vars(tensor)[_CREATED_AT_DEPTH] = levels.depth()
    return tensor


def through_copy(formula: scope.Rule, target: Tensor, /, *args: object, **kwargs: object) -> Result:
    """The in-place form of a formula. It reads a copy, as the backward pass may need the old values."""
    result = formula(target.clone(), *args, **kwargs)
    return result if result is NotImplemented else target.copy_(result)


@rule(
    *(Tensor.scatter_, Tensor.index_copy_, Tensor.addcmul_, Tensor.addcdiv_, Tensor.lerp_),
    *(Tensor.clamp_, Tensor.clip_, Tensor.cumsum_, Tensor.tril_, Tensor.triu_),
    takes_function=True,
)
def _batched_write(method: scope.TorchFunction, target: Tensor, /, *args: object, **kwargs: object) -> Result:
    """Vmap would run these in a loop, unlike their out-of-place forms."""
    if not levels.is_batched(target):
        return NotImplemented
    out_of_place = getattr(Tensor, method.__name__.removesuffix("_"))
    return through_copy(out_of_place, target, *args, **kwargs)
