"""Temporarily redirect the calls of a function to a handler, on one thread.

Libraries bind functions by name at import, so replacing a module attribute misses most callers. A redirect swaps
the function's code object instead. Threads that have not asked for the redirect reach the original through it.
"""

import abc
import inspect
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from funcgrad._torch.locks import new_lock

Handler = Callable[..., object]
"""Called as `handler(original, *args, **kwargs)`."""

_lock = new_lock()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.active: dict[Redirect, Handler] = {}


_thread = _Thread()


class Redirect(abc.ABC):
    """A function or method that can be redirected. It is patched only while some thread uses it."""

    def __init__(self, original: Callable[..., object]) -> None:
        self.original = original
        self.users: set[int] = set()
        """The threads that have asked for it."""

    @abc.abstractmethod
    def install(self) -> None: ...

    @abc.abstractmethod
    def uninstall(self) -> None: ...

    def dispatch(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        handler = _thread.active.get(self)
        return self.original(*args, **kwargs) if handler is None else handler(self.original, *args, **kwargs)


class _FunctionRedirect(Redirect):
    def __init__(self, function: types.FunctionType) -> None:
        copy = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        super().__init__(copy)
        self.function = function
        self.code = function.__code__
        self.trampoline = _trampoline(self.code, self)

    def install(self) -> None:
        self.function.__code__ = self.trampoline

    def uninstall(self) -> None:
        self.function.__code__ = self.code


def _trampoline(code: types.CodeType, redirect: Redirect) -> types.CodeType:
    """Code that can take the place of `code` in its function, and calls `redirect.dispatch`."""
    name = code.co_name if code.co_name.isidentifier() else "call"
    # A function accepts only code with as many free variables as it has cells.
    cells = "".join(f"cell{i}, " for i in range(len(code.co_freevars)))
    source = (
        f"def outer({cells}):\n"
        f"    def {name}(*args, **kwargs):\n"
        f"        if False: ({cells})\n"
        f"        return 'redirect'.dispatch(args, kwargs)\n"
    )
    module = compile(source, __file__, "exec")
    (outer,) = filter(inspect.iscode, module.co_consts)
    (inner,) = filter(inspect.iscode, outer.co_consts)
    # The function's globals are not ours, so the redirect goes in as a constant.
    return inner.replace(co_consts=tuple(redirect if value == "redirect" else value for value in inner.co_consts))


class _MethodRedirect(Redirect):
    def __init__(self, owner: type, name: str) -> None:
        self.owner = owner
        self.name = name
        self.stock = vars(owner).get(name)
        """None if the class inherits the method."""
        found = next(vars(base)[name] for base in owner.__mro__ if name in vars(base))
        self.of_class = isinstance(found, types.ClassMethodDescriptorType)
        super().__init__(found if self.of_class or self.stock is None else getattr(owner, name))

    def install(self) -> None:
        method = lambda *args, **kwargs: self.dispatch(args, kwargs)
        setattr(self.owner, self.name, classmethod(method) if self.of_class else method)

    def uninstall(self) -> None:
        if self.stock is not None:
            setattr(self.owner, self.name, self.stock)
        elif self.name in vars(self.owner):
            delattr(self.owner, self.name)


_known: dict[types.FunctionType | tuple[type, str], Redirect] = {}


def of_function(function: types.FunctionType) -> Redirect:
    """The redirect of a function written in Python."""
    with _lock:
        if function not in _known:
            _known[function] = _FunctionRedirect(function)
        return _known[function]


def of_method(owner: type, name: str) -> Redirect:
    """The redirect of a method that is written in C. A caller that has bound it earlier is missed."""
    with _lock:
        if (owner, name) not in _known:
            _known[owner, name] = _MethodRedirect(owner, name)
        return _known[owner, name]


def active() -> dict[Redirect, Handler]:
    """This thread's redirects."""
    return _thread.active


def activate(handlers: dict[Redirect, Handler]) -> None:
    """Make these the thread's redirects. Calling it again finishes a call that was interrupted."""
    thread = threading.get_ident()
    _thread.active = handlers
    with _lock:
        for redirect in _known.values():
            if redirect in handlers and thread not in redirect.users:
                redirect.users.add(thread)
                if len(redirect.users) == 1:
                    redirect.install()
            elif redirect not in handlers and thread in redirect.users:
                if len(redirect.users) == 1:
                    redirect.uninstall()
                redirect.users.remove(thread)


@contextmanager
def redirected(handlers: Iterable[tuple[Redirect, Handler]]) -> Iterator[None]:
    """Send this thread's calls to the handlers."""
    before = _thread.active
    try:
        activate({**before, **dict(handlers)})
        yield
    finally:
        activate(before)
