"""Find the module that causes a failure, by repeating the failed comparison on each module in isolation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from funcgrad._data.batch import Batch
from funcgrad._diagnosis.comparisons import ModelUnderCheck
from funcgrad._diagnosis.non_finite import is_finite
from funcgrad._model.bound import BoundModel
from funcgrad._trees import tree
from funcgrad._verify.tracing import ModuleCall, float_tensors, trace


class _IsolatedCall(nn.Module):
    """One call as a model. Its inputs are parameters, and its loss has curvature in every output."""

    def __init__(self, call: ModuleCall) -> None:
        super().__init__()
        self.module = call.module
        self.leaves, self.spec = tree.flatten(call.inputs)
        # A mask holds infinities or the most negative number.
        self.places = [
            i for i, leaf in enumerate(self.leaves) if float_tensors(leaf) and bool((leaf.abs() < 6e4).all())
        ]
        self.inputs = nn.ParameterList(self.leaves[i] for i in self.places)

    def forward(self, ones: Tensor) -> Tensor:
        given = {i: value * ones[0].to(value) for i, value in zip(self.places, self.inputs)}
        args, kwargs = self.spec.unflatten([given.get(i, leaf) for i, leaf in enumerate(self.leaves)])
        flat = torch.cat([t.reshape(-1) for t in float_tensors(self.module(*args, **kwargs))])
        return (flat.asinh() + (torch.arange(len(flat), device=flat.device) % 7).to(flat)).sin().sum()


def per_sample_grads_fail(checked: ModelUnderCheck, ones: Batch) -> bool:
    grads = checked.per_sample_grads(ones.value(), 0).result
    return grads is None or not checked.compare_per_sample_grads(grads, [ones.part(0, 1)]).ok


def hvp_fails(checked: ModelUnderCheck, ones: Batch) -> bool:
    product = checked.product(ones, v := checked.direction(0)).result
    return product is None or checked.compare_product(product, ones, v).ok is False


def find_failing_call(
    checked: ModelUnderCheck, batch: Batch, fails: Callable[[ModelUnderCheck, Batch], bool]
) -> ModuleCall | None:
    """The innermost call that fails by itself. None if no module does, which leaves the loss."""
    ones = Batch.read(torch.ones(2, device=checked.device), 0)

    def fails_in_isolation(call: ModuleCall) -> bool:
        try:
            isolated = ModelUnderCheck(BoundModel(_IsolatedCall(call), None, None, None), checked.random, ones)
            first, second = isolated.reference.gradient(ones), isolated.reference.gradient(ones)
            # A call that fills a cache, say, cannot be run alone.
            return (
                is_finite(first)
                and isolated.distance(first[1], second[1]) < isolated.tolerance
                and fails(isolated, ones)
            )
        except Exception:
            return False

    ended = trace(checked.reference, batch)
    culprit = None
    while inner := next((call for call in ended if call.parent is culprit and fails_in_isolation(call)), None):
        culprit = inner
    return culprit
