import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from funcgrad._torch import redispatch

IN_PYTHON = "torch.nn.functional", "torch.functional", "torch.nn.init"


class Opening(TorchFunctionMode):
    """Opens every function that is written in Python, and notes the names of the others."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        if func is torch.Tensor.norm or getattr(func, "__module__", "") in IN_PYTHON:
            with self:
                return redispatch.redispatch(func, kinds, args, kwargs or {})
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("call", "inner"),
    [
        (lambda x: F.relu(x), "relu"),
        (lambda x: F.normalize(x), "clamp_min"),
        (lambda x: F.threshold(x, 0.1, 2.0), "threshold"),
        (lambda x: F.max_pool2d(x, 2), "max_pool2d"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), "max_pool2d_with_indices"),
        (lambda x: x.norm(), "linalg_vector_norm"),
        (lambda x: torch.unique(x), "_unique2"),
        (lambda x: torch.unique_consecutive(x, return_counts=True), "unique_consecutive"),
        (lambda x: torch.meshgrid(x[0, 0], x[0, 1], indexing="ij"), "meshgrid"),
        (lambda x: torch.nn.init.constant_(x.clone(), 2.0), "fill_"),
    ],
)
def test_a_torch_without_redispatch_function_shows_the_calls_inside(call, inner, monkeypatch):
    monkeypatch.setattr(redispatch, "_stock", None)
    x = torch.randn(1, 4, 4)
    with Opening() as mode:
        result = call(x)
    torch.testing.assert_close(result, call(x))
    assert inner in mode.seen
