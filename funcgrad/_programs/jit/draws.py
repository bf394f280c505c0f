"""Follow the random generators through a recording, so that a replay draws afresh but rewinds where the call did."""

from collections.abc import Iterable

import torch

from funcgrad._programs.jit.trace import Action, Seeded, Step
from funcgrad._runtime.random import read_state
from funcgrad._torch import listening, replaying

Stream = torch.Generator | torch.device
"""A generator, or the default one of a device."""


def _state_of(stream: Stream) -> bytes:
    with listening.unrecorded():
        return bytes(read_state(stream).numpy())


class Draws:
    """Each state that a stream has been in has a label: 0 at the start, and a new one after each draw.

    A stream that is found in an earlier state has been rewound, as a checkpoint does. One that is found in a state with
    no label has been seeded, which a replay cannot repeat.
    """

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator]) -> None:
        self.devices = sorted({torch.device("cpu"), *(d for d in devices if d.type != "meta")}, key=str)
        self.generators = {replaying.generator_key(g): g for g in generators if g is not torch.default_generator}
        self.streams: list[Stream] = [*self.devices, *self.generators.values()]
        self.generators[replaying.generator_key(torch.default_generator)] = torch.default_generator
        self.start = [read_state(stream) for stream in self.streams]
        self.labels = [{state: 0} for state in self.states()]
        self.current = [0] * len(self.streams)
        self.was_seeded = False

    def states(self) -> list[bytes]:
        return list(map(_state_of, self.streams))

    def operand(self, generator: torch.Generator) -> torch.Generator | Seeded:
        if (known := self.generators.get(replaying.generator_key(generator))) is not None:
            return known
        return Seeded(generator.device, _state_of(generator))

    def first_steps(self) -> list[Step]:
        return [Step(Action.SAVE_DRAWS, [index, 0]) for index in range(len(self.streams))]

    def rewinds(self) -> list[Step]:
        """The steps for what Python has done to the streams since the last draw."""
        steps = []
        for index, state in enumerate(self.states()):
            label = self.labels[index].get(state)
            if label is None:
                self.was_seeded = True
            elif label != self.current[index]:
                self.current[index] = label
                steps.append(Step(Action.RESTORE_DRAWS, [index, label], draws=True, has_effect=True))
        return steps

    def after_draw(self) -> list[Step]:
        """A step for each stream that has moved."""
        steps = []
        for index, state in enumerate(self.states()):
            label = self.labels[index].setdefault(state, len(self.labels[index]))
            if label != self.current[index]:
                self.current[index] = label
                steps.append(Step(Action.SAVE_DRAWS, [index, label]))
        return steps
