"""Whether the exact derivative of a run says anything about a small real change of its samples' weights.

In a chaotic run, derivatives grow with every step while real changes stay bounded. One more run shows that. It moves
the weights along the scores, so that the predicted change is not small by chance.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcgrad._errors import warn
from funcgrad._runtime.ranks import checksum
from funcgrad._training.passes import wide
from funcgrad._training.run import Advance, TrainingRun
from funcgrad._verify.reference import NamedTensors
from funcgrad._verify.tolerance import dot

# The norm of the change in the weights. Leaving one sample out has the norm one.
_CHANGE = 0.1
# By how many times the real change may be larger or smaller than the predicted one.
_LARGEST_RATIO = 4

_REMEDY = (
    "Lower the learning rate, raise the optimiser's eps to 1e-4 or so, train fewer steps, or use smooth activations."
)

_smooth_runs: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""For each model, the runs that have passed, by a checksum of the trained parameters."""


class SmoothnessCheck:
    """For the sum of all queries' measures, each divided by the norm of its derivative."""

    def __init__(self, run: TrainingRun, trained: NamedTensors) -> None:
        self.run = run
        self.trained = trained
        self.in_params = {name: torch.zeros_like(wide(p)) for name, p in trained.items()}
        self.in_weights = run.passes.like.new_zeros(run.sample_count)
        self.is_finite = True

    def add(self, gradients: Sequence[NamedTensors], derivatives: Tensor) -> None:
        """Some measures' derivatives in the trained parameters and in the weights."""
        for gradient, derivative, norm in zip(gradients, derivatives, self.norms(derivatives)):
            self.is_finite &= math.isfinite(norm)
            if 0 < norm < math.inf:
                self.in_weights += derivative / norm
                for name, tensor in gradient.items():
                    self.in_params[name] += tensor / norm

    def norms(self, derivatives: Tensor) -> list[float]:
        """Over the samples of all ranks."""
        squares = derivatives.square().sum(1)
        if self.run.ranks is not None:
            self.run.ranks.add_up([squares])
        return squares.sqrt().tolist()

    def warn_if_chaotic(self, advance: Advance) -> None:
        if not self.is_finite:
            warn(f"Some scores overflow or are NaN: training has diverged, or is chaotic. {_REMEDY}", UserWarning)
            return
        bound = self.run.passes.bound
        passed = _smooth_runs.setdefault(bound.model, set())
        key = checksum(self.trained.values())
        (slope,) = self.norms(self.in_weights[None])
        if not slope or (key in passed and bound.verify is None):
            return
        moved = self.run.retrained(1 + _CHANGE * self.in_weights / slope, advance)
        change = dot(self.in_params, {name: wide(moved[name]) - wide(p) for name, p in self.trained.items()})
        ratio = change / (_CHANGE * slope)
        if 1 / _LARGEST_RATIO <= ratio <= _LARGEST_RATIO:
            passed.add(key)
        else:
            warn(
                f"This training run is chaotic: its scores are exact derivatives, but say little about a real change "
                f"of the data. Training again with weights within {_CHANGE:.0%} of one changed the measures by "
                f"{ratio:.2g} times what the scores predict. {_REMEDY}",
                UserWarning,
            )
