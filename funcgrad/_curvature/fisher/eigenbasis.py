"""Per-sample gradients in the eigenbasis of a block-diagonal matrix, where all that is needed of them are squares.

They have the layout of `in_layout(block)`. Each sample has k consecutive gradients, one for each of its cotangents.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad._curvature.fisher import terms
from funcgrad._engine import pullbacks
from funcgrad._factors.factors import Dense, Embedding, Factors, Linear, slices_that_fit
from funcgrad._factors.parameter_grads import ParameterGrads
from funcgrad._linalg.basis import Basis
from funcgrad._linalg.blocks import Block
from funcgrad._linalg.kronecker import KroneckerBlock
from funcgrad._runtime import tensor_cores, tuning


def in_layout(block: Block) -> Tensor:
    """A view of its eigenvalues whose first axis is the weight's first."""
    return block.eigenvalues.mT if isinstance(block, KroneckerBlock) and block.transposed else block.eigenvalues


def pieces(count: int, numbers: int, like: Tensor) -> Iterator[slice]:
    """Slices of the samples that fit in a working set, if each takes this many numbers."""
    return slices_that_fit(count, numbers, like, tuning.EIGENBASIS_PIECE_BYTES)


def unrotated(uses: Sequence[Factors], like: Tensor, samples: slice, k: int) -> ParameterGrads:
    """The gradients of some samples, in the parameter's own basis."""
    parts = pullbacks.folded([(0, use.part(samples)) for use in uses])
    return ParameterGrads.each(parts, [like], (samples.stop - samples.start) * k)[0]


def rotated(
    block: Block, uses: Sequence[Sequence[Factors]], likes: Sequence[Tensor], count: int, k: int
) -> Iterator[tuple[slice, ParameterGrads]]:
    """Slices of samples with their gradients, or none for an unused block. `uses` has a list for each parameter."""
    if not any(uses[index] for index in block.parameters()):
        return
    if not isinstance(block, KroneckerBlock):
        (index,) = block.parameters()
        yield slice(0, count), unrotated(uses[index], likes[index], slice(0, count), k)
        return
    weight = uses[block.weight]
    like = likes[block.weight]
    layout = in_layout(block)
    positions = _positions(block, uses, likes)
    if positions is None or _rotating_dense_is_cheaper(block, positions, k, _speedup(weight, like)):
        for samples in pieces(count, 2 * k * layout.numel(), like):
            grads = {index: unrotated(uses[index], likes[index], samples, k).dense() for index in block.parameters()}
            matrices = block.into_eigenbasis(block.gather([grads.get(index, like) for index in range(len(likes))]))
            dense = Dense(None, matrices.mT if block.transposed else matrices)
            yield samples, ParameterGrads([dense], layout, len(matrices))
        return
    for samples in pieces(count, k * positions * sum(layout.shape), like):
        factors = [_rotated_use(block, use.part(samples), like, k) for use in weight]
        yield samples, ParameterGrads(factors, layout, (samples.stop - samples.start) * k)


def _positions(block: KroneckerBlock, uses: Sequence[Sequence[Factors]], likes: Sequence[Tensor]) -> int | None:
    """How many outer products a gradient of the block is the sum of. None if these uses are not of that form."""
    weight, like = uses[block.weight], likes[block.weight]
    layouts = [terms.layout_of(use, like) for use in weight]
    matrix = (block.input_count(), len(block.eigenvalues))[:: 1 if block.transposed else -1]
    if not all(layout is not None and layout[:2] == matrix for layout in layouts):
        return None
    if block.bias is not None:
        is_oriented = all(layout and layout.inputs_first == block.transposed for layout in layouts)
        if not (is_oriented and terms.is_bias_of(uses[block.bias], likes[block.bias], weight)):
            return None
    return sum(terms.cotangents_of(use.part(slice(1)), like).shape[2] for use in weight)


def _speedup(uses: Sequence[Factors], like: Tensor) -> float:
    """Of rotating factors over rotating dense gradients. Tensor cores take the float32 basis in three parts."""
    cotangent = tensor_cores.as_operand(uses[0].cotangent[:0], like.dtype)
    return tensor_cores.speedup(cotangent) / 3 if tensor_cores.is_half(cotangent) else 1


def _rotating_dense_is_cheaper(block: KroneckerBlock, positions: int, k: int, speedup: float) -> bool:
    outputs, inputs = block.eigenvalues.shape
    of_output, of_input = (sum(map(Tensor.numel, basis.blocks)) for basis in (block.outputs, block.inputs))
    return speedup * k * (inputs * of_output + outputs * of_input) < positions * (k * of_output + of_input)


def _rotated_use(block: KroneckerBlock, use: Factors, like: Tensor, k: int) -> Factors:
    layout = terms.layout_of(use, like)
    assert layout is not None
    # An embedding that is tied to a head reads the weight the other way round.
    is_reversed = layout.inputs_first != block.transposed
    of_inputs, of_cotangents = (block.outputs, block.inputs) if is_reversed else (block.inputs, block.outputs)
    x = terms.inputs_of(use, like)
    cotangents = terms.cotangents_of(use, like)
    g = _into(of_cotangents, cotangents).flatten(0, 1)
    if layout.is_lookup and not of_inputs.blocks:
        return Embedding(x.repeat_interleave(k, 0), g)
    if layout.is_lookup:
        x = F.one_hot(x, layout.rows).to(like.dtype)
    x = _into(of_inputs, x if block.bias is None else F.pad(x, (0, 1), value=1.0))
    if k > 1:
        x = x.repeat_interleave(k, 0)
    if tensor_cores.is_half(cotangents) and x.dtype == g.dtype == torch.float32 and x.shape[1] > 1:
        # Coordinates keep 16 bits each, however small they are, which is more than the factors had.
        x, g = tensor_cores.as_bfloat16_terms(x, g)
    return Linear(x, g, transposed=layout.inputs_first)


def _into(basis: Basis, vectors: Tensor) -> Tensor:
    """As one matrix product, whatever the strides."""
    return basis.into(vectors.reshape(-1, vectors.shape[-1])).view(vectors.shape) if basis.blocks else vectors
