"""`functional_call`, which leaves its substitutes in a submodule that is registered twice."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from funcgrad._rules import scope
from funcgrad._rules.registry import redirects
from funcgrad._runtime.interrupts import Undo
from funcgrad._state.snapshot import Snapshot
from funcgrad._torch import calls
from funcgrad._trees.tree import PyTree


@redirects(calls.reparametrized_call)
def _functional_call(
    original: Callable[..., PyTree],
    /,
    module: nn.Module,
    tensors: Mapping[str, Tensor],
    *args: object,
    **kwargs: object,
) -> PyTree:
    members = list(module.modules())
    if scope.current().order is None:
        has_shared_submodule = len(members) < len(list(module.named_modules(remove_duplicate=False)))
        if not has_shared_submodule:
            return original(module, tensors, *args, **kwargs)
    else:
        # Inside a funcgrad call, which has no side effects, a forward pass updates copies of the buffers.
        buffers = dict(module.named_buffers(remove_duplicate=False))
        given = {id(buffers[name]): tensors[name] for name in buffers.keys() & tensors.keys()}
        copies = {id(b): given.get(id(b), b).clone() for b in buffers.values()}
        names = buffers.keys() & tensors.keys() if kwargs.get("strict") else buffers
        tensors = {**tensors, **{name: copies[id(buffers[name])] for name in names}}
    with Undo(Snapshot([module]).restore):
        return original(module, tensors, *args, **kwargs)
