"""Detect, over the forward passes of one call, that the value used as the loss is not a differentiable loss."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from funcgrad import _errors
from funcgrad._data.batch import Batch
from funcgrad._data.graphs import is_graph
from funcgrad._rules import scope
from funcgrad._runtime.unwatched import Unwatched
from funcgrad._torch import calls

_TO_PYTHON_OPS = (Tensor.item, Tensor.__float__, Tensor.tolist)


class LossChecks(Unwatched):
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.has_graph: bool | None = None
        """Whether some pass had a loss with a graph. None until one has had parameters that require grad."""
        self.reads_numbers = False
        """Whether the code turned a value with a graph into a Python number."""
        self.may_be_prediction = False
        """Whether a batch of one gave a bare scalar, with no `loss`, and without a use of all that the batch holds."""

    @contextmanager
    def watching(self, batch: Batch, has_loss: bool) -> Iterator[set[int]]:
        """Around a forward pass. It gives the `id`s of the batch's tensors that the pass has not used so far."""
        unused = set() if has_loss or (batch.size or 1) > 1 else set(map(id, _inputs_and_targets(batch)))
        rules = {} if self.has_graph else dict.fromkeys(_TO_PYTHON_OPS, self.note_python_read)
        with scope.changed(rules=scope.with_rules(rules), unused=unused):
            yield unused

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


def _inputs_and_targets(batch: Batch) -> list[Tensor]:
    """A batch with a single tensor has no target."""
    targets = [getattr(leaf, "y", None) for leaf in batch.leaves if is_graph(leaf)]
    tensors = batch.samples if batch.size else batch.tensors
    has_several = len(tensors) + len(targets) > 1
    return [t for t in (*(tensors if has_several else ()), *targets) if isinstance(t, Tensor)]
