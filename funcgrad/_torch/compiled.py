"""Keep `torch.compile` from compiling, on one thread. Its public switch, `set_stance`, is the whole process's."""

import sys
from typing import Any


def _frames() -> Any:
    """Nothing can be compiled before this module is imported, and importing it takes seconds."""
    return sys.modules.get("torch._dynamo.eval_frame")


def eager_switch() -> Any:
    """The function that a compiled wrapper asks how to run. None if there can be no such wrapper."""
    return getattr(_frames(), "_callback_from_stance", None)


def stay_eager() -> None:
    """What that function answers to run the wrapped code as it is."""
    # With fullgraph=True, the wrapper counts the frames that were compiled, and raises if there are none.
    if (count := getattr(_frames(), "set_fullgraph_compiled_frame_count", None)) and count(-1) >= 0:
        count(1)
