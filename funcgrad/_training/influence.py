"""`training_influence`: the exact derivative of a trained model's measures in the weight of each training sample."""

import functools
import numbers
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from funcgrad._data import loaders, packing
from funcgrad._data.batch import Batch, is_one_batch
from funcgrad._data.samples import GraphSamples, Samples, expected_count
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.tape import Differentiator
from funcgrad._influence.eval_mode import eval_mode
from funcgrad._influence.scores import query_grads
from funcgrad._model import parameters
from funcgrad._model.bound import BoundModel
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.model_state import as_autograd_input
from funcgrad._model.parameters import Selection
from funcgrad._runtime import autocast, interrupts
from funcgrad._runtime.arguments import check_chunk_size, check_max_memory
from funcgrad._runtime.display import Result
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.memory import ALWAYS_FITS, free_bytes
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import Group, Ranks, accepts_group, checksum
from funcgrad._runtime.spool import Spool
from funcgrad._samples.per_sample import PerSample
from funcgrad._samples.reduction import Reduction
from funcgrad._state.random import RandomState
from funcgrad._state.snapshot import owning_program
from funcgrad._torch import levels, modules
from funcgrad._training.carried_state import CarriedState
from funcgrad._training.checkpoints import StateStore
from funcgrad._training.optimizer import ParameterUpdates, settings_of
from funcgrad._training.passes import BatchPasses
from funcgrad._training.run import TrainingRun
from funcgrad._training.schedule import scheduled_settings
from funcgrad._training.smoothness import SmoothnessCheck
from funcgrad._trees import tree
from funcgrad._trees.layouts import split_rows
from funcgrad._trees.tree import PyTree
from funcgrad._verify.reference import NamedTensors

# Its gradient, the derivatives in the parameters and in up to three moments, a vector and a Hessian product.
_VECTORS_OF_A_QUERY = 7


@dataclass(frozen=True, repr=False)
class TrainingInfluence(Result):
    """The result of `training_influence`."""

    scores: Tensor
    """`(Q, N)`, with the samples in the order that training met them."""
    params: dict[str, Tensor]
    """The trained parameters, by name."""


@shared_arguments
@interrupts.safe
@accepts_group
def training_influence(
    model: nn.Module,
    optimizer: Optimizer,
    batches: Iterable[PyTree],
    queries: PyTree,
    loss: Loss | None = None,
    *,
    measure: Loss | None = None,
    scheduler: LRScheduler | None = None,
    max_grad_norm: float | None = None,
    max_memory: int | None = None,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> TrainingInfluence:
    """Train, and find how much each training sample accounts for each query, by differentiating the whole run.

    Give sample j a weight that multiplies its part of its batch's loss. `scores[q, j]` is minus the derivative in that
    weight, at one, of query q's measure after the last step. So a positive score means that training on the sample
    lowers the measure, and leaving the sample out raises the measure by about its score. Training runs in the model's
    present mode, from its present state, and the queries in eval mode.

    Args:
        optimizer: Any that `optimizer_step` takes, with its present state. It is left as it was.
        batches: One batch for each step: a list, a `DataLoader` or any iterable, which is read once. A sample gets one
            score each time that it comes up.
        queries: The Q samples to explain: one batch, or batches. In a `group`, all ranks pass the same ones.
        measure: What to explain of a query, written like `loss`, which is its default.
        scheduler: A copy of it steps after each step of the optimiser.
        max_grad_norm: Clip each step's gradient, as `torch.nn.utils.clip_grad_norm_` does.
        max_memory: Bytes for checkpoints of the training state. The rest go to an encrypted file. None takes a third of
            free memory.
        params: Names or glob patterns of those to train, or a mapping of values to start from. By default all that are
            trainable and in the optimiser.
        chunk_size: How many queries share one replay of the run. None chooses from free memory.
        group: A `torch.distributed` group. Each step trains on the next batch of every rank as on one batch, and each
            rank gets the scores of its own samples.
        verify: Hold one step against the untouched model, and the scores against one more run with slightly other
            weights: None on the first call of this kind and of this run, True on this call, False never.

    Returns:
        A `TrainingInfluence` with `.scores` `(Q, N)` and the trained `.params`.

    Raises:
        TypeError: If the optimiser or the scheduler cannot be reproduced.
        ValueError: If the loss is neither a mean nor a sum over samples.
        TransformError: If BatchNorm in training mode mixes the samples, or a result depends on state that the
            forward pass has computed from the parameters of earlier steps.

    >>> import torch
    >>> model, x, y = nn.Linear(3, 2), torch.randn(20, 3), torch.randint(2, (20,))
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    >>> training_influence(model, optimizer, [(x[:10], y[:10]), (x[10:], y[10:])], (x[:4], y[:4])).scores.shape
    torch.Size([4, 20])
    """

    def query_gradients(
        values: NamedTensors, carried: CarriedState, capacity: int, verify: bool | None
    ) -> Iterator[tuple[list[int], list[NamedTensors]]]:
        of_query = loss if measure is None else measure
        request = SampleRequest(None, "different", limits_cpu_chunks=True)
        job = Reduction(model, of_query, forward, values, batch_dim, request, None, False, verify, allows_terms=True)
        return _gradients_of(job, carried, queries, capacity)

    def first_query_gradient(values: NamedTensors, carried: CarriedState) -> NamedTensors:
        with RandomState(values.values()).replayed():
            for _, gradients in query_gradients(values, carried, 1, False):
                return gradients[0]
        raise ValueError("queries has no samples, so there is nothing to explain. Pass at least one.")

    ranks = Ranks.of(group, model)
    # Autocast would keep a cast of the parameters of every step.
    with Differentiator(2, create_graph=False).grad_mode(), autocast.without_cast_cache(), owning_program():
        _check(batches, max_grad_norm, max_memory, chunk_size)
        updates = ParameterUpdates(optimizer, model)
        passes = BatchPasses(BoundModel(model, loss, forward, _trained(model, params, updates), verify))
        if ranks is not None:
            state = checksum(tree.tensors(updates.copy_of_state(optimizer)))
            optimizers = {"The optimisers": (settings_of(optimizer), state, max_grad_norm)}
            ranks.require_alike(passes.bound.identity() | optimizers)
        settings = scheduled_settings(optimizer, scheduler)
        start = {name: as_autograd_input(p, False) for name, p in passes.bound.values.items()}
        queries = list(queries) if isinstance(queries, Iterator) else loaders.in_dataset_order(queries, "queries")
        # A mistake in the queries should not wait for the end of training.
        first_query_gradient(start, CarriedState(passes.bound.members))
        room = free_bytes(passes.like.device) / 3 if max_memory is None else max_memory
        with closing(StateStore(room)) as store:
            # A loader's batches are copied, since it may shuffle, augment, or write each into the memory of the last.
            spool = None if isinstance(batches, list) else Spool(min(room, ALWAYS_FITS))
            run = TrainingRun(passes, updates, max_grad_norm, store, spool, ranks)
            with progress_bar(progress, _length(batches), "step") as advance:
                read = _read_batches(batches, batch_dim, may_be_empty=ranks is not None)
                trained = run.train((start, updates.copy_of_state(optimizer)), read, settings, advance)
            if not run.steps:
                raise ValueError("batches is empty, so there is no training to explain. Pass one batch for each step.")
            passes.bound.loss_checks.conclude()
            run.require_exact(functools.partial(first_query_gradient, trained))
            capacity = _capacity(run, trained, chunk_size, expected_count(queries, batch_dim))
            smoothness = SmoothnessCheck(run, trained)
            found = PerSample()
            for places, gradients in query_gradients(trained, run.carried, capacity, verify):
                with progress_bar(progress, len(run.steps), "step back") as advance:
                    derivatives = run.weight_derivatives(gradients, advance)
                found.add(places, -derivatives)
                smoothness.add(gradients, derivatives)
            if verify is not False:
                with progress_bar(progress, len(run.steps), "step of check") as advance:
                    smoothness.warn_if_chaotic(advance)
        passes.verifier.conclude()
        return TrainingInfluence(found.joined(), {name: p.clone() for name, p in trained.items()})


def _check(batches: object, max_grad_norm: object, max_memory: int | None, chunk_size: int | None) -> None:
    check_max_memory(max_memory)
    check_chunk_size(chunk_size)
    if levels.depth():
        raise ValueError("training_influence cannot run inside a torch.func transform. Use optimizer_step there.")
    if max_grad_norm is not None and not (isinstance(max_grad_norm, numbers.Real) and float(max_grad_norm) > 0):
        raise ValueError(f"max_grad_norm is {max_grad_norm!r}. Pass a positive number, or None for no clipping.")
    if isinstance(batches, Samples) or is_one_batch(batches):
        raise TypeError(
            f"batches, a {type(batches).__name__}, is taken for a single batch. Pass a list or a DataLoader with one "
            f"batch for each step, such as [batch] * 100."
        )


def _trained(model: nn.Module, params: Selection, updates: ParameterUpdates) -> dict[str, Tensor]:
    """The values to start from."""
    originals, values = parameters.select(model, params)
    values = {
        updates.first_names[name]: p for name, p in values.items() if params is not None or name in updates.group_of
    }
    if not values:
        raise ValueError("The optimiser has no trainable parameter. Unfreeze some with requires_grad_().")
    for name, p in values.items():
        if name not in updates.group_of:
            raise ValueError(f'params selects "{name}", which the optimiser does not train. Leave it out.')
        if p.is_complex():
            raise TypeError(f'"{name}" is complex, and training_influence needs real parameters. Store it as real.')
        if modules.gradient_hooks(originals.get(name, p)):
            raise ValueError(f'"{name}" has a gradient hook, whose effect on training cannot be followed. Remove it.')
    return values


def _length(batches: Iterable[PyTree]) -> int | None:
    try:
        return len(batches)  # type: ignore[arg-type]
    except TypeError:
        return None


def _read_batches(batches: Iterable[PyTree], batch_dim: PyTree, may_be_empty: bool) -> Iterator[Batch]:
    for number, item in enumerate(loaders.batches_of(batches, "batches")):
        root = f"batches[{number}]"
        if isinstance(item, Samples) and not isinstance(item, GraphSamples):
            raise TypeError(f"{root} is a Samples, but a step runs the model once. Pass a padded batch.")
        batch = item.batch if isinstance(item, GraphSamples) else Batch.read(item, batch_dim, root)
        if batch.size is None or not (batch.size or may_be_empty):
            raise ValueError(f"{root} has no samples. Pass tensors that have them on the axis batch_dim.")
        packing.require_unpacked(batch, root)
        yield batch


def _capacity(run: TrainingRun, params: NamedTensors, chunk_size: int | None, queries: int | None) -> int:
    """How many queries go back through the run together."""
    like = run.passes.like
    size = _VECTORS_OF_A_QUERY * sum(p.numel() for p in params.values()) * like.element_size()
    capacity = chunk_size or max(1, int(min(free_bytes(like.device) / 3 / size, 1 << 20)))
    capacity = min(capacity, queries or capacity)
    return capacity if run.ranks is None else min(run.ranks.gather(capacity))


def _gradients_of(
    job: Reduction, carried: CarriedState, queries: PyTree, capacity: int
) -> Iterator[tuple[list[int], list[NamedTensors]]]:
    """The numbers and the gradients of up to `capacity` queries at a time. Between them the model has its own mode."""
    chunks = query_grads(job, queries, capacity)
    while True:
        with carried.applied(), eval_mode(job.problem.bound.model), job.running():
            chunk = next(chunks, None)
        if chunk is None:
            return
        stacks = split_rows(chunk[1], [like.shape for like in job.likes])
        by_query = zip(*(stack.to(like) for stack, like in zip(stacks, job.likes)))
        yield chunk[0], [dict(zip(job.values, grads)) for grads in by_query]
