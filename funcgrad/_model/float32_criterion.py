"""Run the criterion of a half-precision model in float32.

Its Hessian is a difference of nearly equal terms where the model is confident, and would be mostly rounding error.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import NotImplementedType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad._model.prediction import Prediction
from funcgrad._rules import scope
from funcgrad._rules.registry import built_in
from funcgrad._runtime import autocast
from funcgrad._torch import calls
from funcgrad._trees import tree

_HALF = torch.float16, torch.bfloat16
_LOSSES = (
    *(calls.cross_entropy, F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div),
    *(F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss, F.soft_margin_loss),
)


class _InFloat32(TorchFunctionMode):
    """Each half-precision tensor is cast once, so that the cotangents of its uses add up in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    def widened(self, tensor: Tensor) -> Tensor:
        with calls.disable_torch_function():
            if tensor.dtype not in _HALF:
                return tensor
        key = id(tensor), torch.is_grad_enabled()
        if key not in self.copies:
            self.copies[key] = tensor, tensor.float()
        return self.copies[key][1]

    def __torch_function__(
        self,
        func: scope.TorchFunction,
        classes: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        # The backward pass of a Function, and the replay of a checkpoint, run outside this mode.
        if not (scope.is_within(scope.FUNCTION) or scope.is_within(scope.CHECKPOINT)):
            args, kwargs = tree.map_tensors(self.widened, (args, kwargs))
        return func(*args, **kwargs or {})


@contextmanager
def in_float32(prediction: Prediction) -> Iterator[None]:
    """Around a criterion that runs after the model has returned."""
    with calls.disable_torch_function():
        devices = {output.tensor.device for output in prediction.outputs.values() if output.tensor.dtype in _HALF}
    with ExitStack() as stack:
        for device in devices:
            stack.enter_context(autocast.without_autocast(device))
        if devices:
            stack.enter_context(_InFloat32())
        yield


def _stock_loss(func: scope.TorchFunction, /, *args: object, **kwargs: object) -> Tensor | NotImplementedType:
    if not any(t.dtype in _HALF for t in tree.tensors(args[:1])) or scope.is_within(scope.CHECKPOINT):
        return NotImplemented
    args, kwargs = tree.map_tensors(lambda t: t.float() if t.dtype in _HALF else t, (args, kwargs))
    return built_in(func, *args, **kwargs)


RULES: dict[scope.TorchFunction, scope.Rule] = {func: functools.partial(_stock_loss, func) for func in _LOSSES}
"""For a model that computes its own loss. Only torch's loss functions are known to be part of the criterion."""
