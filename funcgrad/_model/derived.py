"""Tensors that were computed from a parameter before the call, and that the model or the loss still holds.

In plain torch a gradient flows through such a tensor into the parameter. A view, such as a transposed weight that a
decoder keeps, is taken again from the stand-in. Anything else cannot be computed again, so a loss that depends on it is
refused. One that the loss does not use, such as the last output, is harmless.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules import scope
from funcgrad._torch import levels, modules, saved


class DerivedTensors:
    def __init__(
        self, parameters: Mapping[int, Tensor], reachable: Mapping[int, Tensor], stand_ins: Mapping[int, Tensor]
    ) -> None:
        """All three are by `id`: the parameters that are differentiated, all tensors, and the parameters' stand-ins."""
        self.stand_ins: dict[int, Tensor] = {}
        self.stale: list[Tensor] = []
        for key, tensor in reachable.items():
            if key in parameters or tensor.grad_fn is None or levels.is_wrapped(tensor):
                continue
            base = saved.base_of(tensor)
            if id(base) in parameters and base.dtype == tensor.dtype:
                self.stand_ins[key] = _replay_view(tensor, base, stand_ins[id(base)])
            elif not modules.leaves_of(tensor) & parameters.keys():
                continue
            elif levels.transforms()[-1:] not in ([], ["grad"]):
                # Only a reverse pass can tell whether it is used.
                scope.note_custom_backward()
            else:
                with levels.allow_requires_grad(True):
                    self.stale.append(tensor.detach().requires_grad_())
                self.stand_ins[key] = self.stale[-1].clone()

    def require_unused(self, result: Tensor) -> None:
        if self.stale and modules.leaves_of(result) & set(map(id, self.stale)):
            raise TransformError(
                "The loss uses a tensor that was computed from a parameter before this call, and is kept on a module "
                "or in a closure. Its derivative cannot be followed. Compute it in the forward pass, or .detach() it "
                "to make it a constant."
            )


def _replay_view(view: Tensor, base: Tensor, stand_in: Tensor) -> Tensor:
    """The entries of the stand-in that the view shows of its base."""
    with levels.outside_transforms():
        length = base.untyped_storage().nbytes() // base.element_size()
        places = torch.zeros(length, dtype=torch.int64, device=base.device)
        numbers = torch.arange(base.numel(), device=base.device).view(base.shape)
        places.as_strided(base.shape, base.stride(), base.storage_offset()).copy_(numbers)
        chosen = places.as_strided(view.shape, view.stride(), view.storage_offset())
    return stand_in.flatten()[chosen]
