"""Calls between real and complex tensors, which take views that `vmap` cannot give."""

import torch
from torch import Tensor

from funcgrad._rules.operands import Result
from funcgrad._rules.registry import rule
from funcgrad._torch import levels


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
