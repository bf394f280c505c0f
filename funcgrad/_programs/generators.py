"""Track the random generators in a recording, so that a replay draws new numbers but rewinds where the call did."""

from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from funcgrad._programs.graph import add_call, add_constant
from funcgrad._state.random import read_state, write_state
from funcgrad._torch import dispatch_modes, replaying

TorchSource = torch.Generator | torch.device
"""A generator, or the default one of a device."""
Labels = tuple[int, ...]
"""A label for the state of each source."""


def _state_of(source: TorchSource) -> bytes:
    with dispatch_modes.unrecorded():
        return bytes(read_state(source).numpy())


def seeded_generator(device: torch.device, state: bytes) -> torch.Generator:
    """Recreate a generator that the recorded call made for itself, in its state before a draw."""
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class GeneratorTracker:
    """Each state that a source has been in has a label: 0 at the start, and a new one after each draw.

    A source that is found in an earlier state has been rewound, as a checkpoint does. One that is found in a state with
    no label has been seeded, which a replay cannot repeat.
    """

    def __init__(self, graph: Graph, sources: Iterable[TorchSource]) -> None:
        sources = list(sources)
        devices = [source for source in sources if isinstance(source, torch.device) and source.type != "meta"]
        generators = [source for source in sources if isinstance(source, torch.Generator)]
        self.graph = graph
        self.devices = sorted({torch.device("cpu"), *devices}, key=str)
        self.generators = {replaying.generator_key(g): g for g in generators if g is not torch.default_generator}
        self.sources: list[TorchSource] = [*self.devices, *self.generators.values()]
        self.generators[replaying.generator_key(torch.default_generator)] = torch.default_generator
        self.start = [read_state(source) for source in self.sources]
        self.labels = [{state: 0} for state in map(_state_of, self.sources)]
        self.current = [0] * len(self.sources)
        self.saved: dict[tuple[int, int], Node] = {}
        """For each source and label, the node that reads that state."""
        self.was_seeded = False
        for index in range(len(self.sources)):
            self.save(index)

    def save(self, index: int) -> None:
        source = add_constant(self.graph, self.sources[index])
        self.saved[index, self.current[index]] = add_call(self.graph, read_state, [source])

    def operand(self, generator: torch.Generator) -> Node:
        if (known := self.generators.get(replaying.generator_key(generator))) is not None:
            return add_constant(self.graph, known)
        return add_call(
            self.graph, seeded_generator, [generator.device, add_constant(self.graph, _state_of(generator))]
        )

    def is_seeded(self, node: Node) -> bool:
        return any(operand.target is seeded_generator for operand in node.all_input_nodes)

    def follow_rewinds(self) -> Labels:
        """Add nodes for what Python has done to the sources since the last draw."""
        for index, state in enumerate(map(_state_of, self.sources)):
            label = self.labels[index].get(state)
            if label is None:
                self.was_seeded = True
            elif label != self.current[index]:
                self.current[index] = label
                saved = self.saved[index, label]
                add_call(self.graph, write_state, [saved.args[0], saved], has_effect=True)
        return tuple(self.current)

    def follow_draws(self) -> Labels:
        """Add a node that saves the state of each source that has moved."""
        for index, state in enumerate(map(_state_of, self.sources)):
            label = self.labels[index].setdefault(state, len(self.labels[index]))
            if label != self.current[index]:
                self.current[index] = label
                self.save(index)
        return tuple(self.current)
