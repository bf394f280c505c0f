"""`objective`: a model's loss on some data, as a function of the parameters alone."""

import functools
from collections.abc import Callable, Iterator, KeysView, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from funcgrad._curvature.losses import weighted_losses
from funcgrad._curvature.sharded import ShardedSource
from funcgrad._curvature.sharded_loss import sharded_loss
from funcgrad._curvature.stream import ObjectiveSource, Penalty, TermStream
from funcgrad._data.batch import Batch, is_one_batch
from funcgrad._model.bound import BoundModel
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parallelism import sharded_objective_refusal
from funcgrad._model.parameters import Selection
from funcgrad._model.rebinding import BindingCheck, rebound
from funcgrad._model.sharded import ShardedModel, is_sharded, ranks_of
from funcgrad._primitives.collectives import all_reduce_sum, shared
from funcgrad._runtime import interrupts
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.ranks import Group, Ranks, fail_together
from funcgrad._torch import levels
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree


class Objective:
    """A pure function `f(params) -> scalar`, made by `objective`. `f.params` holds the model's own values."""

    def __init__(self, source: ObjectiveSource) -> None:
        self._bind(source, BindingCheck(source.bound))

    def _bind(self, source: ObjectiveSource, check: BindingCheck) -> None:
        own = source.bound.originals
        self._params = {name: p.detach() if p is own[name] else p for name, p in source.bound.values.items()}
        self._source = source
        self._check = check

    def _follow_model(self) -> ObjectiveSource:
        """The source, bound to the model's present parameters. Operators keep the one that they were made from."""
        if (found := rebound(self._source.bound, self._check)) is not None:
            bound, check = found
            self._bind(replace(self._source, bound=bound), check)
        return self._source

    @property
    def params(self) -> dict[str, Tensor]:
        self._follow_model()
        return self._params

    @params.setter
    def params(self, values: dict[str, Tensor]) -> None:
        self._follow_model()
        self._params = values

    def __repr__(self) -> str:
        size = sum(p.numel() for p in self.params.values())
        model, data = type(self._source.bound.model).__name__, self._source.data
        over = "one batch" if isinstance(data, Batch) else f"a {type(data).__name__} of batches"
        return f"Objective({model} on {over}, {size:,} parameters in {len(self.params)} tensors)"

    @interrupts.safe
    def __call__(self, params: Mapping[str, Tensor]) -> Tensor:
        with fail_together(self._source.ranks):
            return self._loss(params)

    def _loss(self, params: Mapping[str, Tensor]) -> Tensor:
        stream = stream_of(self, params, attached=any(map(levels.is_tracked, tree.tensors(params))))
        ranks = self._source.ranks
        if ranks is not None:
            params = dict(zip(params, shared(ranks, ranks.group, list(params.values()))))
        first = next(iter({**params, **self.params}.values()))
        losses = list(weighted_losses(stream, params, first))
        if ranks is not None:
            stream.all_reduce([], same=[levels.physical(p) for p in params.values()])
        divisor = stream.divisor()
        # A batch whose labels are all ignored has no weight, and a loss of NaN.
        parts = [loss * (weight / divisor) for loss, weight in losses if weight]
        if ranks is None:
            return torch.stack(parts).sum()
        # A rank without samples must take part in the collectives of every derivative too.
        zeros = [p.flatten()[:0].exp().sum() for p in (first, *params.values())]
        return all_reduce_sum(ranks, ranks.group, functools.reduce(torch.add, [*zeros, *parts]))


class ShardedObjective(Objective):
    """That of a model under `fully_shard`. Calls that do not look for it are refused when they ask for its source."""

    def __init__(self, source: ShardedSource) -> None:
        self.sharded = source

    def _follow_model(self) -> ObjectiveSource:
        raise sharded_objective_refusal()

    @property
    def params(self) -> dict[str, Tensor]:
        return self.sharded.params()

    @params.setter
    def params(self, values: dict[str, Tensor]) -> None:
        self.sharded.given = dict(zip(self.sharded.check(values), values.values()))

    def __repr__(self) -> str:
        size = sum(p.numel() for p in self.params.values())
        return (
            f"Objective(sharded {type(self.sharded.model).__name__}, {size:,} parameters in {len(self.params)} tensors)"
        )

    @interrupts.safe
    def __call__(self, params: Mapping[str, Tensor]) -> Tensor:
        with fail_together(self.sharded.ranks):
            return sharded_loss(self.sharded, params)


def check_function(f: object, args: object) -> None:
    if not callable(f) or isinstance(f, nn.Module):
        raise TypeError(
            f"f is a {type(f).__name__}. Pass a function of params, such as funcgrad.objective(model, data)."
        )
    if not isinstance(args, tuple | list) or (args and isinstance(f, Objective)):
        raise TypeError("args must be a tuple of further arguments for f, such as args=(x,). An Objective takes none.")


def require_values(params: PyTree) -> None:
    """`params=` selects parameters by name in `objective`, so names are an easy mistake where it means their values."""
    entries = params if isinstance(params, list | tuple | set | KeysView) else [params]
    if any(isinstance(entry, str) for entry in entries):
        raise TypeError(
            "params holds names, but here it means the values at which to take the matrix, such as f.params. To "
            f"select parameters by name, pass f = funcgrad.objective(model, data, params={params!r})."
        )


def require_objective(f: object) -> None:
    if not isinstance(f, Objective):
        raise TypeError(f"objective is a {type(f).__name__}. Pass funcgrad.objective(model, data, loss).")


def model_of(f: object) -> nn.Module | None:
    return source_of(f).bound.model if isinstance(f, Objective) else None


def ranks_of_objective(f: object) -> Ranks | None:
    """Those that make a call on `f` together."""
    if isinstance(f, ShardedObjective):
        return f.sharded.ranks
    return f._source.ranks if isinstance(f, Objective) else None  # noqa: SLF001


def source_of(f: Objective) -> ObjectiveSource:
    return f._follow_model()  # noqa: SLF001


def stream_of(f: Objective, params: PyTree, attached: bool) -> TermStream:
    return TermStream(source_of(f), f.params, params, attached)


@shared_arguments
@interrupts.safe
def objective(
    model: nn.Module,
    data: PyTree,
    loss: Loss | None = None,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    weight: Callable[[PyTree], float | Tensor] | None = None,
    group: Group = None,
    verify: bool | None = None,
    penalty: Penalty | None = None,
) -> Objective:
    """Turn a model and its data into a function `f(params) -> scalar`, for `hvp`, operators or `torch.func`.

    Over many batches, `f` is the loss that one big batch would give: each is weighted by what its loss averages over,
    and a summed loss is summed.

    Args:
        data: One batch, or an iterable of batches that can be read many times, such as a `DataLoader`.
        weight: `weight(batch)`, a number. `f` is then the mean of the batches' losses with these weights.
        group: A `torch.distributed` group. `data` is then this rank's shard, and `f` is the loss on all shards. Every
            rank must make the same calls, with the same parameters and vectors.
        penalty: `penalty(params)`, a scalar that is added once, however the data is cut.

    Returns:
        An `Objective` f. `f.params` holds the model's values, and `f` takes any subset of its keys.

    Raises:
        ValueError: When it is used, if the batches' losses do not add up to that of one big batch.
        TransformError: When it is used on several batches, if BatchNorm in training mode mixes the samples.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randint(2, (5,))
    >>> f = objective(model, [(x[:1], y[:1]), (x[1:], y[1:])])
    >>> torch.allclose(f(f.params), nn.functional.cross_entropy(model(x), y))
    True
    """

    is_alone = group is None and not is_sharded(model)

    def make(params: Selection = params) -> ObjectiveSource:
        bound = BoundModel(model, loss, forward, params, verify)
        if weight is not None and not callable(weight):
            raise TypeError(f"weight is {weight!r}. Pass a function of a batch, such as lambda batch: len(batch[0]).")
        if penalty is not None and not callable(penalty):
            raise TypeError(f"penalty is {penalty!r}. Pass a function of the parameters that returns a scalar.")
        if isinstance(data, Iterator):
            raise TypeError(
                f"data is a one-shot iterator ({type(data).__name__}), but an objective reads its data each time it is "
                f"used. Pass the DataLoader itself, or list(data)."
            )
        read = Batch.read(data, batch_dim) if is_one_batch(data) else data
        if is_alone and isinstance(read, Batch) and read.size == 0:
            raise ValueError("data has no samples, so it has no loss. Pass at least one.")
        return ObjectiveSource(bound, read, batch_dim, weight, penalty)

    ranks = ranks_of(model, group)
    with fail_together(ranks):
        if is_sharded(model):
            sharded = ShardedModel(model, params, group)
            return ShardedObjective(ShardedSource(sharded, [loss, forward, penalty], make, group))
        return Objective(make() if ranks is None else make().in_group(ranks))
