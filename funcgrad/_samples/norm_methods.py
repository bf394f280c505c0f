"""Three ways to compute per-sample gradient norms, each with a weighted sum of exactly the gradients it measured.

Each serves the parameters at its `indices`.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from funcgrad._factors.factors import Convolution, Embedding, OuterProducts, write_grads
from funcgrad._factors.parameter_grads import ParameterGrads, left_products, term_products
from funcgrad._runtime import devices, tensor_cores, tuning
from funcgrad._runtime.memory import allocate
from funcgrad._torch import foreach

_BLOCK = 1024


def squared_norms(vectors: Tensor) -> Tensor:
    """Squared norms over the last axis, in blocks: torch sums a long norm in its own dtype, which loses digits."""
    size = vectors.shape[-1]
    blocks = []
    if whole := size - size % _BLOCK:
        blocks.append(torch.linalg.vector_norm(vectors[..., :whole].unflatten(-1, (-1, _BLOCK)), dim=-1))
    if size % _BLOCK or not size:
        blocks.append(torch.linalg.vector_norm(vectors[..., whole:], dim=-1, keepdim=True))
    return _joined(blocks, -1).to(devices.widest_float(vectors.device)).square().sum(-1)


def _joined(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


class MaterializedGrads:
    """Parameters of one shape whose gradients stay materialised, so that a few launches serve them all."""

    def __init__(self, indices: list[int], group: list[ParameterGrads]) -> None:
        self.indices = indices
        first = group[0]
        shape = len(group), first.count, first.size
        self.is_small = _dense_bytes(first) <= tuning.SMALL_GRADIENT_BYTES.on(first.like.device)
        if len(group) == 1:
            self.grads = first.dense().view(shape)
        elif self.is_small and _factor_bytes(first) <= tuning.SMALL_GRADIENT_BYTES.on(first.like.device):
            self.grads = _as_more_samples(group).dense().view(shape)
        else:
            self.grads = allocate(shape, first.like)
            for grads, out in zip(group, self.grads):
                grads.dense(out)
        self.squares = squared_norms(self.grads)

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, add: bool) -> None:
        """`totals` and `weights`, `(parameters, samples)`, are those of `indices`."""
        if len(totals) == 1 or not self.is_small:
            for total, grads, own in zip(totals, self.grads, weights):
                total.view(-1).addmv_(grads.T, own, beta=int(add))
            return
        sums = torch.bmm(weights[:, None], self.grads).view(len(totals), *totals[0].shape)
        (foreach.add if add else foreach.copy)(totals, sums.unbind())


def _as_more_samples(group: list[ParameterGrads]) -> ParameterGrads:
    """The gradients of parameters with like factors, concatenated as if they were more samples of one."""
    uses = []
    for alike in zip(*(grads.uses for grads in group)):
        inputs = [use.input for use in alike if use.input is not None]
        cotangents = [use.cotangent for use in alike]
        uses.append(alike[0].with_tensors(torch.cat(inputs) if inputs else None, torch.cat(cotangents)))
    return ParameterGrads(uses, group[0].like, len(group) * group[0].count)


class StreamedGrads:
    """A parameter whose gradients are materialised a few at a time: once for their norms, and again for their sum."""

    def __init__(self, index: int, grads: ParameterGrads) -> None:
        self.indices = [index]
        self.grads = grads
        self.squares = _joined([squared_norms(values) for _, values in grads.pieces()])[None]

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, add: bool) -> None:
        for piece, values in self.grads.pieces():
            totals[0].view(-1).addmv_(values.T, weights[0, piece], beta=int(add or piece.start > 0))


class FactoredGrads:
    """A parameter whose per-sample gradients are never materialised, as in ghost clipping.

    A gradient sum_t l_t r_t' has the squared norm sum_ts <l_t, l_s> <r_t, r_s>. `sums` is `(3, samples)`: that square;
    S^2, where S = sum_t |l_t| |r_t|, which bounds its rounding; and sum_t |l_t|^2 + |r_t|^2, which bounds how much a
    product that underflowed is then magnified.
    """

    def __init__(self, index: int, grads: ParameterGrads) -> None:
        self.indices = [index]
        self.grads = grads
        self.sums = _joined([_factored_sums(outers) for _, outers in self.outers(2 * grads.terms**2)], 1)

    def outers(self, numbers: float) -> Iterator[tuple[slice, list[OuterProducts]]]:
        """Under TF32, the norm and the sum must both be those of the rounded vectors."""
        for piece, outers in self.grads.outers(numbers):
            yield piece, [outer.map(tensor_cores.rounded) for outer in outers]

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, add: bool) -> None:
        grads = self.grads
        total = totals[0]
        convolves = any(isinstance(use, Convolution) for use in grads.uses)
        rounding = (devices.rounding if convolves else devices.matmul_rounding)(total.dtype, total.device)
        if grads.speedup == 1 and rounding < torch.finfo(total.dtype).eps:
            write_grads([(0, use) for use in grads.merged(weights[0])], [total[None]], add)
            return
        # On tensor cores a product rounds a weighted factor, so the sum would not be that of the measured gradients.
        weighs_dense = grads.speedup > 1 and grads.traffic * grads.size < _split_cost(grads)
        add_weighted = _add_weighted_dense if weighs_dense else _add_weighted_factors
        for piece, outers in self.outers(grads.size if weighs_dense else 4 * grads.terms * grads.width):
            for outer in sorted(outers, key=lambda outer: -outer.left.ndim):
                own = weights[0, piece]
                if outer.left.ndim == 2:
                    Embedding(outer.left, outer.right).merged(own).write(total.view(1, *grads.matrix), add)
                else:
                    add_weighted(total.view(grads.matrix), outer, own, add)
                add = True


def _split_cost(grads: ParameterGrads) -> float:
    """What `_add_weighted_factors` takes beyond one product, on tensor cores."""
    return 2 * grads.product_cost


def _add_weighted_dense(total: Tensor, outer: OuterProducts, weights: Tensor, add: bool) -> None:
    """Weigh the float32 product of each sample."""
    grads = tensor_cores.product(outer.left.mT, outer.right)
    total.view(-1).addmv_(grads.flatten(1).T, weights, beta=int(add))


def _add_weighted_factors(total: Tensor, outer: OuterProducts, weights: Tensor, add: bool) -> None:
    """Weigh the shorter vectors in float32, and multiply without rounding them."""
    long, short = outer
    if long.shape[2] < short.shape[2]:
        long, short, total = short, long, total.T
    weighted = short * weights[:, None, None]
    summed = tensor_cores.unrounded_product(long.flatten(0, 1).T, weighted.flatten(0, 1))
    (total.add_ if add else total.copy_)(summed)


def _factored_sums(outers: list[OuterProducts]) -> Tensor:
    wide = devices.widest_float(outers[0].right.device)
    each = [(_terms_of_lookup if outer.left.ndim == 2 else _terms_of_product)(outer).to(wide) for outer in outers]
    sums = _joined(each, 2).sum(2)
    for pair in itertools.combinations(outers, 2):
        sums[0].add_(term_products(*pair).sum(2).sum(1, dtype=wide), alpha=2)
    sums[1].square_()
    return sums


def _terms_of_product(outer: OuterProducts) -> Tensor:
    """`(3, samples, terms)`: what each term adds to `FactoredGrads.sums`, before S is squared."""
    if outer.right.shape[1] == 1:
        lefts, rights = (squared_norms(vectors.to(devices.wide_dtype(vectors.dtype)))[:, None] for vectors in outer)
    else:
        lefts, rights = (tensor_cores.product(vectors, vectors.mT) for vectors in outer)
    magnitudes = lefts.diagonal(0, 1, 2) + rights.diagonal(0, 1, 2)
    products = rights.mul_(lefts)
    return torch.stack([products.sum(2), products.diagonal(0, 1, 2).sqrt(), magnitudes])


def _terms_of_lookup(outer: OuterProducts) -> Tensor:
    """The same without a product. The vectors of a repeated index are added up at its first occurrence."""
    vectors = outer.right
    first = left_products(outer, outer).byte().argmax(2)
    summed = torch.zeros_like(vectors).scatter_add_(1, first[..., None].expand_as(vectors), vectors)
    squares = squared_norms(vectors)
    return torch.stack([squared_norms(summed), squares.sqrt(), squares + 1])


def _dense_bytes(grads: ParameterGrads) -> int:
    return grads.count * grads.size * grads.like.element_size()


def _factor_bytes(grads: ParameterGrads) -> int:
    return sum([use.cotangent.nbytes + (0 if use.input is None else use.input.nbytes) for use in grads.uses])


def _join_key(grads: ParameterGrads) -> tuple[object, ...]:
    """Equal for parameters whose factors can be joined."""
    uses = [
        (use.kind(), use.cotangent.shape, None if use.input is None else (use.input.shape, use.input.dtype))
        for use in grads.uses
    ]
    return grads.like.shape, grads.like.dtype, grads.like.device, *uses


def _gram_matrices_are_cheaper(grads: ParameterGrads, may_keep: bool, for_sum: bool) -> bool:
    cost = grads.terms**2 * grads.pair_cost
    if not (may_keep and for_sum):
        return cost < grads.dense_cost
    # Materialised gradients make the sum nearly free. Without them, tensor cores need more than one product for it.
    traffic = grads.traffic * grads.size
    return cost + (min(traffic, _split_cost(grads)) if grads.speedup > 1 else 0) < traffic


def _kept_bytes(parameters: Sequence[ParameterGrads]) -> int:
    """A backward pass takes at least as much memory as the factors, so this keeps the peak in proportion to it."""
    least = tuning.KEPT_GRADIENT_BYTES.on(parameters[0].like.device)
    if parameters[0].like.is_cpu:
        return least
    tensors = {id(t): t for grads in parameters for use in grads.uses for t in (use.input, use.cotangent)}
    return max(least, sum(t.nbytes for t in tensors.values() if t is not None))


def choose_methods(
    parameters: Sequence[ParameterGrads], for_sum: bool
) -> tuple[list[MaterializedGrads | StreamedGrads], list[FactoredGrads]]:
    """Compute the norms of each parameter that has a use, in the way that costs it least on its device."""
    groups: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
    dense: list[MaterializedGrads | StreamedGrads] = []
    factored = []
    free = _kept_bytes(parameters)
    small = tuning.SMALL_GRADIENT_BYTES.on(parameters[0].like.device)
    for index, grads in enumerate(parameters):
        if not grads.uses:
            continue
        size = _dense_bytes(grads)
        is_small = max(_factor_bytes(grads), size) <= small
        may_keep = size <= free and (for_sum or size <= small)
        if not is_small and grads.is_dense and _factor_bytes(grads) == size:
            # They exist already, in the dtype of the sum.
            dense.append(MaterializedGrads([index], [grads]))
        elif not (may_keep and is_small) and _gram_matrices_are_cheaper(grads, may_keep, for_sum):
            factored.append(FactoredGrads(index, grads))
        elif may_keep:
            groups[_join_key(grads)].append(index)
            free -= size
        else:
            dense.append(StreamedGrads(index, grads))
    dense += [MaterializedGrads(indices, [parameters[index] for index in indices]) for indices in groups.values()]
    return dense, factored
