"""The self-test that a kernel must pass on a device before it sees the user's tensors."""

import math
from typing import NamedTuple

import optree
import torch
from torch import Tensor

from funcgrad._primitives.attention_blocks import ROWS, BlockAttention
from funcgrad._primitives.attention_triton.launch import ALIGNMENT, Tiling, TritonAttention, padded_size
from funcgrad._primitives.kernel import Tensors
from funcgrad._primitives.triton_use import require_close
from funcgrad._trees import tree


class Configuration(NamedTuple):
    """What a stage's kernels are compiled for."""

    device: torch.device
    dtype: torch.dtype
    features: int
    value_features: int
    causal: bool
    mask: torch.dtype | None
    mask_is_shared_by_queries: bool
    seeds: torch.dtype | None
    """bool where dropout's mask is given, and int32 where it is hashed."""
    rows_are_aligned: bool
    columns_are_aligned: bool
    has_one_row: bool = False
    has_one_column: bool = False
    """Triton compiles a length of 1 in as a constant."""

    @classmethod
    def of(cls, inputs: Tensors, causal: bool) -> "Configuration":
        query, key, value, mask, seeds, _ = inputs
        return cls(
            query.device,
            query.dtype,
            padded_size(query.shape[-1]),
            padded_size(value.shape[-1]),
            causal,
            None if mask is None else mask.dtype,
            mask is not None and mask.shape[-2] == 1,
            None if seeds is None else seeds.dtype,
            query.shape[-2] % ALIGNMENT == 0,
            key.shape[-2] % ALIGNMENT == 0,
            query.shape[-2] == 1,
            key.shape[-2] == 1,
        )


def run_self_test(stage: str, configuration: Configuration, tiling: Tiling) -> None:
    """Raise unless the kernels agree, on a small input, with `BlockAttention` in float64 on the CPU."""
    blocks = _blocks(configuration)
    arguments = trial_arguments(stage, configuration)
    kernels = TritonAttention(blocks.scale, blocks.causal, blocks.dropout, tiling)
    actual = getattr(kernels, stage)(*on_device(arguments, configuration))
    expected = _cache(blocks, arguments[0]) if stage == "forward" else getattr(blocks, stage)(*arguments)
    sizes = [reference.norm() for reference in tree.tensors(expected)]
    if configuration.has_one_row or configuration.has_one_column:
        # A query that sees one key has no gradient, so some results are zero but for rounding.
        sizes = [torch.stack(sizes).max().clamp(min=1)] * len(sizes)
    for ours, reference, size in zip(tree.tensors(actual), tree.tensors(expected), sizes, strict=True):
        require_close(ours, reference, size, configuration.dtype, "the blocks")


def trial_arguments(stage: str, configuration: Configuration) -> Tensors:
    """For the method called `stage`, on the CPU, with float64 in the place of the configuration's dtype."""
    inputs, tangents, cotangent, cotangent_tangent = _trial_input(configuration)
    cache = _cache(_blocks(configuration), inputs)
    wanted = True, True, True, False, False, False
    arguments: dict[str, Tensors] = {
        "forward": [inputs],
        "pullback": [inputs, cache, cotangent, wanted],
        "pushforward": [inputs, cache, tangents],
        "curvature": [inputs, cache, cotangent, cotangent_tangent, tangents, wanted],
    }
    return arguments[stage]


def on_device(arguments: Tensors, configuration: Configuration) -> Tensors:
    def move(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.to(configuration.device, configuration.dtype if value.dtype == torch.float64 else value.dtype)

    moved: Tensors = [optree.tree_map(move, argument) for argument in arguments]
    inputs, *others = moved
    if configuration.mask is not None:
        inputs[3] = inputs[3].to(configuration.mask)
    return [inputs, *others]


def _blocks(configuration: Configuration) -> BlockAttention:
    dropout = 0.0 if configuration.seeds is None else 0.3
    return BlockAttention(configuration.features**-0.5, configuration.causal, dropout)


def _cache(blocks: BlockAttention, inputs: Tensors) -> Tensors:
    """The output and the log-sum-exp."""
    query, key, _, mask = inputs[:4]
    scores = query @ key.mT * blocks.scale
    if mask is not None:
        scores += blocks.additive(mask, scores.dtype)
    if blocks.causal:
        scores += torch.full_like(scores, -math.inf).triu(1)
    return blocks.forward(inputs)[0], scores.logsumexp(-1).nan_to_num(neginf=0).float()


def _trial_input(configuration: Configuration) -> tuple[Tensors, Tensors, Tensor, Tensor]:
    """Inputs, their tangents, a cotangent and its tangent: in float64, but exact in the configuration's dtype."""
    generator = torch.Generator().manual_seed(0)
    # More than one tile each way, and a last one that is not full.
    rows = (ROWS - 16 if configuration.seeds == torch.bool else 144) - 5 * (not configuration.rows_are_aligned)
    columns = 176 - 3 * (not configuration.columns_are_aligned)
    if configuration.has_one_row:
        rows = 1
    if configuration.has_one_column:
        columns = 1

    def normal(*shape: int) -> Tensor:
        return torch.randn(2, *shape, generator=generator, dtype=configuration.dtype, device="cpu").double()

    def seeds(*shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, (2, *shape), generator=generator, dtype=torch.int32, device="cpu")

    shapes = (rows, configuration.features), (columns, configuration.features), (columns, configuration.value_features)
    mask = None
    if configuration.mask is not None:
        mask = normal(1 if configuration.mask_is_shared_by_queries else rows, columns)
        seen = mask > -0.5
        seen[:, 3:4] = False
        mask = seen if configuration.mask == torch.bool else mask.masked_fill(~seen, -math.inf)
    dropout: Tensors = None, None
    if configuration.seeds == torch.bool:
        dropout = normal(rows, columns) > -0.5, None
    elif configuration.seeds is not None:
        dropout = seeds(rows, 1), seeds(1, columns)
    inputs = [*(normal(*shape) for shape in shapes), mask, *dropout]
    tangents = [*(normal(*shape) for shape in shapes), None, None, None]
    return inputs, tangents, normal(rows, configuration.value_features), normal(rows, configuration.value_features)
