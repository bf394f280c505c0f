"""The `params` argument: which of a model's parameters are differentiated, and at what values."""

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn

from funcgrad._trees.tree import as_tensor, matching_name, with_matching_names, without_compile_prefix

Selection = str | Iterable[str] | Mapping[str, Tensor] | None


def by_name(model: nn.Module) -> dict[str, Tensor]:
    """The model's parameters. A tied one is there under each of its names."""
    stock: dict[str, Tensor] = dict(nn.Module.named_parameters(model, remove_duplicate=False))
    if getattr(model.named_parameters, "__func__", None) is nn.Module.named_parameters:
        return stock
    # An override decides on the names and their order, but need not take `remove_duplicate`.
    named: dict[str, Tensor] = dict(model.named_parameters())
    listed = {id(p) for name, p in named.items() if stock.get(name) is p}
    return named | {name: p for name, p in stock.items() if id(p) in listed}


def select(model: nn.Module, params: Selection) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By name: the model's own selected parameters, and the values to use for them. Tied weights appear once."""
    named = by_name(model)
    for name, parameter in named.items():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} belongs to a lazy module that has not run yet. Call the model on a batch first.")
    if isinstance(params, Mapping):
        given = with_matching_names(params, named)
        values = {name: _substitute(name, value, named) for name, value in given.items()}
    elif params is None:
        values = {name: p for name, p in named.items() if p.requires_grad}
    else:
        patterns = [params] if isinstance(params, str) else params
        chosen = {name for pattern in patterns for name in _match(pattern, named)}
        values = {name: p for name, p in named.items() if name in chosen}
    first_names: dict[int, str] = {}
    for name, value in values.items():
        first = first_names.setdefault(id(named[name]), name)
        if value is not values[first] and not value.equal(values[first]):
            raise ValueError(f'params gives "{first}" and "{name}" different values, but they are tied. Pass only one.')
        if not (value.is_floating_point() or value.is_complex()):
            raise TypeError(
                f'params["{name}"] is {value.dtype}, which has no gradient. Leave it out, or cast it to float.'
            )
    if not values:
        raise ValueError("No parameter is selected. Unfreeze some with requires_grad_(), or name them in params=.")
    return {name: named[name] for name in first_names.values()}, {name: values[name] for name in first_names.values()}


def _unknown_name_error(name: str, named: Mapping[str, Tensor]) -> ValueError:
    close = difflib.get_close_matches(str(name), named) or list(named)[:3]
    return ValueError(
        f'params names "{name}", which matches no parameter of the model. Use names from model.named_parameters(), '
        f"such as {', '.join(close)}."
    )


def _match(pattern: object, named: Mapping[str, Tensor]) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(
            f"params holds a {type(pattern).__name__}. Pass names or glob patterns, or a mapping such as "
            f"dict(model.named_parameters())."
        )
    if (exact := matching_name(pattern, named)) in named:
        return [exact]
    matches = [name for name in named if fnmatchcase(name, pattern)]
    if not matches:
        plain = without_compile_prefix(pattern)
        matches = [name for name in named if fnmatchcase(without_compile_prefix(name), plain)]
    if not matches:
        raise _unknown_name_error(pattern, named)
    # A pattern skips frozen parameters, unless it matches no others.
    return [name for name in matches if named[name].requires_grad] or matches


def _substitute(name: str, value: object, named: Mapping[str, Tensor]) -> Tensor:
    if name not in named:
        raise _unknown_name_error(name, named)
    return check_value(name, as_tensor(value), named[name])


def check_value(name: str, value: object, parameter: Tensor) -> Tensor:
    """The value, if it can stand in for the parameter."""
    if not isinstance(value, Tensor):
        raise TypeError(f'params["{name}"] is a {type(value).__name__}. Pass a tensor.')
    if value.shape != parameter.shape:
        raise ValueError(
            f'params["{name}"] has shape {tuple(value.shape)}, but the model\'s has {tuple(parameter.shape)}. '
            f"Pass a tensor of that shape."
        )
    return value
