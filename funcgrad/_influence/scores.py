"""`influence`: which training samples made the model answer as it does."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from funcgrad._data.loaders import in_dataset_order
from funcgrad._data.samples import Randomness, SampleGroup, expected_count, is_in_memory
from funcgrad._data.tiny_batches import merge_tiny_batches
from funcgrad._engine.request import SampleRequest
from funcgrad._influence.eval_mode import eval_mode
from funcgrad._influence.inverse import damped_inverse
from funcgrad._influence.ranking import TopInfluence, top_scores
from funcgrad._influence.tokens import TokenDots
from funcgrad._linalg.blocks import BlockDiagonal
from funcgrad._linalg.operator import Operator, matrix_of
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_max_memory
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.memory import ALWAYS_FITS, allocate, free_bytes, require_memory
from funcgrad._runtime.ranks import Group, accepts_group
from funcgrad._runtime.spool import Spool
from funcgrad._samples.dots import Dots
from funcgrad._samples.per_sample import PerSample
from funcgrad._samples.reduction import Reduction
from funcgrad._trees.layouts import split_rows
from funcgrad._trees.tree import PyTree

_VECTORS_OF_A_SOLVE = 10


@shared_arguments
@interrupts.safe
@accepts_group
def influence(
    model: nn.Module,
    data: PyTree,
    queries: PyTree,
    loss: Loss | None = None,
    *,
    measure: Loss | None = None,
    curvature: Operator | None = None,
    damping: float | None = None,
    per_token: bool = False,
    top_k: int | None = None,
    tol: float | None = None,
    max_memory: int | None = None,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> Any:  # A union with TopInfluence would make each caller narrow the type.
    """How much each training sample accounts for each query: `grad measure' (curvature + damping I)^-1 grad loss`.

    A positive score means that training on the sample lowers the query's measure. The training data streams past the
    queries' gradients, and none of its own are held. The model runs in eval mode, so dropout has no effect.

    Args:
        data: The training data: one batch, or batches that can be read many times, such as a `DataLoader`. One
            with `shuffle=True` is read in the order of its data set.
        queries: The Q samples to explain, given as `data` is. In a `group`, all ranks pass the same ones.
        measure: What to explain of a query, written like `loss`, which is its default.
        per_token: Split each score over the sample's tokens, on a last axis: over the terms that `loss` returns, or
            for a scalar loss over the positions of the prediction. Position t of a language model predicts token t + 1.
        top_k: Keep only this many of the largest scores for each query.
        max_memory: Bytes for the queries' gradients. More queries take more passes over the data. None takes a third
            of free memory.

    Returns:
        `(Q, N)`, or `(Q, N, T)` with `per_token`. With `top_k`, a `TopInfluence` with `.scores` and `.indices`.

    Raises:
        ValueError: If `curvature` has other parameters than this call, or dropout stays on in eval mode.
        MemoryError: If the result cannot fit.
        ConvergenceError: If a solve misses `tol`.

    >>> import torch
    >>> x, y = torch.randn(20, 3), torch.randint(2, (20,))
    >>> influence(nn.Linear(3, 2), (x, y), (x[:4], y[:4]), top_k=3).indices.shape
    torch.Size([4, 3])
    """
    of_queries = SampleRequest(chunk_size, randomness, limits_cpu_chunks=True)
    of_data = replace(of_queries, keeps_padding=bool(per_token))
    job = Reduction(model, loss, forward, params, batch_dim, of_data, group, progress, verify, allows_terms=True)
    measure = loss if measure is None else measure
    query_job = Reduction(
        model, measure, forward, params, batch_dim, of_queries, None, False, verify, allows_terms=True
    )
    with eval_mode(model), job.running():
        queries = in_dataset_order(queries, "queries")
        count = expected_count(queries, batch_dim)
        _check(job, count, expected_count(data, batch_dim), top_k, max_memory)
        inverse = damped_inverse(job, data, curvature, damping, tol)
        query_bytes = inverse.shape[0] * job.widest.element_size()
        room = free_bytes(job.widest.device) / 3 if max_memory is None else max_memory
        capacity = max(1, int(min(room // query_bytes, 1 << 30)))
        if job.ranks is not None:
            capacity = min(job.ranks.gather(capacity))
        has_closed_form = all(isinstance(part, BlockDiagonal) for _, part in matrix_of(inverse).parts)
        step = min(capacity, ALWAYS_FITS // query_bytes) if has_closed_form else capacity // _VECTORS_OF_A_SOLVE
        # Several passes read copies, so that each finds the same samples, also if the loader augments them.
        is_one_pass = count is not None and count <= capacity
        spooled = None
        if not (is_one_pass or is_in_memory(data)):
            spool = Spool(min(room, ALWAYS_FITS))
            spooled = [group.kept(spool) for group in merge_tiny_batches(job.groups(data))]
        scores = PerSample()
        indices = PerSample()
        for places, directions in query_grads(query_job, queries, min(capacity, count or capacity)):
            for piece in directions.split(max(1, step)):
                piece.copy_((inverse @ piece.T).T)
            groups = job.groups(data) if spooled is None else (read() for read in spooled)
            chunks = _scores(job, groups, expected_count(data), directions, per_token)
            empty = job.empty(0, 1, len(places))
            if top_k is None:
                found = _all_scores(chunks, empty)
            else:
                found, samples = top_scores(chunks, top_k, empty)
                indices.add(places, samples.T)
            scores.add(places, found.permute(2, 0, 1))
        if not scores.values:
            raise ValueError("queries has no samples, so there is nothing to explain. Pass at least one.")
        result = (scores.joined() if per_token else scores.joined().sum(2)).contiguous()
        return result if top_k is None else TopInfluence(result, indices.joined())


def _check(job: Reduction, queries: int | None, samples: int | None, top_k: int | None, max_memory: int | None) -> None:
    check_max_memory(max_memory)
    if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, numbers.Integral) or top_k < 1):
        raise ValueError(f"top_k is {top_k!r}. Pass a positive int, or None for all scores.")
    if top_k is None and queries and samples:
        size = queries * samples * job.widest.element_size()
        require_memory([(size, job.widest.device)], f"{queries:,} x {samples:,} scores", "Pass top_k=.")


def query_grads(job: Reduction, queries: PyTree, capacity: int) -> Iterator[tuple[list[int], Tensor]]:
    """The gradients of up to `capacity` queries at a time, flat, in one buffer."""
    buffer = allocate((capacity, sum(like.numel() for like in job.likes)), job.widest)
    columns = buffer.split([like.numel() for like in job.likes], 1)
    places: list[int] = []
    for chunk, grads in job.chunks(queries, root="queries"):
        start = 0
        while start < len(chunk.places):
            stop = min(len(chunk.places), start + capacity - len(places))
            for own, out in zip(grads, columns):
                own.part(slice(start, stop)).dense(out[len(places) : len(places) + stop - start])
            places += chunk.places[start:stop]
            start = stop
            if len(places) == capacity:
                yield places, buffer
                places = []
    if places:
        yield places, buffer[: len(places)]


def _scores(
    job: Reduction, groups: Iterable[SampleGroup], expected: int | None, directions: Tensor, per_token: bool
) -> Iterator[tuple[Sequence[int], Tensor]]:
    """One pass over the training data: the indices of each chunk's samples, and scores `(samples, terms, queries)`."""
    stacks = split_rows(directions, [like.shape for like in job.likes])
    for chunk, dots in (TokenDots if per_token else Dots)(job, stacks).of(groups, expected):
        dots = dots.reshape(len(dots), -1, len(directions))
        yield chunk.places, dots if per_token else dots.sum(1, keepdim=True)


def _all_scores(chunks: Iterable[tuple[Sequence[int], Tensor]], empty: Tensor) -> Tensor:
    found = PerSample()
    for places, scores in chunks:
        found.add(places, scores)
    return found.result(empty)
