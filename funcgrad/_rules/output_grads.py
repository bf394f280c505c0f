"""`output_grads`: the gradient of each of a function's outputs, from one batched backward pass."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funcgrad._primitives.kernel import vjp
from funcgrad._rules import scope
from funcgrad._rules.mode import composable
from funcgrad._torch import levels
from funcgrad._trees import tree
from funcgrad._trees.layouts import tensor_leaves
from funcgrad._trees.tree import PyTree


def output_grads(fn: Callable[[PyTree], Tensor], x: PyTree) -> tuple[Tensor, PyTree]:
    """`y = fn(x)`, and `grads` with `grads[j]` the gradient of `y[..., j].sum()`, such as the forces of K energies.

    Both can be differentiated, with respect to `x` and to whatever `fn` holds, unless grad mode is off.

    Args:
        fn: A function of `x` that returns a tensor `(..., K)`.
        x: A tensor, or tensors in any nesting.

    Returns:
        `(y, grads)`. `grads` has the structure of `x`, with a leading axis of K on each leaf.

    Raises:
        TypeError: If `x` has a tensor that is not floating-point.
        ValueError: If `fn` does not return one floating-point tensor.

    >>> output_grads(lambda x: torch.stack([x.sum(), x.prod()]), torch.tensor([2.0, 3.0]))[1].tolist()
    [[1.0, 1.0], [3.0, 2.0]]
    """
    leaves, spec = tensor_leaves(x, "x")
    for i, leaf in enumerate(leaves):
        if not leaf.is_floating_point():
            raise TypeError(
                f"{tree.leaf_name('x', spec, i)} is {leaf.dtype}, which has no gradient. Let fn hold it instead."
            )
    scope.note_inner_derivative()
    # Forward mode cannot see through some of the kernels that a backward pass without a graph uses.
    recording = torch.is_grad_enabled()
    create_graph = recording or "jvp" in levels.transforms() or levels.in_plain_forward_mode()

    def run(*leaves: Tensor) -> list[Tensor]:
        with composable():
            y = fn(spec.unflatten(leaves))
        if not (isinstance(y, Tensor) and y.ndim and y.is_floating_point()):
            got = f"{y.dtype} of shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise ValueError(f"fn returned {got}. Return one floating tensor with the outputs on its last axis.")
        return [y]

    with levels.outside_inference_mode():
        leaves = [leaf.clone() if leaf.is_inference() else leaf for leaf in leaves]
        (y,), pullback = vjp(run, leaves)
        if not y.shape[-1]:
            return y, spec.unflatten([leaf[None][:0] for leaf in leaves])

        def gradient(row: Tensor) -> Sequence[Tensor | None]:
            return pullback([row.expand_as(y)], create_graph=create_graph)

        basis = torch.eye(y.shape[-1], dtype=y.dtype, device=y.device)
        with levels.nan_check_suspended():
            grads = torch.vmap(gradient, randomness="same")(basis)
    if not (recording or levels.depth()):
        y = y.detach()
    return y, spec.unflatten(grads)
