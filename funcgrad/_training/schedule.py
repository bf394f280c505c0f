"""The optimiser's settings at each step, from a copy of the scheduler."""

import copy
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from funcgrad._training.optimizer import Settings, settings_of


def scheduled_settings(optimizer: Optimizer, scheduler: LRScheduler | None) -> Iterator[list[Settings]]:
    """As in a loop that calls `scheduler.step()` after each `optimizer.step()`."""
    if scheduler is None:
        return itertools.repeat(settings_of(optimizer))
    if getattr(scheduler, "optimizer", None) is not optimizer or not hasattr(scheduler, "step"):
        raise ValueError(
            f"scheduler, a {type(scheduler).__name__}, does not belong to this optimiser. Pass one from "
            f"torch.optim.lr_scheduler that was made for it."
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError("ReduceLROnPlateau needs a metric at each step. Pass the rates that it chose as a LambdaLR.")
    # The copy needs the optimiser's groups, but neither its state nor copies of its parameters.
    shared: dict[int, object] = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    shared[id(optimizer.state)] = defaultdict(dict)
    return _stepped(copy.deepcopy(scheduler, shared))


def _stepped(scheduler: LRScheduler) -> Iterator[list[Settings]]:
    while True:
        yield settings_of(scheduler.optimizer)
        with warnings.catch_warnings():
            # The copy's optimiser never steps, which the scheduler would point out.
            warnings.filterwarnings("ignore", message=r".*`optimizer\.step\(\)`")
            scheduler.step()
