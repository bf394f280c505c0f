"""The module calls of one forward pass."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from funcgrad._data.batch import Batch
from funcgrad._runtime.sizes import norms_of
from funcgrad._torch import calls, levels, saved
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree
from funcgrad._verify.isolation import plain_tensor
from funcgrad._verify.reference import Reference


@dataclass(eq=False)
class ModuleCall:
    name: str
    module: nn.Module
    parent: "ModuleCall | None"
    inputs: PyTree
    """Copies of `(args, kwargs)`."""
    nodes: range
    """The numbers of the autograd nodes that it made."""
    output: PyTree = None

    def __str__(self) -> str:
        kind = type(self.module).__name__
        return f"module {self.name!r} ({kind})" if self.name else f"the model's own forward ({kind})"


@contextmanager
def tracing(model: nn.Module) -> Iterator[list[ModuleCall]]:
    """Gives the calls in the order that they end, so children come before their parents."""
    names = {id(module): name for name, module in model.named_modules()}
    running: list[ModuleCall] = []
    ended: list[ModuleCall] = []

    def before(module: nn.Module, args: PyTree, kwargs: PyTree) -> None:
        first, parent = saved.next_node_number(), running[-1] if running else None
        running.append(
            ModuleCall(names.get(id(module), ""), module, parent, _copies((args, kwargs)), range(first, first))
        )

    def after(module: nn.Module, args: PyTree, output: PyTree) -> None:
        ended.append(call := running.pop())
        call.output, call.nodes = _copies(output), range(call.nodes.start, saved.next_node_number())

    with ExitStack() as hooks:
        for module in model.modules():
            # A scripted module overrides these methods to raise, though its `__call__` does run hooks.
            hooks.enter_context(nn.Module.register_forward_pre_hook(module, before, with_kwargs=True))
            hooks.enter_context(nn.Module.register_forward_hook(module, after))
        yield ended


def _copies(values: PyTree) -> PyTree:
    with calls.disable_torch_function(), levels.outside_transforms():
        return tree.map_tensors(lambda t: plain_tensor(t).clone(), values)


def trace(reference: Reference, batch: Batch) -> list[ModuleCall]:
    with tracing(reference.bound.model) as ended, reference.running(batch):
        return ended


def float_tensors(values: PyTree) -> list[Tensor]:
    return [t for t in tree.tensors(values) if t.is_floating_point() and t.layout == torch.strided and not t.is_nested]


def first_to_differ(ours: list[ModuleCall], plain: list[ModuleCall], tolerance: float) -> ModuleCall | None:
    """The first plain call whose output is not that of the same call among ours."""
    by_name = defaultdict(list)
    for call in ours:
        by_name[call.name].append(call)
    for call in plain:
        found = float_tensors(by_name[call.name].pop(0).output) if by_name[call.name] else []
        for actual, expected in zip(found, float_tensors(call.output)):
            if actual.shape != expected.shape:
                return call
            expected = expected.nan_to_num(0, 0, 0)
            gap, size = norms_of([actual.nan_to_num(0, 0, 0) - expected, expected])
            if gap > tolerance * size:
                return call
    return None
