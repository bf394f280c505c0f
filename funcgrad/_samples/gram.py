"""`grad_gram`: inner products between samples' gradients.

Chunks are gathered into tiles that fit in memory. The first is multiplied with each later one as that is read.
Other pairs, if there are any, are computed again from copies of their batches, with the same dropout masks.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from funcgrad._data.samples import Randomness, expected_count, is_in_memory
from funcgrad._data.tiny_batches import merge_tiny_batches
from funcgrad._engine.outcome import Outcome, joined
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import Chunk
from funcgrad._factors.factors import OuterProducts, Uses, tensors_of
from funcgrad._factors.parameter_grads import ParameterGrads, term_products
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_max_memory
from funcgrad._runtime.autocast import without_autocast
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.memory import ALWAYS_FITS, allocate, free_bytes, require_memory
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import Group, accepts_group
from funcgrad._runtime.spool import Spool
from funcgrad._samples.reduction import Reduction
from funcgrad._torch import matmul
from funcgrad._trees.tree import PyTree

_DEFAULT_MEMORY = 2 << 30
_DENSE_BYTES = 128 << 20
"""Of each of the two sets of dense gradients that are multiplied at a time."""
_JOINED_BYTES = 4 << 20
"""Chunks are joined as long as their factors take less than this."""

ChunkGrads = list[ParameterGrads]
"""The gradients of one chunk, or of several that were joined, for each parameter."""


@dataclass(eq=False)
class _Tile:
    """Chunks whose factors fit in memory together."""

    places: list[int] = field(default_factory=list)
    chunks: list[Callable[[], Chunk]] = field(default_factory=list)
    grads: list[ChunkGrads] = field(default_factory=list)
    """Empty once they have been freed."""
    nbytes: int = 0


def _with_small_chunks_joined(chunks: list[ChunkGrads]) -> list[ChunkGrads]:
    """Each pair of chunks costs some calls for each parameter. Joining pads the factors to the largest."""
    runs: list[list[ChunkGrads]] = []
    count = largest = 0
    for grads in chunks:
        own = sum(t.nbytes for t in tensors_of(_uses(grads))) // grads[0].count
        count += grads[0].count
        largest = max(largest, own)
        if not runs or count * largest > _JOINED_BYTES:
            runs.append([])
            count = grads[0].count
            largest = own
        runs[-1].append(grads)
    found = []
    for run in runs:
        counts = [grads[0].count for grads in run]
        uses = joined([Outcome([], _uses(grads)) for grads in run], counts).uses
        found.append(ParameterGrads.each(uses, [own.like for own in run[0]], sum(counts)))
    return found


def _uses(grads: ChunkGrads) -> Uses:
    return [(index, factors) for index, own in enumerate(grads) for factors in own.uses]


@shared_arguments
@interrupts.safe
@accepts_group
def grad_gram(
    model: nn.Module,
    data: PyTree,
    loss: Loss | None = None,
    *,
    other: PyTree = None,
    max_memory: int | None = None,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Group = None,
    progress: bool = False,
    verify: bool | None = None,
) -> Tensor:
    """Inner products of the samples' gradients, `G[i, j] = g_i' g_j`, from factors.

    In a `group`, the result is the block for this rank's own `data` and `other`.

    Args:
        other: The M samples j, given as `data` is. By default `data` itself.
        max_memory: About how many bytes of factors are held at a time. More data takes several passes, over copies
            of its batches, so it may shuffle.

    Returns:
        `(N, N)`, or `(N, M)` against `other`, in float32 or better.

    Raises:
        MemoryError: If the result cannot fit.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randint(2, (5,))
    >>> gram = grad_gram(model, (x, y))
    >>> cosines = gram / gram.diagonal().outer(gram.diagonal()).sqrt()
    >>> cosines.shape
    torch.Size([5, 5])
    """
    request = SampleRequest(chunk_size, randomness)
    job = Reduction(model, loss, forward, params, batch_dim, request, group, progress, verify)
    with job.running():
        gram = Gram(job, max_memory)
        gram.require(expected_count(data) or 0, expected_count(data if other is None else other) or 0)
        return gram.between(data, other)


class Gram:
    """A subclass may give more than one number for a pair of samples."""

    call = "grad_gram"
    remedy = "Use projected_grads, or pass fewer samples as other=."

    def __init__(self, job: Reduction, max_memory: int | None) -> None:
        check_max_memory(max_memory)
        room = min(_DEFAULT_MEMORY, free_bytes(job.widest.device) / 3) if max_memory is None else max_memory
        self.job = job
        self.tile_bytes = room / 2
        self.spool = Spool(ALWAYS_FITS)
        self.blocks: dict[tuple[_Tile, _Tile], Tensor] = {}

    def grads(self, uses: Uses, count: int) -> ChunkGrads:
        """The gradients to multiply, from the factors of a chunk of `count` samples."""
        return self.job.grads(uses, count)

    def recomputed(self, tile: _Tile) -> list[ChunkGrads]:
        chunks = []
        for read in tile.chunks:
            chunk = read()
            with self.job.users_autocast():
                chunks.append(self.grads(self.job.problem.again(chunk), len(chunk.places)))
        return _with_small_chunks_joined(chunks)

    def tiles(self, data: PyTree, root: str, first: _Tile | None, require: Callable[[int], None] | None) -> list[_Tile]:
        """Read the data. Each tile is multiplied with `first`, by default the first tile, which alone is kept."""
        tiles = [_Tile()]
        kept = first or tiles[0]

        def close(tile: _Tile) -> None:
            tile.grads = _with_small_chunks_joined(tile.grads)
            if tile is not kept:
                if tile.places and kept.places:
                    self.blocks[tile, kept] = self.block(tile.grads, kept.grads)
                tile.grads = []

        groups = merge_tiny_batches(self.job.groups(data, root, require))
        if not is_in_memory(data):
            # The first layer's factors share memory with the batch, which the loader may overwrite.
            groups = (group.kept(Spool(math.inf))() for group in groups)
        for chunk in self.job.tracked(self.job.problem.chunks(groups), expected_count(data)):
            nbytes = sum(t.nbytes for t in {t.data_ptr(): t for t in tensors_of(chunk.uses)}.values())
            if tiles[-1].places and tiles[-1].nbytes + nbytes > self.tile_bytes:
                close(tiles[-1])
                tiles.append(_Tile())
            tile = tiles[-1]
            tile.grads.append(self.grads(chunk.uses, len(chunk.places)))
            tile.places += chunk.places
            tile.chunks.append(chunk.kept(self.spool))
            tile.nbytes += nbytes
        close(tiles[-1])
        return [tile for tile in tiles if tile.places]

    def between(self, data: PyTree, other: PyTree) -> Tensor:
        job = self.job
        # `other` is usually the few samples that a whole dataset is compared with, so it is read first.
        if other is None:
            rows = columns = self.tiles(data, "data", None, lambda count: self.require(count, count))
        else:
            columns = self.tiles(other, "other", None, None)
            width = sum(len(tile.places) for tile in columns)
            first = columns[0] if columns else _Tile()
            rows = self.tiles(data, "data", first, lambda count: self.require(count, width))
        shape = [sum(len(tile.places) for tile in tiles) for tiles in (rows, columns)]
        self.require(*shape)
        gram = job.empty(*shape, *self.pair_shape())
        left = len(columns) - 1 if columns else 0
        with progress_bar(job.progress and left > 0, left, "pass") as advance:
            for j, column in enumerate(columns):
                held = column.grads or self.recomputed(column)
                column.grads = []
                start = j if other is None else 0  # A symmetric matrix needs one triangle.
                for row in rows[start:]:
                    block = self.blocks.pop((row, column), None)
                    if block is None:
                        block = self.block(held if row is column else self.recomputed(row), held)
                    at = [torch.tensor(tile.places, device=gram.device) for tile in (row, column)]
                    gram[at[0][:, None], at[1]] = block
                    if other is None:
                        mirrored = self.mirrored(block)
                        gram[at[1][:, None], at[0]] = (block + mirrored).div_(2) if row is column else mirrored
                advance(int(j > 0))
        return gram

    def pair_shape(self) -> list[int]:
        """The shape of the result for one pair of samples."""
        return []

    def require(self, rows: int, columns: int) -> None:
        size = rows * columns * math.prod(self.pair_shape()) * self.job.widest.element_size()
        require_memory([(size, self.job.widest.device)], f"Products of {rows:,} with {columns:,} samples", self.remedy)

    def mirrored(self, block: Tensor) -> Tensor:
        """The block with the two sets of samples exchanged."""
        return block.T

    def block(self, a: list[ChunkGrads], b: list[ChunkGrads]) -> Tensor:
        block = self.job.empty(*(sum(chunk[0].count for chunk in tile) for tile in (a, b))).zero_()
        with without_autocast(block.device):
            for left, right in zip(zip(*a), zip(*b)):
                if any(grads.uses for grads in left) and any(grads.uses for grads in right):
                    _add_products(block, left, left if a is b else right)
        if check := self.job.result_check(self.call):
            with check.running():
                check.gram(a[-1], b[0], block[-1])
        return block


def _add_products(block: Tensor, left: Sequence[ParameterGrads], right: Sequence[ParameterGrads]) -> None:
    """Add one parameter's part, by whichever way multiplies less."""
    size = left[0].size
    pair_cost = max(grads.pair_cost for grads in (*left, *right)) + 4
    terms = [sum(grads.count * grads.terms for grads in side) for side in (left, right)]
    step = max(1, _DENSE_BYTES // (size * left[0].like.element_size()))
    writes = [sum(grads.count * grads.dense_cost for grads in side) for side in (left, right)]
    dense_product = block.numel() * size * left[0].speedup
    if terms[0] * terms[1] * pair_cost < writes[0] + writes[1] * -(-len(block) // step) + dense_product:
        for (i, ours), (j, theirs) in itertools.product(_outers(left), list(_outers(right))):
            part = block[i, j]
            for a, b in itertools.product(ours, theirs):
                by_sample = len(part), -1, part.shape[1], b.right.shape[1] // part.shape[1]
                part += term_products(a, b).reshape(by_sample).sum((1, 3)).to(part)
        return
    for i, first in _dense_slices(left, step):
        if left is right and len(first) == len(block):
            lower = first.new_zeros(block.shape)
            matmul.add_own_row_products(lower, first)
            block += (lower.tril() + lower.tril(-1).T).to(block)
            continue
        for j, second in _dense_slices(right, step):
            block[i, j] += matmul.linear(first, second).to(block)


def _outers(side: Sequence[ParameterGrads]) -> Iterator[tuple[slice, list[OuterProducts]]]:
    """Slices of the samples, with all outer products of a slice as those of one sample."""
    start = 0
    for grads in side:
        for piece, outers in grads.outers(1024 * grads.terms):
            merged = [OuterProducts(*(t.flatten(0, 1)[None] for t in outer)) for outer in outers]
            yield slice(start + piece.start, start + piece.stop), merged
        start += grads.count


def _dense_slices(side: Sequence[ParameterGrads], step: int) -> Iterator[tuple[slice, Tensor]]:
    """Dense gradients, up to `step` at a time, across chunks."""
    starts = [0, *itertools.accumulate(grads.count for grads in side)]
    buffer = allocate((min(step, starts[-1]), side[0].size), side[0].like)
    for start in range(0, starts[-1], step):
        stop = min(start + step, starts[-1])
        for grads, first in zip(side, starts):
            if (low := max(start, first)) < (high := min(stop, first + grads.count)):
                grads.part(slice(low - first, high - first)).dense(buffer[low - start : high - start])
        yield slice(start, stop), buffer[: stop - start]
