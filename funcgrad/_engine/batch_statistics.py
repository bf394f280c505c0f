"""Refuse BatchNorm in training mode where it ties the samples of a batch together.

Not every call does: some normalise a weight, or each sample by itself. So a model that makes such a call is run on two
and on four copies of a sample. A statistic that covers more entries in the larger batch mixes samples.
"""

import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from funcgrad._data.batch import Batch
from funcgrad._data.samples import with_rows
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


def _is_scripted_batch_norm(module: nn.Module) -> bool:
    """No rule sees its call."""
    return isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name


def _mixes_ranks(module: nn.Module) -> bool:
    if not isinstance(module, nn.SyncBatchNorm):
        return False
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(module.process_group) > 1


def _has_own_statistics(batch: Batch) -> bool:
    """Whether it is an item of `Samples` with several rows. BatchNorm then mixes only the rows of one sample."""
    return batch.size is None and batch.row_axis is not None and with_rows(batch, batch.row_axis).size != 1


class BatchNormCheck:
    """`consequence` says what would go wrong if samples were mixed."""

    def __init__(self, bound: BoundModel, consequence: str) -> None:
        self.bound = bound
        self.is_unmixed = False
        """Whether the model has been found to mix no samples."""
        self.message = (
            f"BatchNorm in training mode, or without running statistics, mixes the samples of a batch, so "
            f"{consequence}. Call model.eval(), or replace it with GroupNorm or LayerNorm."
        )
        training = [module for module in bound.members if module.training]
        self.scripted = next(filter(_is_scripted_batch_norm, training), None)
        for module in filter(_mixes_ranks, training):
            self.refuse(module, type(module).__name__)

    def refuse(self, module: nn.Module, kind: str) -> NoReturn:
        name = next(name for name, member in self.bound.model.named_modules() if member is module)
        raise TransformError(f"{self.message}\nThis is in module {name!r} ({kind}).")

    def rules(self, attempt: Attempt, batches: Sequence[Batch]) -> dict[scope.TorchFunction, tuple[scope.Rule, ...]]:
        """The scope rules for an attempt on these batches. It raises if the model is found to mix samples."""
        if self.scripted is not None and not all(map(_has_own_statistics, batches)):
            self.refuse(self.scripted, str(self.scripted.original_name))
        if not attempt.plan.has_batch_statistics:
            return scope.with_rules(_on_batch_statistics(lambda input: attempt.abandon(has_batch_statistics=True)))
        for batch in batches:
            if not (self.is_unmixed or _has_own_statistics(batch)):
                self.require_unmixed(batch)
                self.is_unmixed = True
        return scope.with_rules({})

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
