"""Compare one of funcgrad's results with the reference, and if they differ, find out whether ours is at fault."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from funcgrad._data.batch import Batch
from funcgrad._rules import registry, scope
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import widest_float
from funcgrad._runtime.interrupts import causing_interrupt
from funcgrad._runtime.memory import ALWAYS_FITS, free_bytes, is_out_of_memory
from funcgrad._torch import operators
from funcgrad._torch.noise_modes import WithoutDropout
from funcgrad._torch.operator_statistics import OperatorStatistics
from funcgrad._verify import tracing
from funcgrad._verify.derivatives import (
    Derivative,
    DirectionalDerivatives,
    GaussNewtonProduct,
    Gradient,
    JacobianProduct,
    Product,
    probe_values,
)
from funcgrad._verify.finite_differences import FiniteDifferences, ProductCheck
from funcgrad._verify.isolation import outside_the_call
from funcgrad._verify.reference import NamedTensors, Reference, Variant
from funcgrad._verify.reference_mode import DetachedValues
from funcgrad._verify.tolerance import LOSS, Discrepancy, TensorLookup, Tolerance, distances, norms, without_padding

T = TypeVar("T")

# How far beyond the plain model's own variation a difference must lie.
_MARGIN = 4
_REPEATS = 3
# A product's rounding is taken to be up to this many times its gradient's, where only that can be measured.
_SECOND_ORDER_MARGIN = 10
# Differences of gradients hold this many tensors of each selected parameter's size.
_COPIES_FOR_DIFFERENCES = 8


class Trial(NamedTuple):
    """A part of a call's result, with the derivative that it should equal."""

    batch: Batch
    derivative: Derivative
    result: TensorLookup | None
    """Taken from the chunk that the call returns. None if that chunk cannot be compared."""
    rerun: Callable[[], TensorLookup] | None
    """Computes it again, on the same route."""
    fallback: "Trial | None" = None
    """A trial of the gradient, for a derivative that plain torch may have no reference for."""
    kept_bytes: int = 0
    """The bytes that the call's own forward pass is known to keep. A double backward may take about as many."""


class Verdict(NamedTuple):
    error: str | None = None
    """How the result differs from that of the unmodified model, if a difference was found."""
    obstacle: str | None = None
    """What kept the comparison from finishing, as a clause. Such a verdict is no pass, and must not be cached."""


NO_MEMORY = "the reference in plain torch does not fit in memory"
_NOT_FINITE = "the loss or its derivative is not finite in plain torch"
_NO_RUN = "the model runs neither in a double backward nor on the copies that finite differences need"
_NO_SLOPE = "plain torch has no backward pass for this code, and finite differences cannot confirm the derivative"
_SLOPE = "the slope along a direction"


class NoReference(Exception):
    """Neither plain autograd nor differences can give this derivative."""


class Comparison:
    """Compares one trial with the reference. It costs one plain derivative, and more only if the two disagree."""

    def __init__(self, reference: Reference, trial: Trial) -> None:
        assert reference.random is not None
        self.reference = reference
        self.random = reference.random
        self.trial = trial
        self.params = reference.bound.originals
        self.device = next(iter(self.params.values())).device
        self.losses = (math.nan, math.nan)
        """funcgrad's loss and the reference's."""
        self.ran_out_of_memory = False
        self.obstacle: str | None = None
        """What has kept the derivative from being compared."""
        self.plain_is_wrong = False
        """Whether finite differences agree with funcgrad's result and not with plain autograd's."""
        self.has_dropout = True

    def gaps(self) -> Discrepancy:
        """The errors against the reference. The result is wrong if any is too large."""
        gaps = self.compare(self.trial.result or self.rerun())
        if gaps.too_large and self.can_drop_dropout():
            # Each route consumes random numbers in its own order, so its dropout masks may differ from plain torch's.
            with self.without_dropout():
                gaps = self.compare(self.rerun())
        return gaps

    def rerun(self) -> TensorLookup:
        assert self.trial.rerun is not None
        self.random.rewind()
        return self.trial.rerun()

    def can_drop_dropout(self) -> bool:
        return (
            self.has_dropout
            and self.trial.rerun is not None
            and operators.HAS_DISPATCH_MODES
            and self.random.has_moved()
        )

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        self.has_dropout = False
        with WithoutDropout(), scope.within(scope.WITHOUT_DROPOUT):
            yield

    def compare(self, ours: TensorLookup) -> Discrepancy:
        derivative = self.trial.derivative
        with outside_the_call():
            if isinstance(derivative, Product):
                plain = self.double_backward(derivative)
                if plain is None:
                    return self.against_differences(derivative, ours)
            else:
                plain = derivative.values(self.reference, self.trial.batch)
                if len(plain) == 1 and self.trial.fallback is not None:
                    raise NoReference
            gaps = self.between(ours, plain)
            if gaps.too_large:
                return gaps if self.can_drop_dropout() else self.recheck_with_slack(ours, plain, gaps)
            if len(plain) == 1 and isinstance(derivative, Gradient | DirectionalDerivatives):
                return self.against_slope(derivative, ours) or gaps
            return gaps

    def between(self, ours: TensorLookup, plain: NamedTensors) -> Discrepancy:
        """With the tolerance of the parameters' dtype, or if that is exceeded, of the arithmetic that really ran."""
        self.losses = float(ours(LOSS)), float(plain[LOSS])
        gaps = Discrepancy.between(ours, plain, Tolerance.of([p.dtype for p in self.params.values()], self.device))
        return replace(gaps, tolerance=self.tolerance) if gaps.too_large else gaps

    @functools.cached_property
    def statistics(self) -> OperatorStatistics | None:
        def collect() -> OperatorStatistics:
            with OperatorStatistics() as statistics, self.trial.derivative.running(self.reference, self.trial.batch):
                return statistics

        return self.try_run(collect) if operators.HAS_DISPATCH_MODES else None

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        if self.statistics is None:
            dtypes = autocast.dtypes_used(self.reference.bound.model.parameters(), self.device)
            return Tolerance.of(dtypes, self.device, has_convolutions=True)
        dtypes = [*self.statistics.dtypes, *(p.dtype for p in self.params.values())]
        return Tolerance.of(dtypes, self.device, self.statistics.has_convolutions)

    @property
    def second_order_bytes(self) -> int:
        """What the forward pass produces with math attention, which keeps the scores, their softmax and a mask."""
        return 0 if self.statistics is None else self.statistics.result_bytes + 3 * self.statistics.attention_bytes

    def try_run(self, run: Callable[[], T]) -> T | None:
        """The result, or None if the run raises. A correct model may fail in some runs, such as one in float64."""
        try:
            return run()
        except Exception as error:
            if causing_interrupt(error) is not None:
                raise
            self.ran_out_of_memory |= is_out_of_memory(error)
            return None

    def double_backward(self, product: Product) -> NamedTensors | None:
        """None if it takes more memory than differences and much more than the call, or if stock torch has none."""
        statistics, size = self.statistics, self.second_order_bytes
        room = max(3 * self.trial.kept_bytes, self.entries_for_differences * torch.float32.itemsize)
        if size > ALWAYS_FITS and size > min(room, free_bytes(self.device) / 8):
            return None
        has_attention = statistics is None or statistics.attention_bytes > 0
        reference = replace(
            self.reference, checkpoints=False, math_attention=has_attention, compiled_control_flow=False
        )
        plain = self.try_run(lambda: product.values(reference, self.trial.batch))
        if plain is None or len(plain) == 1:
            return None
        if plain[LOSS].isfinite() and not torch.stack([t.isfinite().all().cpu() for t in plain.values()]).all():
            return None
        self.reference = reference
        return plain

    def recheck_with_slack(self, ours: TensorLookup, plain: NamedTensors, gaps: Discrepancy) -> Discrepancy:
        """Widen the tolerance by the reference's own variation.

        If the gap remains, finite differences decide which side is right.
        """
        derivative = self.trial.derivative
        on_copies = self.try_run(lambda: derivative.values(self.reference, self.trial.batch, Variant()))
        if on_copies is None:
            return gaps
        # Copies run without checkpoints, so autograd may refuse a write in place that a checkpoint silently gets wrong.
        shared = {name: tensor for name, tensor in plain.items() if name in on_copies}
        for variation in self.variations(derivative, on_copies):
            gaps = gaps.with_slack({name: _MARGIN * size for name, size in variation.items()})
            if not gaps.too_large:
                return gaps
        # Code that inspects how it is run may compute another function on copies. Finite differences, which run on
        # copies, then prove nothing.
        copies_differ = (
            Discrepancy.between(on_copies.__getitem__, shared, gaps.tolerance).with_slack(gaps.slack).too_large
        )
        if LOSS in gaps.too_large or copies_differ:
            return gaps
        self.plain_is_wrong = self.differences_confirm(ours, plain, gaps)
        return gaps.with_slack(gaps.differences) if self.plain_is_wrong else gaps

    def variations(self, derivative: Derivative, baseline: NamedTensors) -> Iterator[dict[str, float]]:
        """The noise of the reference: how much it changes with a wider dtype, other rounding or other random numbers.

        It is large where a ReLU is at its kink, where the loss is badly conditioned, and over a large vocabulary.
        """
        variants = [Variant(draws_anew=True)] * (_REPEATS if self.random.has_moved() else 0)
        variants += [Variant(dtype) for dtype in self.wide_dtypes()[:1]]
        with derivative.running(self.reference, self.trial.batch) as run:
            step = min(32 * self.tolerance.eps, 2**-7)
            shift = {name: step * p.detach() * probe_values(p.shape, p) for name, p in run.variables.items()}
        variants += [Variant(shift=shift), Variant(shift={name: -t for name, t in shift.items()})]
        for variant in variants:
            moved = self.try_run(functools.partial(derivative.values, self.reference, self.trial.batch, variant))
            if moved is not None and moved.keys() == baseline.keys():
                yield distances(moved.__getitem__, baseline)
        # No wider dtype shows the terms that cancel in float64.
        if isinstance(derivative, GaussNewtonProduct) and self.tolerance.eps <= torch.finfo(torch.float64).eps:
            terms = self.try_run(lambda: JacobianProduct(derivative.vector).values(self.reference, self.trial.batch))
            yield {name: self.tolerance.eps * size for name, size in norms(terms or {}).items()}

    @property
    def entries_for_differences(self) -> int:
        """How many numbers finite differences hold in copies of the parameters."""
        entries = sum(p.numel() for p in self.reference.bound.model.parameters())
        return entries + _COPIES_FOR_DIFFERENCES * sum(p.numel() for p in self.params.values())

    def wide_dtypes(self) -> list[torch.dtype]:
        """The dtypes in which finite differences fit in memory, the widest first."""
        statistics = self.statistics
        found = []
        for dtype in dict.fromkeys([widest_float(self.device), torch.float32]):
            size = self.entries_for_differences * dtype.itemsize
            if statistics is not None:
                size += statistics.result_bytes * dtype.itemsize // 2
                # Only a CPU has fused attention in float64.
                if self.reference.math_attention or (dtype == torch.float64 and self.device.type != "cpu"):
                    size += 6 * statistics.attention_bytes
            if size <= ALWAYS_FITS or size <= free_bytes(self.device) / 2:
                found.append(dtype)
        return found

    def by_differences(self, query: Callable[[FiniteDifferences], T], holds_constants: bool = True) -> T | None:
        """The result of `query` on finite differences, in the widest dtype in which the model runs."""
        for dtype in self.wide_dtypes():
            differences = FiniteDifferences(
                self.reference, self.trial.batch, dtype, DetachedValues() if holds_constants else None
            )
            if (answer := self.try_run(functools.partial(query, differences))) is not None:
                return answer
        return None

    def differences_confirm(self, ours: TensorLookup, plain: NamedTensors, gaps: Discrepancy) -> bool:
        derivative = self.trial.derivative
        if isinstance(derivative, Product):
            check = self.check_product(derivative, ours)
            # If finite differences ignore a stop-gradient, they would confirm a product that ignores it too.
            if check is None or check.gaps.too_large or not (check.is_derivative or check.has_custom_backward):
                return False
            return all(check.gaps.differences[name] < gaps.differences[name] / 2 for name in gaps.too_large)
        if not isinstance(derivative, Gradient):
            return False
        disputed = {name: without_padding(ours(name), plain[name]) for name in gaps.too_large}
        query = lambda own: own.confirm_gradient(derivative, disputed, plain)
        # A user's rule may replace code that has a stop-gradient in it by that code's true derivative.
        return bool(self.by_differences(query) or (registry.FROM_USERS and self.by_differences(query, False)))

    def check_product(self, product: Product, ours: TensorLookup) -> ProductCheck | None:
        """Against differences of plain gradients. None if the model runs in no dtype that is wide enough."""
        check = self.by_differences(lambda own: own.check_product(product, ours, self.tolerance))
        return check and check._replace(gaps=self.with_rounding(check.gaps))

    def with_rounding(self, gaps: Discrepancy) -> Discrepancy:
        """Widen the tolerance by the product's rounding error in the model's dtype, which finite differences lack."""
        if not gaps.too_large:
            return gaps
        gradient = Gradient()
        baseline = self.try_run(lambda: gradient.values(self.reference, self.trial.batch, Variant()))
        if baseline is None:
            return gaps
        for variation in self.variations(gradient, baseline):
            share = _SECOND_ORDER_MARGIN * Discrepancy(variation, norms(baseline), self.tolerance).largest
            gaps = gaps.with_slack({name: share * scale for name, scale in gaps.scales.items()})
        return gaps

    def against_differences(self, product: Product, ours: TensorLookup) -> Discrepancy:
        """For a product that has no double backward."""
        gradient, batch = Gradient(), self.trial.batch
        plain = gradient.values(self.reference, batch)
        gaps = self.between(ours, {LOSS: plain[LOSS]})
        if not math.isfinite(self.losses[1]):
            return gaps
        on_copies = self.try_run(lambda: gradient.values(self.reference, batch, Variant()))
        if gaps.too_large or len(plain) == 1:
            raise NoReference
        if on_copies is None:
            self.obstacle = _NO_RUN
            raise NoReference
        if on_copies.keys() != plain.keys():
            raise NoReference
        if Discrepancy.between(on_copies.__getitem__, plain, self.tolerance).too_large:
            raise NoReference
        del plain, on_copies
        if self.second_order_bytes > ALWAYS_FITS and torch.float32 in self.wide_dtypes():
            # float64 takes several times as long, and is needed only if this leaves a doubt.
            narrow = FiniteDifferences(self.reference, batch, torch.float32, DetachedValues())
            check = self.try_run(lambda: narrow.check_product(product, ours, self.tolerance))
            if check is not None and check.is_smooth and check.is_derivative and not check.gaps.too_large:
                return check.gaps
        check = self.check_product(product, ours)
        if check is None:
            self.obstacle = _NO_RUN if self.wide_dtypes() else NO_MEMORY
            raise NoReference
        if not check.is_derivative or (check.gaps.too_large and not check.is_smooth):
            raise NoReference
        return check.gaps

    def against_slope(self, derivative: Gradient | DirectionalDerivatives, ours: TensorLookup) -> Discrepancy | None:
        """For a first derivative that has no backward pass. None unless finite differences show it to be wrong."""
        query = lambda own: own.check_slope(derivative, ours, self.tolerance)
        check = self.by_differences(query)
        if check is not None and not check.agrees and registry.FROM_USERS:
            # A user's rule may replace code that has a stop-gradient in it by that code's true derivative.
            check = self.by_differences(query, holds_constants=False)
        self.obstacle = None if check is not None and check.is_conclusive else _NO_SLOPE
        if check is None or check.agrees or not check.is_conclusive:
            return None
        return Discrepancy({_SLOPE: abs(check.ours - check.expected)}, {_SLOPE: abs(check.expected)}, self.tolerance)

    def verdict(self, gaps: Discrepancy) -> Verdict:
        if gaps.too_large:
            # A run that ran out of memory might have explained the difference.
            return Verdict(self.describe(gaps), NO_MEMORY if self.ran_out_of_memory else None)
        is_finite = all(map(math.isfinite, [self.losses[1], *gaps.sizes.values()]))
        return Verdict(obstacle=self.obstacle if is_finite else _NOT_FINITE)

    def describe(self, gaps: Discrepancy) -> str:
        if LOSS in gaps.too_large:
            what = "the loss of a sample is {:.6g}, and in plain torch {:.6g}".format(*self.losses)
        else:
            # The backward pass meets the last parameter first.
            name = gaps.too_large[-1]
            share = gaps.differences[name] / gaps.sizes[name] if gaps.sizes[name] else math.inf
            subject = name if name == _SLOPE else f'{self.trial.derivative.noun} "{name}"'
            what = f"{subject} differs from plain torch's by {share:.2g} of its size"
        call = self.try_run(self.first_call_to_differ)
        where = f"The first output to differ is that of {call}." if call else "All modules give the same outputs."
        return f"The model computes something else under funcgrad: {what}. {where}"

    def first_call_to_differ(self) -> tracing.ModuleCall | None:
        with ExitStack() as stack:
            if not self.has_dropout:
                stack.enter_context(self.without_dropout())
            with tracing.tracing(self.reference.bound.model) as ours:
                self.rerun()
            with outside_the_call():
                plain = tracing.trace(self.reference, self.trial.batch)
                return tracing.first_to_differ(ours, plain, self.tolerance.relative)


def verdict(reference: Reference, trial: Trial) -> Verdict:
    comparison = Comparison(reference, trial)
    try:
        gaps = comparison.gaps()
    except NoReference:
        error, obstacle = verdict(reference, trial.fallback) if trial.fallback else Verdict()
        return Verdict(error, NO_MEMORY if comparison.ran_out_of_memory else obstacle or comparison.obstacle)
    if gaps.too_large and trial.fallback is not None:
        first_order = Comparison(reference, trial.fallback)
        first_gaps = first_order.gaps()
        # Where even plain autograd's gradient is wrong, it is no reference for anything that is made from it.
        if first_gaps.too_large or first_order.plain_is_wrong:
            return first_order.verdict(first_gaps)
    return comparison.verdict(gaps)
