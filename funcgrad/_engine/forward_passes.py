"""Plain forward passes on pieces of the data, which show how the loss depends on the batch."""

import functools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import NotImplementedType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge

from funcgrad._data.batch import Batch
from funcgrad._engine import tape
from funcgrad._engine.batch_statistics import BatchNormCheck
from funcgrad._engine.driver import BatchDriver
from funcgrad._engine.plan import Attempt
from funcgrad._engine.runner import Runner
from funcgrad._model.bound import BoundModel
from funcgrad._model.counts import Count, CountKey, CountRecorder
from funcgrad._model.model_state import as_autograd_input
from funcgrad._model.summands import Summand, SummandReader, magnitude
from funcgrad._rules import scope
from funcgrad._runtime import autocast
from funcgrad._runtime.devices import rounding
from funcgrad._runtime.sizes import norms_of
from funcgrad._state.random import RandomState
from funcgrad._torch import dispatch_modes, nodes, operators
from funcgrad._torch.lazy import lazily
from funcgrad._torch.noise_modes import PinnedNoise
from funcgrad._verify.isolation import plain_tensor

_LAYERS = F.linear, F.conv1d, F.conv2d, F.conv3d
_COMPARISONS = [
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__")
    if hasattr(owner, name)
]


class LayerOperands(NamedTuple):
    """The magnitudes of a layer's input and weight."""

    input: float = 0.0
    weight: float = 0.0
    weight_shape: tuple[int, ...] = ()


class ForwardPass(NamedTuple):
    loss: float
    summands: list[Summand]
    counts: dict[CountKey, Count]
    thresholds: set[float]
    """The numbers that floats were compared with, and the lengths of the axes that they were ranked along."""
    last_layer: LayerOperands
    """The last that is linear or convolutional."""
    eps: float
    """Of the coarsest arithmetic in it."""
    size: int
    """The bytes that it has produced."""


@contextmanager
def pinned(noise: PinnedNoise | None) -> Iterator[None]:
    """Inside, each sample gets the same noise wherever it stands in a batch."""
    with ExitStack() as stack:
        if noise is not None and operators.HAS_DISPATCH_MODES:
            stack.enter_context(noise)
            stack.enter_context(scope.within(scope.WITHOUT_DROPOUT))
        yield


class ForwardPasses:
    """At one point. Make it and run it outside the transforms of the call in progress.

    The passes record counts and thresholds, or `with_magnitudes` the summands' magnitudes and those of the last layer.
    """

    def __init__(
        self,
        bound: BoundModel,
        params: Mapping[str, Tensor],
        batch_norm_check: BatchNormCheck | None,
        *,
        with_magnitudes: bool = False,
    ) -> None:
        self.runner = Runner(bound, batch_norm_check=batch_norm_check)
        self.with_magnitudes = with_magnitudes
        self.params = [as_autograd_input(plain_tensor(params[name]), False) for name in bound.values]
        device = self.params[0].device
        self.eps = 2 * max(rounding(dtype, device) for dtype in autocast.dtypes_used(bound.model.parameters(), device))
        self.driver = BatchDriver(1, self.params, bound.model)
        self.noise: PinnedNoise | None = None
        """None until the model has drawn a random number."""

    def run(self, batch: Batch, random: RandomState) -> ForwardPass:
        """From this random state, and with pinned noise if the model draws any."""
        random.rewind()
        found = self.at(self.params, batch, self.noise)
        self.eps = max(self.eps, found.eps)
        if self.noise is None and random.has_moved():
            self.noise = PinnedNoise()
            return self.run(batch, random)
        return found

    def with_gradients(self, batch: Batch, random: RandomState) -> ForwardPass:
        """Its summands have gradient norms, at the cost of a backward pass for each."""
        random.rewind()
        return self.at(self.params, batch, self.noise, differentiates=True)

    def nudged(self, batches: Sequence[Batch], pattern: int) -> list[ForwardPass]:
        """With the parameters moved by some roundings, in the pattern of this number."""
        nudge = functools.partial(_nudged, step=min(32 * self.eps, 2**-7), pattern=pattern)
        params = [lazily(nudge, p) for p in self.params]
        return [self.at(params, batch, self.noise) for batch in batches]

    def at(
        self, params: list[Tensor], batch: Batch, noise: PinnedNoise | None, differentiates: bool = False
    ) -> ForwardPass:
        attempted = functools.partial(self.attempted, batch, params, differentiates)
        with pinned(noise):
            return self.driver.run("a forward pass", attempted).result

    def attempted(self, batch: Batch, params: list[Tensor], differentiates: bool, attempt: Attempt) -> ForwardPass:
        recorder = CountRecorder(batch.size or 0, set() if self.with_magnitudes else None)
        reader = SummandReader(self.with_magnitudes)
        thresholds: set[float] = set()
        layers: deque[tuple[Tensor, Tensor]] = deque(maxlen=1)

        def note_layer(input: Tensor, weight: Tensor, *args: object, **kwargs: object) -> NotImplementedType:
            layers.append((input, weight))
            return NotImplemented

        def read(recorded: tape.Tape) -> ForwardPass:
            loss = recorded.loss
            # The code may enter autocast, or cast, by itself.
            graph = nodes.walk([loss.grad_fn] if self.with_magnitudes else [])
            dtypes = {loss.dtype, *(nodes.dtype(edge) for node in graph for edge in nodes.operands(node))}
            eps = max(self.eps, *(torch.finfo(dtype).eps for dtype in dtypes))
            # A dispatch mode cannot take the Python numbers that the graph has saved as tensors.
            with dispatch_modes.unrecorded():
                counts = {key: count._replace(number=float(count)) for key, count in recorder.counts().items()}
                last_layer = _operands(*layers.pop()) if layers else LayerOperands()
                summands = reader.summands(loss, lambda edge: _gradient_norm(recorded, edge) if differentiates else 0.0)
                return ForwardPass(float(loss.detach()), summands, counts, thresholds, last_layer, eps, attempt.size)

        layer_rules: dict[scope.TorchFunction, scope.Rule] = dict.fromkeys(_LAYERS, note_layer)
        rules = layer_rules if self.with_magnitudes else _threshold_rules(thresholds)
        with scope.changed(rules=scope.with_rules({**reader.rules(), **rules})), recorder.recording():
            return self.runner.on_tape(attempt, batch, dict(zip(self.runner.bound.values, params)), read)


def _operands(input: Tensor, weight: Tensor) -> LayerOperands:
    return LayerOperands(magnitude(input), magnitude(weight), tuple(weight.shape))


def _gradient_norm(recorded: tape.Tape, scalar: nodes.Edge) -> float:
    one = recorded.loss.new_ones((), dtype=nodes.dtype(scalar))
    grads = recorded.grad([GradientEdge(*scalar)], [one], recorded.leaves, retain_graph=True)
    return math.hypot(*norms_of(grad.to_dense() for grad in grads if grad is not None))


def _threshold_rules(thresholds: set[float]) -> dict[scope.TorchFunction, scope.Rule]:
    def compared(input: object, other: object, **kwargs: object) -> NotImplementedType:
        for values, limit in ((input, other), (other, input)):
            is_number = limit.numel() == 1 if isinstance(limit, Tensor) else True
            if isinstance(values, Tensor) and values.is_floating_point() and values.numel() > 1 and is_number:
                thresholds.add(float(limit.detach() if isinstance(limit, Tensor) else limit))  # type: ignore[arg-type]
        return NotImplemented

    def ranked(place: int, /, input: Tensor, *args: int, dim: int = -1, **kwargs: object) -> NotImplementedType:
        if input.is_floating_point() and input.ndim:
            thresholds.add(input.size(args[place] if len(args) > place else dim))
        return NotImplemented

    return {
        **dict.fromkeys(_COMPARISONS, compared),
        **dict.fromkeys((torch.sort, Tensor.sort, torch.argsort, Tensor.argsort), functools.partial(ranked, 0)),
        **dict.fromkeys((torch.topk, Tensor.topk), functools.partial(ranked, 1)),
    }


def _nudged(param: Tensor, step: float, pattern: int) -> Tensor:
    """Each entry moves by up to `step` of itself."""
    places = torch.arange(1, (param.shape[-1] if param.ndim else 1) + 1, dtype=torch.float32, device=param.device)
    shares = step * (places * (1.4 + pattern)).cos()
    return param.addcmul(param, shares.to(param.dtype).view(param.shape[-1:]))
