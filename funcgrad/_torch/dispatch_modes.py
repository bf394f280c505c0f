"""Which dispatch modes are active, and work that they are not to see."""

from contextlib import AbstractContextManager, nullcontext

from funcgrad._torch.calls import is_own_mode
from funcgrad._torch.probe import optional

_stack = optional("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
_count = optional("torch._C._len_torch_dispatch_stack")
_suspended = optional("torch.utils._python_dispatch._disable_current_modes")
_is_entered = optional("torch.utils._python_dispatch.is_in_torch_dispatch_mode")

AVAILABLE = bool(_stack and _count and _suspended)


def has_dispatch_mode() -> bool:
    """Whether some dispatch mode sees the operators of this thread."""
    return AVAILABLE and bool(_count())


def may_stop_compiler() -> bool:
    """Under a dispatch mode torch compiles nothing. In 2.9 that includes a suspended mode, and other threads."""
    return has_dispatch_mode() or bool(_is_entered and _is_entered())


def active_dispatch_modes() -> list[object]:
    """The active dispatch modes, outermost first. The thread that runs a device's backward pass inherits them."""
    return list(_stack()) if has_dispatch_mode() else []


def has_own_dispatch_mode() -> bool:
    return any(map(is_own_mode, active_dispatch_modes()))


def users_dispatch_modes() -> list[object]:
    """The active ones that are not funcgrad's, nor those of torch's own tracers, whose values are not used."""
    return [mode for mode in active_dispatch_modes() if not (is_own_mode(mode) or mode.is_infra_mode())]  # type: ignore[attr-defined]


def unrecorded() -> AbstractContextManager[object]:
    """A context for checks and bookkeeping that no recording is to repeat. No tensor made in it may reach a result."""
    return _suspended() if has_dispatch_mode() else nullcontext()
