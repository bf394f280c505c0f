"""Lay tensors out for the kernels, and launch them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._primitives.attention_blocks import BlockAttention, dropout_boost, dropout_threshold, fold
from funcgrad._primitives.kernel import Operand, Tensors
from funcgrad._torch import operators

ALIGNMENT = 16
"""Triton loads whole vectors where sizes and strides are multiples of this, and compiles anew where they are not."""


class Tiling(NamedTuple):
    """A program holds one tile of queries and loops over tiles of keys, or the reverse."""

    held: int
    walked: int
    warps: int
    stages: int
    """How many of the tiles in that loop are in shared memory at a time."""


class Strided(NamedTuple):
    """A tensor `(outer, batch, heads, rows, columns)` with its strides, which are 0 where it broadcasts."""

    data: Tensor
    outer: int
    batch: int
    head: int
    row: int
    column: int
    size: object = 1
    """How many features it has, as a `tl.constexpr`."""
    width: object = 1
    """`size` rounded up to a power of two, also as a `tl.constexpr`."""


class Problem(NamedTuple):
    """The inputs and settings of one attention call. Kernels leave out the code for what is None."""

    query: Strided
    key: Strided
    value: Strided
    mask: Strided | None
    row_seeds: Strided | None
    column_seeds: Strided | None
    rows: int
    columns: int
    scale: float
    threshold: int
    boost: float
    causal: object
    additive: object


class StridedTangents(NamedTuple):
    """Like `Strided`, it holds no None: Triton 3.6 could then not test whether the tuple itself is None."""

    query: Strided
    key: Strided
    value: Strided
    end: object
    """A constant that no kernel reads. Triton 3.5 learns of the constants above only when it sets this one."""


@functools.lru_cache(maxsize=None, typed=True)
def _constant(value: int | bool) -> object:
    import triton.language

    return triton.language.constexpr(value)


def padded_size(features: int) -> int:
    return max(1, math.ceil(features / ALIGNMENT)) * ALIGNMENT


def _strides(tensor: Tensor) -> tuple[int, int, int, int, int]:
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride())]
    outer, batch, head, row, column = [0] * (5 - tensor.ndim) + strides
    return outer, batch, head, row, column


def _with_features(tensor: Tensor) -> Strided:
    size = tensor.shape[-1]
    return Strided(tensor, *_strides(tensor), _constant(size), _constant(1 << (size - 1).bit_length()))


@dataclass(frozen=True)
class StageLaunch:
    """Computes what the method called `stage` of a `BlockAttention` does. `forward` also gives the log-sum-exp."""

    stage: str
    tiling: Tiling

    def __call__(self, settings: BlockAttention, inputs: Tensors, *arguments: Tensors | Operand) -> list[Tensor]:
        return getattr(TritonAttention(settings, self.tiling, inputs), self.stage)(*arguments)


class TritonAttention:
    """The stages of attention on these inputs, for a mask that is constant."""

    def __init__(self, settings: BlockAttention, tiling: Tiling, inputs: Tensors) -> None:
        query, key, value, mask, row_seeds, column_seeds = inputs
        self.inputs = inputs
        self.tiling = tiling
        self.lead = query.shape[:-2]
        self.problem = Problem(
            self.operand(query),
            self.operand(key),
            self.operand(value),
            self.per_score(mask),
            self.per_score(row_seeds),
            self.per_score(column_seeds),
            rows=query.shape[-2],
            columns=key.shape[-2],
            scale=float(settings.scale),
            threshold=dropout_threshold(settings.dropout),
            boost=dropout_boost(settings.dropout),
            causal=_constant(settings.causal),
            additive=_constant(mask is not None and mask.is_floating_point()),
        )

    def forward(self) -> list[Tensor]:
        output = self.empty(self.inputs[0], self.inputs[2].shape[-1])
        log_sum_exp = self.per_query()
        self.launch("forward", output, log_sum_exp)
        return [self.finished(output, self.inputs[2]), log_sum_exp]

    def pullback(self, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
        return self.gradients(cache, self.operand(cotangent), None, None, wanted)

    def pushforward(self, cache: Tensors, tangents: Tensors) -> list[Tensor]:
        result = self.empty(self.inputs[0], self.inputs[2].shape[-1])
        self.launch("pushforward", self.tangents(tangents), _log_sum_exp(cache), result)
        return [self.finished(result, self.inputs[2])]

    def curvature(
        self, cache: Tensors, g: Tensor, dg: Tensor | None, tangents: Tensors, wanted: Sequence[bool]
    ) -> list[Tensor]:
        if dg is None:
            dg = torch.zeros_like(g)
        return self.gradients(cache, self.operand(g), self.operand(dg), self.tangents(tangents), wanted)

    def folded(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim <= 5 else fold(tensor, self.lead, 5)

    def operand(self, tensor: Tensor) -> Strided:
        """Copied only if it is not aligned. Features are padded with zeros, which change no product."""
        tensor = self.folded(operators.materialised(tensor))
        if missing := padded_size(tensor.shape[-1]) - tensor.shape[-1]:
            tensor = F.pad(tensor, (0, missing))
        if tensor.stride(-1) != 1 or math.gcd(tensor.data_ptr(), *_strides(tensor)[:-1]) % ALIGNMENT:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return _with_features(tensor)

    def per_score(self, tensor: Tensor | None) -> Strided | None:
        """A mask, or dropout's seeds."""
        if tensor is None:
            return None
        tensor = self.folded(operators.materialised(tensor))
        return Strided(tensor, *_strides(tensor))

    def tangents(self, tangents: Tensors) -> StridedTangents:
        query, key, value = (
            self.operand(torch.zeros_like(primal) if tangent is None else tangent)
            for tangent, primal in zip(tangents[:3], self.inputs)
        )
        return StridedTangents(query, key, value, end=_constant(True))

    def empty(self, like: Tensor, features: int) -> Strided:
        """Laid out like this input, so that a model which split its heads off by a view can join them by one."""
        lead = self.problem.query.data.shape[:-2]
        order = list(range(len(lead) + 2))
        if lead and lead[-1] > 1 and 0 < like.stride(-3) < like.stride(-2):
            order[-3], order[-2] = order[-2], order[-3]
        shape = *lead, like.shape[-2], padded_size(features)
        return _with_features(torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device))

    def per_query(self, *shape: int) -> Tensor:
        return self.inputs[0].new_empty((*self.lead, *shape, self.problem.rows), dtype=torch.float32)

    def finished(self, result: Strided, like: Tensor) -> Tensor:
        """With the leading axes and the number of features of `like`."""
        tensor = result.data
        if tensor.shape[-1] != like.shape[-1]:
            tensor = tensor[..., : like.shape[-1]].clone(memory_format=torch.contiguous_format)
        if tensor.ndim != like.ndim:
            tensor = tensor.unflatten(0, self.lead[:-2]).detach()
        return tensor

    def launch(self, name: str, *arguments: Strided | StridedTangents | Tensor | None) -> None:
        from funcgrad._primitives.attention_triton import kernels

        held, walked, warps, stages = self.tiling
        if name == "key_gradient":
            tiles = math.ceil(self.problem.columns / held)
            sizes = {"COLUMNS": held, "ROWS": walked}
        else:
            tiles = math.ceil(self.problem.rows / held)
            sizes = {"ROWS": held, "COLUMNS": walked}
        batch, heads = (1, 1, *self.lead)[-2:]
        on_grid = getattr(kernels, name)[(math.prod(self.lead) * tiles,)]
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        with torch.cuda.device_of(self.inputs[0]):
            on_grid(batch, heads, self.problem, *arguments, **sizes, **options)

    def gradients(
        self, cache: Tensors, g: Strided, dg: Strided | None, tangents: StridedTangents | None, wanted: Sequence[bool]
    ) -> list[Tensor]:
        output = self.operand(cache[0]) if tangents is None else None
        log_sum_exp = _log_sum_exp(cache)
        sums = self.per_query(4)
        of_query, of_key, of_value = (self.empty(t, t.shape[-1]) for t in self.inputs[:3])
        self.launch("query_gradient", tangents, g, dg, output, log_sum_exp, sums, of_query)
        if wanted[1] or wanted[2]:
            self.launch("key_gradient", tangents, g, dg, log_sum_exp, sums, of_key, of_value)
        results = of_query, of_key, of_value
        return [self.finished(result, like) for result, like, want in zip(results, self.inputs, wanted) if want]


def _log_sum_exp(cache: Tensors) -> Tensor:
    return cache[1].float().contiguous()
