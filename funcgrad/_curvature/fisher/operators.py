"""`kfac_operator` and `diagonal_operator`."""

import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from funcgrad._curvature.fisher import eigenbasis, penalty, terms, ties, verification
from funcgrad._curvature.fisher.covariances import Covariances, Sharing, not_finite
from funcgrad._curvature.fisher.passes import Fisher, FisherChunk, FisherPasses
from funcgrad._curvature.objective import Objective, ranks_of_objective, require_objective
from funcgrad._engine import pullbacks
from funcgrad._errors import warn
from funcgrad._factors import squares
from funcgrad._linalg.blocks import Block, BlockDiagonal, DiagonalBlock
from funcgrad._linalg.kronecker import KroneckerBlock
from funcgrad._linalg.linear_maps import LinearCombination
from funcgrad._linalg.operator import Operator, from_matrix
from funcgrad._linalg.space import Space
from funcgrad._rules import scope
from funcgrad._runtime import interrupts
from funcgrad._runtime.arguments import check_generator
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.ranks import fails_together
from funcgrad._torch import levels
from funcgrad._trees.layouts import real_leaves

_NO_CURVATURE = (
    "The loss has no curvature in the model's output, so its Gauss-Newton matrix is zero. For a loss such as L1Loss, "
    'use fisher="empirical".'
)


@shared_arguments
@interrupts.safe
@fails_together(ranks_of_objective)
def kfac_operator(
    objective: Objective,
    *,
    fisher: Fisher = "sampled",
    sharing: Sharing = "expand",
    corrected: bool = True,
    samples: int = 1,
    generator: torch.Generator | None = None,
    max_side: int = 4096,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Operator:
    """A Kronecker-factored approximation of the curvature, by default EKFAC, whose inverse is in closed form.

    Each weight shares a block `A x G` with its bias: A is the second moment of the layer's inputs, and G that of the
    gradients at its outputs. Any other parameter gets its diagonal, with a `FallbackWarning` if it is a matrix.
    `.forms` of the result says which has what. Padding and ignored labels count for nothing. It reads the data twice.

    Args:
        sharing: For a weight that serves many positions: "expand" counts each position as a sample, and "reduce" pools
            them, which suits a model that pools them too.
        corrected: Keep only the eigenvectors of `A x G`, with the true diagonal in that basis as eigenvalues (EKFAC).
        max_side: The largest A or G to decompose. Up to four times that, a side is cut into blocks. Beyond, as for a
            vocabulary, it is diagonal.

    Returns:
        An `Operator` at the scale of the matrix that it approximates. Its `inverse`, `power`, `solve`, `logdet`,
        `trace` and `diagonal` are exact, also after scaling and damping.

    Raises:
        ValueError: If the loss is not convex in the model's output, or is no weighted sum over samples.

    >>> import funcgrad
    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4))
    >>> kfac = kfac_operator(funcgrad.objective(model, (torch.randn(9, 3), torch.randint(4, (9,)))))
    >>> kfac.forms
    {'0.weight': 'kronecker', '0.bias': 'kronecker', '1.weight': 'diagonal', '1.bias': 'diagonal'}
    >>> natural_step = kfac.damped(0.01).inverse() @ torch.ones(24)
    """
    _check(objective, fisher, samples, generator)
    if sharing not in ("expand", "reduce"):
        raise ValueError(f'sharing is {sharing!r}. Pass "expand" or "reduce".')
    _check_count("max_side", max_side)
    passes = FisherPasses(objective, fisher, samples, generator, "all", chunk_size, progress)
    job = passes.job
    with job.running():
        covariances = Covariances(job, sharing, max_side)
        with scope.changed(rules=scope.with_rules(ties.RULES)):
            scale = passes.run(covariances.add)
        if job.ranks is not None:
            covariances.add_up_ranks()
        blocks = list(covariances.blocks(scale))
        if job.ranks is not None:
            _take_first_ranks_bases(passes, blocks)
        _warn_of_diagonal_matrices(job.values, covariances.diagonal)
        covered = {index for block in blocks for index in block.parameters()}
        diagonals = [DiagonalBlock(i, like) for i, like in enumerate(job.likes) if i not in covered]
        if corrected:
            fitted = _with_true_diagonal("kfac_operator", passes, [*blocks, *diagonals])
        else:
            fitted = [*blocks, *_with_true_diagonal("kfac_operator", passes, diagonals)]
        return _operator("EKFAC" if corrected else "KFAC", objective, passes, fitted)


@shared_arguments
@interrupts.safe
@fails_together(ranks_of_objective)
def diagonal_operator(
    objective: Objective,
    *,
    fisher: Fisher = "exact",
    samples: int = 1,
    generator: torch.Generator | None = None,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Operator:
    """The diagonal of the Gauss-Newton matrix or of the empirical Fisher, from factors. No entry is negative.

    Returns:
        An `Operator`, whose entries `funcgrad.diagonal` gives. Its `inverse`, `power`, `solve`, `logdet` and `trace`
        are exact, also after scaling and damping.

    Raises:
        ValueError: If the loss is not convex in the model's output, or is no weighted sum over samples.

    >>> import funcgrad
    >>> f = funcgrad.objective(torch.nn.Linear(1, 1), (torch.tensor([[3.0]]), torch.ones(1, 1)), torch.nn.MSELoss())
    >>> funcgrad.diagonal(diagonal_operator(f)).value.round()
    tensor([18.,  2.])
    """
    _check(objective, fisher, samples, generator)
    passes = FisherPasses(objective, fisher, samples, generator, "lean", chunk_size, progress)
    with passes.job.running():
        diagonals = [DiagonalBlock(index, like) for index, like in enumerate(passes.job.likes)]
        return _operator("diagonal", objective, passes, _with_true_diagonal("diagonal_operator", passes, diagonals))


def _check(objective: Objective, fisher: Fisher, samples: int, generator: torch.Generator | None) -> None:
    require_objective(objective)
    real_leaves(objective.params, "params")
    if fisher not in ("exact", "sampled", "empirical"):
        raise ValueError(f'fisher is {fisher!r}. Pass "exact", "sampled" or "empirical".')
    _check_count("samples", samples)
    check_generator(generator)
    if levels.depth():
        raise ValueError("An operator is a fixed matrix, so it cannot be made inside a transform. Make it outside.")


def _check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} is {value!r}. Pass a positive int.")


def _warn_of_diagonal_matrices(params: Mapping[str, Tensor], reasons: Mapping[int, str | None]) -> None:
    by_reason = defaultdict(list)
    for index, (name, param) in enumerate(params.items()):
        if reasons.get(index) and sum(size > 1 for size in param.shape) > 1:
            by_reason[reasons[index]].append(name)
    lines = []
    for reason, (first, *others) in by_reason.items():
        lines.append(f'"{first}": {reason}.' + (f" The same goes for {len(others)} more." if others else ""))
    if lines:
        warn("\n".join(["Some matrices get a diagonal block, which is a coarser approximation.", *lines]))


def _take_first_ranks_bases(passes: FisherPasses, blocks: Sequence[KroneckerBlock]) -> None:
    """Eigenvectors are not unique, and ranks with other hardware or threads may have found others."""
    tensors = [t for block in blocks for t in (*block.inputs.blocks, *block.outputs.blocks, block.eigenvalues)]
    if passes.job.ranks and passes.job.ranks.rank:
        for tensor in tensors:
            tensor.zero_()
    passes.job.all_reduce(tensors)


def _with_true_diagonal(call: str, passes: FisherPasses, blocks: Sequence[Block]) -> list[Block]:
    """One pass: each block's eigenvalues become the matrix's diagonal in that block's basis."""
    if not blocks:
        return []
    job = passes.job
    totals = [_cleared(block) for block in blocks]

    def add(part: FisherChunk) -> None:
        for k, uses in part.windows:
            each = terms.by_parameter(uses, len(job.likes))
            for block, total in zip(blocks, totals):
                for _, grads in eigenbasis.rotated(block, each, job.likes, part.samples, k):
                    squares.add_squares(total, grads, part.scale)
            if check := job.result_check(call):
                with check.running():
                    folded = job.grads(pullbacks.folded(uses), part.samples * k)
                    pairs = (verification.largest_eigenpair(*pair, job.likes) for pair in zip(blocks, totals))
                    check.eigenvalues(folded, pairs, part.scale)

    scale = passes.run(add)
    job.all_reduce(totals)
    result: list[Block] = []
    for block, total in zip(blocks, totals):
        if not total.mul_(scale).sum().isfinite():
            raise not_finite(list(job.values)[block.parameters()[0]])
        is_transposed = isinstance(block, KroneckerBlock) and block.transposed
        result.append(replace(block, eigenvalues=total.mT if is_transposed else total))  # type: ignore[type-var]
    return result


def _cleared(block: Block) -> Tensor:
    """Zeros in the block's layout. A Kronecker block's own eigenvalues are no longer needed, and give their memory."""
    shape = eigenbasis.in_layout(block).shape
    if isinstance(block, KroneckerBlock):
        return block.eigenvalues.view(shape).zero_()
    return block.eigenvalues.new_zeros(shape)


def _operator(name: str, objective: Objective, passes: FisherPasses, blocks: Sequence[Block]) -> Operator:
    space = Space.of(*real_leaves(objective.params, "params"))
    if passes.fisher != "empirical" and not any(block.eigenvalues.any() for block in blocks):
        warn(_NO_CURVATURE, UserWarning)
    shifts = [0.0] * len(space.likes)
    if passes.source.penalty is not None and passes.fisher != "empirical":
        diagonals = penalty.diagonal_of(objective, passes.source.penalty)
        for block in blocks:
            for index in block.parameters():
                if isinstance(block, DiagonalBlock):
                    block.eigenvalues.add_(diagonals[index])
                else:
                    shifts[index] = _the_constant(diagonals[index], space.names()[index])
    return from_matrix(LinearCombination.of(BlockDiagonal(name, space, blocks)).damped(shifts))


def _the_constant(diagonal: Tensor, name: str) -> float:
    low, high = map(float, diagonal.aminmax())
    if high - low > torch.finfo(diagonal.dtype).eps ** 0.5 * abs(high):
        raise ValueError(
            f'The penalty curves the entries of "{name}" unequally, which a Kronecker block cannot hold. '
            f"{penalty.REMEDY}"
        )
    return high
