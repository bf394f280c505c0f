"""Example instances on which to probe private attributes that their classes do not expose."""

import torch
from torch import Tensor
from torch.autograd.graph import Node


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        pass


def _nodes() -> tuple[Node | None, Node | None]:
    # The import may happen under `no_grad` or `inference_mode`.
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        return leaf.sin().grad_fn, _Copy.apply(leaf).grad_fn


BUILT_IN_NODE, FUNCTION_NODE = _nodes()
