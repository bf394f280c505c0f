"""The tables in which modules keep their tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

_STOCK_ATTRIBUTES = frozenset(vars(nn.Module()))


class Slot(NamedTuple):
    """One place where a module holds a tensor: `table[name]`."""

    table: Any
    name: str
    tensor: Tensor
    is_parameter: bool


def slots(modules: Iterable[nn.Module]) -> list[Slot]:
    """Every parameter, buffer and plain tensor attribute that these modules hold directly."""
    return [
        Slot(table, name, value, table is module._parameters)
        for module in modules
        for table in (module._parameters, module._buffers, vars(module))
        for name, value in table.items()
        if name not in _STOCK_ATTRIBUTES and isinstance(value, Tensor)
    ]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that `torch.compile`, `DataParallel` or `DistributedDataParallel` hands its arguments to."""
    replicated = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = module._modules.get("module" if replicated else "_orig_mod") if isinstance(module._modules, dict) else None
    return module if inner is None else unwrapped(inner)


def other_attributes(module: nn.Module) -> list[Any]:
    """What a module holds beside its tensors and children: its own attributes, and its forward hooks."""
    own = [value for name, value in vars(module).items() if name not in _STOCK_ATTRIBUTES]
    return [*own, *module._forward_hooks.values(), *module._forward_pre_hooks.values()]


@contextmanager
def swapped(modules: Iterable[nn.Module], values: Iterable[tuple[Slot, Tensor]]) -> Iterator[None]:
    """Put tensors in their slots; afterwards, put back every attribute of the modules, whoever changed it.

    Stock `functional_call` leaves the substitutes in a submodule that is registered twice, and keeps whatever a
    forward pass stores on `self`, which under a transform is a wrapper that nothing can read.
    """
    # Hooks too: Hugging Face models add some on first use, and note that in an attribute.
    tables: list[dict[Any, Any]] = [
        table
        for m in modules
        for table in (vars(m), m._parameters, m._buffers, m._forward_hooks, m._forward_pre_hooks)
        if isinstance(table, dict)
    ]
    contents = [table.copy() for table in tables]
    scripted = []
    try:
        for slot, tensor in values:
            if not isinstance(slot.table, dict):
                scripted.append((slot, slot.table[slot.name]))
            slot.table[slot.name] = tensor
        yield
    finally:
        for slot, tensor in reversed(scripted):
            slot.table[slot.name] = tensor
        for table, content in zip(tables, contents):
            table.update(content)
            if len(table) != len(content):
                for name in table.keys() - content.keys():
                    del table[name]


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Any]]:
    """The hooks that `tensor.register_hook` has added."""
    return list((getattr(tensor, "_backward_hooks", None) or {}).values())
