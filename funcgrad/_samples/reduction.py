"""What all reductions share: their arguments, and one pass over the data.

A reduction is an accumulator in a loop, `for chunk, grads in job.chunks(data)`, which sees each sample exactly once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from funcgrad._data.batch import is_one_batch
from funcgrad._data.loaders import in_dataset_order
from funcgrad._data.samples import SampleGroup, expected_count, stream_samples
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import Chunk, SampleProblem
from funcgrad._factors.factors import Uses
from funcgrad._factors.parameter_grads import ParameterGrads, accumulator_like
from funcgrad._model.bound import BoundModel
from funcgrad._model.loss import Forward, Loss
from funcgrad._model.parameters import Selection
from funcgrad._runtime import autocast
from funcgrad._runtime.progress import progress_bar
from funcgrad._runtime.ranks import Ranks
from funcgrad._runtime.sharded_vectors import ShardedSpace
from funcgrad._torch import levels
from funcgrad._trees.tree import PyTree
from funcgrad._verify.reductions import ResultCheck


class Reduction:
    """One call that reduces per-sample gradients: its engine, its ranks, and the dtypes that it sums in."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None,
        forward: Forward | None,
        params: Selection,
        batch_dim: PyTree,
        request: SampleRequest,
        group: "torch.distributed.ProcessGroup | None",
        progress: bool,
        verify: bool | None,
        *,
        allows_terms: bool = False,
        make_problem: Callable[[BoundModel, SampleRequest], SampleProblem] = SampleProblem,
    ) -> None:
        self.sharded = group if isinstance(group, ShardedSpace) else None
        self.ranks: Ranks | None
        if self.sharded is not None:
            self.ranks = self.sharded.ranks
            # Whole gradients would not fit for even one sample, so the chunks are sized for factors.
            request = replace(request, fixed_bytes=self.sharded.ranks.cache_bytes)
        else:
            self.ranks = Ranks.of(group, model)
        bound = BoundModel(model, loss, forward, params, verify, allows_terms=allows_terms)
        self.problem = make_problem(bound, request)
        if self.ranks is not None:
            self.ranks.require_alike(bound.identity())
        self.batch_dim = batch_dim
        self.chunk_size = request.chunk_size
        self.progress = progress
        self.values = self.problem.bound.values
        if levels.depth():
            raise ValueError(
                "A reduction cannot run inside a torch.func transform. Reduce the result of per_sample_grads there."
            )
        with levels.outside_inference_mode():
            self.likes = [accumulator_like(p.detach()) for p in self.values.values()]
            """For each parameter, a tensor with the shape, dtype and device of a sum of its gradients."""
        self.widest = max(self.likes, key=Tensor.element_size)
        """The one that gives its dtype and device to results over all parameters."""
        device = self.widest.device
        self.users_autocast = autocast.context_factory([device]) if autocast.is_on(device) else nullcontext

    def result_check(self, call: str) -> ResultCheck | None:
        """For the first chunk, if this call's reduction of the per-sample gradients is to be verified."""
        return self.problem.verifier.result_check(call)

    def empty(self, *shape: int) -> Tensor:
        return self.widest.new_empty(shape)

    def named(self, totals: Sequence[Tensor]) -> dict[str, Tensor]:
        """Sums of gradients, by name, and complex again where the parameter is."""
        pairs = zip(self.values.items(), totals)
        return {name: torch.view_as_complex(total) if p.is_complex() else total for (name, p), total in pairs}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the whole reduction. Autocast applies to the model alone, and not to the accumulators."""
        with self.problem.differentiator.grad_mode(), autocast.without_autocast(self.widest.device):
            yield

    def grads(self, uses: Uses, count: int) -> list[ParameterGrads]:
        return ParameterGrads.each(uses, self.likes, count)

    def groups(
        self,
        data: PyTree,
        root: str = "data",
        require: Callable[[int], None] | None = None,
        *,
        numbered: bool = True,
    ) -> Iterable[SampleGroup]:
        """The samples of `data`, in groups that run together.

        `require` is told how many samples there are at least, as early as that is known, and may refuse.
        `numbered` says whether the result has an entry for each sample, so that their order matters.
        """
        if numbered:
            data = in_dataset_order(data, root)
        groups = stream_samples(data, self.batch_dim, root)
        if require is not None:
            is_in_memory = isinstance(data, list) and not is_one_batch(data)
            listed = stream_samples(data, self.batch_dim, root) if is_in_memory else ()
            require(expected_count(data) or sum(len(group.places) for group in listed))
            groups = _counted(groups, require)
        return groups

    def tracked(self, chunks: Iterator[Chunk], expected: int | None) -> Iterator[Chunk]:
        """The same chunks, computed under the caller's autocast, with a progress bar for `expected` samples."""
        with progress_bar(self.progress, expected, "sample") as advance:
            while True:
                with self.users_autocast():
                    chunk = next(chunks, None)
                if chunk is None:
                    return
                yield chunk
                advance(len(chunk.places))

    def chunks(
        self,
        data: PyTree,
        *,
        root: str = "data",
        require: Callable[[int], None] | None = None,
        numbered: bool = True,
    ) -> Iterator[tuple[Chunk, list[ParameterGrads]]]:
        """Each chunk with its gradients. Both are emptied when the next is asked for, to keep one in memory."""
        groups = self.groups(data, root, require, numbered=numbered)
        for chunk in self.tracked(self.problem.chunks(groups), expected_count(data)):
            grads = self.grads(chunk.uses, len(chunk.places))
            yield chunk, grads
            grads.clear()

    def all_reduce(self, sums: Sequence[Tensor]) -> None:
        """In a group, add these up over the ranks, in place."""
        if self.ranks is not None:
            self.ranks.add_up(sums)


def _counted(groups: Iterable[SampleGroup], require: Callable[[int], None]) -> Iterator[SampleGroup]:
    count = 0
    for group in groups:
        count += len(group.places)
        require(count)
        yield group
