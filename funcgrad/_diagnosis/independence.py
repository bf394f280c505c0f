"""Whether the samples of a batch influence each other, and whether a model does the same thing twice."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._data.batch import Batch
from funcgrad._diagnosis.comparisons import ModelUnderCheck
from funcgrad._diagnosis.report import Finding
from funcgrad._trees.tree import PyTree
from funcgrad._verify.tolerance import dot
from funcgrad._verify.tracing import ModuleCall, float_tensors, trace

_CONSEQUENCE = (
    "Per-sample gradients are still those of each sample alone, but they do not add up to the batch's gradient."
)


def _changes(first: PyTree, second: PyTree, tolerance: float) -> list[Tensor | None]:
    """For each tensor, which entries differ; None if the shapes do."""

    def changed(a: Tensor, b: Tensor) -> Tensor:
        typical = a.nan_to_num(0, 0, 0).abs().median().clamp(min=1e-6)
        return (a - b).abs() > tolerance * (typical + a.abs())

    return [
        changed(a, b) if a.shape == b.shape and a.numel() else None
        for a, b in zip(float_tensors(first), float_tensors(second))
    ]


def first_to_vary(checked: ModelUnderCheck, batch: Batch) -> ModuleCall | None:
    """The first call whose output differs between two runs from the same seed."""
    for first, second in zip(trace(checked.reference, batch), trace(checked.reference, batch)):
        if any(changed is None or changed.any() for changed in _changes(first.output, second.output, 1e-6)):
            while (
                first.parent
                and second.parent
                and any(c is None or c.any() for c in _changes(first.inputs, second.inputs, 1e-6))
            ):
                first, second = first.parent, second.parent
            return first
    return None


def independence(checked: ModelUnderCheck, a: Batch, b: Batch, is_random: bool) -> Finding:
    """An entry that belongs to one sample is the same for the batch (a, b) as for (a, a) or for (b, b)."""
    batches = a.joined(b), a.joined(a), b.joined(b)
    runs = [trace(checked.reference, batch) for batch in batches]

    def is_mixed(own: PyTree, *others: PyTree) -> bool:
        pairs = zip(*(_changes(own, other, checked.tolerance) for other in others))
        return any(x is not None and y is not None and x.numel() > 1 and (x & y).any() for x, y in pairs)

    # Inside a model, entries may be sorted across samples, as they are for experts. Its last outputs decide.
    last = [
        next((c.output for c in reversed(run) if any(t.numel() > 1 for t in float_tensors(c.output))), ())
        for run in runs
    ]
    if is_mixed(*last):
        calls: Sequence[ModuleCall] = next(
            (calls for calls in zip(*runs) if is_mixed(*(c.output for c in calls))), [r[-1] for r in runs]
        )
        while all(call.parent for call in calls) and is_mixed(*(call.inputs for call in calls)):
            calls = [call.parent for call in calls if call.parent]
        detail = f"Samples influence each other in {calls[0]}. {_CONSEQUENCE}"
        return Finding("independence", False, detail, calls[0].name)
    if not is_random and _residual(checked, batches[0], [a, b, batches[1]]) > checked.tolerance:
        return Finding("independence", False, f"Samples influence each other's gradients. {_CONSEQUENCE}")
    return Finding("independence", True, "Two samples do not influence each other.")


def _residual(checked: ModelUnderCheck, both: Batch, parts: list[Batch]) -> float:
    """However a loss weights its samples and a penalty, the batch's gradient lies in the span of these parts'."""
    grads = [checked.reference.gradient(batch)[1] for batch in (*parts, both)]
    gram = torch.tensor([[dot(g, h) for h in grads] for g in grads], dtype=torch.float64, device="cpu")
    if not (gram.isfinite().all() and gram[-1, -1] > 0):
        return 0.0
    explained = gram[-1, :-1] @ torch.linalg.pinv(gram[:-1, :-1], rtol=1e-12, hermitian=True) @ gram[:-1, -1]
    return float((1 - explained / gram[-1, -1]).clamp(min=0).sqrt())
