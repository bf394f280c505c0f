"""Recurrent layers, whose fused kernels have no vmap rule and, in float32, no forward mode. Here they are loops."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgrad._errors import TransformError
from funcgrad._rules import scope
from funcgrad._rules.registry import redirects, routed, rule
from funcgrad._torch import calls, levels, redirect

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""From the projected input, the projected state and the state, the next state."""


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    write, keep, candidate, read = (x + h).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    size = state[0].shape[-1]
    (x_gates, x_new), (h_gates, h_new) = (t.split([2 * size, size], -1) for t in (x, h))
    reset, keep = (x_gates + h_gates).sigmoid().chunk(2, -1)
    new = (x_new + reset * h_new).tanh()
    return (new + keep * (state[0] - new),)


def _as_state(hx: Any) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _one_step(cell: Cell, /, input: Tensor, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = _as_state(hx)
    if scope.plain_first_order() or any(len(t) != len(input) for t in state):
        return NotImplemented
    state = cell(routed(F.linear, input, w_ih, b_ih), routed(F.linear, state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _one_direction(
    cell: Cell, data: Tensor, sizes: list[int], state: State, weights: list[Any], backwards: bool
) -> tuple[Tensor, State]:
    """`data` is packed: the first `sizes[t]` sequences have a step t."""
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    steps, outputs = routed(F.linear, data, w_ih, b_ih).split(sizes), []
    for x in reversed(steps) if backwards else steps:
        whole = len(x) == len(state[0])
        live = state if whole else tuple(t[: len(x)] for t in state)
        live = cell(x, routed(F.linear, live[0], w_hh, b_hh), live)
        live = (routed(F.linear, live[0], projection[0]), live[1]) if projection else live
        state = live if whole else tuple(torch.cat([new, old[len(x) :]]) for new, old in zip(live, state))
        outputs.append(live[0])
    return torch.cat(outputs[::-1] if backwards else outputs), state


def _layers(cell: Cell, /, input: Tensor, *args: Any) -> Any:
    if scope.plain_first_order() or len(args) != 8 or not input.numel():
        return NotImplemented
    if is_packed := not isinstance(args[2], bool):
        batch_sizes, hx, params, has_biases, depth, dropout, train, both_ways = args
        data, sizes = input, levels.physical(batch_sizes).tolist()
    else:
        hx, params, has_biases, depth, dropout, train, both_ways, batch_first = args
        input = input.transpose(0, 1) if batch_first else input
        data, sizes = input.flatten(0, 1), [input.shape[1]] * len(input)
    ways, initial, finals = 1 + both_ways, _as_state(hx), []
    each = len(params) // (depth * ways)
    for layer in range(depth):
        data, outputs = routed(torch.dropout, data, dropout, train) if layer and dropout else data, []
        for at in range(layer * ways, (layer + 1) * ways):
            weights: list[Any] = list(params[at * each : (at + 1) * each])
            weights[2:2] = [] if has_biases else [None, None]
            output, state = _one_direction(cell, data, sizes, tuple(t[at] for t in initial), weights, at % ways == 1)
            outputs.append(output)
            finals.append(state)
        data = torch.cat(outputs, -1) if both_ways else outputs[0]
    if not is_packed:
        data = data.unflatten(0, input.shape[:2])
        data = data.transpose(0, 1) if batch_first else data
    return data, *map(torch.stack, zip(*finals))


for _name, _cell in {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, state: ((x + h).tanh(),),
    "rnn_relu": lambda x, h, state: ((x + h).relu(),),
}.items():
    rule(getattr(torch, _name))(functools.partial(_layers, _cell))
    rule(getattr(torch, f"{_name}_cell"))(functools.partial(_one_step, _cell))


@rule(calls.pack_padded)
def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """It has no forward mode."""
    if not levels.depth():
        return NotImplemented
    if (known := levels.unanimous(lengths)) is None:
        raise TransformError(
            "Packed sequences of different lengths have no one shape under vmap. Run the layer on the padded batch "
            "and mask its outputs."
        )
    steps, counts = input.transpose(0, 1) if batch_first else input, known.tolist()
    if (
        len(counts) != steps.shape[1]
        or counts != sorted(counts, reverse=True)
        or not 0 < counts[-1] <= counts[0] <= len(steps)
    ):
        return NotImplemented
    sizes = [sum(count > t for count in counts) for t in range(counts[0])]
    return torch.cat([step[:size] for step, size in zip(steps.unbind(), sizes)]), torch.tensor(sizes, device="cpu")


@rule(calls.pad_packed)
def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int) -> Any:
    """It writes into a tensor that is not batched."""
    if not levels.depth():
        return NotImplemented
    sizes: Sequence[int] = levels.physical(batch_sizes).tolist()
    steps = itertools.chain(data.split(list(sizes)), [data[:0]] * (total_length - len(sizes)))
    padded = [torch.cat([s, s.new_full((sizes[0] - len(s), *s.shape[1:]), padding_value)]) for s in steps]
    lengths = [sum(size > i for size in sizes) for i in range(sizes[0])]
    return torch.stack(padded, int(batch_first)), torch.tensor(lengths, device="cpu")


@redirects(lambda: redirect.of_function(nn.RNNBase.flatten_parameters))  # type: ignore[arg-type]
def _flatten_parameters(original: Callable[..., None], /, module: nn.Module) -> None:
    """For cuDNN it would move the memory of the weights, which are stand-ins or a transform's."""
    if not (levels.depth() or scope.current().substitutes):
        original(module)
