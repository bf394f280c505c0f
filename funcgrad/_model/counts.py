"""What a forward pass counts or divides by. One of these numbers is what a mean loss averages over.

`_curvature/weights.py` finds which, from the loss's graph. It can then be read in passes that have no such graph: in
one under a transform, or in that of a single sample under `vmap`.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import NotImplementedType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._rules import scope
from funcgrad._torch import calls, levels

Number = Tensor | float


class CountKey(NamedTuple):
    kind: str
    place: int
    """How many calls of that kind follow. The loss comes last, so its keys stay the same if the model's path varies."""


SAMPLES = CountKey("samples", 0)


class Count(NamedTuple):
    number: Number
    is_divisor: bool
    """Whether something is divided by it, which makes it the likelier weight."""

    def __float__(self) -> float:
        number = self.number
        return float(levels.physical(number).detach().sum() if isinstance(number, Tensor) else number)


Counts = dict[CountKey, Count]
Counter = Callable[..., Number | None]
"""Takes the arguments of a torch function."""


def _axes(input: Tensor, dim: int | Sequence[int] | None) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(input.ndim)


def _count_entries(
    input: Tensor, dim: int | Sequence[int] | None = None, *args: object, **kwargs: object
) -> Number | None:
    return math.prod(input.size(axis) for axis in _axes(input, dim)) if input.ndim and not input.is_nested else None


def _count_not_nan(
    input: Tensor, dim: int | Sequence[int] | None = None, *args: object, **kwargs: object
) -> Number | None:
    return input.isnan().logical_not().sum() if len(_axes(input, dim)) == input.ndim else None


def _mask_sum(input: Tensor, dim: int | Sequence[int] | None = None, *args: object, **kwargs: object) -> Number | None:
    is_mask = input.layout == torch.strided and not (input.is_nested or input.is_complex())
    if not is_mask or len(_axes(input, dim)) != input.ndim:
        return None
    return input.detach().sum(dtype=torch.float32 if input.dtype in (torch.float16, torch.bfloat16) else None)


def _divisor(input: Tensor, other: Number, **kwargs: object) -> Number | None:
    is_real = not (other.is_complex() if isinstance(other, Tensor) else isinstance(other, complex))
    return other if is_real and (not isinstance(other, Tensor) or other.numel() == 1) else None


def _count_labels(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int, **kwargs: object
) -> Number | None:
    if target.is_floating_point():
        return target.numel() // input.shape[min(1, input.ndim - 1)]
    counted = target != ignore_index
    return counted.sum() if weight is None else (weight[target.long() * counted] * counted).sum()


def _count_loss_elements(input: Tensor, *args: object, reduction: str = "mean", **kwargs: object) -> Number | None:
    return {"mean": input.numel(), "batchmean": input.shape[0] if input.ndim else 1}.get(reduction)


_ELEMENTWISE_LOSSES = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.soft_margin_loss),
)
_KINDS: dict[str, tuple[Counter, Sequence[scope.TorchFunction]]] = {
    "mean": (_count_entries, (torch.mean, Tensor.mean)),
    "nanmean": (_count_not_nan, (torch.nanmean, Tensor.nanmean)),
    "division": (_divisor, (torch.div, torch.divide, torch.true_divide, Tensor.div, Tensor.div_, Tensor.divide)),
    "labels": (_count_labels, (F.cross_entropy, F.nll_loss)),
    "elements": (_count_loss_elements, _ELEMENTWISE_LOSSES),
    "sum": (_mask_sum, (torch.sum, Tensor.sum, torch.count_nonzero, Tensor.count_nonzero)),
    # As in `mask / mask.mean()`, which turns a later mean over all entries into one over the mask.
    "share": (_mask_sum, (torch.mean, Tensor.mean)),
}


class CountRecorder:
    """Collects the counts of one forward pass. With `kinds`, only the counts of those kinds."""

    def __init__(self, samples: int, kinds: set[str] | None = None) -> None:
        self.kinds = _KINDS.keys() if kinds is None else kinds & _KINDS.keys()
        self.found: dict[str, list[Count | None]] = defaultdict(list)
        self.found[SAMPLES.kind].append(Count(samples, is_divisor=False))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with scope.changed():
            for kind in self.kinds:
                _, functions = _KINDS[kind]
                rules = dict.fromkeys(functions, functools.partial(self.note, kind))
                scope.update(rules=scope.with_rules(rules))
            yield

    def note(self, kind: str, /, *args: object, **kwargs: object) -> NotImplementedType:
        first = args[0] if args else kwargs.get("input")
        if isinstance(first, Tensor):
            with calls.disable_torch_function():
                counter, _ = _KINDS[kind]
                number = counter(*args, **kwargs)
            is_divisor = kind not in ("sum", "share") and kwargs.get("reduction") not in ("sum", "none")
            self.found[kind].append(None if number is None else Count(number, is_divisor))
        return NotImplemented

    def counts(self) -> Counts:
        return {
            CountKey(kind, place): count
            for kind, found in self.found.items()
            for place, count in enumerate(reversed(found))
            if count is not None
        }
