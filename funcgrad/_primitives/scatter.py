"""`scatter` and `scatter_softmax`: their arguments, and the reductions built from `segments`."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from funcgrad._primitives.kernel import is_inexact
from funcgrad._primitives.segments import Extreme, Gather, SegmentProduct, SegmentSum
from funcgrad._runtime.sizes import broadcasts_to
from funcgrad._torch import levels

_REDUCTIONS = ("sum", "add", "mean", "min", "max", "mul")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the entries of `src` that share an index, as in message passing or pooling over graphs.

    For a sum along axis 0, `result[j] = sum(src[i] for i if index[i] == j)`. It works under every transform.

    Args:
        src: The values.
        index: Integers that name each entry's group. A vector runs along `dim`. Any other tensor lines up with the
            leading axes of `src`, and broadcasts.
        dim: The axis to reduce.
        out: Is overwritten and returned. Its values take part in the reduction: for "mean", in the sum but not in the
            count.
        dim_size: The number of groups. By default that of `out`, or the largest index plus one.
        reduce: "sum", "mean", "min", "max" or "mul". An empty group gives 0, or 1 for "mul". Entries that tie for
            "min" or "max" share the gradient equally. The "mean" of integers is rounded down.

    Returns:
        A tensor with the dtype and shape of `src`, but with `dim_size` entries on `dim`.

    Raises:
        IndexError: An index is negative, or not below `dim_size`.
        TypeError: `src` or `index` is no tensor, or `index` holds no integers.
        ValueError: The shapes do not fit, `reduce` is unknown, or `index` is vmapped and there is no `dim_size`.

    >>> messages, receivers = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 2, 0])
    >>> scatter(messages, receivers, reduce="mean")
    tensor([2.5000, 0.0000, 2.0000])
    """
    if reduce not in _REDUCTIONS:
        raise ValueError(f'reduce is {reduce!r}. Pass "sum", "mean", "min", "max" or "mul".')
    index, dim = _aligned(src, index, dim)
    if out is not None:
        dim_size = _size_of_out(out, src, dim, dim_size)
    size = _size(index, dim_size)
    with _in_range(index, size):
        result = _reduced(src, index, dim, size, reduce, None if out is None else out.clone())
    return result if out is None else out.copy_(result)


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """Softmax within each group of entries that share an index, as in attention over a node's edges.

    Along axis 0, `result[i] = exp(src[i]) / sum(exp(src[k]) for k if index[k] == index[i])`.

    Args:
        src: The scores, of a floating dtype.
        index: Integers that name each entry's group. A vector runs along `dim`. Any other tensor lines up with the
            leading axes of `src`, and broadcasts.
        dim: The axis along which entries are grouped.
        dim_size: The number of groups. By default the largest index plus one.

    Returns:
        A tensor with the dtype and shape of `src`.

    Raises:
        IndexError: An index is negative, or not below `dim_size`.
        TypeError: `src` is no floating tensor, or `index` is no tensor of integers.
        ValueError: The shapes do not fit, or `index` is vmapped and there is no `dim_size`.

    >>> scores, receivers = torch.zeros(3), torch.tensor([0, 1, 0])
    >>> scatter_softmax(scores, receivers)
    tensor([0.5000, 1.0000, 0.5000])
    """
    index, dim = _aligned(src, index, dim)
    if not src.is_floating_point():
        raise TypeError(f"src is {src.dtype}. Cast it to a floating dtype.")
    size = _size(index, dim_size)
    spread = Gather(dim, size)
    with _in_range(index, size):
        largest = Extreme(dim, size, "amax")(src.detach(), index)[0]
        weights = (_widened(src) - spread(largest, index)[0]).exp()
        totals = SegmentSum(dim, size)(weights, index)[0]
        return (weights / spread(totals, index)[0]).to(src.dtype)


def _widened(values: Tensor) -> Tensor:
    """Half precision stops counting at 256, and a sum of small integers overflows where their mean does not."""
    return values.to(torch.promote_types(values.dtype, torch.float32 if is_inexact(values) else torch.int64))


def _reduced(src: Tensor, index: Tensor, dim: int, size: int, reduce: str, start: Tensor | None) -> Tensor:
    def counts() -> Tensor:
        return SegmentSum(dim, size)(torch.ones_like(index), index)[0]

    if reduce == "mul":
        product = SegmentProduct(dim, size, "prod")(_widened(src), index)[0]
        if start is not None:
            product = start * product
        return product.to(src.dtype)
    if reduce in ("min", "max"):
        best = Extreme(dim, size, f"a{reduce}")(src, index)[0]
        combine = torch.minimum if reduce == "min" else torch.maximum
        return best if start is None else torch.where(counts() == 0, start, combine(start, best))
    total = SegmentSum(dim, size)(_widened(src), index)[0]
    if start is not None:
        total = start + total
    if reduce == "mean":
        total = total.div(counts().clamp(min=1), rounding_mode=None if is_inexact(src) else "floor")
    return total.to(src.dtype)


def _aligned(src: Tensor, index: Tensor, dim: int) -> tuple[Tensor, int]:
    """The index with as many axes as `src`, and `dim` counted from the end."""
    for name, value in (("src", src), ("index", index)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}. Pass a tensor.")
    if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
        raise TypeError(f"index is {index.dtype}. Pass integers, such as index.long().")
    if not -src.ndim <= dim < src.ndim:
        raise ValueError(f"dim is {dim}, but src has shape {tuple(src.shape)}. Pass one of its axes.")
    axis = dim % src.ndim
    shape = [1] * (axis if index.ndim == 1 else 0) + list(index.shape)
    shape += [1] * (src.ndim - len(shape))
    if not broadcasts_to(shape, src.shape):
        raise ValueError(
            f"index has shape {tuple(index.shape)}, which does not broadcast to src, {tuple(src.shape)}, with "
            f"dim={dim}. Pass a vector of length {src.shape[axis]}, or a tensor with the leading axes of src."
        )
    full = [src.shape[axis] if i == axis else size for i, size in enumerate(shape)]
    return index.long().reshape(shape).expand(full), axis - src.ndim


def _size_of_out(out: Tensor, src: Tensor, dim: int, dim_size: int | None) -> int:
    needed = list(src.shape)
    if dim_size is not None:
        needed[dim] = dim_size
    elif out.ndim == src.ndim:
        needed[dim] = out.shape[dim]
    if list(out.shape) != needed or out.dtype != src.dtype:
        raise ValueError(
            f"out is {out.dtype} of shape {tuple(out.shape)}, but src is {src.dtype} of shape {tuple(src.shape)}. "
            f"Give out that dtype and shape, with dim_size entries on dim."
        )
    return needed[dim]


def _size(index: Tensor, dim_size: int | None) -> int:
    if dim_size is not None:
        if operator.index(dim_size) < 0:
            raise ValueError(f"dim_size is {dim_size}. Pass the number of groups.")
        return operator.index(dim_size)
    if levels.is_batched(index):
        raise ValueError("index differs between the samples of a vmap, so the result's size is unknown. Pass dim_size.")
    return max(0, int(index.max()) + 1) if index.numel() else 0


@contextmanager
def _in_range(index: Tensor, size: int) -> Iterator[None]:
    """Raise for an index out of range. CPU kernels check that anyway; on an accelerator it would end the process."""

    def check() -> None:
        values = levels.physical(index)
        if not values.numel():
            return
        for value in map(int, values.aminmax()):
            if not 0 <= value < size:
                raise IndexError(
                    f"index holds {value}, which is out of range for {size} groups. Use indices from 0 to "
                    f"dim_size - 1, or pass a larger dim_size."
                ) from None

    if index.device.type != "cpu" or size == 0:
        check()
    try:
        yield
    except (IndexError, RuntimeError):
        check()
        raise
