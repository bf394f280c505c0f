"""Record the operators that run as a graph. The computation runs unchanged, even if it cannot be recorded."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.fx import Graph, Node

from funcgrad._primitives import kernel
from funcgrad._programs import graph, operands, steps
from funcgrad._programs.constants import FrozenValues
from funcgrad._programs.generators import GeneratorTracker, TorchSource
from funcgrad._programs.graph import add_call, add_constant
from funcgrad._programs.operands import Argument, Geometry, instances_in, mapped, mapped_call
from funcgrad._torch import calls, operators, replaying
from funcgrad._torch.operators import OperatorInfo, memory_of
from funcgrad._torch.replaying import Operator

_aten = torch.ops.aten
# A result that depends on no input is kept as a constant up to this many bytes, and beyond it is computed each time.
_LARGEST_CONSTANT = 1 << 18
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_VIEW_FOR_RESHAPE: dict[Operator, Operator] = {
    _aten.t_.default: _aten.t.default,
    _aten.transpose_.default: _aten.transpose.int,
    _aten.squeeze_.default: _aten.squeeze.default,
    _aten.squeeze_.dim: _aten.squeeze.dim,
    _aten.squeeze_.dims: _aten.squeeze.dims,
    _aten.unsqueeze_.default: _aten.unsqueeze.default,
}


class Memory:
    """One storage, or one tensor from outside, and the node for each view of it that has been seen."""

    def __init__(self, owner: Node, tensor: Tensor) -> None:
        self.owner = owner
        self.views = {Geometry.of(tensor): owner}
        self.is_constant = False
        owner.meta["storage_bytes"] = tensor.untyped_storage().nbytes()


class Recorder(operators.DispatchMode):
    """Afterwards `obstacle` says why the graph cannot be used, or is None.

    With `frozen`, the graph is a function of the inputs alone: every other operand is stored there as a constant.
    Otherwise a tensor from outside is captured, and the graph reads it anew in each run.

    Memory that the computation allocates is known by its storage. Tensors from outside may share a storage in this run
    and not in the next, so they and their views are known by identity.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        generators: Iterable[TorchSource] | None = None,
        frozen: FrozenValues | None = None,
    ) -> None:
        super().__init__()
        self.graph = Graph()
        self.frozen = frozen
        self.obstacle: str | None = None
        self.inside: dict[Hashable, Memory] = {}
        self.outside: dict[int, tuple[Tensor, Memory]] = {}
        for tensor in inputs:
            if frozen is None:
                self.add_outside(graph.add_input(self.graph, tensor), tensor)
            else:
                self.inside[memory_of(tensor)] = Memory(graph.add_input(self.graph, tensor), tensor)
        self.draws = None if generators is None else GeneratorTracker(self.graph, generators)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self, kernel.watched(self.run_kernel):
            yield

    @property
    def has_stopped(self) -> bool:
        return self.obstacle is not None or (self.frozen is not None and self.frozen.is_full)

    def stop(self, obstacle: str) -> None:
        if not self.has_stopped:
            self.obstacle = obstacle

    def add_outside(self, node: Node, tensor: Tensor) -> Memory:
        self.outside[id(tensor)] = tensor, Memory(node, tensor)
        return self.outside[id(tensor)][1]

    def add_result(self, node: Node, tensor: Tensor) -> Memory:
        node.meta["geometry"] = Geometry.of(tensor)
        self.inside[memory_of(tensor)] = memory = Memory(node, tensor)
        return memory

    def memory(self, tensor: Tensor) -> Memory:
        if (memory := self.inside.get(memory_of(tensor))) is not None:
            return memory
        if id(tensor) in self.outside:
            return self.outside[id(tensor)][1]
        return self.add_outside(add_constant(self.graph, tensor, is_captured=True), tensor)

    def is_followed(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an operation on these belongs in the graph."""
        return self.frozen is None or any(memory_of(tensor) in self.inside for tensor in tensors)

    def operand(self, value: Argument) -> Argument:
        """What stands for one argument in a node. Once the recording has stopped, the argument itself."""
        if isinstance(value, torch.Generator) and self.draws is not None:
            return self.draws.operand(value)
        if not isinstance(value, Tensor) or self.has_stopped:
            return value
        if operators.is_symbolic_zero(value):
            return add_constant(self.graph, operands.materialize_zeros(value))
        if self.frozen is not None and not self.is_followed([value]):
            return self.frozen.node(self.graph, value)
        if not operators.is_dense(value):
            self.stop("it uses a sparse, nested or quantised tensor, or a subclass of Tensor")
            return value
        views, geometry = self.memory(value).views, Geometry.of(value)
        if geometry not in views:
            base = next((known for known in views if known.encoding == geometry.encoding), None)
            if base is None:
                self.stop("it reads a tensor's memory as another dtype, with no operator that shows it")
                return value
            relative = geometry.relative_to(base)
            views[geometry] = add_call(
                self.graph, graph.window, [views[base], *relative.window], geometry=relative, is_view=True
            )
        return views[geometry]

    def present_value(self, tensor: Tensor) -> Argument:
        """A node for what the tensor holds now, whatever is written to it later."""
        with operators.no_dispatch_mode(), calls.disable_torch_function():
            node = self.operand(tensor)
        if self.has_stopped or graph.is_constant(node):
            return node
        return add_call(self.graph, _aten.clone.default, [node], geometry=graph.geometry(node)._replace(offset=0))

    def on_dispatch(self, func: Argument, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Argument:
        with calls.disable_torch_function():
            facts = operators.facts(func)
            tensors = list(instances_in([*args, *kwargs.values()], Tensor))
            if tensors and facts.is_composite:
                with self:
                    return replaying.decompose(func, args, kwargs)
            ignores_values = facts.short in operands.IGNORE_VALUES
            given = args if facts.is_view or ignores_values else tuple(map(operands.materialize_zeros, args))
            if func.namespace in ("c10d", "_c10d_functional") and self.is_followed(tensors):
                self.stop("it communicates with other processes")
            if self.has_stopped and self.frozen is not None:
                self.frozen.release()
            # Torch works out some shapes on the meta device.
            is_meta = str(kwargs.get("device")) == "meta" or (tensors and all(t.is_meta for t in tensors))
            if self.has_stopped or is_meta or func.namespace == "profiler" or facts.short in operands.ASK_SHAPES:
                return func(*given, **kwargs)
            if self.frozen is not None and (ignores_values or not self.is_followed(tensors)):
                return self.frozen.run(func, given, kwargs, tensors)
            if facts.short in operands.UNINITIALISED:
                return self.record_allocation(func(*given, **kwargs))
            if facts.reshapes_in_place or facts.short in ("resize_", "resize_as_", "set_"):
                return self.run_reshape(func, given, kwargs)
            if facts.is_view or facts.short in _UNDECLARED_VIEWS:
                return self.record_views(func, args, kwargs, func(*given, **kwargs))
            return self.run_operator(func, args, given, kwargs, tensors)

    def record_allocation(self, tensor: Tensor) -> Tensor:
        if operators.is_dense(tensor):
            settings = {"dtype": tensor.dtype, "device": tensor.device}
            layout = list(tensor.shape), list(tensor.stride())
            node = add_call(self.graph, _aten.empty_strided.default, layout, settings)
            self.add_result(node, tensor)
            node.meta["geometry"] = graph.geometry(node)._replace(offset=0)
        return tensor

    def record_constant(self, tensor: Tensor) -> None:
        """Record a clone of a constant, since the tensor may still be written to or returned."""
        constant = add_constant(self.graph, tensor.detach().clone())
        self.add_result(add_call(self.graph, _aten.clone.default, [constant]), tensor).is_constant = True

    def record_views(
        self, func: Operator, args: Sequence[Argument], kwargs: dict[str, Argument], result: Argument
    ) -> Argument:
        """A view that has been seen before needs no node."""
        base = args[0]
        if operators.is_symbolic_zero(base):
            return result
        call = mapped_call(self.operand, args, kwargs)
        if self.has_stopped:
            return result
        memory = self.memory(base)
        parts = None if isinstance(result, Tensor) else add_call(self.graph, func, *call)
        for index, view in enumerate(instances_in([result], Tensor)):
            if (key := memory_of(view)) != memory_of(base):
                self.stop(f"{func} may give a view, but gave a copy")
                break
            if key not in self.inside:
                self.outside.setdefault(id(view), (view, memory))
            # The offset of `as_strided` counts from the storage, so it becomes a window when it is used.
            if (geometry := Geometry.of(view)) not in memory.views and func is not _aten.as_strided.default:
                target, (view_args, view_kwargs) = (
                    (func, call) if parts is None else (operator.getitem, ([parts, index], {}))
                )
                relative = geometry.relative_to(Geometry.of(base))
                memory.views[geometry] = add_call(
                    self.graph, target, view_args, view_kwargs, geometry=relative, is_view=True
                )
        return result

    def run_reshape(self, func: Operator, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Argument:
        """Later operands show the new geometry. It is a view, unless the memory has changed."""
        target = args[0]
        if not operators.is_dense(target):
            return func(*args, **kwargs)
        if (view := _VIEW_FOR_RESHAPE.get(func)) is not None:
            self.record_views(view, args, kwargs, view(*args, **kwargs))
        elif self.frozen is None:
            self.memory(target)
        key, size = memory_of(target), target.untyped_storage().nbytes()
        result = func(*args, **kwargs)
        if memory_of(target) != key:
            if memory_of(target) not in self.inside:
                self.stop("it points a tensor at other memory with set_")
        elif target.untyped_storage().nbytes() != size:
            self.record_resize(target, was_empty=size == 0)
        return result

    def record_resize(self, tensor: Tensor, was_empty: bool) -> None:
        if was_empty and memory_of(tensor) in self.inside:
            self.record_allocation(tensor)
        else:
            self.stop("it resizes a tensor")

    def run_operator(
        self,
        func: Argument,
        args: tuple[Argument, ...],
        given: tuple[Argument, ...],
        kwargs: dict[str, Argument],
        tensors: list[Tensor],
    ) -> Argument:
        """`given` are the arguments with memory behind each symbolic zero."""
        facts = operators.facts(func)
        targets = list(instances_in(operands.written(func, args, kwargs), Tensor))
        for target in targets:
            self.before_write(target)
        node_args, node_kwargs = mapped_call(self.operand, args, kwargs)
        if self.has_stopped:
            return func(*given, **kwargs)
        shapes = [target.shape for target in targets]
        is_foreign = func.namespace not in graph.KNOWN_LIBRARIES
        draws = self.draws if facts.is_random or is_foreign else None
        before = draws.follow_rewinds() if draws else None
        try:
            result = func(*given, **kwargs)
        except Exception:
            self.stop(f"it catches an error of {facts.name}")
            raise

        if facts.short.startswith(("_foreach", "_fused")):
            # These bump the version counter inside the kernel, where a dispatch mode has disabled it.
            torch.autograd.graph.increment_version(targets)
        for target, shape in zip(targets, shapes):
            if target.shape != shape:
                self.record_resize(target, was_empty=shape.numel() == 0 and not facts.is_sized_by_values)
                node_kwargs = {key: mapped(self.operand, value) for key, value in kwargs.items()}
        if facts.short == "_local_scalar_dense":
            self.note_read(tensors[0])
            return result
        node = add_call(self.graph, func, node_args, node_kwargs)
        after = draws.follow_draws() if draws else None
        # Attention counts as random even without dropout. A generator that the call has made starts anew in each run.
        is_seeded = draws is not None and draws.is_seeded(node)
        if before != after or (facts.is_random and "attention" not in facts.short and not is_seeded):
            node.meta["draw"] = before, after
        if "draw" in node.meta or is_foreign or (result is None and not targets):
            node.meta["has_effect"] = True
        self.record_results(node, facts, tensors, targets, result)
        return result

    def before_write(self, target: Tensor) -> None:
        if not operators.is_dense(target):
            self.stop("it writes to a sparse, nested or quantised tensor, or a subclass of Tensor")
        elif self.frozen is not None and not self.is_followed([target]):
            # From here on its memory depends on the inputs. A write to a part of a storage keeps the rest of it.
            whole = (
                target
                if operands.fills_storage(target)
                else operators.tensor_on_storage(target.untyped_storage(), target)
            )
            contents = self.frozen.node(self.graph, whole)
            self.frozen.copy_before_write(target)
            self.add_result(add_call(self.graph, _aten.clone.default, [contents]), whole)
        else:
            self.memory(target).is_constant = False

    def record_results(
        self, node: Node, facts: OperatorInfo, tensors: list[Tensor], targets: list[Tensor], result: Argument
    ) -> None:
        is_constant = self.frozen is None and not (targets or "has_effect" in node.meta)
        is_constant = is_constant and (facts.short in operands.FILLED or all(map(self.is_constant, tensors)))
        if isinstance(result, int | float | complex):
            if not is_constant:
                add_call(self.graph, graph.expect_result, [node, result], has_effect=True)
            return
        if is_constant and isinstance(result, Tensor) and operators.is_dense(result):
            is_upload = facts.short == "_to_copy" and tensors[0].device != result.device
            if (is_upload or result.nbytes <= _LARGEST_CONSTANT) and operands.fills_storage(result):
                self.record_constant(result)
                return
        if facts.short == "_new_zeros_with_same_feature_meta":
            # Its storage is as large as that of its argument, which may be a slice of a whole data set.
            add_call(self.graph, _aten.zero_.default, [self.operand(self.record_allocation(result))])
            return
        if self.frozen is not None and self.frozen.is_constant_result(node, facts, targets, result):
            for target in targets:
                del self.inside[memory_of(target)]
            return
        has_mask = facts.short != "index" or any(t.dtype in (torch.bool, torch.uint8) for t in tensors[1:])
        for part in self.record_tensors(node, facts.name, tensors, result):
            if graph.is_of_other_library(node) or (facts.is_sized_by_values and has_mask):
                add_call(self.graph, graph.expect_shape, [part, list(graph.geometry(part).shape)], has_effect=True)

    def record_tensors(self, node: Node, name: str, tensors: list[Tensor], result: Argument) -> list[Node]:
        """The nodes of those results that have memory of their own."""
        if isinstance(result, list | tuple):
            parts = [(add_call(self.graph, operator.getitem, [node, i]), part) for i, part in enumerate(result)]
            return [found for item, part in parts for found in self.record_tensors(item, name, tensors, part)]
        if result is None or (isinstance(result, Tensor) and operators.is_symbolic_zero(result)):
            return []
        if not (isinstance(result, Tensor) and operators.is_dense(result)):
            self.stop(f"{name} gives something other than dense tensors")
            return []
        key = memory_of(result)
        if (same := next((tensor for tensor in tensors if memory_of(tensor) == key), None)) is not None:
            if self.frozen is None and key not in self.inside:
                self.outside.setdefault(id(result), (result, self.memory(same)))
            return []
        # Several results may be parts of one storage.
        known = self.inside.get(key)
        memory = self.add_result(node, result)
        if known is not None:
            memory.views |= known.views
        return [node]

    def is_constant(self, tensor: Tensor) -> bool:
        return operators.is_symbolic_zero(tensor) or self.memory(tensor).is_constant

    def note_read(self, tensor: Tensor) -> None:
        """Add a guard on the values that Python has read from the tensor."""
        node = self.operand(tensor)
        if not (self.has_stopped or self.is_constant(tensor)):
            add_call(
                self.graph, graph.expect_values, [node, add_constant(self.graph, tensor.tolist())], has_effect=True
            )

    def run_kernel(self, block: kernel.Kernel, inputs: kernel.Tensors) -> tuple[kernel.Operand, ...]:
        """A building block that has a name is one node, so that its temporaries are not kept."""
        step = block.as_step()
        if step is None:
            return block.run(*inputs)
        name, settings = step
        with operators.no_dispatch_mode(), calls.disable_torch_function():
            tensors = list(instances_in(inputs, Tensor))
            results = block.run(*inputs)
            if self.frozen is not None and not self.is_followed(tensors):
                self.frozen.note_made(results, tensors)
            elif not self.has_stopped:
                node = add_call(self.graph, steps.operation(name), mapped(self.operand, inputs), settings)
                result = results[0] if name == "linear" else results
                if not (self.frozen is not None and self.frozen.vanishes(node, result)):
                    self.record_tensors(node, name, tensors, result)
            return results
