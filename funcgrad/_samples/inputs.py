"""`per_sample_input_grads`: the gradient of each sample's loss at its inputs, or at a module's output."""

import difflib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from funcgrad._data import inputs
from funcgrad._data.batch import Batch
from funcgrad._data.samples import Randomness, Samples, read_samples
from funcgrad._engine import tape
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Attempt, Plan
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.runner import Runner
from funcgrad._engine.sample_routes import Chunk, SampleProblem
from funcgrad._engine.sample_verification import Claim, WorkCheck
from funcgrad._model.bound import BoundModel, Evaluation
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.model_state import ModelState
from funcgrad._model.outputs import sample_axis
from funcgrad._model.parameters import Selection
from funcgrad._rules import scope
from funcgrad._rules.checkpoint import without_checkpoints
from funcgrad._runtime import interrupts
from funcgrad._runtime.docstrings import shared_arguments
from funcgrad._runtime.progress import progress_bar
from funcgrad._samples.per_sample import PerSample
from funcgrad._trees.tree import PyTree
from funcgrad._verify.derivatives import Gradient, InputGradient, ModuleGradient


@shared_arguments
@interrupts.safe
def per_sample_input_grads(
    model: nn.Module,
    batch: PyTree,
    loss: Loss | None = None,
    *,
    at: str | None = None,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: PyTree = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    create_graph: bool = False,
    progress: bool = False,
    verify: bool | None = None,
) -> PyTree:
    """The gradient of each sample's own loss with respect to its inputs: for saliency and adversarial examples.

    Args:
        at: The name of a module, as in `named_modules()`, for the gradient at its output instead. Name the embedding
            for inputs that are tokens. Of a tuple, the first tensor is taken.
        params: A mapping of values to use for some parameters. The model may be frozen.

    Returns:
        The structure of `batch`, with a gradient for each floating-point tensor and None for every other leaf. A
        tensor that all samples share gets `(B, *shape)`, a batch of graphs a dict by attribute, and `Samples` a list.
        With `at`, one tensor shaped as that module's output for the batch, in which shorter samples end in zeros.

    Raises:
        ValueError: If `at` names no module, or one that does not run exactly once with gradients on.

    >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(12, 2))
    >>> per_sample_input_grads(model, (torch.randint(10, (5, 3)), torch.randint(2, (5,))), at="0").shape
    torch.Size([5, 3, 4])
    """
    is_frozen = isinstance(model, nn.Module) and not any(p.requires_grad for p in model.parameters())
    if params is None and is_frozen:
        # A bound model has at least one selected parameter.
        params = [name for name, p in model.named_parameters() if p.is_floating_point()]
    bound = BoundModel(model, loss, forward, params, verify)
    groups = read_samples(batch, batch_dim)
    count = sum(len(group.places) for group in groups)
    if not count:
        raise ValueError("batch has no samples, so it has no gradients. Pass at least one.")
    options = bound, chunk_size, randomness, create_graph
    problem = _AtInputs(*options, _InputCheck(InputGradient())) if at is None else _AtModule(*options, at, batch_dim)
    chunks = []
    with problem.differentiator.grad_mode(), progress_bar(progress, count, "sample") as advance:
        for chunk in problem.chunks(groups):
            chunks.append(chunk)
            advance(len(chunk.places))
        return problem.result(chunks, batch, batch_dim)


@dataclass
class _InputCheck(WorkCheck):
    derivative: Gradient
    module: str | None = None
    """The name of the module at whose output the gradient is taken."""

    @property
    def kind(self) -> Hashable:
        return "input gradient", self.module

    def claim(self, plan: Plan, outcome: Outcome) -> Claim:
        read = lambda params, own, name: own.values[1 + (int(name) if self.module is None else 0)][0]
        return Claim(self.derivative, read)


class _InputProblem(SampleProblem):
    def __init__(
        self, bound: BoundModel, chunk_size: int | None, randomness: Randomness, create_graph: bool, check: _InputCheck
    ) -> None:
        request = SampleRequest(
            chunk_size,
            randomness,
            create_graph,
            work=self.grads,
            check=check,
            factoring="none",
            keeps_padding=True,
            fixed_bytes=0,
        )
        super().__init__(bound, request)

    def grads(self, recorded: tape.Tape) -> Outcome:
        raise NotImplementedError

    def evaluated(self, attempt: Attempt, state: ModelState, sample: Batch) -> AbstractContextManager[Evaluation]:
        """The parameters are constants here, and the graph leads to the batch."""
        params = {name: p.view_as(p) for name, p in zip(self.bound.values, self.params)}
        return Runner(self.bound, attached=True).evaluated(attempt, sample, params, state)

    def gradient_at(self, recorded: tape.Tape, targets: Sequence[tape.Root], likes: Sequence[Tensor]) -> Outcome:
        grads = recorded.grad([recorded.loss], [None], targets, retain_graph=False, create_graph=recorded.functional)
        dense = [torch.zeros_like(like) if grad is None else grad for grad, like in zip(grads, likes)]
        return Outcome([recorded.loss, *(grad.to_dense() if grad.is_sparse else grad for grad in dense)], [])


class _AtInputs(_InputProblem):
    def of_sample(self, attempt: Attempt, state: ModelState, sample: Batch) -> Outcome:
        given = [self.differentiator.prepared(tensor) for tensor in inputs.floating(sample)]
        if not given:
            raise ValueError(
                "batch has no floating-point tensor, so it has no gradient. For tokens, name their embedding, as in "
                'at="transformer.wte".'
            )
        evaluate = lambda leaves: self.evaluated(attempt, state, inputs.with_floating(sample, leaves))
        return tape.record(evaluate, given, attempt, self.grads, functional=self.differentiator.functional)

    def grads(self, recorded: tape.Tape) -> Outcome:
        return self.gradient_at(recorded, recorded.leaves, recorded.leaves)

    def result(self, chunks: Sequence[Chunk], batch: PyTree, batch_dim: PyTree) -> PyTree:
        samples: dict[int, tuple[Batch, list[Tensor]]] = {}
        for chunk in chunks:
            for at, place in enumerate(chunk.places):
                sample = chunk.group.sample(at)
                # A loop pads the gradients of small samples to the largest.
                cuts = [tuple(map(slice, tensor.shape)) for tensor in inputs.floating(sample)]
                samples[place] = sample, [grads[at][cut] for grads, cut in zip(chunk.values[1:], cuts, strict=True)]
        ordered = [samples[place] for place in sorted(samples)]
        if isinstance(batch, Samples):
            return [inputs.mirrored(sample, grads) for sample, grads in ordered]
        whole = Batch.read(batch, batch_dim)
        return inputs.mirrored(whole, inputs.joined(whole, [grads for _, grads in ordered]))


class _AtModule(_InputProblem):
    def __init__(
        self,
        bound: BoundModel,
        chunk_size: int | None,
        randomness: Randomness,
        create_graph: bool,
        name: str,
        batch_dim: PyTree,
    ) -> None:
        named = dict(bound.model.named_modules(remove_duplicate=False))
        if not isinstance(name, str) or name not in named:
            close = difflib.get_close_matches(str(name), named) or list(named)[1:4] or ['""']
            raise ValueError(
                f"at is {name!r}, which is no module of the model. Use a name from model.named_modules(), such as "
                f"{', '.join(close)}."
            )
        self.name = name
        self.module = named[name]
        self.batch_dim = batch_dim
        self.seen: list[tuple[Tensor, tape.Root]] = []
        self.axis = 0
        check = _InputCheck(ModuleGradient(name=name, module=self.module, batch_dim=batch_dim), name)
        super().__init__(bound, chunk_size, randomness, create_graph, check)

    def of_sample(self, attempt: Attempt, state: ModelState, sample: Batch) -> Outcome:
        @contextmanager
        def evaluate(leaves: Sequence[Tensor]) -> Iterator[Evaluation]:
            self.seen = []
            hook = self.module.register_forward_hook(lambda module, args, output: self.track(output, leaves[0]))
            # A checkpoint would keep no graph at the module's output.
            with hook, scope.changed(rules=without_checkpoints()), self.evaluated(attempt, state, sample) as evaluation:
                yield evaluation

        zero = self.params[0].new_zeros((), dtype=torch.float32)
        return tape.record(evaluate, [zero], attempt, self.grads, functional=self.differentiator.functional)

    def track(self, output: PyTree, zero: Tensor) -> PyTree:
        """The output plus a zero that requires grad, so that the graph passes through it."""
        first = output[0] if type(output) in (tuple, list) and output else output
        if not (isinstance(first, Tensor) and first.is_floating_point() and torch.is_grad_enabled()):
            raise ValueError(
                f"Module {self.name!r} gives no floating-point tensor with gradients on, so there is no gradient at "
                f"its output. Name another module with at=."
            )
        tracked = first + zero.to(first)
        self.seen.append((tracked, torch.autograd.graph.get_gradient_edge(tracked)))
        # What the model then writes in place goes to a copy.
        tracked = tracked.clone()
        return tracked if first is output else type(output)([tracked, *output[1:]])

    def grads(self, recorded: tape.Tape) -> Outcome:
        seen, self.seen = self.seen, []
        if len(seen) != 1:
            raise ValueError(
                f"Module {self.name!r} runs {len(seen)} times in a forward pass, so it has no one output. Name a "
                f"module that runs once with at=."
            )
        ((output, edge),) = seen
        loss, grad = self.gradient_at(recorded, [edge], [output]).values
        axis = sample_axis(output, self.batch_dim)
        self.axis = axis or 0
        return Outcome([loss, grad if axis is None else grad.squeeze(axis)], [])

    def result(self, chunks: Sequence[Chunk], batch: PyTree, batch_dim: PyTree) -> Tensor:
        found = PerSample()
        for chunk in chunks:
            found.add(chunk.places, chunk.values[1])
        return found.joined().movedim(0, self.axis)
