"""Detect, over the forward passes of one call, that the value used as the loss is not a differentiable loss."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from funcgrad import _errors
from funcgrad._data.batch import target_of
from funcgrad._model.loss import Forward, LossSource, predict
from funcgrad._rules import scope
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch import calls
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

_TO_PYTHON_OPS = (Tensor.item, Tensor.__float__, Tensor.tolist)


class LossChecks(Unwatched):
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.has_graph: bool | None = None
        """Whether some pass had a loss with a graph. None until one has had parameters that require grad."""
        self.reads_numbers = False
        """Whether the code turned a value with a graph into a Python number."""
        self.source: LossSource | None = None
        """That of the latest pass."""

    def rules(self) -> dict[scope.TorchFunction, scope.Rule]:
        """For a forward pass."""
        return {} if self.has_graph else dict.fromkeys(_TO_PYTHON_OPS, self.note_python_read)

    def note_python_read(self, tensor: Tensor) -> object:
        with calls.disable_torch_function():
            self.reads_numbers |= tensor.requires_grad
        return NotImplemented

    def note_loss(self, loss: Tensor, params: Iterable[Tensor]) -> None:
        if not self.has_graph:
            with calls.disable_torch_function():
                if torch.is_grad_enabled() and any(p.requires_grad for p in params):
                    self.has_graph = loss.grad_fn is not None

    def conclude(self) -> None:
        """Warn or raise after the last batch. One loss may be constant by design, as for a sample without labels."""
        if self.has_graph is not False:
            return
        if self.reads_numbers:
            raise ValueError(
                "The loss has no graph to any parameter, and the code turns a tensor that has one into a number, as "
                ".item() does. Keep the loss a tensor from start to end, and do not wrap it in torch.tensor(...)."
            )
        _errors.warn(
            "The loss has no graph to any selected parameter, so all its derivatives are zero. Look for .detach(), "
            "no_grad or argmax on the way, and check params=.",
            UserWarning,
        )


class TargetUse(TorchFunctionMode, Unwatched):
    """Its `forward` replaces the user's, and finds out when that first computes with the batch's target.

    If the batch names no target, any one of its several tensors may be it.
    """

    def __init__(self, forward: Forward | None) -> None:
        super().__init__()
        self.users_forward = forward
        self.unused: dict[int, Tensor] = {}
        """The possible targets that nothing has been computed with."""
        self.weights: set[int] = set()
        self.last_use: Literal["target", "weight"] | None = None

    @property
    def is_after_layers(self) -> bool:
        return self.last_use == "target" and not self.unused

    def forward(self, model: nn.Module, batch: PyTree) -> PyTree:
        if isinstance(target := target_of(batch), Tensor):
            self.unused = {id(target): target}
        elif len(tensors := tree.tensors(batch)) > 1:
            self.unused = {id(tensor): tensor for tensor in tensors}
        self.weights = {id(p) for p in model.parameters() if p.ndim > 1}
        with self:
            return predict(model, batch, self.users_forward)

    def __torch_function__(
        self,
        func: scope.TorchFunction,
        classes: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if not isinstance(result, Tensor):
            return result
        operands = set(map(id, tree.tensors((args, kwargs))))
        for key in operands & self.unused.keys():
            del self.unused[key]
            if func is Tensor.to and key == id(args[0]):
                self.unused[id(result)] = result
            else:
                self.last_use = "target"
        if operands & self.weights:
            self.last_use = "weight"
        return result
