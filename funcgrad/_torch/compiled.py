"""Keep `torch.compile` from compiling, on one thread. Its public switch, `set_stance`, is the whole process's."""

import functools
import sys
from typing import Any

from funcgrad._torch.probe import optional

_FRAMES = "torch._dynamo.eval_frame"


@functools.cache
def _probed(name: str) -> Any:
    return optional(f"{_FRAMES}:{name}")


def eager_switch() -> Any:
    """The function that a compiled wrapper asks how to run. None if there can be no such wrapper."""
    # Nothing can be compiled before that module is imported, and importing it takes seconds.
    return _probed("_callback_from_stance") if _FRAMES in sys.modules else None


def stay_eager() -> None:
    """What that function answers to run the wrapped code as it is."""
    # With fullgraph=True, a newer torch counts the frames that were compiled, and raises if there are none.
    count = _probed("set_fullgraph_compiled_frame_count")
    if count is not None and count(-1) >= 0:
        count(1)
