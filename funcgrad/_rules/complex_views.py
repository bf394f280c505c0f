"""Complex tensors, whose real views and lazy conjugates break under `vmap` and under dispatch modes."""

from types import NotImplementedType

import torch
from torch import Tensor

from funcgrad._errors import TransformError
from funcgrad._rules.operands import Result
from funcgrad._rules.registry import rule
from funcgrad._rules.scope import TorchFunction
from funcgrad._torch import calls, dispatch_modes, levels


@rule(torch.complex)
def _complex(real: Tensor, imag: Tensor, **out: Tensor | None) -> Result:
    """Its backward takes the imaginary part of a cotangent, which has no vmap rule if that is a lazy conjugate."""
    if out or not levels.depth() or real.dtype != imag.dtype or real.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imag), -1)).clone()


@rule(torch.imag, Tensor.imag.__get__)  # type: ignore[attr-defined]
def _imag(input: Tensor) -> Result:
    return input.resolve_conj().imag if input.is_conj() and levels.depth() else NotImplemented


@rule(torch.view_as_real)
def _view_as_real(input: Tensor) -> Result:
    """Its backward needs an even stride along the vmapped axis. A slice's backward makes a new tensor that has one."""
    return torch.view_as_real(input).narrow(-1, 0, 2) if levels.depth() else NotImplemented


@rule(torch.linalg.pinv, torch.pinverse, Tensor.pinverse, torch.linalg.lstsq, takes_function=True)
def _conjugates_inside(func: TorchFunction, /, input: Tensor, *args: object, **kwargs: object) -> NotImplementedType:
    """Their kernels take lazy conjugates, which torch ignores when a dispatch mode runs the kernel.

    funcgrad's own modes resolve them. Under any other mode, the plain pass that verifies a result is wrong too.
    """
    if input.is_complex() and (modes := dispatch_modes.users_dispatch_modes()):
        raise TransformError(
            f"torch computes {calls.name_of(func)} of a complex matrix wrongly under a dispatch mode, and "
            f"{type(modes[-1]).__name__} is active. Run the call outside that mode, or use the real matrix "
            f"[[A.real, -A.imag], [A.imag, A.real]]."
        )
    return NotImplemented
