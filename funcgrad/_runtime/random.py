"""Snapshots of torch's default random generators."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from funcgrad._torch.levels import depth, outside_transforms


class RandomState:
    """The generators of the CPU and of the devices that hold these tensors, as they are now."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.devices = list({t.device for t in tensors if not (t.is_cpu or t.is_meta)})
        self.states = self.read()

    def read(self) -> list[Tensor]:
        with outside_transforms() if depth() else nullcontext():
            return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in self.devices)]

    def write(self, states: list[Tensor]) -> None:
        with outside_transforms():
            torch.set_rng_state(states[0])
            for device, state in zip(self.devices, states[1:]):
                torch.get_device_module(device).set_rng_state(state, device)

    def rewind(self) -> None:
        """Go back to the snapshot."""
        self.write(self.states)

    def has_moved(self) -> bool:
        """Whether random numbers were drawn since the snapshot."""
        now = self.read()
        with outside_transforms():
            return not all(map(torch.equal, now, self.states))

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from the snapshot, then go on from where the generators were."""
        now = self.read()
        try:
            self.rewind()
            yield
        finally:
            self.write(now)
