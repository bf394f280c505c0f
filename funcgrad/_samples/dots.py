"""`grad_dots`: the slope of each sample's loss along given directions."""

from typing import Any

import torch
from torch import Tensor, nn

from funcgrad._engine.parameter_rows import ParameterRows
from funcgrad._engine.passes import Chunk, PerSample, Randomness, SampleFactors
from funcgrad._model.batch import Batch
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._model.samples import SampleGroup
from funcgrad._rules import scope
from funcgrad._runtime.autocast import is_on
from funcgrad._runtime.random import RandomState
from funcgrad._samples.reduction import Reduction
from funcgrad._torch import levels
from funcgrad._trees import tree
from funcgrad._trees.layouts import Layout, read_tangents


def grad_dots(
    model: nn.Module,
    data: Any,
    loss: Loss | None = None,
    *,
    direction: Any,
    layout: Layout = "auto",
    forward: Forward | None = None,
    params: Selection = None,
    batch_dim: Any = 0,
    chunk_size: int | None = None,
    randomness: Randomness = "different",
    group: Any = None,
    progress: bool = False,
) -> Tensor:
    """The inner product of each sample's gradient with `direction`: `(N,)`, or `(N, k)` for k directions.

    `direction` and `layout` are as `V` and `layout` in `hvp`. One direction takes a single forward-mode pass. Several
    share one backward pass, which is cheaper, and so does a model whose backward is not the derivative of its forward.
    The other arguments are those of `per_sample_norms`.

    >>> model, batch = nn.Linear(3, 2), (torch.randn(5, 3), torch.randint(2, (5,)))
    >>> grad_dots(model, batch, direction=torch.randn(8, 4)).shape
    torch.Size([5, 4])
    """
    job = Reduction(model, loss, forward, params, batch_dim, chunk_size, randomness, group, progress)
    found = PerSample()

    def work() -> None:
        leaves, spec = tree.flatten(job.values)
        if any(p.is_complex() for p in leaves):
            raise TypeError("grad_dots needs real parameters. Leave the complex ones out with params=.")
        tangents = read_tangents(direction, leaves, spec, layout, "direction")
        stacks = [job.samples.differentiator.prepared(stack) for stack in tangents.stacks]
        shape[:] = [tangents.count] if tangents.has_axis else []
        forward_mode = _ForwardMode(job.samples, stacks)

        def instead(rows: SampleGroup) -> bool:
            if (slopes := forward_mode.slopes(rows)) is not None:
                found.add(rows.places, slopes.to(job.widest)[:, None])
            return slopes is not None

        def consume(chunk: Chunk, rows: list[ParameterRows]) -> None:
            parts = [own.dots(stack).to(job.widest) for own, stack in zip(rows, stacks)]
            found.add(chunk.places, torch.stack(parts).sum(0))

        job.read(data, consume, instead)

    shape: list[int] = []
    with job.running():
        job.together(work)
        dots = found.result(job.empty(0))
        return dots.reshape(len(dots), *shape)


class _Unsuitable(Exception):
    """Forward mode would not give what the backward pass does."""


def _unsuitable(*args: Any, **kwargs: Any) -> Any:
    raise _Unsuitable


def _embedding(weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, *_: Any) -> Any:
    return _unsuitable() if scale_grad_by_freq else NotImplemented


class _ForwardMode:
    def __init__(self, samples: SampleFactors, stacks: list[Tensor]) -> None:
        self.samples, self.stacks = samples, stacks
        # In half precision, forward mode would add up the slope in half precision too.
        precise = all(p.element_size() >= 4 and not is_on(p.device) for p in samples.params)
        self.works = len(stacks[0]) == 1 and precise and not samples.hooks and samples.randomness != "error"

    def slopes(self, rows: SampleGroup) -> Tensor | None:
        """None where the backward pass has to do it, which also words any error."""
        if not self.works:
            return None
        samples, state = self.samples, RandomState(self.samples.params)
        tangents = tuple(stack[0].to(p) for stack, p in zip(self.stacks, samples.params))

        def one(sample: Batch) -> list[Tensor]:
            loss = lambda *params: samples.run_on(sample)(params, lambda loss: loss)
            return [levels.jvp(loss, tuple(samples.params), tangents)[1].detach()]

        try:
            if samples.randomness == "same":
                samples.first.rewind()
            with (
                torch.enable_grad(),
                scope.changed(rules=samples.rules),
                scope.changed(
                    order=1,
                    rules=scope.with_rules({Tensor.register_hook: _unsuitable, torch.embedding: _embedding}),
                    before_own_backward=_unsuitable,
                    tally=samples.chunker.tally,
                ),
            ):
                slopes = rows.mapped(one, samples.randomness)[0]
            # A mean over no labels has the tangent 0 / 0, but the gradient zero.
            return _unsuitable() if slopes.isnan().any() else slopes
        except Exception:
            self.works = False
            state.rewind()
            return None
