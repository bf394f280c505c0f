"""`flex_attention` has no second derivative, no vmap rule and, on a CPU, no backward pass.

It also needs the compiler to find the tensors that `score_mod` captures, and without it gives them no gradient.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as stock

from funcgrad._errors import TransformError
from funcgrad._primitives.attention import attention, scale_of, with_equal_heads
from funcgrad._primitives.attention_flex import FULL, FlexAttention, Mod
from funcgrad._rules import flex_block_masks, flex_mods, registry, scope
from funcgrad._rules.flex_mods import TracedMod
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import redirect

_MOST_PLAIN_SCORES = 1 << 22
"""The reference keeps up to this many scores for its backward pass. Beyond, it takes the kernel too."""
_MOST_SHORT_KEYS = 256
"""With no more keys, a layer's scores take about as much memory as its other activations."""

_Result = Tensor | tuple[Tensor, object]


@registry.redirects(stock.flex_attention)
def _routed(original: Callable[..., _Result], /, *args: object, **kwargs: object) -> _Result:
    return _flex_attention(False, *args, **kwargs)  # type: ignore[arg-type]


def for_reference() -> list[tuple[redirect.Redirect, redirect.Handler]]:
    """Redirects under which `flex_attention` is its formula in plain autograd, with the user's own mods."""
    plain = lambda original, /, *args, **kwargs: _flex_attention(True, *args, **kwargs)
    place = redirect.of_function(stock.flex_attention)  # type: ignore[arg-type]
    return [(place, plain), *registry.handlers_of(flex_block_masks)]


def _flex_attention(
    is_reference: bool,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: stock.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: stock.AuxRequest | None = None,
) -> _Result:
    if return_lse and return_aux is not None:
        raise ValueError(
            "flex_attention got both return_lse and return_aux. Pass return_aux=AuxRequest(lse=True) alone."
        )
    if any(t.is_nested or t.ndim != 4 for t in (query, key, value)):
        raise ValueError("flex_attention takes dense tensors (B, H, length, features) as query, key and value.")
    order = sorted(range(3), key=query.stride, reverse=True) if all(query.stride()) else [0, 1, 2]
    if autocast.is_on(query.device):
        query, key, value = map(autocast.cast_for_matmul, (query, key, value))
    # Keys and values may be kept in 8 bits.
    key, value = (t.to(query.dtype) if t.element_size() == 1 else t for t in (key, value))
    query, key, value = with_equal_heads(query, key, value, enable_gqa)
    statistics = return_lse or any(return_aux or ())
    with autocast.without_autocast(query.device):
        result = _attend(query, key, value, score_mod, block_mask, scale_of(query, scale), statistics, is_reference)

    # As in stock torch it is laid out like the query, so that a model can join its heads by a view.
    output = result[..., : value.shape[-1]].to(value.dtype) if statistics else result
    output = output.permute(*order, 3).contiguous().movedim((0, 1, 2), tuple(order))
    if return_aux is not None:
        lse = result[..., -2].contiguous() if return_aux.lse else None
        largest = result[..., -1].detach().contiguous() if return_aux.max_scores else None
        return output, stock.AuxOutput(lse, largest)
    return (output, result[..., -2].contiguous()) if return_lse else output


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None,
    block_mask: stock.BlockMask | None,
    scale: float,
    statistics: bool,
    is_reference: bool,
) -> Tensor:
    """The output, followed on its last axis by the log-sum-exp and the largest score if there are `statistics`."""
    shape = query.shape[0], query.shape[1], query.shape[2], key.shape[2]
    if 0 in shape:
        output = query @ key.mT @ value
        return torch.cat([output, output.new_full((*shape[:3], 2), -math.inf)], -1) if statistics else output
    is_plain = is_reference and math.prod(shape) <= _MOST_PLAIN_SCORES
    if score_mod is None and block_mask is None and not statistics and not is_plain:
        return attention(query, key, value, scale=scale)

    score = mask = None
    if score_mod is not None:
        example = torch.zeros((), dtype=wide_dtype(query.dtype), device=query.device)
        score = flex_mods.untraced(score_mod) if is_plain else flex_mods.trace(score_mod, example)
    if block_mask is None:
        tile = shape[2:]
        kinds = torch.full((1, 1, 1, 1), FULL, dtype=torch.int8, device=query.device)
    else:
        tile = block_mask.BLOCK_SIZE
        mask = flex_block_masks.trace_mask(block_mask.mask_mod, query.device)
        kinds = flex_block_masks.tile_kinds(block_mask, mask, shape, query.device)
        if is_plain:
            mask = flex_mods.untraced(flex_block_masks.as_mod(block_mask.mask_mod))

    _require_own_entries("score_mod", score, shape[0])
    _require_own_entries("mask_mod", mask, shape[0])

    mask_function, mask_tensors = (mask.function, mask.tensors) if mask else (None, [])
    score_function, score_tensors = (score.function, score.tensors) if score else (None, [])
    kernel = FlexAttention(scale, tile, mask_function, len(mask_tensors), score_function, statistics)
    inputs = query, key, value, kinds, *mask_tensors, *score_tensors
    obstacle = _obstacle("score_mod", score) or _obstacle("mask_mod", mask)
    if obstacle and not is_reference:
        scope.warn(
            "flex_attention",
            f"flex_attention's {obstacle}, so it cannot be run again in the backward pass.\n"
            "Its scores are kept instead, which is right but takes memory for each of them.",
        )
    if obstacle or is_plain:
        return kernel.formula(*inputs)
    return long_flex_attention(kernel, *inputs) if shape[3] > _MOST_SHORT_KEYS else kernel(*inputs)


def long_flex_attention(kernel: FlexAttention, *inputs: Tensor) -> Tensor:
    """Run the kernel. An operator has a rule for this call, since a linearised product would keep every score."""
    result = registry.dispatch(long_flex_attention, (kernel, *inputs), {})
    return kernel(*inputs) if result is NotImplemented else result


def _require_own_entries(name: str, mod: TracedMod | None, batch: int) -> None:
    """Each sample counts b from zero, so it would read the first sample's entries of a tensor for the whole batch."""
    if mod and mod.batch_entries > batch and scope.is_within(scope.ONE_SAMPLE):
        raise TransformError(
            f"flex_attention's {name} indexes a tensor of {mod.batch_entries} batch entries by b, but query has "
            f"{batch}. A model that runs on one sample at a time needs that sample's entries: put the tensor in the "
            f"batch, and define {name} in the forward pass."
        )


def _obstacle(name: str, mod: TracedMod | None) -> str | None:
    return f"{name} {mod.obstacle}" if mod and mod.obstacle else None
