"""Track the random generators in a recording, so that a replay draws new numbers but rewinds where the call did."""

from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from funcgrad._programs.graph import add_call, add_constant
from funcgrad._state.random import read_state, write_state
from funcgrad._torch import dispatch_modes, replaying

Stream = torch.Generator | torch.device
"""A generator, or the default one of a device."""
Labels = tuple[int, ...]
"""A label for the state of each stream."""


def _state_of(stream: Stream) -> bytes:
    with dispatch_modes.unrecorded():
        return bytes(read_state(stream).numpy())


def seeded_generator(device: torch.device, state: bytes) -> torch.Generator:
    """Recreate a generator that the recorded call made for itself, in its state before a draw."""
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class GeneratorTracker:
    """Each state that a stream has been in has a label: 0 at the start, and a new one after each draw.

    A stream that is found in an earlier state has been rewound, as a checkpoint does. One that is found in a state with
    no label has been seeded, which a replay cannot repeat.
    """

    graph: Graph

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator]) -> None:
        self.devices = sorted({torch.device("cpu"), *(d for d in devices if d.type != "meta")}, key=str)
        self.generators = {replaying.generator_key(g): g for g in generators if g is not torch.default_generator}
        self.streams: list[Stream] = [*self.devices, *self.generators.values()]
        self.generators[replaying.generator_key(torch.default_generator)] = torch.default_generator
        self.start = [read_state(stream) for stream in self.streams]
        self.labels = [{state: 0} for state in map(_state_of, self.streams)]
        self.current = [0] * len(self.streams)
        self.saved: dict[tuple[int, int], Node] = {}
        """For each stream and label, the node that reads that state."""
        self.was_seeded = False

    def begin(self, graph: Graph) -> None:
        self.graph = graph
        for index in range(len(self.streams)):
            self.save(index)

    def save(self, index: int) -> None:
        stream = add_constant(self.graph, self.streams[index])
        self.saved[index, self.current[index]] = add_call(self.graph, read_state, [stream])

    def operand(self, generator: torch.Generator) -> Node:
        if (known := self.generators.get(replaying.generator_key(generator))) is not None:
            return add_constant(self.graph, known)
        return add_call(
            self.graph, seeded_generator, [generator.device, add_constant(self.graph, _state_of(generator))]
        )

    def is_seeded(self, node: Node) -> bool:
        return any(operand.target is seeded_generator for operand in node.all_input_nodes)

    def follow_rewinds(self) -> Labels:
        """Add nodes for what Python has done to the streams since the last draw."""
        for index, state in enumerate(map(_state_of, self.streams)):
            label = self.labels[index].get(state)
            if label is None:
                self.was_seeded = True
            elif label != self.current[index]:
                self.current[index] = label
                saved = self.saved[index, label]
                add_call(self.graph, write_state, [saved.args[0], saved], has_effect=True)
        return tuple(self.current)

    def follow_draws(self) -> Labels:
        """Add a node that saves the state of each stream that has moved."""
        for index, state in enumerate(map(_state_of, self.streams)):
            label = self.labels[index].setdefault(state, len(self.labels[index]))
            if label != self.current[index]:
                self.current[index] = label
                self.save(index)
        return tuple(self.current)
