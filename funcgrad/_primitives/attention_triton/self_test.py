"""The self-test that a kernel must pass on a device before it sees the user's tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad._primitives import triton_use
from funcgrad._primitives.attention_blocks import MOST_QUERIES_FOR_WHOLE_MASK, BlockAttention
from funcgrad._primitives.attention_triton.launch import ALIGNMENT, StageLaunch, Tiling, padded_size
from funcgrad._primitives.kernel import Tensors
from funcgrad._trees import tree


class Configuration(NamedTuple):
    """What a stage's kernels are compiled for."""

    stage: str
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
    has_one_row: bool
    has_one_column: bool
    """Triton compiles a length of 1 in as a constant."""
    is_tuned: bool
    """Whether the inputs are large enough to time several tilings on."""

    @classmethod
    def of(cls, stage: str, inputs: Tensors, causal: bool, is_tuned: bool) -> "Configuration":
        query, key, value, mask, seeds, _ = inputs
        return cls(
            stage,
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
            is_tuned,
        )

    def __str__(self) -> str:
        return f"attention's {self.stage} with heads of size {self.features}"


def run_self_test(configuration: Configuration, tiling: Tiling) -> None:
    """Raise unless the kernels agree, on a small input, with `BlockAttention` in float64 on the CPU."""
    stage = configuration.stage
    blocks, *arguments = example_arguments(configuration)
    expected = _cache(blocks, *arguments) if stage == "forward" else getattr(blocks, stage)(*arguments)
    # A query that sees one key has no gradient.
    may_be_zero = configuration.has_one_row or configuration.has_one_column
    launch = StageLaunch(stage, tiling)
    triton_use.self_test(launch, configuration, [blocks, *arguments], tree.tensors(expected), may_be_zero)


def example_arguments(configuration: Configuration) -> list[tree.PyTree]:
    """For a `StageLaunch`, on the CPU, with float64 in the place of the configuration's dtype."""
    dropout = 0.0 if configuration.seeds is None else 0.3
    blocks = BlockAttention(configuration.features**-0.5, configuration.causal, dropout)
    inputs, tangents, cotangent, cotangent_tangent = _random_inputs(configuration)
    cache = _cache(blocks, inputs)
    wanted = True, True, True, False, False, False
    arguments: dict[str, list[tree.PyTree]] = {
        "forward": [],
        "pullback": [cache, cotangent, wanted],
        "pushforward": [cache, tangents],
        "curvature": [cache, cotangent, cotangent_tangent, tangents, wanted],
    }
    return [blocks, inputs, *arguments[configuration.stage]]


def _cache(blocks: BlockAttention, inputs: Tensors) -> Tensors:
    """The output and the log-sum-exp."""
    query, key, _, mask = inputs[:4]
    scores = query @ key.mT * blocks.scale
    if mask is not None:
        scores += blocks.additive(mask, scores.dtype)
    if blocks.causal:
        scores += torch.full_like(scores, -math.inf).triu(1)
    return blocks.forward(inputs)[0], scores.logsumexp(-1).nan_to_num(neginf=0).float()


def _random_inputs(configuration: Configuration) -> tuple[Tensors, Tensors, Tensor, Tensor]:
    """Inputs, their tangents, a cotangent and its tangent: in float64, but exact in the configuration's dtype."""
    generator = torch.Generator().manual_seed(0)
    # More than one tile each way, and a last one that is not full.
    rows = MOST_QUERIES_FOR_WHOLE_MASK - ALIGNMENT if configuration.seeds == torch.bool else 144
    columns = 176
    if not configuration.rows_are_aligned:
        rows -= 5
    if not configuration.columns_are_aligned:
        columns -= 3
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
        mask = seen if configuration.mask == torch.bool else mask.masked_fill(~seen, -math.inf).to(configuration.mask)
    dropout: Tensors = None, None
    if configuration.seeds == torch.bool:
        dropout = normal(rows, columns) > -0.5, None
    elif configuration.seeds is not None:
        dropout = seeds(rows, 1), seeds(1, columns)
    inputs = [*(normal(*shape) for shape in shapes), mask, *dropout]
    tangents = [*(normal(*shape) for shape in shapes), None, None, None]
    return inputs, tangents, normal(rows, configuration.value_features), normal(rows, configuration.value_features)
