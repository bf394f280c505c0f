"""One pass over an objective's data, as terms with weights."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace

from torch import Tensor

from funcgrad._curvature import weights
from funcgrad._curvature.terms import Term
from funcgrad._curvature.weights import BatchWeight, BatchWeights, LossKind
from funcgrad._data.batch import Batch
from funcgrad._data.samples import stream_batches
from funcgrad._engine.batch_losses import BatchLossCheck
from funcgrad._engine.batch_statistics import BatchNormCheck
from funcgrad._engine.forward_passes import pinned
from funcgrad._engine.plan import Attempt
from funcgrad._engine.runner import Runner, function_evaluated
from funcgrad._engine.verification import RouteResult, Verifier
from funcgrad._errors import TransformError
from funcgrad._model.bound import BoundModel, Evaluation
from funcgrad._model.counts import CountRecorder
from funcgrad._model.model_state import as_autograd_input
from funcgrad._model.parameters import check_value
from funcgrad._rules import checkpoint, scope
from funcgrad._runtime.ranks import Ranks
from funcgrad._runtime.spool import Spool
from funcgrad._torch.noise_modes import PinnedNoise
from funcgrad._trees.tree import PyTree, matching_name, with_matching_names

Penalty = Callable[[dict[str, Tensor]], Tensor]

_NO_SAMPLES = "data gave no samples. Pass a DataLoader or a list of batches, which can be read many times."
_SLICE = 8
_MIXING = "several batches do not add up to one big batch"


@dataclass(frozen=True)
class ObjectiveSource:
    """What an objective is made of."""

    bound: BoundModel
    data: Batch | Iterable[PyTree]
    batch_dim: PyTree
    weight: Callable[[PyTree], object] | None
    penalty: Penalty | None = None
    ranks: Ranks | None = None
    leads: bool = True
    """Whether this rank counts a penalty that is added to a sum."""
    is_whole: bool = False
    """Whether a group's data is a single batch on a single rank, so that it needs no weight."""
    kind: LossKind | None = None
    """What the ranks of a group have agreed on. Each pass checks its own batches against it."""

    def batches(self) -> Iterator[Batch]:
        if isinstance(self.data, Batch):
            return iter([] if self.data.size == 0 else [self.data])
        return stream_batches(self.data, self.batch_dim)

    def batch_count(self) -> int | None:
        try:
            return 1 if isinstance(self.data, Batch) else len(self.data)  # type: ignore[arg-type]
        except TypeError:
            return None

    def kind_of_loss(self, batches: Iterable[Batch]) -> LossKind | None:
        """As the first batch with something to add up shows it."""
        weigher = BatchWeights(self.bound, self.bound.values, BatchNormCheck(self.bound, _MIXING))
        for batch in batches:
            weigher.weigh(batch, among_others=False)
            if weigher.kind is not None:
                break
        return weigher.kind

    def is_summed(self) -> bool:
        """Whether the loss adds up its samples. One that is neither a sum nor a mean does not."""

        def read() -> bool:
            if self.weight is not None:
                return False
            try:
                kind = self.kind_of_loss(part for batch in self.batches() for part in slices(batch))
            except (ValueError, TransformError):
                return False
            return kind is not None and not kind.is_mean

        return any(self.ranks.gather(read())) if self.ranks else read()

    def in_group(self, ranks: Ranks) -> "ObjectiveSource":
        """With what the ranks agree on for the batches' weights. A shard may be empty, or unable to tell."""
        ranks.require_alike(self.bound.identity())
        counts = ranks.gather(len(list(itertools.islice(self.batches(), 2))))
        if not any(counts):
            raise ValueError(_NO_SAMPLES)
        if sum(counts) == 1 or self.weight is not None:
            return replace(self, ranks=ranks, is_whole=sum(counts) == 1)
        found = ranks.gather(self.kind_of_loss(self.batches()))
        leader = next((rank for rank, kind in enumerate(found) if kind is not None), None)
        if leader is None:
            raise ValueError(f"No batch has anything to add up, so a mean cannot be told from a sum. {weights.REMEDY}")
        if len({kind.is_mean for kind in found if kind is not None}) > 1:
            raise ValueError("The loss is a mean on some ranks of the group and a sum on others. Use one loss on all.")
        return replace(self, ranks=ranks, kind=found[leader], leads=leader == ranks.rank)


def slices(batch: Batch) -> Iterator[Batch]:
    """A few samples at a time, for calls whose memory does not depend on the size of a batch."""
    size = batch.size
    if size is None:
        return iter([batch])
    return (batch.part(start, min(start + _SLICE, size)) for start in range(0, size, _SLICE))


def check_params(params: PyTree, defaults: Mapping[str, Tensor]) -> None:
    if not isinstance(params, Mapping):
        raise TypeError(
            f"params is a {type(params).__name__}. Pass a dict like f.params, or unravel(params, f.params)."
        )
    for given, value in params.items():
        if (name := matching_name(given, defaults)) not in defaults:
            raise ValueError(f'params has "{name}", which f.params does not. Select it with objective(..., params=).')
        check_value(name, value, defaults[name])


class TermStream:
    """The objective is the weighted sum of the terms, over `divisor()`. `defaults` completes `params`."""

    def __init__(self, source: ObjectiveSource, defaults: dict[str, Tensor], params: PyTree, attached: bool) -> None:
        self.source = source
        self.defaults = defaults
        self.attached = attached
        self.model = source.bound.model
        self.verifier = Verifier(source.bound)
        self.total: float | None = None
        """The sum of the weights, if the loss is a mean over several batches."""
        self.batch_norm_check: BatchNormCheck | None = None
        check_params(params, defaults)
        self.params = defaults | with_matching_names(params, defaults)

    def all_reduce(self, sums: Sequence[Tensor], same: Sequence[Tensor] = ()) -> None:
        """Once this stream is read, add up `sums` and the weights over a group, whose ranks must agree on `same`."""
        if self.source.ranks is not None:
            total = self.source.ranks.add_up(sums, self.total or 0, same=same, what="The parameters or vectors")
            self.total = None if self.total is None else total

    def divisor(self) -> float:
        if self.total == 0:
            raise ValueError(
                "Every batch has weight zero, so there is no mean loss. Check that not all labels are ignored."
            )
        return 1.0 if self.total is None else self.total

    def completed(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        params = with_matching_names(params, self.defaults)
        return {
            name: params[name] if name in params else as_autograd_input(p, self.attached).view_as(p)
            for name, p in self.defaults.items()
        }

    def __iter__(self) -> Iterator[Term]:
        for number, term in enumerate(self.batch_terms()):
            yield term
            if not number:
                BatchLossCheck(self.source.bound, self.verifier.kind_of_model).require_loss(term.batch)
        self.source.bound.loss_checks.conclude()
        self.verifier.conclude()
        if self.source.penalty is not None:
            # Under a mean, each rank adds its own share of the weight, and the shares add up to one.
            leads = self.source.ranks.rank == 0 if self.source.ranks else True
            if weight := float(leads) if self.total is None else self.total:
                yield PenaltyTerm(self, self.source.penalty, weight)

    def batch_terms(self) -> Iterator["BatchTerm"]:
        source, batches = self.source, self.source.batches()
        # A loader may write each batch into the memory of the last, so what is read ahead is copied.
        may_be_reused = not isinstance(source.data, Batch | list | tuple)
        first = list(itertools.islice(map(Batch.cloned, batches) if may_be_reused else batches, 2))
        if not first and source.ranks is None:
            raise ValueError(_NO_SAMPLES)
        if source.is_whole or (len(first) == 1 and source.ranks is None):
            yield from (BatchTerm(self, batch) for batch in first)
            return
        self.batch_norm_check = BatchNormCheck(source.bound, _MIXING)
        if source.weight is not None:
            terms = (BatchTerm(self, b, weights.given(source.weight, b)) for b in _drained(first, batches))
            yield from self.averaged(terms)
            return
        weigher = BatchWeights(source.bound, self.params, self.batch_norm_check, kind=source.kind)
        weighed = weigher.weighed(_drained(first, batches))
        head = list(itertools.islice(weighed, 1))
        if weigher.kind is None or weigher.kind.is_mean:
            yield from self.averaged(BatchTerm(self, b, w.weight, w) for b, w in itertools.chain(head, weighed))
        else:
            yield from self.summed((batch for batch, _ in itertools.chain(head, weighed)), weigher)

    def averaged(self, terms: Iterable["BatchTerm"]) -> Iterator["BatchTerm"]:
        self.total = 0.0
        for term in terms:
            yield term
            self.total += term.weight

    def summed(self, batches: Iterator[Batch], weigher: BatchWeights) -> Iterator["BatchTerm"]:
        """Each batch's loss has the penalty in it, so all but one of those are taken out again.

        For any batch a, the penalty is 2 loss(a) - loss(a + a).
        """
        extra = -int(self.source.leads)
        part = None
        for batch in batches:
            if weigher.has_penalty and part is None:
                part = next(slices(batch)).cloned()
            yield BatchTerm(self, batch)
            extra += 1
        if part is not None and extra:
            yield BatchTerm(self, part, -2.0 * extra, noise=weigher.forward.noise)
            yield BatchTerm(self, part.joined(part), float(extra), noise=weigher.forward.noise)


def _drained(seen: list[Batch], more: Iterator[Batch]) -> Iterator[Batch]:
    while seen:
        yield seen.pop(0)
    yield from more


@dataclass
class BatchTerm(Term):
    """The loss of one batch. With `counted`, its weight is read off its own forward pass."""

    stream: TermStream
    batch: Batch
    weight: float = 1.0
    counted: BatchWeight | None = None
    noise: PinnedNoise | None = None
    """For the terms that take a penalty out of a sum, whose losses must cancel."""

    @contextmanager
    def evaluated(self, attempt: Attempt, params: Mapping[str, Tensor]) -> Iterator[Evaluation]:
        stream = self.stream
        runner = Runner(stream.source.bound, stream.attached, stream.batch_norm_check)
        counted = self.counted
        params = stream.completed(params)
        with ExitStack() as stack:
            if self.noise is not None:
                stack.enter_context(pinned(self.noise))
                stack.enter_context(scope.changed(rules=checkpoint.without_checkpoints()))
            recorder = CountRecorder(
                self.batch.size or 0, {key.kind for key in itertools.islice(counted.units if counted else (), 1)}
            )
            with recorder.recording(), runner.evaluated(attempt, self.batch, params) as evaluation:
                if counted is not None:
                    self.weight = counted.read_from(recorder.counts())
                yield evaluation

    def verification_error(self, result: RouteResult) -> str | None:
        return self.stream.verifier.verification_error(result, self.batch)

    def kept(self, spool: Spool) -> Callable[[], Term]:
        stream, batch, others = self.stream, self.batch.kept(spool), (self.weight, self.counted, self.noise)
        return lambda: BatchTerm(stream, batch(), *others)


@dataclass
class PenaltyTerm(Term):
    """The objective's `penalty`. One that reads the model's own parameters gets the given values there too."""

    stream: TermStream
    penalty: Penalty
    weight: float

    def evaluated(self, attempt: Attempt, params: Mapping[str, Tensor]) -> AbstractContextManager[Evaluation]:
        stream, bound = self.stream, self.stream.source.bound
        values = stream.completed(params)
        given = {id(bound.originals[name]): p for name, p in values.items()}
        call = lambda: self.penalty(values)
        return function_evaluated(attempt, call, "penalty(params)", [self.penalty, bound.model], given, stream.attached)
