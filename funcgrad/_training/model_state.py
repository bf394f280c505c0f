"""Every training step starts from the model's present state, so a forward pass must not change that state."""

import torch
from torch import Tensor, nn

from funcgrad._errors import TransformError, warn
from funcgrad._verify.reference import NamedTensors


class ModelStateCheck:
    """Make it before a forward pass, and ask it while the pass's stand-ins are still in place."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.buffers = dict(model.named_buffers())
        self.parameters = dict(model.named_parameters())
        self.numbers = _numbers(model)

    def require_unchanged(self, params: NamedTensors | None) -> None:
        """`params` are the values that the pass began with, or None if it cannot have written to any parameter."""
        before: NamedTensors = self.buffers if params is None else {**self.buffers, **self.parameters, **params}
        for name, now in (*self.model.named_buffers(), *self.model.named_parameters()):
            if name in before and _has_changed(before[name], now):
                raise TransformError(
                    f'The forward pass changes "{name}", so each training step would depend on the earlier ones in a '
                    f"way that is not differentiated. Put that module in eval mode, or turn off what updates it."
                )
        # It is most often a count that is only logged.
        changed = [name for name, number in _numbers(self.model).items() if self.numbers.get(name, number) != number]
        if changed:
            warn(
                f'The forward pass changes the attribute "{changed[0]}", but here every step sees its present value. '
                f"If the loss depends on it, pass it in the batch.",
                UserWarning,
            )


def _numbers(model: nn.Module) -> dict[str, float]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) in (int, float) and value == value
    }


def _has_changed(before: Tensor, now: Tensor) -> bool:
    """A buffer that has taken another shape or dtype is a cache."""
    is_comparable = before.shape == now.shape and before.dtype == now.dtype and before.layout == torch.strided
    return is_comparable and not before.is_meta and not bool(((before == now) | (before != before)).all())
