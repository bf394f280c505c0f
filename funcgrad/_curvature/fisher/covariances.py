"""KFAC's two factors for each weight (Martens and Grosse, 2015; for shared weights Eschenhagen et al., 2023).

A weight's block is taken to be A x G. A is the mean of a a' over its inputs, and G the sum of g g' over the cotangents
of its outputs. With "expand" each position gives an a and a g. With "reduce" each sample gives its mean a and summed g.

A position whose cotangents are zero, up to rounding, is padding and gives none. Rounding matters where terms cancel, as
for a query with a single key. A sample's only position and a pixel are exceptions, since zero there means that a ReLU
is off. Those count unless their inputs are zeros too, as when a loop fills in a call that the sample did not make.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from funcgrad._curvature.fisher import terms
from funcgrad._curvature.fisher.kronecker_factor import KroneckerFactor
from funcgrad._curvature.fisher.passes import FisherChunk
from funcgrad._curvature.fisher.terms import MatrixLayout
from funcgrad._factors.factors import Affine, Convolution, Dense, Factors
from funcgrad._linalg.kronecker import KroneckerBlock
from funcgrad._runtime import tensor_cores
from funcgrad._samples.reduction import Reduction

Sharing = Literal["expand", "reduce"]

_ROUNDINGS = 64


class _FactorSums:
    """The sums for the uses of one parameter that have one layout."""

    def __init__(self, layout: MatrixLayout, like: Tensor, sharing: Sharing, max_side: int) -> None:
        self.layout = layout
        self.like = like
        self.sharing = sharing
        inputs, outputs = (layout.rows, layout.columns) if layout.inputs_first else (layout.columns, layout.rows)
        self.inputs = KroneckerFactor.zeros(inputs, max_side, like, layout.is_lookup)
        self.cotangents = KroneckerFactor.zeros(outputs, max_side, like)
        self.input_sum = like.new_zeros(inputs)
        self.count = like.new_zeros(())

    def tensors(self) -> list[Tensor]:
        return [*self.inputs.parts, *self.cotangents.parts, self.input_sum, self.count]

    def add_cotangents(self, uses: Sequence[Factors], scale: float) -> Tensor:
        """It returns their squared norm at each position, as `(samples, positions)`."""
        g = _joined([terms.cotangents_of(use, self.like) for use in uses], 2)
        rows = g if self.sharing == "expand" else g.sum(2, dtype=self.like.dtype)
        self.cotangents.add_outer_products(rows.flatten(0, -2), scale)
        return torch.linalg.vector_norm(g, dim=(1, 3), dtype=self.like.dtype).square()

    def add_inputs(self, uses: Sequence[Factors], squared_norms: Tensor, scale: float) -> None:
        x = _joined([terms.inputs_of(use, self.like) for use in uses], 1)
        counts = _position_counts(squared_norms.sqrt())
        images = [use.input for use in uses if isinstance(use, Convolution) and len(use.stride) > 1]
        if len(images) == len(uses):
            counts = counts.masked_fill(images[0].flatten(1).any(1, keepdim=True), 1)
        elif x.shape[1] == 1 and not self.layout.is_lookup:
            counts = counts.masked_fill(x.any(-1), 1)
        if self.sharing == "reduce":
            shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
            if self.layout.is_lookup:
                rows = shares.new_zeros(len(x), self.layout.rows).scatter_add_(1, x, shares)
            else:
                rows = tensor_cores.product(shares[:, None], x.masked_fill(counts[..., None] == 0, 0))[:, 0]
            self.add_vectors(rows, counts.amax(1), scale)
        elif self.layout.is_lookup:
            self.inputs.parts[0].index_add_(0, x.flatten(), counts.flatten(), alpha=scale)
            self.count.add_(counts.sum(), alpha=scale)
        else:
            self.add_vectors(x.flatten(0, 1), counts.flatten(), scale)

    def add_vectors(self, rows: Tensor, counts: Tensor, scale: float) -> None:
        """Rows that do not count may hold NaN."""
        weighted = rows
        if not (counts == 1).all():
            rows = rows[counts > 0]
            counts = counts[counts > 0]
            weighted = (rows * counts.sqrt()[:, None]).to(rows.dtype)
        self.inputs.add_outer_products(weighted, scale)
        self.input_sum.add_(tensor_cores.product(counts[None], rows)[0], alpha=scale)
        self.count.add_(counts.sum(), alpha=scale)

    def kronecker_factors(self, has_bias: bool, scale: float) -> tuple[KroneckerFactor, KroneckerFactor]:
        """That of the matrix's rows, and that of its columns."""
        inputs = self.inputs.with_ones(self.input_sum, self.count) if has_bias else self.inputs
        pair = inputs.scaled_(1 / self.count.where(self.count > 0, 1)), self.cotangents.scaled_(scale)
        return pair if self.layout.inputs_first else pair[::-1]


def _position_counts(norms: Tensor) -> Tensor:
    """How much each position counts: nothing up to the rounding error of its sample's cotangents, then soon fully."""
    rounding = _ROUNDINGS * torch.finfo(norms.dtype).eps * norms.amax(1, keepdim=True)
    return torch.where(norms == 0, 0, (norms / rounding - 1).clamp(0, 1).nan_to_num(1))


def _joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)


class Covariances:
    """It finds out which parameters are weights, and which are their biases, as the data goes by."""

    def __init__(self, job: Reduction, sharing: Sharing, max_side: int) -> None:
        self.job = job
        self.sharing = sharing
        self.max_side = max_side
        self.sums: dict[tuple[int, MatrixLayout], _FactorSums] = {}
        self.diagonal: dict[int, str | None] = {}
        """The parameters with a use that is no product with a matrix. Unless it is a shift or a scale, the reason."""
        self.biases: dict[int, set[int]] = {}
        """For each weight, the parameters of its module that have been its bias so far."""
        self.siblings: defaultdict[str, list[int]] = defaultdict(list)
        self.modules = [name.rpartition(".")[0] for name in job.values]
        for index, module in enumerate(self.modules):
            self.siblings[module].append(index)

    def sums_of(self, index: int, layout: MatrixLayout) -> _FactorSums:
        if (index, layout) not in self.sums:
            self.sums[index, layout] = _FactorSums(layout, self.job.likes[index], self.sharing, self.max_side)
        return self.sums[index, layout]

    def add(self, part: FisherChunk) -> None:
        seen: dict[_FactorSums, tuple[list[Factors], Tensor]] = {}
        for _, uses in part.windows:
            for sums, own in self.uses_by_layout(terms.by_parameter(uses, len(self.job.likes)), part.why_no_factors):
                squares = sums.add_cotangents(own, part.scale)
                seen[sums] = own, (squares + seen[sums][1] if sums in seen else squares)
        for sums, (own, squares) in seen.items():
            sums.add_inputs(own, squares, part.user_weight)

    def uses_by_layout(
        self, uses: Sequence[list[Factors]], why_no_factors: str | None
    ) -> Iterator[tuple[_FactorSums, list[Factors]]]:
        """The uses that add to each Kronecker product. It notes which parameters are biases or get a diagonal."""
        likes = self.job.likes
        for index, own in enumerate(uses):
            layouts = [terms.layout_of(use, likes[index]) for use in own]
            for use, layout in zip(own, layouts):
                if layout is None and not self.diagonal.get(index):
                    self.diagonal[index] = why_no_factors or _why_no_layout(use, among_products=any(layouts))
            if not own or index in self.diagonal:
                continue
            candidates = self.biases.get(index, self.siblings[self.modules[index]])
            self.biases[index] = {at for at in candidates if terms.is_bias_of(uses[at], likes[at], own)}
            for layout in filter(None, dict.fromkeys(layouts)):
                yield self.sums_of(index, layout), [use for use, its in zip(own, layouts) if its == layout]

    def add_up_ranks(self) -> None:
        """A shard may not have shown every use."""
        assert self.job.ranks is not None
        for keys, diagonal, biases in self.job.ranks.gather((list(self.sums), self.diagonal, self.biases)):
            for key in keys:
                self.sums_of(*key)
            self.diagonal = self.diagonal | diagonal
            self.biases = {**biases, **{i: own & biases.get(i, own) for i, own in self.biases.items()}}
        self.job.all_reduce([t for key in sorted(self.sums) for t in self.sums[key].tensors()])

    def blocks(self, scale: float) -> Iterator[KroneckerBlock]:
        """It uses up the sums."""
        taken: set[int] = set()
        for index in sorted({index for index, _ in self.sums} - self.diagonal.keys()):
            own = [self.sums.pop(key) for key in sorted(self.sums) if key[0] == index]
            if len({sums.layout[:2] for sums in own}) > 1:
                self.diagonal[index] = "it is read as matrices of different shapes"
                continue
            bias = min(self.biases[index] - taken, default=None) if len(own) == 1 else None
            if bias is not None:
                taken.add(bias)
            rows, columns = _nearest_product([sums.kronecker_factors(bias is not None, scale) for sums in own])
            if not all(part.isfinite().all() for part in (*rows.parts, *columns.parts)):
                raise not_finite(list(self.job.values)[index])
            transposed = all(sums.layout.inputs_first for sums in own)
            inputs, outputs = (rows, columns) if transposed else (columns, rows)
            (inputs_basis, a), (outputs_basis, g) = inputs.decomposed(), outputs.decomposed()
            yield KroneckerBlock(index, bias, outputs_basis, inputs_basis, torch.outer(g, a), transposed)


def _why_no_layout(use: Factors, among_products: bool) -> str | None:
    if isinstance(use, Affine):
        return "it is also a shift or a scale" if among_products else None
    if isinstance(use, Convolution):
        return "it is the weight of a grouped convolution"
    if isinstance(use, Dense):
        return "it is used outside a linear layer, a convolution or an embedding, which funcgrad.check names"
    return "a layer uses a part of it that is not a run of whole rows"


def not_finite(name: str) -> FloatingPointError:
    return FloatingPointError(f'The curvature of "{name}" has NaN or infinite entries. funcgrad.check names the cause.')


def _nearest_product(
    products: Sequence[tuple[KroneckerFactor, KroneckerFactor]],
) -> tuple[KroneckerFactor, KroneckerFactor]:
    """One Kronecker product with the partial traces of a sum of them, as for an embedding that is tied to a head."""
    if len(products) == 1:
        return products[0]
    traces = [(rows.trace(), columns.trace()) for rows, columns in products]
    total = torch.stack([a * b for a, b in traces]).sum()
    rows = [side.scaled_(trace) for (side, _), (_, trace) in zip(products, traces)]
    columns = [side.scaled_(trace / total.where(total > 0, 1)) for (_, side), (trace, _) in zip(products, traces)]
    return functools.reduce(KroneckerFactor.plus, rows), functools.reduce(KroneckerFactor.plus, columns)
