"""`objective`: a model's loss on some data, as a function of the parameters alone."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad._curvature.products import DOUBLE_BACKWARD
from funcgrad._curvature.terms import Term
from funcgrad._curvature.trials import trials
from funcgrad._engine.budget import Budget
from funcgrad._engine.driver import Driver, Route
from funcgrad._engine.mixing import Unmixed
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._engine.verification import Verifier
from funcgrad._model import weights
from funcgrad._model.batch import Batch, is_one_batch
from funcgrad._model.bound import BoundModel, Evaluation
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection, check_value
from funcgrad._model.samples import stream_batches
from funcgrad._model.stand_ins import usable
from funcgrad._primitives.collectives import added_up, shared
from funcgrad._rules import scope
from funcgrad._runtime import interrupts
from funcgrad._runtime.ranks import Ranks
from funcgrad._runtime.spool import Spool
from funcgrad._runtime.together import together
from funcgrad._torch import levels
from funcgrad._trees import tree

_NO_SAMPLES = "data gave no samples. Pass a DataLoader or a list of batches, which can be read many times."


@dataclass
class Source:
    """What an objective is made of."""

    bound: BoundModel
    data: Batch | Iterable[Any]
    batch_dim: Any
    weight: Callable[[Any], Any] | None
    reduction: weights.Averaged | weights.Summed | None = None
    ranks: Ranks | None = None
    leads: bool = True
    """Whether this rank counts the penalty of a summed loss."""
    is_whole: bool = False
    """Whether a group's data is a single batch on a single rank, so that it needs no weight."""

    def batches(self) -> Iterator[Batch]:
        if isinstance(self.data, Batch):
            return iter([] if self.data.size == 0 else [self.data])
        return stream_batches(self.data, self.batch_dim)

    def is_summed(self) -> bool:
        """Whether the loss adds up its samples. One that is neither a sum nor a mean does not."""

        def measured() -> bool:
            try:
                return self.weight is None and isinstance(
                    self.reduction or weights.measure(self.bound, self.batches()), weights.Summed
                )
            except ValueError:
                return False

        return any(self.ranks.gather(measured)) if self.ranks else measured()

    def join(self, ranks: Ranks) -> None:
        """Agree with the other ranks on how batches are weighted. A shard may be empty, or unable to tell."""
        self.ranks = ranks
        counts = ranks.gather(lambda: len(list(itertools.islice(self.batches(), 2))))
        if not any(counts):
            raise ValueError(_NO_SAMPLES)
        self.is_whole = sum(counts) == 1
        if self.is_whole or self.weight is not None:
            return

        def measured() -> weights.Averaged | weights.Summed | None:
            self.reduction = weights.measure(self.bound, self.batches())
            return weights.Summed() if isinstance(self.reduction, weights.Summed) else self.reduction

        found = ranks.gather(measured)
        leader = next((rank for rank, reduction in enumerate(found) if reduction is not None), 0)
        agreed, self.leads = weights.require(found[leader]), leader == ranks.rank
        if any(reduction is not None and type(reduction) is not type(agreed) for reduction in found):
            raise ValueError("The loss is a mean on some ranks of the group and a sum on others. Use one loss on all.")
        if not isinstance(self.reduction, weights.Summed):
            self.reduction = agreed


class Objective:
    """A pure function `f(params) -> scalar`, made by `objective`. `f.params` holds the model's own values."""

    params: dict[str, Tensor]

    def __init__(self, source: Source) -> None:
        self._source = source
        own = source.bound.originals
        self.params = {name: p.detach() if p is own[name] else p for name, p in source.bound.values.items()}

    def __repr__(self) -> str:
        size = sum(p.numel() for p in self.params.values())
        model, data = type(self._source.bound.model).__name__, self._source.data
        over = "one batch" if isinstance(data, Batch) else f"a {type(data).__name__} of batches"
        return f"Objective({model} on {over}, {size:,} parameters in {len(self.params)} tensors)"

    @interrupts.safe
    def __call__(self, params: Mapping[str, Tensor]) -> Tensor:
        stream = Stream(self, params, attached=any(map(levels.is_tracked, tree.tensors(params))))
        ranks, losses = self._source.ranks, list[tuple[Tensor, float]]()
        if ranks is not None:
            params = dict(zip(params, shared(ranks, list(params.values()))))
        first = next(iter({**params, **self.params}.values()))
        same = [levels.physical(p) for p in params.values()] if ranks else []
        with stream.together([], same or [levels.physical(first)]):
            # The order is the caller's affair, so a derivative in the forward pass changes nothing.
            plan = Plan(order=0, chunk_size=1, factoring="none", has_inner_derivative=True)
            driver = Driver(plan, Budget(first.device, 0, 0, is_automatic=False), [first], stream.model)
            for term in stream:
                run, flaw = functools.partial(_loss_of, term, params), functools.partial(_first_order_flaw, term)
                (done,) = driver.chunks(1, [Route("a forward pass", run, flaw=flaw)])
                losses.append((done.result, term.weight))
        divisor = stream.divisor()
        # A batch whose labels are all ignored has no weight, and a loss of NaN.
        parts = [loss * (weight / divisor) for loss, weight in losses if weight]
        if ranks is None:
            return torch.stack(parts).sum()
        # A rank without samples must take part in the collectives of every derivative too.
        zeros = [p.flatten()[:0].exp().sum() for p in (first, *params.values())]
        return added_up(ranks, functools.reduce(torch.add, [*zeros, *parts]))


def _loss_of(term: Term, params: Mapping[str, Tensor], attempt: Attempt, items: range) -> tuple[Tensor, int]:
    # The model gets views, since stand-ins take on the class and attributes of the parameters.
    views = {name: p.view_as(p) for name, p in params.items()}
    with scope.changed(observers=scope.with_observer(attempt)), term.evaluated(attempt, views) as evaluation:
        return evaluation.loss, 1


def _first_order_flaw(term: Term, plan: Plan) -> str | None:
    """The caller differentiates the forward pass, and the nearest route to that is plain autograd on stand-ins."""
    return term.flaw(replace(plan, route=DOUBLE_BACKWARD, order=1, has_inner_derivative=False))


def check_function(f: object, args: object) -> None:
    if not callable(f) or isinstance(f, nn.Module):
        raise TypeError(
            f"f is a {type(f).__name__}. Pass a function of params, such as funcgrad.objective(model, data)."
        )
    if not isinstance(args, tuple | list) or (args and isinstance(f, Objective)):
        raise TypeError("args must be a tuple of further arguments for f, such as args=(x,). An Objective takes none.")


def model_of(f: Any) -> nn.Module | None:
    return f._source.bound.model if isinstance(f, Objective) else None  # noqa: SLF001


class Stream:
    """One pass over an objective's data. The objective is the weighted sum of its terms, over `divisor()`."""

    def __init__(self, f: Objective, params: Any, attached: bool) -> None:
        self.source, self.defaults, self.attached = f._source, f.params, attached  # noqa: SLF001
        self.model = self.source.bound.model
        self.verifier = Verifier(self.source.bound)
        self.total: float | None = None
        self.unmixed: Unmixed | None = None
        if not isinstance(params, Mapping):
            raise TypeError(
                f"params is a {type(params).__name__}. Pass a dict like f.params, or unravel(params, f.params)."
            )
        for name, value in params.items():
            if name not in f.params:
                raise ValueError(
                    f'params has "{name}", which f.params does not. Select it with objective(..., params=).'
                )
            check_value(name, value, f.params[name])

    def batch_count(self) -> int | None:
        data = self.source.data
        try:
            return 1 if isinstance(data, Batch) else len(data)  # type: ignore[arg-type]
        except TypeError:
            return None

    @contextmanager
    def together(self, sums: Sequence[Tensor], same: Sequence[Tensor]) -> Iterator[None]:
        """Around the work that reads this stream and fills `sums`. In a group, it adds up those and the weights."""
        with together(self.source.ranks, sums, "The parameters or vectors", same) as count:
            yield
            count.value = self.total or 0
        if self.total is not None:
            self.total = count.value

    def divisor(self) -> float:
        if self.total == 0:
            raise ValueError(
                "Every batch has weight zero, so there is no mean loss. Check that not all labels are ignored."
            )
        return 1.0 if self.total is None else self.total

    def __iter__(self) -> Iterator[Term]:
        source, batches = self.source, self.source.batches()
        first = list(itertools.islice(batches, 2))
        if not first and source.ranks is None:
            raise ValueError(_NO_SAMPLES)
        if source.is_whole or (len(first) == 1 and source.ranks is None):
            yield from (BatchTerm(self, batch) for batch in first)
            return
        self.unmixed = Unmixed(source.bound, "several batches do not add up to one big batch")
        batches = itertools.chain(first, batches)
        if source.weight is None and source.reduction is None:
            batches, ahead = itertools.tee(batches)
            source.reduction = weights.require(weights.measure(source.bound, ahead))
            del ahead
        if isinstance(source.reduction, weights.Summed):
            yield from self.summed(batches, source.reduction.part)
            return
        self.total = 0.0
        for batch in batches:
            yield (term := self.averaged(batch))
            self.total += term.weight

    def summed(self, batches: Iterator[Batch], part: Batch | None) -> Iterator[Term]:
        extra = -int(self.source.leads)
        for batch in batches:
            yield BatchTerm(self, batch)
            extra += 1
        if part is not None and extra:
            yield BatchTerm(self, part, -2.0 * extra, in_eval_mode=True)
            yield BatchTerm(self, part.joined(part), float(extra), in_eval_mode=True)

    def averaged(self, batch: Batch) -> Term:
        reduction = self.source.reduction
        if not isinstance(reduction, weights.Averaged):
            return BatchTerm(self, batch, weights.given(self.source.weight, batch))
        return BatchTerm(self, batch, averaged=reduction)


@dataclass
class BatchTerm(Term):
    """The loss of one batch. With `averaged`, its weight is read off its own forward pass."""

    stream: Stream
    batch: Batch
    weight: float = 1.0
    averaged: weights.Averaged | None = None
    in_eval_mode: bool = False

    @contextmanager
    def evaluated(self, attempt: Attempt, params: Mapping[str, Tensor]) -> Iterator[Evaluation]:
        stream, bound = self.stream, self.stream.source.bound
        rest = {
            name: usable(p, stream.attached).view_as(p) for name, p in stream.defaults.items() if name not in params
        }
        with ExitStack() as stack:
            if stream.unmixed is not None and not self.in_eval_mode:
                stack.enter_context(scope.changed(rules=stream.unmixed.rules(attempt, self.batch)))
            state = stack.enter_context(bound.borrowed([self.batch]))
            if self.in_eval_mode:
                stack.enter_context(weights.in_eval_mode(state))
            counts = stack.enter_context(weights.counting()) if self.averaged else {}
            options = {"attached": stream.attached, "copies": attempt.plan.copies_parameters}
            evaluation = stack.enter_context(bound.evaluated(state, {**rest, **params}, self.batch, **options))
            if self.averaged:
                self.weight = self.averaged.weight(self.batch, counts)
            yield evaluation

    def flaw(self, plan: Plan) -> str | None:
        return self.stream.verifier.flaw(plan, self.batch, functools.partial(trials, plan, self.batch))

    def keep(self, spool: Spool) -> None:
        self.batch = self.batch.kept(spool)


@interrupts.safe
def objective(
    model: nn.Module,
    data: Any,
    loss: Loss | None = None,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: Any = 0,
    weight: Callable[[Any], Any] | None = None,
    group: Any = None,
    verify: bool | None = None,
) -> Objective:
    """Turn a model and its data into a function `f(params) -> scalar`, for `hvp` or for `torch.func`.

    `data` is one batch, or an iterable of batches that can be read many times. Over many batches, `f` is the loss that
    one big batch would give: each is weighted by what its loss averages over, and a summed loss is summed. With
    `weight`, `f` is the mean of the batches' losses weighted by `weight(batch)`. The other arguments are those of
    `per_sample_grads`. `f` takes any subset of the keys of `f.params`; the rest keep those values.

    With a `torch.distributed` `group`, `data` is this rank's shard and `f` is the loss on all shards. Every rank must
    then make the same calls, with the same parameters and vectors.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randint(2, (5,))
    >>> f = objective(model, [(x[:1], y[:1]), (x[1:], y[1:])])
    >>> torch.allclose(f(f.params), nn.functional.cross_entropy(model(x), y))
    True
    """

    def make() -> Source:
        bound = BoundModel(model, loss, forward, params, verify)
        if weight is not None and not callable(weight):
            raise TypeError(f"weight is {weight!r}. Pass a function of a batch, such as lambda batch: len(batch[0]).")
        if isinstance(data, Iterator):
            raise TypeError(
                f"data is a one-shot iterator ({type(data).__name__}), but an objective reads its data each time it is "
                f"used. Pass the DataLoader itself, or list(data)."
            )
        read = Batch.read(data, batch_dim) if is_one_batch(data) else data
        if group is None and isinstance(read, Batch) and read.size == 0:
            raise ValueError("data has no samples, so it has no loss. Pass at least one.")
        return Source(bound, read, batch_dim, weight)

    if group is None:
        return Objective(make())
    ranks = Ranks(group)
    source = ranks.made_alike(make, lambda source: source.bound.identity())
    source.join(ranks)
    return Objective(source)
