"""Which objects that are written in C are known to hide nothing from the guard. Every other one stops the replay."""

import struct
import threading
import types

import numpy as np
import torch

_PURE_PACKAGES = frozenset(
    """
    builtins abc array ast bisect cmath codecs collections contextvars decimal functools hashlib heapq itertools json
    math opcode operator re sre statistics string struct sys thread types typing unicodedata warnings weakref zlib
    numpy optree scipy torch
    """.split()  # noqa: SIM905
)
"""Their functions depend only on their arguments, or on torch's settings. A leading underscore is left out."""
_IMPURE_FUNCTIONS = frozenset(
    """
    builtins.breakpoint builtins.globals builtins.input builtins.print thread.start_new_thread
    builtins.seed numpy.fromfile torch.from_file torch.load torch.save
    torch.max_memory_allocated torch.mem_get_info torch.memory_allocated torch.memory_reserved
    """.split()  # noqa: SIM905
)
"""A method that is held unbound, such as `torch.Generator.seed`, has no module and counts as a built-in."""
_PURE_FUNCTIONS = frozenset({"posix.fspath", "nt.fspath", "posix.getpid", "nt.getpid"})

_LOCKS = type(threading.Lock()), type(threading.RLock())
_STATEFUL = torch.Stream, torch.Event, torch.UntypedStorage, torch.ScriptObject, np.random.BitGenerator
_IMMUTABLE_TYPE = 1 << 8
_POINTER = struct.calcsize("P")


def _package(value: object) -> str:
    module = getattr(value, "__module__", None) or type(value).__module__
    return str(module).partition(".")[0].lstrip("_")


def has_native_state(kind: type) -> bool:
    """Whether its instances have room for more than a dict, weak references and slots."""
    slots = [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER


def is_native_class(kind: type) -> bool:
    is_immutable = bool(kind.__flags__ & _IMMUTABLE_TYPE)
    return is_immutable or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def is_free_function(method: types.MethodType) -> bool:
    """Functions in C look like methods: of nothing, of their module, or of a record of pybind11's."""
    owner = type(method.__self__)
    is_record = owner.__name__ == "PyCapsule" or owner.__module__.startswith("pybind11")
    return is_record or issubclass(owner, types.NoneType | types.ModuleType)


def memory_of(value: object) -> bytes | None:
    """The contents of a buffer, such as a `bytearray` or a number that processes share."""
    try:
        return bytes(memoryview(value))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None


def is_pure(function: object) -> bool:
    """Whether a function or class that cannot be watched is known to read and change nothing but its arguments."""
    name = f"{_package(function)}.{getattr(function, '__name__', '')}"
    return name in _PURE_FUNCTIONS or (_package(function) in _PURE_PACKAGES and name not in _IMPURE_FUNCTIONS)


def is_stateless(value: object) -> bool:
    """Whether an object with native state gives the same answers for as long as it lives."""
    kind = type(value)
    if hasattr(kind, "__next__") or issubclass(kind, _STATEFUL):
        return False
    if callable(value):
        return is_pure(value)
    # By Python's convention, what is hashed by value is immutable.
    is_immutable = kind.__hash__ not in (None, object.__hash__) and kind.__eq__ is not object.__eq__
    is_descriptor = hasattr(kind, "__get__")
    return is_immutable or is_descriptor or issubclass(kind, _LOCKS) or _package(kind) in ("abc", "optree", "torch")
