"""`per_sample_grads`: one row of gradient for each sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from funcgrad._errors import TransformError
from funcgrad._model.batch import Batch
from funcgrad._model.batch_norm import refusing_batch_statistics
from funcgrad._model.bound import BoundModel
from funcgrad._model.fallback import Routes
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._rules import scope
from funcgrad._samples.factors import Dense, Uses, dense_rows, tensors_of, with_tensors, write_rows
from funcgrad._samples.gradient import Differentiator, Run
from funcgrad._torch import modules
from funcgrad._torch.random import RandomState
from funcgrad._trees.chunks import Chunker, check_chunk_size, progress_bar
from funcgrad._trees.memory import allocate, require_room

Randomness = Literal["different", "same", "error"]


class SampleFactors:
    """Finds the losses and factors of a batch's samples, a chunk at a time, by `vmap` or else by a loop."""

    def __init__(self, bound: BoundModel, chunk_size: int | None, randomness: Randomness, create_graph: bool) -> None:
        check_chunk_size(chunk_size)
        if randomness not in ("different", "same", "error"):
            raise ValueError(f'randomness is {randomness!r}. Pass "different", "same" or "error".')
        self.bound, self.randomness = bound, randomness
        values = list(bound.values.values())
        # Any parameter may turn out to need a dense gradient beside its rows.
        self.chunker = Chunker(chunk_size, values[0].device, first=1024, factor=2, fixed=sum(p.nbytes for p in values))
        self.differentiator = Differentiator(1, create_graph, self.chunker.tally)
        self.routes = Routes(bound.model, "a loop over the samples")
        self.rules = refusing_batch_statistics(bound.model, "a sample has no gradient of its own")

    def each_chunk(self, batch: Batch, consume: Callable[[int, Tensor, Uses], None]) -> None:
        """Call `consume(start, losses, uses)` for runs of samples that cover the batch, in order."""
        params = [self.differentiator.prepared(p) for p in self.bound.values.values()]
        first = RandomState(params)

        def work(start: int, stop: int) -> None:
            def loop() -> None:
                for i in range(start, stop):
                    consume(i, *self.by_autograd(params, batch.part(i, i + 1), first))

            if self.randomness == "same":
                first.rewind()
            if found := self.routes.run(
                lambda: self.by_vmap(params, batch.part(start, stop)), loop, RandomState(params)
            ):
                consume(start, *found)

        self.chunker.run(batch.size or 0, work)

    def run_on(self, batch: Batch) -> Run:
        def run(params: Sequence[Tensor], then: Callable[[Tensor], Any]) -> Any:
            named = dict(zip(self.bound.values, params))
            return self.bound(named, batch, then, attached=self.differentiator.recording)

        return run

    def by_vmap(self, params: list[Tensor], batch: Batch) -> tuple[Tensor, Uses]:
        found: Uses = []

        def one(*sample: Tensor) -> list[Tensor]:
            loss, found[:] = self.differentiator.factors(self.run_on(batch.of_one(sample)), params)
            return [loss, *tensors_of(found)]

        with scope.changed(rules=self.rules):
            losses, *tensors = torch.vmap(one, tuple(batch.axes.values()), randomness=self.randomness)(*batch.samples)
        return losses, with_tensors(found, tensors)

    def by_autograd(self, params: list[Tensor], sample: Batch, first: RandomState) -> tuple[Tensor, Uses]:
        def backward(loss: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
            if self.differentiator.functional:
                grads = self.differentiator.grad(loss, leaves, retain_graph=True)
            else:
                # Unlike autograd.grad, this serves a Function whose backward calls backward(), as in reversible nets.
                if loss.requires_grad:
                    loss.backward(inputs=leaves)
                loss, grads = loss.detach(), [leaf.grad for leaf in leaves]
            return [loss, *(torch.zeros_like(p) if g is None else g.to_dense() for p, g in zip(leaves, grads))]

        if self.randomness == "same":
            first.rewind()
        with scope.changed(rules=self.rules):
            loss, *grads = self.differentiator.plainly(self.run_on(sample), params, backward)
        if self.randomness == "error" and first.has_moved():
            raise TransformError(
                'The model draws random numbers, but randomness="error". Use model.eval(), "different" or "same".'
            )
        return loss[None], [(i, Dense(None, grad[None])) for i, grad in enumerate(grads)]


def per_sample_grads_and_losses(
    model: nn.Module,
    batch: Any,
    loss: Loss | None = None,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: Any = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    create_graph: bool = False,
    out: dict[str, Tensor] | None = None,
    progress: bool = False,
) -> tuple[dict[str, Tensor], Tensor]:
    """`per_sample_grads`, and each sample's loss `(B,)` from the same forward pass."""
    bound = BoundModel(model, loss, forward, params)
    samples = SampleFactors(bound, chunk_size, randomness, create_graph)
    read = Batch.read(batch, batch_dim)
    if (size := read.size) is None:
        raise ValueError(
            "No tensor in batch has a sample axis. Pass tensors or arrays, and a batch_dim for at least one."
        )
    functional, values = samples.differentiator.functional, list(bound.values.values())
    if out is None:
        remedy = "Call per_sample_grads on fewer samples at a time, or select fewer parameters with params=."
        require_room([(size * p.nbytes, p.device) for p in values], f"Gradients of {size:,} samples", remedy)
    else:
        _check_out(out, bound.values, size, functional)

    with samples.differentiator.grad_mode(), progress_bar(progress, size, "sample") as advance:
        rows = (
            []
            if functional and size
            else [out[n] if out else allocate((size, *p.shape), p) for n, p in bound.values.items()]
        )
        parts: list[list[Tensor]] = []
        losses: list[Tensor] = []

        def consume(start: int, chunk_losses: Tensor, uses: Uses) -> None:
            if functional:
                parts.append(dense_rows(uses, values, len(chunk_losses)))
            else:
                write_rows(uses, [r[start : start + len(chunk_losses)] for r in rows])
            losses.append(chunk_losses)
            advance(len(chunk_losses))

        samples.each_chunk(read, consume)
        rows = rows or [torch.cat(chunks) for chunks in zip(*parts)]
        named = {name: _hooked(r, bound.originals[name], functional) for name, r in zip(bound.values, rows)}
        return named if out is None else out, torch.cat(losses) if losses else values[0].new_empty(0)


def per_sample_grads(
    model: nn.Module,
    batch: Any,
    loss: Loss | None = None,
    *,
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: Any = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    create_graph: bool = False,
    out: dict[str, Tensor] | None = None,
    progress: bool = False,
) -> dict[str, Tensor]:
    """The gradient of each sample's loss, by parameter name, each of shape `(B, *param.shape)`.

    Row i is the gradient of the loss of sample i, passed to the model as a batch of one.

    Args:
        model: It is left as it was. BatchNorm in training mode is refused.
        batch: Tensors or NumPy arrays, in any nesting of tuples, lists, mappings and dataclasses.
        loss: `loss(output, target)`. By default the model's own loss, or cross-entropy for integer targets.
        forward: `forward(model, batch)`. By default `model(**batch)`, `model(*batch[:-1])` or `model(batch)`.
        params: Names or glob patterns to select, or a mapping of values to select and substitute.
        batch_dim: The sample axis, or a container of them with None for parts that all samples share.
        chunk_size: How many samples run at once. None chooses from free memory.
        randomness: Whether samples draw "different" dropout masks, the "same" one, or raise an "error".
        create_graph: Keep the graph, so that the rows can be differentiated.
        out: An earlier result to overwrite, which saves faulting in new memory.
        progress: Show a progress bar.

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
    )[0]


def _hooked(rows: Tensor, parameter: Tensor, functional: bool) -> Tensor:
    """Pass each row through the parameter's gradient hooks, as `backward` on that sample would."""
    for hook in modules.gradient_hooks(parameter) if len(rows) else ():
        changed = torch.stack([row if (result := hook(row)) is None else result for row in rows])
        rows = changed if functional else rows.copy_(changed)
    return rows


def _check_out(out: Any, params: Mapping[str, Tensor], size: int, functional: bool) -> None:
    if functional:
        raise ValueError("out= cannot be overwritten with create_graph=True or inside a transform. Leave it out.")
    remedy = "Pass the result of an earlier call with the same parameters and batch size, or leave out= out."
    if not isinstance(out, Mapping):
        raise TypeError(f"out is a {type(out).__name__}, not a dict. {remedy}")
    if odd := sorted(out.keys() ^ params.keys()):
        raise ValueError(f'out {"has an extra" if odd[0] in out else "has no"} entry "{odd[0]}". {remedy}')
    for name, p in params.items():
        rows, needed = out[name], ((size, *p.shape), p.dtype, str(p.device))
        has = (tuple(rows.shape), rows.dtype, str(rows.device)) if isinstance(rows, Tensor) else type(rows).__name__
        if has != needed:
            raise ValueError(f'out["{name}"] is {has}, but must be {needed}. {remedy}')
        if not rows.is_contiguous() or rows.requires_grad:
            raise ValueError(f'out["{name}"] must be contiguous and not require grad. {remedy}')
