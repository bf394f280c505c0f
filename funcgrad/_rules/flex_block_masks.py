"""`BlockMask`: read one as the kind of each tile, and make one without the mask of all scores."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as stock

from funcgrad._errors import TransformError
from funcgrad._primitives.attention_flex import EMPTY, FULL, PARTIAL, Mod, TileKinds
from funcgrad._rules.flex_mods import BATCH, HEAD, TracedMod, trace
from funcgrad._rules.registry import once_imported, redirects
from funcgrad._torch import levels

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Shape = tuple[int, int, int, int]
"""Of the scores: (B, H, L, S)."""


def as_mod(mask_mod: MaskMod) -> Mod:
    """With the arguments of a `score_mod`."""

    def mod(score: Tensor, *position: Tensor) -> Tensor:
        seen = mask_mod(*position)
        if isinstance(seen, Tensor) and seen.dtype != torch.bool:
            raise TypeError(f"mask_mod returned {seen.dtype}. Return a boolean tensor, in which True attends.")
        return seen

    return mod


def trace_mask(mask_mod: MaskMod, device: torch.device) -> TracedMod:
    traced = trace(as_mod(mask_mod), torch.zeros((), device=device))
    return traced._replace(tensors=[tensor.detach() for tensor in traced.tensors])


def tile_kinds(block_mask: stock.BlockMask, mask_mod: TracedMod, shape: Shape, device: torch.device) -> Tensor:
    """For scores of this shape. The result has size 1 on an axis where all entries share their tiles."""
    height, width = block_mask.BLOCK_SIZE
    if tuple(block_mask.seq_lengths) != shape[2:] and (height < shape[2] or block_mask.seq_lengths != (1, 1)):
        raise ValueError(
            f"block_mask is for lengths {tuple(block_mask.seq_lengths)}, but query and key have {shape[2:]}. "
            f"Make one for these lengths with create_block_mask."
        )
    if block_mask.kv_indices.device != device:
        raise ValueError(
            f"block_mask is on {block_mask.kv_indices.device} and query on {device}. Move it with block_mask.to()."
        )
    columns = math.ceil(shape[3] / width)
    kinds = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, columns).to(torch.int8)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        kinds = kinds.masked_fill(_listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns), FULL)
    kinds = kinds[(None,) * (4 - kinds.ndim)]

    is_too_narrow = False
    for axis, argument, entries in [(0, BATCH, "batch entries"), (1, HEAD, "heads")]:
        if kinds.shape[axis] == 1:
            is_too_narrow |= shape[axis] > 1 and argument in mask_mod.reads
        elif kinds.shape[axis] != shape[axis]:
            first = kinds.narrow(axis, 0, 1)
            if argument in mask_mod.reads or (kinds != first).any():
                raise TransformError(
                    f"block_mask tells {kinds.shape[axis]} {entries} apart, but query has {shape[axis]}. A model that "
                    f"runs on one sample at a time needs that sample's mask: put what mask_mod reads, such as document "
                    f"ids, in the batch, and call create_block_mask in the forward pass."
                )
            kinds = first
    if not is_too_narrow:
        return kinds
    # With B=None or H=None, `create_block_mask` has looked at the first entry only, though `mask_mod` tells them apart.
    exact = _evaluated(mask_mod, shape, (height, width), device)
    is_from_mask_mod = ((exact[: len(kinds), : kinds.shape[1]] != EMPTY) == (kinds != EMPTY)).all()
    return torch.where(is_from_mask_mod, exact, kinds)


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """For each tile, whether it is among the first `counts` of its row's `indices`."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = torch.where(is_used, indices, columns).clamp(max=columns).long()
    return places.new_zeros(*places.shape[:-1], columns + 1).scatter(-1, places, torch.ones_like(places))[..., :-1] > 0


def _evaluated(mask_mod: TracedMod, shape: Shape, tile: tuple[int, int], device: torch.device) -> Tensor:
    kernel = TileKinds(mask_mod.function, shape, tile)
    inputs = torch.arange(shape[3], device=device), *mask_mod.tensors
    return (kernel.formula(*inputs) if mask_mod.obstacle else kernel(*inputs))[0]


def _ordered(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `_listed`."""
    flags = is_listed.int().contiguous()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


@redirects(stock.create_block_mask)
def create_block_mask(
    original: Callable[..., stock.BlockMask],
    /,
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    *options: object,
    **named_options: object,
) -> stock.BlockMask:
    """Unless it is compiled, which funcgrad turns off, the stock function holds the mask of all scores at once."""
    if options or named_options or not (Q_LEN and KV_LEN):
        return original(mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, False, *options, **named_options)
    if device is None:
        device = torch.accelerator.current_accelerator() or "cpu"
    traced = trace_mask(mask_mod, torch.device(device))
    tile = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    kinds = _evaluated(traced, (B or 1, H or 1, Q_LEN, KV_LEN), tile, torch.device(device))
    by_query = *_ordered(kinds == PARTIAL), *_ordered(kinds == FULL)
    by_key = *_ordered(kinds.mT == PARTIAL), *_ordered(kinds.mT == FULL)
    return stock.BlockMask((Q_LEN, KV_LEN), *by_query, *by_key, tile, mask_mod)


@once_imported("transformers.masking_utils:flex_attention_mask", redirects)
def _hugging_face_mask(original: Callable[..., stock.BlockMask], /, *args: object, **kwargs: object) -> stock.BlockMask:
    """It branches on whether there is padding. One extra padded key makes that true for all samples of a vmap."""
    padding = kwargs.get("attention_mask")
    if isinstance(padding, Tensor) and levels.is_batched(padding):
        kwargs["attention_mask"] = F.pad(padding, (0, 1))
    return original(*args, **kwargs)
