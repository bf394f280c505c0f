"""The blocks of `flex_attention`: those that a `BlockMask` keeps, with a `score_mod` and a `mask_mod` applied.

The notation is that of `attention_derivatives`. A *tile* is one entry of the BlockMask, and a block takes the tiles
that its queries see. The axes that vmap has folded in count as *samples*, and (B, H) as the heads of one sample.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.attention_blocks import Broadcast, unexpanded
from funcgrad._primitives.attention_derivatives import AttentionInputs, BlockDerivatives, QueryBlock, Weights
from funcgrad._primitives.kernel import BatchedKernel, Tensors, spread
from funcgrad._runtime import tuning
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import levels

EMPTY, PARTIAL, FULL = 0, 1, 2
"""The kinds of tile. Only in a partial one does `mask_mod` decide."""

_KEPT_PER_QUERY = 1024
"""A block's mask is kept for later stages if it has at most this many entries for each query of each sample."""

Mod = Callable[..., Tensor]
"""A function of the scalars (score, b, h, q_idx, kv_idx), and then of the tensors that it captures."""


def apply_mod(mod: Mod, scores: Tensor, positions: Sequence[Tensor], captured: Sequence[Tensor]) -> Tensor:
    """The mod at each entry of `scores`, `(samples, heads, queries, keys)`. Each of `captured` has a sample axis.

    `positions` are b and h for each head, q_idx and kv_idx.
    """
    shared = (None,) * len(captured)
    for in_dims in [(0, None, None, None, 0), (0, None, None, 0, None), (0, 0, 0, None, None)]:
        mod = torch.vmap(mod, in_dims + shared)
    if len(scores) == 1:
        return mod(scores[0], *positions, *(t[0] for t in captured))[None]
    return torch.vmap(mod, (0, None, None, None, None) + (0,) * len(captured))(scores, *positions, *captured)


@dataclass(frozen=True)
class TileKinds(BatchedKernel):
    """(keys' indices, the tensors that `mask_mod` captures) -> the kinds that it gives, a row of tiles at a time.

    As in stock torch, a tile that reaches beyond an edge is not full.
    """

    mask_mod: Mod
    shape: tuple[int, int, int, int]
    """(B, H, L, S)"""
    tile: tuple[int, int]

    def formula(self, *inputs: Tensor) -> tuple[Tensor]:
        batch, heads, rows, columns = self.shape
        height, width = self.tile
        samples = inputs[0].shape[:-1]
        keys, *captured = (t.reshape(samples.numel(), *t.shape[len(samples) :]) for t in inputs)
        flat_heads = torch.arange(batch * heads, device=keys.device)
        kinds = []
        for queries in torch.arange(rows, device=keys.device).split(height):
            scores = keys.new_zeros(()).expand(len(keys), batch * heads, len(queries), columns)
            positions = flat_heads // heads, flat_heads % heads, queries, keys[0]
            seen = unexpanded(apply_mod(self.mask_mod, scores, positions, captured))
            some, every = (
                F.pad(t, (0, -columns % width)).unflatten(2, (-1, width)) for t in (seen.any(2), seen.all(2))
            )
            kinds.append(some.any(3).to(torch.int8) + (every.all(3) & (len(queries) == height)))
        stacked = torch.stack(kinds, 2).expand(len(keys), batch * heads, -1, -1)
        return (stacked.reshape(*samples, batch, heads, *stacked.shape[2:]).clone(),)


@dataclass(frozen=True)
class FlexAttention(BlockDerivatives):
    """A function of (query, key, value, kinds of tiles, the tensors that `mask_mod` captures, those of `score_mod`).

    The first three are `(B, H, length, features)`, and the kinds broadcast to `(B, H, tiles down, tiles across)`.
    """

    tile: tuple[int, int]
    mask_mod: Mod | None
    mask_tensors: int
    score_mod: Mod | None
    statistics: bool
    kept_masks: dict[Hashable, Tensor] = field(default_factory=dict, compare=False, repr=False)
    """Blocks' masks that an earlier stage has made, as they can cost more than the products of a narrow block."""

    def has_statistics(self) -> bool:
        return self.statistics

    def formula(self, *inputs: Tensor) -> Tensor:
        query, _, value = inputs[:3]
        layout = _BlockLayout(self, inputs)
        q, k, v = (t.reshape(-1, *t.shape[-2:]).to(wide_dtype(t.dtype)) for t in inputs[:3])
        outputs = []
        for region in layout.regions(tuning.FLEX_QUERIES.on(q.device), None):
            block = region.block
            s = (q[block.queries] * self.scale) @ k[block.keys].mT
            hidden = F.pad(layout.hidden(region), (region.masked.start, s.shape[2] - region.masked.stop))
            if self.score_mod is not None:
                # The mod may have no derivative where it is masked.
                s = layout.modified(region, s.masked_fill(hidden, 0), layout.of_score_mod(inputs, region))
            s = s.masked_fill(hidden, -math.inf)
            largest = s.detach().amax(-1, keepdim=True)
            sees_no_key = largest.isneginf()
            shift = largest.masked_fill(sees_no_key, 0)
            weights = (s - shift).exp()
            total = weights.sum(-1, keepdim=True) + sees_no_key
            output = weights @ v[block.keys] / total
            if self.statistics:
                output = torch.cat([output, (total.log() + shift).masked_fill(sees_no_key, -math.inf), largest], -1)
            outputs.append(output)
        output = torch.cat(outputs, 1).reshape(*query.shape[:-1], -1)
        return output if self.statistics else output.to(value.dtype)

    def weights(
        self, operands: AttentionInputs, inputs: Tensors, tangents: Tensors, sums: Tensors
    ) -> Iterator[Weights]:
        layout = _BlockLayout(self, inputs)
        differentiates = any(t is not None for t in (*tangents, *sums))
        device = operands.q.device
        # Each block makes a whole gradient of what the mod captures, so a bias with an entry for each score needs few.
        largest = max((t.numel() // layout.samples for t in inputs[layout.first_of_score_mod :]), default=0)
        scores = max(tuning.FLEX_SCORES.on(device), largest // 8)
        rows = max(tuning.FLEX_QUERIES.on(device), largest // 8 // (layout.heads * operands.k.shape[1]))
        for region in layout.regions(rows, scores):
            z = operands.scores(region.block)
            hidden = layout.kept_hidden(region)
            if self.score_mod is None:
                z[..., region.masked].masked_fill_(hidden, -math.inf)
                yield Weights(region.block, *self.softmax(z, differentiates))
                continue
            captured, captured_tangents, captured_sums = (
                layout.of_score_mod(t, region) for t in (inputs, tangents, sums)
            )
            leaves = [
                t.detach().requires_grad_(tangent is not None or total is not None)
                for t, tangent, total in zip(captured, captured_tangents, captured_sums)
            ]
            with torch.set_grad_enabled(differentiates):
                s = layout.modified(region, z.requires_grad_(differentiates), leaves)
            graph = _ScoreGraph(s, [z, *leaves], captured_tangents, captured_sums)
            p, _, statistics = self.softmax(_filled(s.detach(), region.masked, hidden, -math.inf), differentiates)
            yield _ModifiedWeights(region, p, statistics, hidden, graph)

    def softmax(self, s: Tensor, differentiates: bool) -> tuple[Tensor, None, Tensor | None]:
        """P, M and the statistics."""
        largest = s.amax(-1, keepdim=True)
        p = s.softmax(-1).masked_fill_(largest.isneginf(), 0)
        if differentiates or not self.statistics:
            return p, None, None
        return p, None, torch.cat([s.logsumexp(-1, keepdim=True), largest], -1)


class _Region(NamedTuple):
    """A block, and where it lies. It has whole samples, or some heads of one."""

    block: QueryBlock
    samples: slice
    heads: slice
    """Indices among the heads of one sample."""
    queries: Tensor
    keys: Tensor
    masked: slice
    """The slice of its keys outside which all tiles are full."""


class _BlockLayout:
    """How one call is cut into blocks, and the mods on each."""

    def __init__(self, settings: FlexAttention, inputs: Tensors) -> None:
        query, key, _, kinds = inputs[:4]
        self.settings = settings
        self.inputs = inputs
        self.first_of_score_mod = 4 + settings.mask_tensors
        self.sample_axes = query.ndim - 4
        self.samples = query.shape[:-4].numel()
        self.heads = query.shape[-4:-2].numel()
        heads = torch.arange(self.heads, device=query.device)
        self.b = heads // query.shape[-3]
        self.h = heads % query.shape[-3]
        self.queries = torch.arange(query.shape[-2], device=query.device)
        self.keys = torch.arange(key.shape[-2], device=query.device)
        self.kinds = Broadcast(kinds, query.shape[:-2])
        # Under a vmap that varies the kinds they cannot be read, and no tile is skipped.
        known = PARTIAL if levels.is_batched(kinds) else levels.as_list(unexpanded(kinds))
        table = np.broadcast_to(np.array(known, np.int8), (*query.shape[:-2], *kinds.shape[-2:]))
        self.host_kinds = table.reshape(self.samples, self.heads, *kinds.shape[-2:])

    def regions(self, rows: int, scores: int | None) -> Iterator[_Region]:
        """With this many queries, and as many heads as keep a block within `scores`, or all."""
        height, width = self.settings.tile
        for start in range(0, len(self.queries), rows):
            span = slice(start, min(start + rows, len(self.queries)))
            kinds = self.host_kinds[:, :, span.start // height : (span.stop - 1) // height + 1]
            columns = min(max(kinds.any((0, 1, 2)).sum(), 1) * width, len(self.keys))
            most = self.samples * self.heads if scores is None else scores // ((span.stop - start) * int(columns))
            for samples, heads in self.groups(max(most, 1)):
                yield self.region(samples, heads, span, kinds[samples, heads])

    def groups(self, most: int) -> Iterator[tuple[slice, slice]]:
        samples = max(most // self.heads, 1)
        heads = min(most, self.heads)
        for sample, head in itertools.product(range(0, self.samples, samples), range(0, self.heads, heads)):
            yield slice(sample, min(sample + samples, self.samples)), slice(head, min(head + heads, self.heads))

    def region(self, samples: slice, heads: slice, rows: slice, kinds: np.ndarray) -> _Region:
        width = self.settings.tile[1]
        # Queries that see nothing get one tile, which is then masked.
        tiles = np.flatnonzero(kinds.any((0, 1, 2))).tolist() or [0]
        runs = [self.keys[tile * width : (tile + 1) * width] for tile in tiles]
        if tiles[-1] - tiles[0] < len(tiles):
            columns: slice | Tensor = slice(tiles[0] * width, (tiles[-1] + 1) * width)
            keys = self.keys[columns]
        else:
            columns = keys = torch.cat(runs)
        partial = np.flatnonzero((kinds[..., tiles] != FULL).any((0, 1, 2))).tolist()
        masked = slice(partial[0] * width, min((partial[-1] + 1) * width, len(keys))) if partial else slice(0, 0)
        flat_heads = slice(samples.start * self.heads + heads.start, (samples.stop - 1) * self.heads + heads.stop)
        return _Region(QueryBlock(flat_heads, rows, columns), samples, heads, self.queries[rows], keys, masked)

    def for_samples(self, tensors: Tensors, region: _Region) -> Tensors:
        shaped = [None if t is None else t.reshape(self.samples, *t.shape[self.sample_axes :]) for t in tensors]
        return [None if t is None else t[region.samples] for t in shaped]

    def of_score_mod(self, tensors: Tensors, region: _Region) -> Tensors:
        """From one tensor or None for each input, those that belong to what `score_mod` captures."""
        return self.for_samples(tensors[self.first_of_score_mod :], region)

    def modified(self, region: _Region, z: Tensor, captured: Tensors) -> Tensor:
        """`score_mod` of a block's scores."""
        assert self.settings.score_mod is not None
        positions = self.b[region.heads], self.h[region.heads], region.queries, region.keys
        scores = z.unflatten(0, (-1, len(positions[0])))
        return apply_mod(self.settings.score_mod, scores, positions, captured).flatten(0, 1).to(z.dtype)

    def kept_hidden(self, region: _Region) -> Tensor:
        """`hidden`, for plain tensors."""
        # Stages may lie under different vmaps, which the shape and the strides tell apart.
        folding = self.inputs[0].shape, *(t.stride() for t in self.inputs[3 : self.first_of_score_mod])
        key = folding, *((part.start, part.stop) for part in (region.block.heads, region.block.rows))
        if (hidden := self.settings.kept_masks.get(key)) is None:
            hidden = self.hidden(region)
            if hidden.numel() <= _KEPT_PER_QUERY * len(region.queries) * (region.samples.stop - region.samples.start):
                self.settings.kept_masks[key] = hidden
        return hidden

    def hidden(self, region: _Region) -> Tensor:
        """Where a query does not see a key, among those that are `masked`. It broadcasts over heads."""
        keys = region.keys[region.masked]
        if self.settings.mask_mod is None or not len(keys):
            return keys.new_zeros(1, 1, len(keys), dtype=torch.bool)
        positions = self.b[region.heads], self.h[region.heads], region.queries, keys
        shape = region.samples.stop - region.samples.start, *map(len, positions[1:])
        captured = self.for_samples(self.inputs[4 : self.first_of_score_mod], region)
        seen = unexpanded(apply_mod(self.settings.mask_mod, keys.new_zeros(()).expand(shape), positions, captured))
        seen = seen[0] if seen.shape[:2] == (1, 1) else seen.expand(shape).flatten(0, 1)
        height, width = self.settings.tile
        first_row = region.block.rows.start // height
        tile_rows = slice(first_row, (region.block.rows.stop - 1) // height + 1)
        kinds = self.kinds[QueryBlock(region.block.heads, tile_rows, keys // width)]
        if kinds.shape[1] > 1:
            kinds = kinds.index_select(1, region.queries // height - first_row)
        return kinds + seen < FULL


def _filled(scores: Tensor, masked: slice, hidden: Tensor, value: float) -> Tensor:
    """A copy with this value at the hidden places."""
    scores = scores.clone(memory_format=torch.contiguous_format)
    scores[..., masked].masked_fill_(hidden, value)
    return scores


class _ScoreGraph(NamedTuple):
    """S in plain autograd, as a function of `leaves`: Z, then the tensors that `score_mod` captures."""

    s: Tensor
    leaves: Tensors
    captured_tangents: Tensors
    captured_sums: Tensors


class _ModifiedWeights(Weights):
    """f is `score_mod`. Where a key is hidden its derivatives are set to zero, as they may be NaN there."""

    def __init__(
        self, region: _Region, p: Tensor, statistics: Tensor | None, hidden: Tensor, graph: _ScoreGraph
    ) -> None:
        super().__init__(region.block, p, None, statistics)
        self.masked = region.masked
        self.hidden = hidden
        self.graph = graph
        self.tangents: Tensors = []

    def pushforward(self, dz: Tensor) -> Tensor:
        # J' T is linear in T, and its own pullback applies J.
        self.tangents = [dz, *self.graph.captured_tangents]
        t = torch.zeros_like(dz).requires_grad_()
        grads = _gradients([self.graph.s], [t], self.graph.leaves, create_graph=True)
        return self.visible(_gradients(grads, self.tangents, [t])[0])

    def pullback(self, t: Tensor) -> Tensor:
        return self.accumulate(_gradients([self.graph.s], [t], self.graph.leaves))

    def curvature(self, t: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        # The tangent of J' T is J' dT + H(T) dZ, and H(T) is symmetric.
        grads = _gradients([self.graph.s], [t], self.graph.leaves, create_graph=True)
        tangent = self.accumulate(_gradients([self.graph.s, *grads], [dt, *self.tangents], self.graph.leaves))
        return self.visible(grads[0]), tangent

    def accumulate(self, grads: Tensors) -> Tensor:
        """Add up the gradients of the captured tensors, and give that of Z."""
        for total, grad in zip(self.graph.captured_sums, grads[1:]):
            if total is not None and grad is not None:
                total.add_(grad)
        return self.visible(grads[0])

    def visible(self, scores: Tensor | None) -> Tensor:
        return torch.zeros_like(self.p) if scores is None else _filled(scores.detach(), self.masked, self.hidden, 0)


def _gradients(outputs: Tensors, cotangents: Tensors, leaves: Tensors, create_graph: bool = False) -> Tensors:
    """`autograd.grad`, with None for whatever is zero or constant, both in its arguments and in its result."""
    live = [(y, g) for y, g in zip(outputs, cotangents) if y is not None and g is not None and y.requires_grad]
    if not live:
        return [None] * len(leaves)
    roots, seeds = zip(*live)
    tracked = [leaf for leaf in leaves if leaf.requires_grad]
    grads = torch.autograd.grad(roots, tracked, seeds, retain_graph=True, create_graph=create_graph, allow_unused=True)
    return spread(grads, [leaf.requires_grad for leaf in leaves])
