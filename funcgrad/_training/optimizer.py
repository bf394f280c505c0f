"""`optimizer_step`: a `torch.optim` optimiser as a pure function."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from funcgrad._model import parameters
from funcgrad._torch import optimizers
from funcgrad._training.out_of_place import OutOfPlace
from funcgrad._trees import tree

Settings = dict[str, Any]
"""The entries of a parameter group, without its parameters."""
OptimizerState = dict[str, dict[str, Tensor]]
"""For each parameter's name, its entry in `optimizer.state`."""

# Each updates a parameter entry by entry, by operations that `OutOfPlace` has been tested on.
SUPPORTED = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
)
# These choose among implementations of one formula.
_PLAIN_IMPLEMENTATION = {"foreach": False, "fused": False, "capturable": False, "differentiable": False}


def optimizer_step(optimizer: optim.Optimizer, model: nn.Module) -> "OptimizerStep":
    """The optimiser as a pure function, `params, state = step(params, grads, state, **settings)`, for any transform.

    It runs torch's own update code with the optimiser's groups and settings as they are now. Its derivative is finite
    where a second moment is zero, as for an unused row of an embedding.

    Args:
        optimizer: SGD, Adam, AdamW, RMSprop, Adagrad, Adadelta, Adamax, NAdam or RAdam. It is left as it was.
        model: The module that gives the optimiser's parameters their names.

    Returns:
        An `OptimizerStep`, whose `.state` is a copy of the optimiser's present state.

    Raises:
        TypeError: For any other optimiser, a subclass with methods of its own, or one with step hooks.
        ValueError: If the optimiser has a parameter that the model does not.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> step = optimizer_step(optim.SGD(model.parameters(), lr=0.1), model)
    >>> params, grads = {"weight": torch.ones(1, 1)}, {"weight": torch.full((1, 1), 3.0)}
    >>> torch.func.grad(lambda lr: step(params, grads, step.state, lr=lr)[0]["weight"].sum())(torch.tensor(0.1))
    tensor(-3.)
    """
    return OptimizerStep(optimizer, model)


class OptimizerStep:
    """What `optimizer.step()` does, as a pure function. It is made by `optimizer_step`."""

    def __init__(self, optimizer: optim.Optimizer, model: nn.Module) -> None:
        self._update = ParameterUpdates(optimizer, model)
        self._state = self._update.copy_of_state(optimizer)
        self._groups = settings_of(optimizer)

    @property
    def state(self) -> OptimizerState:
        """By parameter name, what `optimizer.state` held. As there, an entry is empty until its first step."""
        return {name: dict(entry) for name, entry in self._state.items()}

    def __repr__(self) -> str:
        return f"OptimizerStep({self._update.kind.__name__}, {len(self._state)} tensors in {len(self._groups)} groups)"

    def __call__(
        self,
        params: Mapping[str, Tensor],
        grads: Mapping[str, Tensor | None],
        state: OptimizerState,
        **settings: object,
    ) -> tuple[dict[str, Tensor], OptimizerState]:
        """The parameters and the state after one step.

        A parameter stays as it is if its gradient is missing or None, or if the optimiser does not have it. `settings`,
        such as `lr=` or `betas=`, override those of every group. They may be tensors, to differentiate or to `vmap`.
        """
        known = self._update.defaults.keys() - _PLAIN_IMPLEMENTATION.keys()
        if unknown := settings.keys() - known:
            kind = self._update.kind.__name__
            raise TypeError(f"{kind} has no setting {min(unknown)!r} to override. It has {', '.join(sorted(known))}.")
        return self._update(params, grads, state, [group | settings for group in self._groups])


def settings_of(optimizer: optim.Optimizer) -> list[Settings]:
    """A copy for each group. A scheduler writes into a learning rate that is a tensor."""
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return tree.map_tensors(lambda t: t.clone() if t.requires_grad else t.item(), groups)


class ParameterUpdates:
    """An optimiser's formula, and the group that each of the model's parameters is in."""

    def __init__(self, optimizer: optim.Optimizer, model: nn.Module) -> None:
        self.kind = _stock_class(optimizer)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Pass the torch.nn.Module that the optimiser trains.")
        self.defaults = dict(optimizer.defaults)
        self.first_names: dict[str, str] = {}
        """A tied parameter has its state under the first of its names."""
        self.shapes: dict[str, torch.Size] = {}
        self.name_of: dict[int, str] = {}
        for name, p in parameters.by_name(model).items():
            self.first_names[name] = self.name_of.setdefault(id(p), name)
            self.shapes[name] = p.shape
        self.group_of: dict[str, int] = {}
        for number, group in enumerate(optimizer.param_groups):
            for p in group["params"]:
                if id(p) not in self.name_of:
                    raise ValueError(
                        f"Group {number} of the optimiser has a parameter of shape {tuple(p.shape)} that the model "
                        f"does not. Pass the model that the optimiser was made for, or a module that holds them all."
                    )
                if self.name_of[id(p)] in self.group_of:
                    raise ValueError(f'The optimiser has "{self.name_of[id(p)]}" twice. Give it each parameter once.')
                self.group_of[self.name_of[id(p)]] = number

    def copy_of_state(self, optimizer: optim.Optimizer) -> OptimizerState:
        entries = {self.name_of.get(id(p)): entry for p, entry in optimizer.state.items()}
        return {
            name: {key: t.detach().clone() for key, t in entries.get(name, {}).items() if t is not None}
            for name in self.group_of
        }

    def __call__(
        self,
        params: Mapping[str, Tensor],
        grads: Mapping[str, Tensor | None],
        state: OptimizerState,
        groups: Sequence[Settings],
    ) -> tuple[dict[str, Tensor], OptimizerState]:
        for what, value in ("params", params), ("grads", grads), ("state", state):
            if not isinstance(value, Mapping):
                raise TypeError(f"{what} is a {type(value).__name__}. Pass a dict by parameter name.")
        new_params = dict(params)
        new_state = dict(state)
        updated = set()
        for key, grad in grads.items():
            name = self.checked_name(key, params, grad)
            if grad is None or name not in self.group_of:
                continue
            if name not in state:
                raise ValueError(f'state has no entry "{name}". Pass step.state, or what the last step returned.')
            if name in updated:
                raise ValueError(f'grads has the tied parameter "{name}" under two names. Pass their sum under one.')
            updated.add(name)
            new_params[key], new_state[name] = self.update(params[key], grad, state[name], groups[self.group_of[name]])
        return new_params, new_state

    def checked_name(self, key: str, params: Mapping[str, Tensor], grad: Tensor | None) -> str:
        name = tree.matching_name(key, self.first_names)
        if name not in self.first_names or key not in params:
            where = "params" if name in self.first_names else "model.named_parameters()"
            raise ValueError(f'grads has "{key}", which {where} does not. Give both the names of the model.')
        for what, tensor in ("params", params[key]), ("grads", grad):
            if tensor is not None and tensor.shape != self.shapes[name]:
                raise ValueError(
                    f'{what}["{key}"] has shape {tuple(tensor.shape)}, but the model\'s has '
                    f"{tuple(self.shapes[name])}. Pass a tensor of that shape, or step under vmap."
                )
        return self.first_names[name]

    def update(
        self, param: Tensor, grad: Tensor, entry: dict[str, Tensor], settings: Settings
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Step an optimiser of the same class that has this one parameter."""
        if grad.layout != torch.strided:
            grad = grad.to_dense()
        if param.is_complex():
            # The optimisers treat a complex number as two real ones, through views that a handle cannot have.
            as_real = lambda t: torch.view_as_real(t.resolve_conj()) if t.is_complex() else t
            results = self.update(as_real(param), as_real(grad), tree.map_tensors(as_real, entry), settings)
            return tree.map_tensors(lambda t: torch.view_as_complex(t.contiguous()) if t.ndim else t, results)
        mode = OutOfPlace()
        handle = mode.handle(param, grad)
        single = object.__new__(self.kind)
        single.defaults = self.defaults
        single.param_groups = [
            {**tree.map_tensors(mode.setting, settings), **_PLAIN_IMPLEMENTATION, "params": [handle]}
        ]
        single.state = defaultdict(dict, {handle: {key: mode.handle(t) for key, t in entry.items()}})
        with mode:
            # The decorators of `step` turn grad mode off and run hooks.
            inspect.unwrap(self.kind.step)(single)
        return mode.value(handle), {key: mode.value(t) for key, t in single.state[handle].items()}


def _stock_class(optimizer: optim.Optimizer) -> type[optim.Optimizer]:
    """The class whose code computes the optimiser's steps."""
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim optimiser, and then its model.")
    classes = type(optimizer).__mro__
    stock = next((kind for kind in classes if kind in SUPPORTED), None)
    if stock is None:
        reason = "its update is not one that funcgrad knows to be reproduced"
    elif any(_overrides(optimizer, stock, name) for name in ("step", "_init_group")):
        reason = f"it replaces the step of {stock.__name__} with its own"
    elif optimizers.has_step_hooks(optimizer):
        reason = "it has step hooks, which may change anything"
    else:
        return stock
    raise TypeError(
        f"{type(optimizer).__name__} cannot be made a pure function: {reason}. Pass a plain torch.optim "
        f"{', '.join(kind.__name__ for kind in SUPPORTED[:-1])} or {SUPPORTED[-1].__name__}. A wrapper often has one "
        f"in .optimizer."
    )


def _overrides(optimizer: optim.Optimizer, stock: type[optim.Optimizer], name: str) -> bool:
    """Torch and its schedulers wrap `step` in decorators."""
    own, original = (inspect.unwrap(getattr(owner, name)) for owner in (optimizer, stock))
    return getattr(own, "__func__", own) is not original
