"""The private dicts in which modules keep their tensors and hooks."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, MutableMapping

from torch import Tensor, nn

from funcgrad._torch import levels, nodes
from funcgrad._torch.probe import attribute, optional

Hook = Callable[[Tensor], Tensor | None]

_parameters = attribute(nn.Module(), "_parameters")
_buffers = attribute(nn.Module(), "_buffers")
_children = attribute(nn.Module(), "_modules")
_gradient_hooks = attribute(Tensor, "_backward_hooks")

convert = optional("torch.nn:Module._apply")
"""The method behind a module's `to`, `float` and `cuda`."""
set_original = optional("torch.nn.utils.parametrize._maybe_set")
"""How `parametrize` moves a tensor into its `original`."""

TABLE_TYPES = frozenset({dict, OrderedDict, set})
"""The types of the private containers that every module has, most of them empty."""


def scripted_tables(module: nn.Module) -> list[tuple[MutableMapping[str, Tensor], list[str]]]:
    """The views through which a scripted module's parameters and buffers are set, each with their names."""
    return [(table, list(table.keys())) for table in (_parameters(module), _buffers(module))]


def hook_tables(module: nn.Module) -> list[dict[int, object]]:
    return [table for name, table in vars(module).items() if "_hooks" in name and isinstance(table, dict)]


def parameters_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The direct parameters of these modules. A shared parameter is listed more than once."""
    return [p for module in modules for p in _parameters(module).values() if p is not None]


def tensor_tables(modules: Iterable[nn.Module]) -> list[dict[str, Tensor]]:
    """The dicts of their parameters and of their buffers. One that is registered but absent has the value None."""
    return [table for module in modules for table in (_parameters(module), _buffers(module))]


def structure_tables(modules: Iterable[nn.Module]) -> list[dict[str, object]]:
    """The dicts that decide which parameter has which name."""
    return [table for module in modules for table in (_parameters(module), _children(module))]


def is_parametrized_class(kind: type) -> bool:
    """Whether `parametrize` has made it for one module, which adds and removes its properties."""
    return kind.__module__ == nn.utils.parametrize.__name__ and kind.__name__.startswith("Parametrized")


def has_escaped(tensor: Tensor) -> bool:
    """Whether the tensor has escaped from a `vmap` that has ended. Any use of such a tensor raises."""
    if not levels.is_wrapped(tensor):
        return False
    kinds = levels.transforms()
    return any(kinds[level - 1 : level] != ["vmap"] for level in levels.vmaps_of(tensor))


def leaves_of(tensor: Tensor) -> set[int]:
    """The `id`s of the leaves that a gradient of the tensor reaches."""
    return {id(node.variable) for node in nodes.walk([tensor.grad_fn]) if hasattr(node, "variable")}


def buffers_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The direct buffers and plain tensor attributes of these modules."""
    tables = [table for module in modules for table in (_buffers(module), vars(module))]
    return [value for table in tables for value in table.values() if issubclass(type(value), Tensor)]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that `torch.compile`, `DataParallel` or `DistributedDataParallel` wraps."""
    replicated = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    children = _children(module)
    inner = children.get("module" if replicated else "_orig_mod") if isinstance(children, dict) else None
    return module if inner is None else unwrapped(inner)


def gradient_hook_table(tensor: Tensor) -> dict[int, Hook] | None:
    """The dict of hooks, not a copy, that autograd reads when it computes the tensor's gradient."""
    return _gradient_hooks(tensor)


def gradient_hooks(tensor: Tensor) -> list[Hook]:
    """The hooks that `tensor.register_hook` has added."""
    return list((_gradient_hooks(tensor) or {}).values())


def has_fused_settings(layer: nn.TransformerEncoderLayer) -> bool:
    """Whether the layer's settings allow torch to run it as one inference kernel."""
    attention = layer.self_attn
    return (
        not layer.training
        and attention.batch_first
        and attention.in_proj_bias is not None
        and attention._qkv_same_embed_dim
        and attention.num_heads % 2 == 0
        and bool(layer.activation_relu_or_gelu)
        and layer.norm1.eps == layer.norm2.eps
        and not any(module._forward_hooks or module._forward_pre_hooks for module in layer.modules())
    )
