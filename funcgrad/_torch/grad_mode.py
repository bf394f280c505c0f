"""Whether a backward pass under forward mode can skip `create_graph`, which about doubles its memory.

With grad mode off, some backward formulas switch to fused kernels or cached factorisations that forward mode cannot
differentiate: SiLU raises, and `det` is silently wrong. So the graph is skipped only if every node is known not to.
"""

import re
from collections.abc import Iterable

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from funcgrad._torch import nodes

SAME_IN_BOTH_MODES = frozenset(
    """
    torch::autograd::AccumulateGrad Apply Alias Clone ToCopy View UnsafeView ReshapeAlias Expand Permute T Transpose
    Squeeze Unsqueeze Select Slice Split SplitWithSizes Unbind Cat Stack Index IndexSelect Gather Embedding
    Add Sub Rsub Neg Mul Div Pow Sqrt Rsqrt Exp Log Sin Cos Where MaskedFill Sum Mean Mm Addmm Bmm Baddbmm Convolution
    Relu LeakyRelu Tanh Sigmoid Gelu Softplus Softmax LogSoftmax NllLoss NllLoss2D AvgPool2D AdaptiveAvgPool2D
    MaxPool2DWithIndices ConstantPadNd
    """.split()  # noqa: SIM905
)

_same_by_type: dict[type, bool] = {}
_SUFFIX = re.compile(r"Backward\d*$")
"""Unlike `nodes.operation`, this takes off one suffix only: "GeluBackwardBackward0" must not count as "Gelu"."""


def _is_users_function(node: Node) -> bool:
    if not isinstance(node, BackwardCFunction):
        return False
    function = getattr(node, "_forward_cls", None)
    return function is None or not function.__module__.startswith("funcgrad")


def _is_same_in_both_modes(node: Node) -> bool:
    if type(node) in _same_by_type:
        return _same_by_type[type(node)]
    if _is_users_function(node):
        return False
    is_same = _SUFFIX.sub("", node.name()) in SAME_IN_BOTH_MODES
    # Nodes without a Python type of their own share one, so their answer cannot be cached by type.
    if type(node).__name__ == node.name():
        _same_by_type[type(node)] = is_same
    return is_same


def ignores_grad_mode(outputs: Iterable[Tensor]) -> bool:
    """Whether the backward pass from these tensors computes the same way with and without `create_graph`."""
    return all(map(_is_same_in_both_modes, nodes.walk(output.grad_fn for output in outputs)))
