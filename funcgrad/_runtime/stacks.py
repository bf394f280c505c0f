"""Memory for results that are laid out as the user's vectors are."""

from collections.abc import Sequence

from torch import Tensor

from funcgrad._runtime.memory import allocate, require_memory
from funcgrad._trees.layouts import Tangents, split_rows
from funcgrad._trees.tree import PyTree


def allocate_products(tangents: Tangents, params: Sequence[Tensor]) -> tuple[list[Tensor], PyTree]:
    """Uninitialised stacks `(count, *param.shape)`, and that same memory laid out as the tangents are."""
    count = tangents.count
    remedy = "Pass fewer columns of V at a time."
    require_memory([(count * p.nbytes, p.device) for p in params], f"{count} products", remedy)
    if tangents.layout != "flat":
        stacks = [allocate((count, *p.shape), p) for p in params]
        return stacks, tangents.mirror(stacks)
    widest = max(params, key=Tensor.element_size)
    rows = allocate((count, sum(p.numel() for p in params)), widest)
    return split_rows(rows, [p.shape for p in params]), rows.t() if tangents.has_axis else rows[0]
