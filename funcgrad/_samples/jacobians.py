"""`per_sample_jacobians`: the derivative of each sample's prediction."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from funcgrad._data.samples import Randomness, read_samples
from funcgrad._engine import pullbacks
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Plan
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import SampleProblem
from funcgrad._engine.sample_verification import Claim, WorkCheck, read_pullbacks
from funcgrad._engine.tape import Tape
from funcgrad._model import outputs
from funcgrad._model.bound import BoundModel
from funcgrad._model.loss import Forward
from funcgrad._model.parameters import Selection
from funcgrad._runtime import interrupts
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.memory import require_memory
from funcgrad._runtime.progress import progress_bar
from funcgrad._samples.dense import DenseGrads
from funcgrad._trees.tree import PyTree
from funcgrad._verify.derivatives import Gradient, probe_values, weighted_sum
from funcgrad._verify.reference import ReferencePass

_REMEDY = (
    "Call ntk or output_covariance, which never hold them, or select fewer parameters with params= or fewer outputs "
    "with forward=."
)


def pullback_claim(plan: Plan, tensor: Callable[[ReferencePass], Tensor]) -> Claim:
    """For `pullbacks.of_each_entry` of this tensor: a weighted sum of its entries' gradients is one backward pass."""
    scalar = lambda run: weighted_sum(tensor(run), len(plan.cotangents))
    return Claim(Gradient(scalar), functools.partial(read_pullbacks, probe_values))


class JacobianWork(WorkCheck):
    """Pulls back each entry of the prediction, which must have one shape for all samples.

    `on_size` gets the number of entries before the first backward pass, so that it can refuse a result.
    """

    def __init__(self, batch_dim: PyTree, on_size: Callable[[int], None]) -> None:
        self.batch_dim = batch_dim
        self.on_size = on_size
        self.shape: torch.Size | None = None

    @property
    def size(self) -> int:
        return 0 if self.shape is None else self.shape.numel()

    def request(
        self,
        chunk_size: int | None,
        randomness: Randomness,
        *,
        create_graph: bool = False,
        splits_cotangents: bool = True,
    ) -> SampleRequest:
        return SampleRequest(
            chunk_size,
            randomness,
            create_graph,
            work=self,
            check=self,
            keeps_padding=True,
            splits_cotangents=splits_cotangents,
        )

    def claim(self, plan: Plan, outcome: Outcome) -> Claim:
        return pullback_claim(plan, lambda run: outputs.output_tensor(run.prediction.output))

    def __call__(self, tape: Tape) -> Outcome:
        output = outputs.without_sample_axis(outputs.output_tensor(tape.prediction.output), self.batch_dim)
        if self.shape is None:
            self.shape = output.shape
            self.on_size(output.numel())
        if output.shape != self.shape:
            raise ValueError(
                f"One sample's output has shape {tuple(self.shape)} and another's {tuple(output.shape)}, so their "
                f"Jacobians do not stack. Pool or pad the output with forward=, or pass samples of one size."
            )
        return pullbacks.of_each_entry(tape, output)


@shared_arguments
@interrupts.safe
def per_sample_jacobians(
    model: nn.Module,
    batch: PyTree,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    create_graph: bool = False,
    progress: bool = False,
    verify: bool | None = None,
) -> dict[str, Tensor]:
    """The Jacobian of each sample's prediction with respect to the parameters.

    The prediction is the model's output for a batch of one, or its `.logits`, without the sample axis. One forward
    pass serves all its entries, unless their factors for a single chunk exceed memory.

    Returns:
        For each parameter's name, a tensor `(B, *output shape, *param.shape)`.

    Raises:
        TypeError: If the output is not a floating-point tensor.
        MemoryError: If the result cannot fit, before any backward pass.

    >>> per_sample_jacobians(nn.Linear(3, 2), torch.randn(5, 3))["weight"].shape
    torch.Size([5, 2, 2, 3])
    """
    bound = BoundModel(model, outputs.projection, forward, params, verify)
    groups = read_samples(batch, batch_dim)
    count = sum(len(group.places) for group in groups)
    if not count:
        raise ValueError("batch has no samples, so the shape of their outputs is unknown. Pass at least one.")

    def require(size: int) -> None:
        sizes = [(count * size * p.nbytes, p.device) for p in bound.values.values()]
        require_memory(sizes, f"Jacobians of {count:,} samples with {size:,} outputs", _REMEDY)

    work = JacobianWork(batch_dim, require)
    problem = SampleProblem(bound, work.request(chunk_size, randomness, create_graph=create_graph))
    grads = None
    with problem.differentiator.grad_mode(), progress_bar(progress, count, "sample") as advance:
        for chunk in problem.chunks(groups):
            # Each entry of each sample's prediction has a gradient. The first chunk shows how many entries there are.
            grads = grads or DenseGrads("per_sample_jacobians", problem, count * work.size)
            start = 0
            for size, uses in pullbacks.windows(problem, chunk):
                places = [i * work.size + entry for i in chunk.places for entry in range(start, start + size)]
                grads.add(places, pullbacks.folded(uses))
                start += size
            advance(len(chunk.places))
        assert grads is not None and work.shape is not None
        return {name: own.reshape(count, *work.shape, *own.shape[1:]) for name, own in grads.result().items()}
