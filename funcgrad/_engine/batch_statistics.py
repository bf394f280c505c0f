"""Refuse BatchNorm in training mode where it ties the samples of a batch together.

Not every call does: some normalise a weight, or each sample by itself. So a model that makes such a call is run on two
and on four copies of a sample. A statistic that covers more entries in the larger batch mixes samples.
"""

import functools
from collections.abc import Callable
from types import NotImplementedType

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from funcgrad._data.batch import Batch
from funcgrad._engine import failures
from funcgrad._engine.plan import Attempt
from funcgrad._errors import TransformError
from funcgrad._model.bound import BoundModel
from funcgrad._rules import scope
from funcgrad._torch import levels


def _on_batch_statistics(handle: Callable[[Tensor], None]) -> dict[scope.TorchFunction, scope.Rule]:
    def rule(input: Tensor, *args: object, **kwargs: object) -> NotImplementedType:
        if args[4] if len(args) > 4 else kwargs.get("training"):
            handle(input)
        return NotImplemented

    return {F.batch_norm: rule, torch.batch_norm: rule}


def _hidden_batch_norm(module: nn.Module) -> str | None:
    """The name of its class, if it takes batch statistics by a call that no rule sees."""
    if isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name:
        return module.original_name
    if isinstance(module, nn.SyncBatchNorm) and dist.is_available() and dist.is_initialized():
        return type(module).__name__ if dist.get_world_size(module.process_group) > 1 else None
    return None


class BatchNormCheck:
    """`consequence` says what would go wrong if samples were mixed."""

    def __init__(self, bound: BoundModel, consequence: str) -> None:
        self.bound = bound
        self.is_shown = False
        self.message = (
            f"BatchNorm in training mode, or without running statistics, mixes the samples of a batch, so "
            f"{consequence}. Call model.eval(), or replace it with GroupNorm or LayerNorm."
        )
        for module in bound.members:
            if module.training and (kind := _hidden_batch_norm(module)):
                name = next(name for name, member in bound.model.named_modules() if member is module)
                raise TransformError(f"{self.message}\nThis is in module {name!r} ({kind}).")

    def rules(self, attempt: Attempt, batch: Batch) -> dict[scope.TorchFunction, tuple[scope.Rule, ...]]:
        """The scope rules for an attempt on this batch. It raises if the model is found to mix samples."""
        if not attempt.plan.has_batch_statistics:
            return scope.with_rules(_on_batch_statistics(lambda input: attempt.abandon(has_batch_statistics=True)))
        if not self.is_shown:
            self.require_unmixed(batch)
            self.is_shown = True
        return scope.with_rules({})

    def require_in(self, batch: Batch) -> None:
        """Raise if the model mixes the samples of this batch, for a caller that has made no attempt yet."""
        seen: list[None] = []
        with levels.outside_transforms():
            self.run(batch.with_tensors(map(levels.first_sample, batch.tensors)), lambda input: seen.append(None))
        if seen:
            try:
                self.require_unmixed(batch)
            except TransformError as error:
                failures.add_place(error, self.bound.model)
                raise

    def require_unmixed(self, batch: Batch) -> None:
        sizes: list[int] = []
        with levels.outside_transforms():
            batch = batch.with_tensors(map(levels.first_sample, batch.tensors))
            try:
                two = batch.first_twice()
                self.run(two, lambda input: sizes.append(input.numel() // input.shape[1]))
            except (RuntimeError, ValueError, IndexError):
                # If the test cannot run, the model is assumed to mix samples.
                self.run(batch, functools.partial(self.expect, []))
            if not sizes:
                raise TransformError(self.message)
            self.run(two.joined(two), functools.partial(self.expect, sizes))

    def expect(self, sizes: list[int], input: Tensor) -> None:
        if not sizes or sizes.pop(0) != input.numel() // input.shape[1]:
            raise TransformError(self.message)

    def run(self, batch: Batch, handle: Callable[[Tensor], None]) -> None:
        self.bound.dry_run(batch, _on_batch_statistics(handle), copies=True)
