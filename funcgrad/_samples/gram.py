"""`grad_gram`: inner products between samples' gradients.

Chunks are gathered into tiles that fit in memory. The first is multiplied with each later one as that is read.
Other pairs, if there are any, are computed again from copies of their batches, with the same dropout masks.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from funcgrad._data.samples import Randomness, expected_count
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
from funcgrad._runtime.ranks import Group
from funcgrad._runtime.spool import Spool
from funcgrad._samples.reduction import Reduction
from funcgrad._torch import matmul
from funcgrad._trees.tree import PyTree

_DEFAULT_MEMORY = 2 << 30
_SLAB_BYTES = 128 << 20
_RUN_BYTES = 4 << 20


class Tile:
    def __init__(self) -> None:
        self.places: list[int] = []
        self.chunks: list[Chunk] = []
        self.held: list[list[ParameterGrads]] | None = []
        self.size = 0

    def rows(self, job: Reduction) -> list[list[ParameterGrads]]:
        """For each run of chunks, the per-sample gradients of each parameter."""
        return self.held or _in_runs([job.again(chunk) for chunk in self.chunks])


def _in_runs(chunks: list[list[ParameterGrads]]) -> list[list[ParameterGrads]]:
    """Join small chunks, since each pair of runs costs some calls for each parameter. Joining pads to the largest."""
    runs: list[list[list[ParameterGrads]]] = []
    count = largest = 0
    for rows in chunks:
        own = sum(t.nbytes for t in tensors_of(_uses(rows))) // rows[0].count
        count, largest = count + rows[0].count, max(largest, own)
        if not runs or count * largest > _RUN_BYTES:
            runs.append([])
            count, largest = rows[0].count, own
        runs[-1].append(rows)
    found = []
    for run in runs:
        counts = [rows[0].count for rows in run]
        uses = joined([Outcome([], _uses(rows)) for rows in run], counts).uses
        found.append(ParameterGrads.each(uses, [own.like for own in run[0]], sum(counts)))
    return found


def _uses(rows: list[ParameterGrads]) -> Uses:
    return [(index, factors) for index, own in enumerate(rows) for factors in own.uses]


@shared_arguments
@interrupts.safe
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
    with job.running(), job.all_reduce_on_exit():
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
        self.blocks: dict[tuple[Tile, Tile], Tensor] = {}

    def tiles(self, data: PyTree, root: str, first: Tile | None, require: Callable[[int], None] | None) -> list[Tile]:
        """Read the data. Each tile is multiplied with `first`, by default the first tile, which alone is kept."""
        tiles = [Tile()]

        def close(tile: Tile) -> None:
            anchor = first or tiles[0]
            tile.held = _in_runs(tile.held or [])
            if anchor is not tile:
                if tile.places and anchor.places:
                    self.blocks[tile, anchor] = self.block(tile.rows(self.job), anchor.rows(self.job))
                tile.held = None

        for chunk, rows in self.job.chunks(data, spool=self.spool, root=root, require=require):
            size = sum(t.nbytes for t in {t.data_ptr(): t for t in tensors_of(chunk.uses)}.values())
            if tiles[-1].places and tiles[-1].size + size > self.tile_bytes:
                close(tiles[-1])
                tiles.append(Tile())
            tile = tiles[-1]
            tile.held = [*(tile.held or ()), list(rows)]
            tile.places += chunk.places
            tile.chunks.append(chunk)
            tile.size += size
        close(tiles[-1])
        return [tile for tile in tiles if tile.places]

    def between(self, data: PyTree, other: PyTree) -> Tensor:
        job = self.job
        # `other` is usually the few samples that a whole dataset is compared with, so it is read first.
        if other is None:
            rows = columns = self.tiles(data, "data", None, lambda count: self.require(count, count))
        else:
            columns = self.tiles(other, "other", None, None)
            width, first = sum(len(tile.places) for tile in columns), columns[0] if columns else Tile()
            rows = self.tiles(data, "data", first, lambda count: self.require(count, width))
        shape = [sum(len(tile.places) for tile in tiles) for tiles in (rows, columns)]
        self.require(*shape)
        gram = job.empty(*shape, *self.pair_shape())
        left = len(columns) - 1 if columns else 0
        with progress_bar(job.progress and left > 0, left, "pass") as advance:
            for j, column in enumerate(columns):
                held, column.held = column.rows(job), None
                start = j if other is None else 0  # A symmetric matrix needs one triangle.
                for row in rows[start:]:
                    block = self.blocks.pop((row, column), None)
                    if block is None:
                        block = self.block(held if row is column else row.rows(job), held)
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

    def block(self, a: list[list[ParameterGrads]], b: list[list[ParameterGrads]]) -> Tensor:
        block = self.job.empty(*(sum(chunk[0].count for chunk in tile) for tile in (a, b))).zero_()
        with without_autocast(block.device):
            for left, right in zip(zip(*a), zip(*b)):
                if any(rows.uses for rows in left) and any(rows.uses for rows in right):
                    _add_products(block, left, left if a is b else right)
        if check := self.job.result_check(self.call):
            with check.running():
                check.gram(a[-1], b[0], block[-1])
        return block


def _add_products(block: Tensor, left: Sequence[ParameterGrads], right: Sequence[ParameterGrads]) -> None:
    """Add one parameter's part, by whichever way multiplies less."""
    size = left[0].size
    pair_cost = max(rows.pair_cost for rows in (*left, *right)) + 4
    terms = [sum(rows.count * rows.terms for rows in side) for side in (left, right)]
    slab = max(1, _SLAB_BYTES // (size * left[0].like.element_size()))
    writes = [sum(rows.count * rows.dense_cost for rows in side) for side in (left, right)]
    row_products = block.numel() * size * left[0].speedup
    if terms[0] * terms[1] * pair_cost < writes[0] + writes[1] * -(-len(block) // slab) + row_products:
        for (i, ours), (j, theirs) in itertools.product(_outers(left), list(_outers(right))):
            part = block[i, j]
            for a, b in itertools.product(ours, theirs):
                part += (
                    term_products(a, b)
                    .reshape(len(part), -1, part.shape[1], b.right.shape[1] // part.shape[1])
                    .sum((1, 3))
                    .to(part)
                )
        return
    for i, first in _slabs(left, slab):
        if left is right and len(first) == len(block):
            lower = first.new_zeros(block.shape)
            matmul.add_own_row_products(lower, first)
            block += (lower.tril() + lower.tril(-1).T).to(block)
            continue
        for j, second in _slabs(right, slab):
            block[i, j] += matmul.linear(first, second).to(block)


def _outers(side: Sequence[ParameterGrads]) -> Iterator[tuple[slice, list[OuterProducts]]]:
    """Runs of samples, with the terms of each run as those of one sample."""
    start = 0
    for rows in side:
        for piece, outers in rows.outers(1024 * rows.terms):
            merged = [OuterProducts(*(t.flatten(0, 1)[None] for t in outer)) for outer in outers]
            yield slice(start + piece.start, start + piece.stop), merged
        start += rows.count


def _slabs(side: Sequence[ParameterGrads], slab: int) -> Iterator[tuple[slice, Tensor]]:
    """Dense gradients, up to `slab` at a time, across chunks."""
    starts = [0, *itertools.accumulate(rows.count for rows in side)]
    buffer = allocate((min(slab, starts[-1]), side[0].size), side[0].like)
    for start in range(0, starts[-1], slab):
        stop = min(start + slab, starts[-1])
        for rows, first in zip(side, starts):
            if (low := max(start, first)) < (high := min(stop, first + rows.count)):
                rows.part(slice(low - first, high - first)).dense(buffer[low - start : high - start])
        yield slice(start, stop), buffer[: stop - start]
