"""The prediction of one sample as a vector, for calls that take no loss."""

import torch
from torch import Tensor

from funcgrad._model.loss import logits_or_all
from funcgrad._trees.tree import PyTree


def output_tensor(output: PyTree) -> Tensor:
    """The model's output, or its logits."""
    tensor = logits_or_all(output)
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"The model's output is a {type(output).__name__}, not a tensor, and has no logits. Pick one tensor with "
            f"forward=, such as forward=lambda model, batch: model(batch[0])[0]."
        )
    if not tensor.is_floating_point():
        raise TypeError(
            f"The model's output is {tensor.dtype}, but a Jacobian needs real floating-point numbers. Return the "
            f"scores and not their argmax, or torch.view_as_real of complex ones, with forward=."
        )
    return tensor


def projection(output: PyTree, target: PyTree) -> Tensor:
    """A loss that depends on every entry of the output. Verification compares its gradient."""
    tensor = output_tensor(output)
    pattern = torch.arange(tensor.numel(), device=tensor.device, dtype=torch.float32).cos().to(tensor.dtype)
    return (tensor.reshape(-1) * pattern).sum()


def sample_axis(tensor: Tensor, batch_dim: PyTree) -> int | None:
    """Where a result for a batch of one has its sample axis: where the batch has it, or first. It may have none."""
    axes = [batch_dim, 0] if isinstance(batch_dim, int) and batch_dim > 0 else [0]
    return next((axis for axis in axes if axis < tensor.ndim and tensor.shape[axis] == 1), None)


def without_sample_axis(tensor: Tensor, batch_dim: PyTree) -> Tensor:
    axis = sample_axis(tensor, batch_dim)
    return tensor if axis is None else tensor.squeeze(axis)
