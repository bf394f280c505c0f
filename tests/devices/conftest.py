import contextlib
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_map

from funcgrad._runtime.devices import rounding


class Setting(NamedTuple):
    """A device, and the arithmetic that a test uses on it. References are made in float64 on the CPU."""

    name: str
    device: torch.device

    @property
    def dtype(self):
        return torch.float64 if self.name == "plain" else torch.float32

    def tolerance(self, in_float64):
        if self.name == "plain":
            return in_float64
        if self.name == "autocast":
            return 100 * rounding(torch.float16, self.device)
        return 1e-3

    def place(self, values):
        def move(value):
            if isinstance(value, torch.nn.Module):
                return value.to(self.dtype).to(self.device)
            return value.to(self.dtype if value.is_floating_point() else value.dtype).to(self.device)

        return tree_map(move, values)

    def fetch(self, results):
        """The results in float64 on the CPU. They must have been on the device."""

        def move(tensor):
            assert tensor.device.type == self.device.type
            return tensor.cpu().double()

        return tree_map(move, results)

    @contextlib.contextmanager
    def entered(self):
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.dtype)
            if self.name == "autocast":
                stack.enter_context(torch.autocast(self.device.type, torch.float16))
            if self.device.type == "cuda":
                stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            if self.name == "float32" and self.device.type == "standin":
                from tests import standin

                stack.enter_context(standin.without_float64())
            yield


@pytest.fixture(params=["plain", "autocast", "float32"])
def setting(request, accelerator):
    """In "float32", the stand-in refuses float64."""
    if request.param == "plain" and accelerator.type == "mps":
        pytest.skip("the device has no float64")
    return Setting(request.param, accelerator)
