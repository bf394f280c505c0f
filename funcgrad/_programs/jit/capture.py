"""Calls of a jitted function inside the capture of a CUDA graph, which keeps only the kernels that are launched."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Graph

from funcgrad._errors import TransformError
from funcgrad._programs import graph
from funcgrad._programs.generators import seeded_generator
from funcgrad._state.random import write_state
from funcgrad._torch import replaying

_STALE = "funcgrad.jit: a value that Python read while this CUDA graph was captured has changed."

_captured: set[object] = set()
"""A CUDA graph reads the constants of these programs, and nothing tells when it is gone."""


def is_active() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def concerns(devices: Iterable[torch.device]) -> bool:
    return any(device.type != "cpu" for device in devices)


def host_work_in(program: Graph) -> str | None:
    """Describe any work on the host whose result may differ in the next call."""
    for node in program.nodes:
        if "draw" in node.meta:
            drawn = [part for part in (node, *graph.written(node), *node.users) if "geometry" in part.meta]
            if drawn and graph.geometry(drawn[0]).device.type == "cpu":
                return "it draws random numbers on the host. Pass device= to that call"
        elif graph.is_input(node) and node.users and graph.geometry(node).device.type == "cpu":
            return "it reads a tensor that is on the host. Keep that on the device"
    return None


def obstacle_in(program: Graph) -> str | None:
    """Why a capture would freeze a part of this program, or fail. Its checks must be on the device already."""
    if (found := host_work_in(program)) is not None:
        return found
    for node in program.nodes:
        if node.target in (write_state, seeded_generator):
            return "it sets the state of a random generator. Draw from one generator, and only forwards"
        if "geometry" in node.meta and graph.geometry(node).device.type == "cpu":
            if node.op == "call_function" and "is_view" not in node.meta:
                return f"it runs {node.target} on the host. Keep that on the device"
            if graph.geometry(node).shape and any("is_view" not in user.meta for user in node.users):
                return "it copies a tensor from the host. Keep that on the device"
        if node.target in graph.CHECKS and not graph.is_of_other_library(node.all_input_nodes[0]):
            return f"the host waits for {graph.operator_behind(node.all_input_nodes[0])}. Give its result a fixed size"
    return None


def refuse(obstacle: str | None) -> None:
    if obstacle is not None:
        raise TransformError(f"This jitted function cannot be captured in a CUDA graph, since {obstacle}.")


def admit(program: object, obstacle: str | None) -> None:
    refuse(obstacle)
    _captured.add(program)


def assert_later(holds: Tensor) -> None:
    """A CUDA graph cannot wait for a value, so the device itself checks it each time that the graph runs."""
    replaying.assert_on_device(holds, _STALE)
