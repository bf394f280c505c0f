"""Scores describe the trained model, so they must not depend on the masks that dropout happens to draw."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.nn.functional as F
from torch import Tensor, nn

from funcgrad._rules import scope
from funcgrad._runtime.interrupts import Undo
from funcgrad._state import module_locks

_DROPOUTS: tuple[Callable[..., Tensor], ...] = (
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """It sets the flags and does not call `eval()`, which some modules override to merge their weights."""
    members = list(model.modules())
    rules: dict[scope.TorchFunction, scope.Rule] = dict.fromkeys(_DROPOUTS, _refuse_dropout)
    rules[F.scaled_dot_product_attention] = _refuse_attention_dropout
    with module_locks.held(members):
        training = [module for module in members if module.training]
        with Undo(functools.partial(_set_training, training, True)), scope.changed(rules=scope.with_rules(rules)):
            _set_training(training, False)
            yield


def _set_training(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        module.training = training


def _refuse_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> object:
    if training and p > 0:
        raise ValueError(
            "The model applies dropout even in eval mode, so the result would depend on the masks that it draws. Give "
            "that call training=self.training, or for attention dropout_p=0 unless self.training."
        )
    return NotImplemented


def _refuse_attention_dropout(query: Tensor, *args: object, **kwargs: object) -> object:
    rate = args[3] if len(args) > 3 else kwargs.get("dropout_p", 0.0)
    return _refuse_dropout(query, rate) if isinstance(rate, int | float) else NotImplemented
