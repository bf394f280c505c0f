"""Inductor, given a graph of operators directly. Importing it takes seconds, so that waits until it is needed."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from funcgrad._torch.probe import required

_OPTIONS = {
    # Draw what eager torch draws, and round half precision where it rounds. A norm and a clipped sum then see the same
    # numbers, even if they are computed twice.
    "fallback_random": True,
    "emulate_precision_casts": True,
}


def compile_module(module: GraphModule, inputs: list[Tensor], cuda_graphs: bool) -> Callable[..., Sequence[Tensor]]:
    """A function without derivatives. With `cuda_graphs`, each call overwrites the results of the last."""
    compile_graph = required("torch._inductor.compile")
    options = {**_OPTIONS, "triton.cudagraphs": cuda_graphs}
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast(), warnings.catch_warnings():
        # What the compiler says of its own modules is not about the user's code.
        warnings.simplefilter("ignore", DeprecationWarning)
        compiled: Callable[..., Sequence[Tensor]] = compile_graph(module, inputs, options=options)
    return compiled
