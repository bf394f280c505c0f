"""`per_sample_grads`: the gradient of each sample's loss."""

from collections.abc import Mapping

from torch import Tensor, nn

from funcgrad._data.batch import list_of_batches_hint
from funcgrad._data.samples import Randomness, read_samples
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import SampleProblem
from funcgrad._model.bound import BoundModel
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.memory import require_memory
from funcgrad._runtime.progress import progress_bar
from funcgrad._samples.dense import DenseGrads
from funcgrad._samples.per_sample import PerSample
from funcgrad._trees.tree import PyTree


@shared_arguments
@interrupts.safe
def per_sample_grads_and_losses(
    model: nn.Module,
    batch: PyTree,
    loss: Loss | None = None,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    create_graph: bool = False,
    out: dict[str, Tensor] | None = None,
    progress: bool = False,
    verify: bool | None = None,
) -> tuple[dict[str, Tensor], Tensor]:
    """The gradient of each sample's loss, and that loss from the same forward pass.

    Args:
        out: An earlier result to overwrite, which saves faulting in new memory.

    Returns:
        For each parameter's name a tensor `(B, *param.shape)`, and the losses `(B,)`.

    Raises:
        MemoryError: If the gradients cannot fit, before any work.
        ValueError: If the loss is no scalar, or the batch's tensors differ in their number of samples.

    >>> import torch
    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randint(2, (5,))
    >>> grads, losses = per_sample_grads_and_losses(model, (x, y))
    >>> worst = grads["weight"][losses.argmax()]
    >>> worst.shape
    torch.Size([2, 3])
    """
    bound = BoundModel(model, loss, forward, params, verify)
    problem = SampleProblem(bound, SampleRequest(chunk_size, randomness, create_graph))
    with list_of_batches_hint(batch, forward is not None):
        groups = read_samples(batch, batch_dim)
    size = sum(len(group.places) for group in groups)
    functional, values = problem.differentiator.functional, list(bound.values.values())
    if out is None:
        remedy = (
            "Call per_sample_norms, clipped_grad_sum, grad_gram or projected_grads, which never hold them all, "
            "or select fewer parameters with params=."
        )
        require_memory([(size * p.nbytes, p.device) for p in values], f"Gradients of {size:,} samples", remedy)
    else:
        _check_out(out, bound.values, size, functional)

    with (
        list_of_batches_hint(batch, forward is not None),
        problem.differentiator.grad_mode(),
        progress_bar(progress, size, "sample") as advance,
    ):
        grads = DenseGrads("per_sample_grads", problem, size, out)
        losses = PerSample()
        for chunk in problem.chunks(groups):
            grads.add(chunk.places, chunk.uses)
            losses.add(chunk.places, chunk.losses)
            advance(len(chunk.places))
        return grads.result() if out is None else out, losses.result(values[0].new_empty(0))


@shared_arguments
def per_sample_grads(
    model: nn.Module,
    batch: PyTree,
    loss: Loss | None = None,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    create_graph: bool = False,
    out: dict[str, Tensor] | None = None,
    progress: bool = False,
    verify: bool | None = None,
) -> dict[str, Tensor]:
    """The gradient of each sample's loss.

    Entry i is the gradient of the loss of sample i, passed to the model as a batch of one.

    Args:
        out: An earlier result to overwrite, which saves faulting in new memory.

    Returns:
        For each parameter's name, a tensor `(B, *param.shape)`.

    Raises:
        MemoryError: If the gradients cannot fit, before any work.
        ValueError: If the loss is no scalar, or the batch's tensors differ in their number of samples.

    >>> import torch
    >>> model = nn.Linear(3, 2)
    >>> grads = per_sample_grads(model, (torch.randn(5, 3), torch.randint(2, (5,))))
    >>> grads["weight"].shape
    torch.Size([5, 2, 3])
    """
    return per_sample_grads_and_losses(
        model,
        batch,
        loss,
        forward=forward,
        params=params,
        batch_dim=batch_dim,
        chunk_size=chunk_size,
        randomness=randomness,
        create_graph=create_graph,
        out=out,
        progress=progress,
        verify=verify,
    )[0]


def _check_out(out: object, params: Mapping[str, Tensor], size: int, functional: bool) -> None:
    if functional:
        raise ValueError("out= cannot be overwritten with create_graph=True or inside a transform. Leave it out.")
    remedy = "Pass the result of an earlier call with the same parameters and batch size, or leave out= out."
    if not isinstance(out, Mapping):
        raise TypeError(f"out is a {type(out).__name__}, not a dict. {remedy}")
    if odd := sorted(out.keys() ^ params.keys()):
        raise ValueError(f'out {"has an extra" if odd[0] in out else "has no"} entry "{odd[0]}". {remedy}')
    for name, p in params.items():
        grads, needed = out[name], ((size, *p.shape), p.dtype, str(p.device))
        has = (
            (tuple(grads.shape), grads.dtype, str(grads.device)) if isinstance(grads, Tensor) else type(grads).__name__
        )
        if has != needed:
            raise ValueError(f'out["{name}"] is {has}, but must be {needed}. {remedy}')
        if not grads.is_contiguous() or grads.requires_grad:
            raise ValueError(f'out["{name}"] must be contiguous and not require grad. {remedy}')
