"""How the losses of several batches combine into the loss of one big batch.

A loss is arbitrary code, so this is measured. On two small parts a and b of the first batch, in eval mode:

- A mean has L(a + a) = L(a). What it averages over is the count, among all that the loss divides by, that doubles.
- A sum has L(a + a) = 2 L(a) - c, where c is a penalty that does not depend on the data, and is usually zero.

Either reading must then predict L(a + b). A loss that fits neither is refused.
"""

import functools
import math
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._model.batch import Batch
from funcgrad._model.bound import BoundModel
from funcgrad._model.stand_ins import Borrowed, usable
from funcgrad._rules import scope
from funcgrad._runtime.random import RandomState
from funcgrad._torch import levels

Counts = dict[tuple[Any, ...], Any]
"""What a forward pass divided by, by module, function and line, torch function, and which call of it there."""

_LARGEST_PART = 4
_REMEDY = "Pass weight=lambda batch: (what its mean loss averages over), or pass the data as one batch."


def _mean_count(input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    dim = kwargs.get("axis", dim)
    axes = range(input.ndim) if dim in (None, (), []) else [dim] if isinstance(dim, int) else dim
    return math.prod(input.shape[axis] for axis in axes) if input.ndim else None


def _divisor(input: Tensor, other: Any, **kwargs: Any) -> Any:
    return other if not isinstance(other, Tensor) or other.numel() == 1 else None


def _label_count(
    input: Tensor, target: Tensor, weight: Any = None, *, ignore_index: int, reduction: str, **kwargs: Any
) -> Any:
    if reduction != "mean":
        return None
    if target.is_floating_point():
        return target.numel() // input.shape[min(1, input.ndim - 1)]
    counted = target != ignore_index
    return counted.sum() if weight is None else (weight[target.long() * counted] * counted).sum()


def _element_count(input: Tensor, *args: Any, reduction: str = "mean", **kwargs: Any) -> Any:
    return input.numel() if reduction == "mean" else len(input) if reduction == "batchmean" else None


_COUNTERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.mean, Tensor.mean), _mean_count),
    **dict.fromkeys((torch.div, torch.divide, torch.true_divide, Tensor.div, Tensor.div_, Tensor.divide), _divisor),
    **dict.fromkeys((F.cross_entropy, F.nll_loss), _label_count),
    **dict.fromkeys(
        (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss), _element_count
    ),
    **dict.fromkeys((F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.soft_margin_loss), _element_count),
}


@contextmanager
def counting(only_differentiable: bool = False) -> Iterator[Counts]:
    """Record the counts of the forward pass run inside."""
    counts: Counts = {}
    calls: Counter[tuple[Any, ...]] = Counter()

    def record(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else kwargs.get("input")
        frame = sys._getframe(1)  # noqa: SLF001
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "funcgrad._rules")):
            frame = frame.f_back
        place = frame.f_globals.get("__name__"), frame.f_code.co_qualname, frame.f_lineno, func.__name__
        calls[place] += 1
        if isinstance(first, Tensor) and (not only_differentiable or (first.requires_grad and torch.is_grad_enabled())):
            count = _COUNTERS[func](*args, **kwargs)
            counts.update({} if count is None else {(*place, calls[place]): count})
        return NotImplemented

    with scope.changed(rules=scope.with_rules({func: functools.partial(record, func) for func in _COUNTERS})):
        yield counts


@contextmanager
def in_eval_mode(state: Borrowed) -> Iterator[None]:
    with state.swapped({}):
        for module in state.snapshot.modules:
            vars(module)["training"] = False
        yield


def _number(count: Any) -> float:
    return float(levels.physical(count).detach().sum()) if isinstance(count, Tensor) else float(count)


def given(weight: Any, batch: Batch) -> float:
    """The user's weight for a batch."""
    value = weight(batch.value())
    number = (
        float(value) if isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,)) else math.nan
    )
    if not 0 <= number < math.inf:
        raise ValueError(f"weight(batch) gave {value!r}. Return one finite number, zero or more.")
    return number


@dataclass(frozen=True)
class Averaged:
    """The loss is a mean. `units` holds the counts that it divides by, as on one probe. None means samples."""

    units: Mapping[Any, float]

    def weight(self, batch: Batch, counts: Counts) -> float:
        if not self.units:
            return float(batch.size or 0)
        weights = [_number(counts[key]) / unit for key, unit in self.units.items() if key in counts]
        if not weights or max(weights) - min(weights) > 1e-5 * max(weights):
            raise ValueError(
                f"The loss adds up means over different things, such as tokens and samples, so no one weight for each "
                f"batch gives the loss of one big batch. {_REMEDY}"
            )
        return weights[0]


@dataclass(frozen=True)
class Summed:
    """The loss is a sum. If it has a penalty too, that is 2 L(part) - L(part + part), and must count only once."""

    part: Batch | None = None


def measure(bound: BoundModel, batches: Iterable[Batch]) -> Averaged | Summed | None:
    """Find how this loss treats its samples, from the first batch that can tell. None if there is no such batch."""
    state = RandomState(bound.values.values())
    with (
        levels.outside_transforms(),
        levels.outside_inference_mode(),
        torch.enable_grad(),
        state.replayed(),
        scope.fresh(order=1, observers=(scope.Silent(),)),
    ):
        params = {
            name: usable(levels.first_sample(p).detach(), False).requires_grad_() for name, p in bound.values.items()
        }
        for batch in batches:
            if (total := batch.size) is None:
                raise ValueError(f"No tensor in these batches has a sample axis to count. {_REMEDY}")
            size = min(_LARGEST_PART, max(1, total // 2))
            batch = batch.with_samples(map(levels.first_sample, batch.samples))
            for start in range(0, total - size + 1, size):
                other = (start + size) if start + 2 * size <= total else 0
                if found := _Probe(bound, params).read(
                    batch.part(start, start + size), batch.part(other, other + size)
                ):
                    return found
    return None


def require(reduction: Averaged | Summed | None) -> Averaged | Summed:
    if reduction is None:
        raise ValueError(
            f"The loss is zero or not finite on every batch, so it cannot tell a mean from a sum. {_REMEDY}"
        )
    return reduction


class _Probe:
    def __init__(self, bound: BoundModel, params: dict[str, Tensor]) -> None:
        self.bound, self.params = bound, params
        self.state = RandomState(params.values())
        dtypes = {p.dtype for p in params.values()}
        dtypes |= {
            torch.get_autocast_dtype(p.device.type) for p in params.values() if torch.is_autocast_enabled(p.device.type)
        }
        self.precision = max(torch.finfo(dtype).eps for dtype in dtypes)

    def run(self, batch: Batch) -> tuple[float, Counts]:
        with (
            counting(only_differentiable=True) as counts,
            self.bound.borrowed([batch]) as state,
            in_eval_mode(state),
            self.bound.evaluated(state, self.params, batch, attached=False, copies=True) as evaluation,
        ):
            loss = evaluation.loss
        self.precision = max(self.precision, torch.finfo(loss.dtype).eps)
        return loss.item(), {key: _number(count) for key, count in counts.items()}

    def close(self, x: float, y: float, scale: float) -> bool:
        return abs(x - y) <= max(3e-5, 2 * self.precision) * scale

    def read(self, a: Batch, b: Batch) -> Averaged | Summed | None:
        loss_a, counts_a = self.run(a)
        if loss_a == 0 or not math.isfinite(loss_a):
            return None
        loss_aa, counts_aa = self.run(a.joined(a))
        units = {
            key: n for key, n in counts_a.items() if n and math.isclose(counts_aa.get(key, 0), 2 * n, rel_tol=1e-3)
        }
        averaged = Averaged(units)
        if self.state.has_moved():
            # Noise that eval mode leaves on spoils exact comparisons.
            return averaged if units or loss_aa / loss_a < 1.5 else Summed()
        (loss_b, counts_b), (loss_ab, _) = self.run(b), self.run(a.joined(b))
        scale = abs(loss_a) + (abs(loss_b) if math.isfinite(loss_b) else 0)
        if self.close(loss_aa, loss_a, scale):
            weight_a, weight_b = averaged.weight(a, counts_a), averaged.weight(b, counts_b)
            expected = (weight_a * loss_a + (weight_b and weight_b * loss_b)) / (weight_a + weight_b)
            if self.close(loss_ab, expected, scale):
                return averaged
        elif not units and self.close(loss_ab, loss_b + loss_aa - loss_a, scale):
            return Summed(None if abs(loss_aa - 2 * loss_a) <= 4 * self.precision * scale else a)
        raise ValueError(
            f"The loss is neither a mean nor a sum over samples, so batches do not add up to one big batch. {_REMEDY}"
        )
