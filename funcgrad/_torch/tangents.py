"""Read a tangent from inside the reverse-mode level that is nested inside a forward-mode one."""

from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from funcgrad._torch import levels
from funcgrad._torch.probe import required

_unwrap_at = required("torch._C._functorch._unwrap_for_grad")
_without_top_level = required("torch._functorch.pyfunctorch.temporarily_pop_interpreter_stack")


def below_top_level(tensor: Tensor) -> Tensor | None:
    """The tangent that the level below has given the tensor. To the top level it is a constant."""
    inner = _unwrap_at(tensor, levels.depth())
    with _without_top_level():
        return unpack_dual(inner).tangent
