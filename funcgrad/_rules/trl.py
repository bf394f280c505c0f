"""TRL's trainers, whose `compute_loss` has a fused head that no transform can run, and logs values that it reads."""

import copy
import functools
import inspect
import types
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules import scope
from funcgrad._rules.registry import once_imported, redirects, rule
from funcgrad._torch import levels
from funcgrad._torch.probe import if_imported
from funcgrad._trees.tree import PyTree

_FUSED_HEAD = "trl.kernels.chunked_logprob:ChunkedLogProbFunction"
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_TRAINER = "the compute_loss of one of TRL's trainers"

Trainer = Any
"""An SFTTrainer or a DPOTrainer. funcgrad does not import TRL."""


@once_imported(_FUSED_HEAD, rule)
def _chunked_log_probs(*args: PyTree) -> tuple[Tensor | None, ...] | types.NotImplementedType:
    """It writes tiles of logits into one buffer, and has a first derivative only."""
    if scope.plain_first_order():
        return NotImplemented
    # TRL changes this Function between versions, and a formula for other arguments would be a guess.
    names = list(inspect.signature(vars(if_imported(_FUSED_HEAD))["forward"]).parameters)[1:]
    if names != list(inspect.signature(_log_probs).parameters):
        raise TransformError(
            "funcgrad has no formula for the fused head of this version of TRL. In place of compute_loss, pass "
            "forward=lambda model, batch: model(**batch).loss for SFT, or a loss written from model(**batch).logits."
        )
    return _log_probs(*args)


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = _STATISTICS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...] | types.NotImplementedType:
    if support_ids is not None or score_ids is not None:
        return NotImplemented
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    logits = (logits if vocab_size is None else logits[:, :vocab_size]).float()
    if logit_scale != 1:
        logits = logits * logit_scale
    if final_logit_softcapping is not None:
        logits = final_logit_softcapping * torch.tanh(logits / final_logit_softcapping)
    if temperature != 1:
        logits = logits / temperature

    constant = logits.detach()
    entropy = log_sum_sq_probs = None
    if "entropy" in outputs:
        # The trainers only log it, and its graph would hold two more copies of the logits.
        log_probs = (constant if scope.is_within(_TRAINER) else logits).log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
    if "log_sum_sq_probs" in outputs:
        log_sum_sq_probs = (2 * constant).logsumexp(-1) - 2 * constant.logsumexp(-1)
    mean_logits = constant.mean(-1) if "mean_logits" in outputs else None
    is_top1 = constant.argmax(-1) == targets if "is_top1" in outputs else None
    return -F.cross_entropy(logits, targets, reduction="none"), entropy, log_sum_sq_probs, mean_logits, is_top1, None


@once_imported("trl.kernels.chunked_logprob:_use_triton", redirects)
def _scores_every_position(original: Callable[[torch.device], bool], /, device: torch.device) -> bool:
    """On a GPU the head picks the labelled positions by a mask, whose count differs between samples."""
    return "vmap" not in levels.transforms() and original(device)


class _WithoutGathering:
    """An Accelerator that gathers zeros. The trainers gather only what they log, and Python can read a zero."""

    def __init__(self, accelerator: object) -> None:
        self.accelerator = accelerator

    def __getattr__(self, name: str) -> object:
        return getattr(self.accelerator, name)

    def gather(self, tensor: Tensor) -> Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")

    gather_for_metrics = gather


@once_imported("trl.trainer.sft_trainer:SFTTrainer.compute_loss", redirects)
def _without_metrics(original: Callable[..., object], /, trainer: Trainer, *args: object, **kwargs: object) -> object:
    """Its metrics differ between samples, so vmap could not read them. Nor do they belong in the trainer's logs."""
    if not scope.current().substitutes and not levels.depth():
        return original(trainer, *args, **kwargs)
    quiet = copy.copy(trainer)
    quiet._metrics = defaultdict(lambda: defaultdict(list))  # noqa: SLF001
    quiet.accelerator = _WithoutGathering(trainer.accelerator)
    with scope.within(_TRAINER):
        return original(quiet, *args, **kwargs)


class _UnloggedLogits:
    """Stands for `mean_logits`, which DPO picks from by a mask and sums for its log. Any other use of it raises."""

    def __getitem__(self, index: object) -> "_UnloggedLogits":
        return self

    def chunk(self, chunks: int, dim: int) -> list["_UnloggedLogits"]:
        return [self] * chunks

    def sum(self) -> Tensor:
        return torch.zeros(())


def _without_mean_logits(model: Callable[..., object], /, **inputs: object) -> object:
    outputs = model(**inputs)
    if getattr(outputs, "mean_logits", None) is None:
        return outputs
    return types.SimpleNamespace(**vars(outputs) | {"mean_logits": _UnloggedLogits()})


@once_imported("trl.trainer.dpo_trainer:DPOTrainer.compute_loss", redirects)
def _on_pairs(
    original: Callable[..., object],
    /,
    trainer: Trainer,
    model: Callable[..., object],
    inputs: Mapping[str, Tensor],
    *args: object,
    **kwargs: object,
) -> object:
    if len(inputs["input_ids"]) % 2:
        raise TransformError(
            "A DPO batch holds all chosen rows and then all rejected ones, so one row is no sample. To "
            "per-sample calls, pass funcgrad.Samples([trainer.data_collator([example]) for example in examples]). To "
            'an objective over several batches, pass weight=lambda batch: len(batch["input_ids"]).'
        )
    if "vmap" in levels.transforms():
        model = functools.partial(_without_mean_logits, model)
    return _without_metrics(original, trainer, model, inputs, *args, **kwargs)
