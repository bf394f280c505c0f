"""Recurrent layers, whose fused kernels have no vmap rule and, in float32, no forward mode. Here they are loops."""

import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgrad._errors import TransformError
from funcgrad._rules import scope
from funcgrad._rules.operands import Result, count_temporaries
from funcgrad._rules.registry import call_with_all_rules, redirects, rule
from funcgrad._torch import calls, levels
from funcgrad._trees.tree import PyTree

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""From the projected input, the projected state and the state, the next state."""

_Results = tuple[Tensor, ...] | NotImplementedType
# The gates, their activations and the new state come to about this many tensors of the size of the gates.
_MADE_PER_STEP = 3


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    write, keep, candidate, read = (x + h).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    size = state[0].shape[-1]
    x_gates, x_new = x.split([2 * size, size], -1)
    h_gates, h_new = h.split([2 * size, size], -1)
    reset, keep = (x_gates + h_gates).sigmoid().chunk(2, -1)
    new = (x_new + reset * h_new).tanh()
    return (new + keep * (state[0] - new),)


def _rnn_tanh(x: Tensor, h: Tensor, state: State) -> State:
    return ((x + h).tanh(),)


def _rnn_relu(x: Tensor, h: Tensor, state: State) -> State:
    return ((x + h).relu(),)


class _Weights(NamedTuple):
    """Of one direction of one layer."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    projection: Tensor | None = None


class _Stack(NamedTuple):
    """The arguments that the padded and the packed form of a recurrent call share."""

    hx: Tensor | Sequence[Tensor]
    params: Sequence[Tensor]
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool

    def weights(self, direction: int) -> _Weights:
        """Directions are numbered through all layers."""
        count = len(self.params) // (self.num_layers * (1 + self.bidirectional))
        own = self.params[direction * count : (direction + 1) * count]
        if self.has_biases:
            return _Weights(*own)
        return _Weights(own[0], own[1], None, None, *own[2:])


def _as_state(hx: Tensor | Sequence[Tensor]) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _one_step(
    cell: Cell,
    /,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Result | State:
    state = _as_state(hx)
    if scope.plain_first_order() or any(len(part) != len(input) for part in state):
        return NotImplemented
    projected = call_with_all_rules(F.linear, input, w_ih, b_ih)
    count_temporaries(projected, _MADE_PER_STEP)
    state = cell(projected, call_with_all_rules(F.linear, state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _one_direction(
    cell: Cell, data: Tensor, sizes: list[int], state: State, weights: _Weights, backwards: bool
) -> tuple[Tensor, State]:
    """`data` is packed: the first `sizes[t]` sequences have a step t."""
    projected = call_with_all_rules(F.linear, data, weights.w_ih, weights.b_ih)
    count_temporaries(projected, _MADE_PER_STEP)
    steps = projected.split(sizes)
    outputs = []
    for x in reversed(steps) if backwards else steps:
        all_are_live = len(x) == len(state[0])
        live = state if all_are_live else tuple(part[: len(x)] for part in state)
        live = cell(x, call_with_all_rules(F.linear, live[0], weights.w_hh, weights.b_hh), live)
        if weights.projection is not None:
            live = call_with_all_rules(F.linear, live[0], weights.projection), live[1]
        outputs.append(live[0])
        if all_are_live:
            state = live
        else:
            state = tuple(torch.cat([new, old[len(x) :]]) for new, old in zip(live, state))
    if backwards:
        outputs.reverse()
    return torch.cat(outputs), state


def _all_layers(cell: Cell, data: Tensor, sizes: list[int], stack: _Stack) -> tuple[Tensor, ...]:
    """The packed outputs of the last layer, and the final states of all."""
    directions_per_layer = 1 + stack.bidirectional
    final_states = []
    for layer in range(stack.num_layers):
        if layer and stack.dropout:
            data = call_with_all_rules(torch.dropout, data, stack.dropout, stack.train)
        outputs = []
        for way in range(directions_per_layer):
            direction = layer * directions_per_layer + way
            initial = tuple(part[direction] for part in _as_state(stack.hx))
            output, state = _one_direction(cell, data, sizes, initial, stack.weights(direction), backwards=way == 1)
            outputs.append(output)
            final_states.append(state)
        data = torch.cat(outputs, -1) if stack.bidirectional else outputs[0]
    return data, *map(torch.stack, zip(*final_states))


def _layers(stock: Callable[..., _Results], cell: Cell, /, input: Tensor, *args: PyTree) -> _Results:
    """The padded form ends in `batch_first`. The packed form starts with `batch_sizes` instead."""
    if len(args) != 8 or not input.numel():
        return NotImplemented
    is_packed = not isinstance(args[2], bool)
    stack = _Stack(*args[1:]) if is_packed else _Stack(*args[:-1])
    if scope.plain_first_order():
        if stack.train or input.is_cpu:
            return NotImplemented
        # cuDNN has no backward in eval mode, which differs from training only by dropout.
        stack = stack._replace(dropout=0.0, train=True)
        return stock(input, args[0], *stack) if is_packed else stock(input, *stack, args[-1])
    if is_packed:
        return _all_layers(cell, input, levels.as_list(args[0]), stack)
    batch_first = args[-1]
    if batch_first:
        input = input.transpose(0, 1)
    data, *final_state = _all_layers(cell, input.flatten(0, 1), [input.shape[1]] * len(input), stack)
    output = data.unflatten(0, input.shape[:2])
    if batch_first:
        output = output.transpose(0, 1)
    return output, *final_state


for _name, _cell in {"lstm": _lstm, "gru": _gru, "rnn_tanh": _rnn_tanh, "rnn_relu": _rnn_relu}.items():
    rule(getattr(torch, _name))(functools.partial(_layers, getattr(torch, _name), _cell))
    rule(getattr(torch, f"{_name}_cell"))(functools.partial(_one_step, _cell))


@rule(calls.pack_padded)
def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> _Results:
    """It has no forward mode."""
    if not levels.depth():
        return NotImplemented
    shared_lengths = levels.common_value(lengths)
    if shared_lengths is None:
        raise TransformError(
            "Packed sequences of different lengths have no one shape under vmap. Run the layer on the padded batch "
            "and mask its outputs."
        )
    steps = input.transpose(0, 1) if batch_first else input
    counts = levels.as_list(shared_lengths)
    is_descending = counts == sorted(counts, reverse=True)
    if len(counts) != steps.shape[1] or not is_descending or not 0 < counts[-1] <= counts[0] <= len(steps):
        return NotImplemented
    sizes = [sum(count > t for count in counts) for t in range(counts[0])]
    data = torch.cat([step[:size] for step, size in zip(steps.unbind(), sizes)])
    return data, torch.tensor(sizes, device="cpu")


@rule(calls.pad_packed)
def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int) -> _Results:
    """It writes into a tensor that is not batched."""
    if not levels.depth():
        return NotImplemented
    sizes = levels.as_list(batch_sizes)
    steps = [*data.split(sizes), *[data[:0]] * (total_length - len(sizes))]
    padded = []
    for step in steps:
        filler = step.new_full((sizes[0] - len(step), *step.shape[1:]), padding_value)
        padded.append(torch.cat([step, filler]))
    lengths = [sum(size > i for size in sizes) for i in range(sizes[0])]
    return torch.stack(padded, int(batch_first)), torch.tensor(lengths, device="cpu")


@redirects(nn.RNNBase.flatten_parameters)
def _flatten_parameters(original: Callable[..., None], /, module: nn.Module) -> None:
    """For cuDNN it would move the memory of the weights, which are substitutes or a transform's wrappers."""
    if not (levels.depth() or scope.current().substitutes):
        original(module)
