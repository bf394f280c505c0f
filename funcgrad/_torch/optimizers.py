"""The hooks that `torch.optim` runs around a step."""

from torch.optim import Optimizer


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Of its own. Those for all optimisers are for observers, such as the profiler."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
