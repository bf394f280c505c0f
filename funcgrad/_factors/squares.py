"""Sums of the squares of per-sample gradients, over the samples or over the entries, from their factors."""

import torch
from torch import Tensor

from funcgrad._factors.factors import Linear, OuterProducts, slices_that_fit
from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._runtime import tensor_cores, tuning


def sum_of_squares(outer: OuterProducts) -> Tensor:
    """`(m, n)`, over samples of one term each. The square of an outer product is the outer product of the squares."""
    left, right = (vectors[:, 0] for vectors in outer)
    if tensor_cores.is_half(left) or tensor_cores.is_half(right):
        left, right = tensor_cores.as_bfloat16_terms(left.float().square(), right.float().square())
        return tensor_cores.product(left.T, right)
    return left.square().T @ right.square()


def _nonzero_rows(grads: ParameterGrads) -> tuple[Tensor, Tensor, Tensor]:
    """For the gradients of an embedding: the sample, the index and the values of each row that was looked up."""
    outers = [use.outer(grads.like) for use in grads.uses]
    indices = torch.cat([outer.left for outer in outers], 1)
    values = torch.cat([outer.right for outer in outers], 1)
    size = len(grads.like)
    keys = indices + size * torch.arange(grads.count, device=indices.device)[:, None]
    keys, inverse = keys.flatten().unique(return_inverse=True)
    sums = values.new_zeros(len(keys), values.shape[-1]).index_add_(0, inverse, values.flatten(0, 1))
    return keys // size, keys % size, sums


def add_squares(total: Tensor, grads: ParameterGrads, scale: float) -> None:
    """Add the sum of the gradients' squares to a contiguous tensor of one gradient's shape."""
    if not grads.uses:
        return
    if grads.is_one_outer_product:
        total.add_(sum_of_squares(grads.uses[0].outer(grads.like)).view(total.shape), alpha=scale)
    elif grads.is_lookup:
        _, indices, values = _nonzero_rows(grads)
        total.view(len(total), -1).index_add_(0, indices, values.square_(), alpha=scale)
    else:
        for _, piece in grads.pieces():
            if len(piece) == 1:
                total.view(-1).addcmul_(piece[0], piece[0], value=scale)
            else:
                total.view(-1).add_(piece.square_().sum(0), alpha=scale)


def weighted_products(weights: Tensor, grads: ParameterGrads, k: int) -> Tensor:
    """`(samples, k, k)`: inner products between each sample's k gradients, with a weight for each entry."""
    count = grads.count // k
    if not grads.uses:
        return weights.new_zeros(count, k, k)
    if grads.is_one_outer_product:
        (use,) = grads.uses
        assert isinstance(use, Linear)
        x, g = (t.reshape(count, k, -1).to(weights.dtype) for t in (use.input, use.cotangent))
        matrix = weights.reshape(grads.matrix)
        # A sample's k gradients share their input.
        of_outputs = x[:, 0].square() @ (matrix if use.transposed else matrix.mT)
        return (g * of_outputs[:, None]) @ g.mT
    if grads.is_lookup and k == 1:
        samples, indices, values = _nonzero_rows(grads)
        parts = (values.square_() * weights[indices].flatten(1)).sum(1)
        return weights.new_zeros(count).index_add_(0, samples, parts).view(count, 1, 1)
    flat = weights.reshape(-1)
    products = []
    for run in slices_that_fit(count, 8 * k * grads.size, weights, tuning.EIGENBASIS_PIECE_BYTES):
        dense = grads.part(slice(run.start * k, run.stop * k)).dense().view(-1, k, grads.size)
        products.append((dense * flat) @ dense.mT)
    return torch.cat(products)
