"""`objective`: a model's loss on some data, as a function of the parameters alone."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad._model import weights
from funcgrad._model.batch import Batch, is_one_batch, read_batches
from funcgrad._model.batch_norm import refusing_batch_statistics
from funcgrad._model.bound import BoundModel, usable
from funcgrad._model.fallback import located
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection, check_value
from funcgrad._rules import scope
from funcgrad._torch import levels
from funcgrad._trees import tree


class Term:
    """One batch's part of an objective: `weight * term(params)`. The weight is final once the term has been run."""

    def __init__(self, run: Callable[[Any, Callable[[Tensor], Any]], Any], weight: float = 1.0) -> None:
        self.run, self.weight = run, weight

    def __call__(self, params: Any, then: Callable[[Tensor], Any] = lambda loss: loss) -> Any:
        """`then(loss)`, computed while the parameters are still in the model."""
        return self.run(params, then)


@dataclass
class Source:
    """What an objective is made of."""

    bound: BoundModel
    data: Batch | Iterable[Any]
    batch_dim: Any
    weight: Callable[[Any], Any] | None
    reduction: weights.Averaged | weights.Summed | None = None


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

    def __call__(self, params: Mapping[str, Tensor]) -> Tensor:
        stream = Stream(self, params, attached=any(map(levels.is_tracked, tree.tensors(params))))
        with located(stream.model):
            losses = [(term(params), term.weight) for term in stream]
        divisor = stream.divisor()
        # A batch whose labels are all ignored has no weight, and a loss of NaN.
        return torch.stack([loss * (weight / divisor) for loss, weight in losses if weight]).sum()


class Stream:
    """One pass over an objective's data. The objective is the weighted sum of its terms, over `divisor()`."""

    def __init__(self, f: Objective, params: Any, attached: bool) -> None:
        self.source, self.defaults, self.attached = f._source, f.params, attached  # noqa: SLF001
        self.model = self.source.bound.model
        self.total: float | None = None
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

    def divisor(self) -> float:
        if self.total == 0:
            raise ValueError(
                "Every batch has weight zero, so there is no mean loss. Check that not all labels are ignored."
            )
        return 1.0 if self.total is None else self.total

    def __iter__(self) -> Iterator[Term]:
        data = self.source.data
        batches = iter([data]) if isinstance(data, Batch) else read_batches(data, self.source.batch_dim)
        first = list(itertools.islice(batches, 2))
        if not first:
            raise ValueError(
                "data gave no samples. Pass a DataLoader or a list of batches, which can be read many times."
            )
        if len(first) == 1:
            yield Term(functools.partial(self.loss, first[0]))
            return
        batches = itertools.chain(first, batches)
        if self.source.weight is None and self.source.reduction is None:
            batches, ahead = itertools.tee(batches)
            self.source.reduction = weights.measure(self.source.bound, ahead)
            del ahead
        if isinstance(self.source.reduction, weights.Summed):
            yield from self.summed(batches, self.source.reduction.part)
            return
        self.total = 0.0
        for batch in batches:
            yield (term := self.averaged(batch))
            self.total += term.weight

    def loss(self, batch: Batch, params: Any, then: Callable[[Tensor], Any], in_eval_mode: bool = False) -> Any:
        values = {name: usable(p, self.attached) for name, p in self.defaults.items() if name not in params}
        return self.source.bound({**values, **params}, batch, then, attached=self.attached, in_eval_mode=in_eval_mode)

    def one_of_many(self, batch: Batch, params: Any, then: Callable[[Tensor], Any]) -> Any:
        with scope.changed(
            rules=refusing_batch_statistics(self.model, "several batches do not add up to one big batch")
        ):
            return self.loss(batch, params, then)

    def summed(self, batches: Iterator[Batch], part: Batch | None) -> Iterator[Term]:
        extra = -1
        for batch in batches:
            yield Term(functools.partial(self.one_of_many, batch))
            extra += 1
        if part is not None:
            yield Term(functools.partial(self.loss, part, in_eval_mode=True), -2.0 * extra)
            yield Term(functools.partial(self.loss, part.joined(part), in_eval_mode=True), float(extra))

    def averaged(self, batch: Batch) -> Term:
        reduction = self.source.reduction
        if not isinstance(reduction, weights.Averaged):
            return Term(functools.partial(self.one_of_many, batch), weights.given(self.source.weight, batch))
        return _Counted(functools.partial(self.one_of_many, batch), functools.partial(reduction.weight, batch))


class _Counted(Term):
    """A term whose weight is read off its own forward pass."""

    def __init__(self, run: Callable[..., Any], weigh: Callable[[weights.Counts], float]) -> None:
        super().__init__(run)
        self.weigh = weigh

    def __call__(self, params: Any, then: Callable[[Tensor], Any] = lambda loss: loss) -> Any:
        def weighed(loss: Tensor) -> Any:
            self.weight = self.weigh(counts)
            return then(loss)

        with weights.counting() as counts:
            return self.run(params, weighed)


def objective(
    model: nn.Module,
    data: Any,
    loss: Loss | None = None,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: Any = 0,
    weight: Callable[[Any], Any] | None = None,
) -> Objective:
    """Turn a model and its data into a function `f(params) -> scalar`, for `hvp` or for `torch.func`.

    `data` is one batch, or an iterable of batches that can be read many times. Over many batches, `f` is the loss that
    one big batch would give: each is weighted by what its loss averages over, and a summed loss is summed. With
    `weight`, `f` is the mean of the batches' losses weighted by `weight(batch)`. The other arguments are those of
    `per_sample_grads`. `f` takes any subset of the keys of `f.params`; the rest keep those values.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randint(2, (5,))
    >>> f = objective(model, [(x[:1], y[:1]), (x[1:], y[1:])])
    >>> torch.allclose(f(f.params), nn.functional.cross_entropy(model(x), y))
    True
    """
    bound = BoundModel(model, loss, forward, params)
    if weight is not None and not callable(weight):
        raise TypeError(f"weight is {weight!r}. Pass a function of a batch, such as lambda batch: len(batch[0]).")
    if is_one_batch(data):
        data = Batch.read(data, batch_dim)
        if data.size == 0:
            raise ValueError("data has no samples, so it has no loss. Pass at least one.")
    elif isinstance(data, Iterator):
        raise TypeError(
            f"data is a one-shot iterator ({type(data).__name__}), but an objective reads its data each time it is "
            f"used. Pass the DataLoader itself, or list(data)."
        )
    return Objective(Source(bound, data, batch_dim, weight))
