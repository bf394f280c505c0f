"""Cross-entropy over a large vocabulary. Tensors of the logits' size keep their dtype, and sums are wider."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad._primitives.kernel import Operand, Tensors
from funcgrad._primitives.second_order_op import SecondOrderOp
from funcgrad._runtime import tensor_cores
from funcgrad._runtime.devices import wide_dtype
from funcgrad._torch import dispatch_modes

_WIDENED_ENTRIES = 1 << 24
"""How many half-precision logits have a float32 copy at one time."""


class CrossEntropy(SecondOrderOp):
    """(x, label) -> logsumexp(x) - x[label] in float32 or better, over the last axis, which keeps one entry.

    With p = softmax(x) and e the label's unit vector, the gradient is p - e and the Hessian is diag(p) - p p'.

    Over a vocabulary, the computed p misses a sum of one by some hundred roundings, so it is divided by its sum.
    Otherwise the Hessian would not cancel what the tangents of all logits have in common, which in a language model is
    most of them. The label's entry is computed separately, since it cancels where the model is confident.
    """

    reads_output_tangent = True

    def formula(self, *inputs: Operand) -> Tensor:
        logits, labels = inputs
        return -logits.log_softmax(-1, dtype=wide_dtype(logits.dtype)).gather(-1, labels)

    def forward(self, inputs: Tensors) -> tuple[Tensor, ...]:
        logits, labels = inputs
        if logits.dtype == wide_dtype(logits.dtype):
            scores = logits.log_softmax(-1)
            loss = -scores.gather(-1, labels)
            p = scores.exp_()
        else:
            loss, p = _forward_in_chunks(logits, labels)
        return loss, p, p.sum(-1, keepdim=True, dtype=loss.dtype)

    def pullback(self, inputs: Tensors, cache: Tensors, cotangent: Tensor, wanted: Sequence[bool]) -> Tensors:
        labels = inputs[1]
        _, p, total = cache
        g = cotangent / total
        at_label = g * (p.gather(-1, labels) - total)
        return [tensor_cores.stored_like(p, torch.mul, p, g).scatter_(-1, labels, at_label.to(p.dtype))]

    def pushforward(self, inputs: Tensors, cache: Tensors, tangents: Tensors) -> Tensor:
        _, p, total = cache
        return _row_dots(p, tangents[0]) / total - tangents[0].gather(-1, inputs[1])

    def curvature(
        self,
        inputs: Tensors,
        cache: Tensors,
        cotangent: Tensor,
        cotangent_tangent: Tensor | None,
        tangents: Tensors,
        wanted: Sequence[bool],
    ) -> Tensors:
        # d(g (p - e)) = p (g (dx - <p, dx>) + dg) - dg e, where <p, dx> = dloss + dx[label].
        labels = inputs[1]
        _, p, total = cache
        dx, _, dloss = tangents
        if dloss is None:
            dloss = self.pushforward(inputs, cache, tangents)
        g = cotangent / total
        p_of_label = p.gather(-1, labels)
        shift = -g * (dloss + dx.gather(-1, labels))
        at_label = -g * p_of_label * dloss
        if cotangent_tangent is not None:
            dg = cotangent_tangent / total
            shift = shift + dg
            at_label = at_label + dg * (p_of_label - total)
        result = tensor_cores.stored_like(p, torch.addcmul, shift, dx, g).mul_(p)
        return [result.scatter_(-1, labels, at_label.to(p.dtype))]


def _forward_in_chunks(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss in float32, and p in the logits' dtype."""
    classes = logits.shape[-1]
    step = max(1, _WIDENED_ENTRIES // classes)
    rows = logits.reshape(-1, classes)
    row_labels = labels.reshape(-1, 1)
    p = torch.empty_like(logits, memory_format=torch.contiguous_format)
    log_likelihoods = []
    for start in range(0, len(rows), step):
        run = slice(start, start + step)
        scores = rows[run].log_softmax(-1, dtype=torch.float32)
        log_likelihoods.append(scores.gather(-1, row_labels[run]))
        torch.exp(scores, out=p.view(-1, classes)[run])
    return -torch.cat(log_likelihoods).view(labels.shape), p


def _row_dots(p: Tensor, dx: Tensor) -> Tensor:
    if not tensor_cores.is_half(p) or dispatch_modes.has_dispatch_mode():
        return (p * dx.to(wide_dtype(p.dtype))).sum(-1, keepdim=True)
    classes = p.shape[-1]
    return tensor_cores.product(p.reshape(-1, 1, classes), dx.reshape(-1, classes, 1)).view(*p.shape[:-1], 1)
