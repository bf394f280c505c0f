"""The module calls of one plain forward pass, and where in them a NaN first appears."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from funcgrad._diagnosis.plain import Plain
from funcgrad._model.batch import Batch
from funcgrad._torch import calls, levels, saved
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree


@dataclass(eq=False)
class Call:
    name: str
    module: nn.Module
    parent: "Call | None"
    inputs: PyTree
    """Copies of `(args, kwargs)`."""
    nodes: range
    """The numbers of the autograd nodes that it made."""
    output: PyTree = None

    def __str__(self) -> str:
        kind = type(self.module).__name__
        return f"module {self.name!r} ({kind})" if self.name else f"the model's own forward ({kind})"


def _copies(values: PyTree) -> PyTree:
    with calls.unobserved():
        return tree.map_tensors(lambda t: None if levels.is_wrapped(t) else t.detach().clone(), values)


@contextlib.contextmanager
def _tracing(model: nn.Module) -> Iterator[list[Call]]:
    """Gives the calls in the order that they end, so children come before their parents."""
    names = {id(m): name for name, m in model.named_modules()}
    running: list[Call] = []
    ended: list[Call] = []

    def before(module: nn.Module, args: PyTree, kwargs: PyTree) -> None:
        first, parent = saved.next_node_number(), running[-1] if running else None
        running.append(Call(names[id(module)], module, parent, _copies((args, kwargs)), range(first, first)))

    def after(module: nn.Module, args: PyTree, output: PyTree) -> None:
        ended.append(call := running.pop())
        call.output, call.nodes = _copies(output), range(call.nodes.start, saved.next_node_number())

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            # A scripted module overrides these methods to raise, though its `__call__` does run hooks.
            hooks.enter_context(nn.Module.register_forward_pre_hook(module, before, with_kwargs=True))
            hooks.enter_context(nn.Module.register_forward_hook(module, after))
        yield ended


def trace(plain: Plain, batch: Batch) -> list[Call]:
    with plain.running(batch) as (compute, _), _tracing(plain.bound.model) as ended:
        compute()
    return ended


def reals(values: PyTree) -> list[Tensor]:
    return [t for t in tree.tensors(values) if t.is_floating_point() and t.layout == torch.strided]


def _any(test: Callable[[Tensor], Tensor], values: PyTree) -> bool:
    return any(test(t).any() for t in reals(values))


def is_finite(values: PyTree) -> bool:
    return not _any(lambda t: ~t.isfinite(), values)


def first_nan(plain: Plain, batch: Batch) -> tuple[str, Call | None]:
    """Where a loss or gradient that is not finite comes from, in words, and the call at fault."""
    if name := next((name for name, p in plain.bound.model.named_parameters() if not is_finite(p.detach())), None):
        return f"The parameter {name!r} is not finite", None
    for i, leaf in enumerate(batch.leaves):
        if _any(torch.isnan, leaf):
            return f"{tree.leaf_name('batch', batch.spec, i)} holds a NaN", None
    with plain.running(batch) as (compute, params):
        with _tracing(plain.bound.model) as ended:
            loss = compute()
        return _in_backward(loss, list(params.values()), ended) if loss.isfinite() else _in_forward(ended)


def _in_forward(ended: list[Call]) -> tuple[str, Call | None]:
    # Infinities come second, since masks hold them on purpose.
    for test, what in ((torch.isnan, "NaN"), (torch.isinf, "infinity")):
        call = next((call for call in ended if _any(test, call.output)), None)
        while call is not None and _any(test, call.inputs):
            call = call.parent
        if call is not None:
            return f"The first {what} arises in {call}", call
    return (
        "The loss is not finite, though every module's output is. A mean over labels that are all ignored is NaN",
        None,
    )


def _in_backward(loss: Tensor, params: list[Tensor], ended: list[Call]) -> tuple[str, Call | None]:
    culprits: list[tuple[str, int]] = []

    def watch(name: str, number: int) -> Callable[..., None]:
        return lambda given, taken: culprits.extend([(name, number)] * (is_finite(taken) and not is_finite(given)))

    for node in saved.nodes_since(0, [loss.grad_fn]):
        node.register_hook(watch(node.name(), saved.node_number(node)))
    torch.autograd.grad(loss, params, allow_unused=True)
    if not culprits:
        return "The gradient is not finite, though that of every operation is", None
    name, number = culprits[0]
    call = next((call for call in ended if number in call.nodes), None)
    return f"The loss is finite, but {name} in {call or 'the loss'} gives a gradient that is not", call
