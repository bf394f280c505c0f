"""Inductor, given a graph of operators directly. Importing it takes seconds, so that waits until it is needed."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from funcgrad._torch.probe import required

_OPTIONS = {
    # Match eager torch's random numbers and half-precision rounding. A norm and a clipped sum then see the same
    # numbers, even if they are computed twice.
    "fallback_random": True,
    "emulate_precision_casts": True,
}


def compile_module(module: GraphModule, inputs: list[Tensor], cuda_graphs: bool) -> Callable[..., Sequence[Tensor]]:
    """A function without derivatives. With `cuda_graphs`, each call overwrites the results of the last."""
    compile_graph = required("torch._inductor.compile")
    options = {**_OPTIONS, "triton.cudagraphs": cuda_graphs}
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast(), warnings.catch_warnings():
        # The compiler's warnings about its own modules do not concern the user's code.
        warnings.simplefilter("ignore", DeprecationWarning)
        compiled: Callable[..., Sequence[Tensor]] = compile_graph(module, inputs, options=options)
    return compiled
