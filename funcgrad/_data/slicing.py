"""Cut and join tensors along their sample axis, also those that are sparse or nested."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_strided(tensor: Tensor) -> bool:
    """Whether it is neither sparse nor nested."""
    return tensor.layout == torch.strided and not tensor.is_nested


def narrowed(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if is_strided(tensor):
        return tensor.narrow(axis, start, stop - start)
    return taken(tensor, axis, range(start, stop))


def taken(tensor: Tensor, axis: int, rows: Sequence[int]) -> Tensor:
    if tensor.is_nested:
        entries = tensor.unbind()
        return torch.nested.as_nested_tensor([entries[row] for row in rows], layout=tensor.layout)
    index = torch.tensor(rows, dtype=torch.long, device=tensor.device)
    if tensor.layout == torch.strided:
        return tensor.index_select(axis, index)
    return _laid_out_like(tensor.to_sparse_coo().index_select(axis, index), tensor)


def joined(first: Tensor, second: Tensor, axis: int) -> Tensor:
    if first.is_nested:
        return torch.nested.as_nested_tensor([*first.unbind(), *second.unbind()], layout=first.layout)
    if first.layout == torch.strided:
        return torch.cat([first, second], axis)
    return _laid_out_like(torch.cat([first.to_sparse_coo(), second.to_sparse_coo()], axis), first)


def can_join(first: Tensor, second: Tensor, axis: int) -> bool:
    if first.dtype != second.dtype or first.device != second.device:
        return False
    if first.layout != second.layout or first.ndim != second.ndim:
        return False
    return first.is_nested or all(first.size(i) == second.size(i) for i in range(first.ndim) if i != axis)


def _laid_out_like(coordinates: Tensor, like: Tensor) -> Tensor:
    # Blocks need not divide the new number of rows, so a blocked layout becomes its plain kind.
    layout = {torch.sparse_bsr: torch.sparse_csr, torch.sparse_bsc: torch.sparse_csc}.get(like.layout, like.layout)
    return coordinates.coalesce().to_sparse(layout=layout)
