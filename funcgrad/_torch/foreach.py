"""In-place operations on a list of tensors, in one kernel launch."""

from collections.abc import Callable, Sequence

from torch import Tensor

from funcgrad._torch.probe import required

InPlace = Callable[[Sequence[Tensor], Sequence[Tensor]], object]

add: InPlace = required("torch._foreach_add_")
copy: InPlace = required("torch._foreach_copy_")
