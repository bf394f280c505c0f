"""Keep `torch.compile` from compiling funcgrad's code, and the code that funcgrad runs.

The compiler must not see a torch function mode of ours: it compiles `__torch_function__` without a guard on the
function that was called, and so runs the code for `a + b` when it meets `a - b`.

The public switches do not help. `set_stance` affects the whole process, and `torch.compiler.disable` imports the
compiler, which takes seconds, and cannot cover the body of a `with` block.
"""

import functools
import inspect
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import ParamSpec, TypeVar

from funcgrad._torch.probe import if_imported, optional, required

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])

EAGER_SWITCH = "torch._dynamo.eval_frame:_callback_from_stance"
"""The function that a compiled wrapper asks how to run. Its module takes seconds to import, so funcgrad never does."""

_set_frame_callback = required("torch._C._dynamo:eval_frame.set_eval_frame")
_set_strategy = optional("torch._C._dynamo:eval_frame.set_code_exec_strategy")
_Strategy = optional("torch._C._dynamo:eval_frame._FrameExecStrategy")
_Action = optional("torch._C._dynamo:eval_frame._FrameAction")


def never_compiled(function: F, *, recursive: bool = True) -> F:
    """Mark a function so that compiled code breaks its graph there, and runs it and all that it calls eagerly."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    if _set_strategy and _Strategy and _Action:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP if recursive else _Action.DEFAULT))
    return function


def exclude_from_compilation(*definitions: object) -> None:
    """Apply `never_compiled` to these functions, and to the methods and properties of these classes."""
    for definition in definitions:
        members = vars(definition).values() if inspect.isclass(definition) else [definition]
        for member in members:
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            # The code of another library's decorator, such as `torch.no_grad()`, is shared with its other users.
            function = inspect.unwrap(function, stop=_is_our_function) if inspect.isfunction(function) else None
            if function is not None and _is_our_function(function):
                never_compiled(function)


def _is_our_function(function: object) -> bool:
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("funcgrad.")


class EagerContext:
    """The context that `make()` gives, with the compiler off on this thread inside it. It is also a decorator."""

    def __init__(self, make: Callable[[], AbstractContextManager[None]]) -> None:
        self.make = make

    def __enter__(self) -> None:
        self.callback = _set_frame_callback(None)
        try:
            self.context = self.make()
            self.context.__enter__()
        except BaseException:
            _set_frame_callback(self.callback)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool | None:
        try:
            return self.context.__exit__(kind, error, trace)
        finally:
            _set_frame_callback(self.callback)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def decorated(*args: P.args, **kwargs: P.kwargs) -> T:
            with self.make():
                return function(*args, **kwargs)

        return never_compiled(decorated)


exclude_from_compilation(EagerContext)
# When a recursively excluded function returns, torch turns the compiler on again.
never_compiled(EagerContext.__enter__, recursive=False)


def is_called_by_control_flow() -> bool:
    """Whether an operator such as `torch.cond` has called the compiler, to find the tensors that its body captures."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch._higher_order_ops") for name in modules)


def stay_eager() -> None:
    """Replaces `EAGER_SWITCH`. Its result, None, makes the wrapper run the original code."""
    # With fullgraph=True, a newer torch counts the frames that were compiled, and raises if there are none.
    count = if_imported("torch._dynamo.eval_frame:set_fullgraph_compiled_frame_count")
    if count is not None and count(-1) >= 0:
        count(1)
