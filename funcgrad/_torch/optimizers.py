"""The hooks that `torch.optim` runs around a step."""

from torch.optim import Optimizer


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether it has hooks of its own. Global hooks do not count: they serve tools such as the profiler."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
