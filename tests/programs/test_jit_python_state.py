"""Wherever Python keeps a number, a jitted function follows it, and goes on replaying."""

import array
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import funcgrad
from tests.programs.replays import agrees


class Holder:
    value = 1


class Mode(enum.Enum):
    ONE = 1
    TWO = 2
    THREE = 3


def with_default(value=1):
    return value


def reloaded():
    return 1


def from_import():
    from jit_settings import imported

    return imported


@functools.lru_cache(4)
def memoised():
    return Holder.remembered


def remember(value):
    Holder.remembered = value
    memoised.cache_clear()
    memoised()


@contextlib.contextmanager
def places():
    """For each place, what reads it and what sets it."""
    module = types.ModuleType("jit_settings")
    holder, weakly_held, local, tensor = Holder(), Holder(), threading.local(), torch.ones(1)
    reference, proxy, table = weakref.ref(weakly_held), weakref.proxy(weakly_held), weakref.WeakKeyDictionary()
    variable, logger = contextvars.ContextVar("variable"), logging.getLogger("jit_settings")
    buffer, shared, objects = array.array("i", [0]), multiprocessing.RawValue("i"), np.empty(1, object)
    recent, defaults, plain = deque(maxlen=1), defaultdict(int), {}
    view = types.MappingProxyType(plain)
    classes = {value: type("Kind", (Holder,), {"value": value}) for value in (1, 2, 3)}
    changeling = Holder()
    setter = lambda target, name: functools.partial(setattr, target, name)
    found = {
        "environment": (lambda: int(os.environ["JIT_A"]), lambda v: os.environ.update(JIT_A=str(v))),
        "getenv": (lambda: int(os.getenv("JIT_B")), lambda v: os.environ.update(JIT_B=str(v))),
        "global": (lambda: GLOBAL, lambda v: globals().update(GLOBAL=v)),  # noqa: F821
        "module by getattr": (lambda: getattr(module, "a" + "b"), setter(module, "ab")),
        "module by vars": (lambda: vars(module)["listed"], setter(module, "listed")),
        "sys.modules": (lambda: sys.modules["jit_settings"].looked_up, setter(module, "looked_up")),
        "import_module": (lambda: importlib.import_module("jit_settings").by_name, setter(module, "by_name")),
        "import": (from_import, setter(module, "imported")),
        "installed module": (lambda: np.jit_setting, setter(np, "jit_setting")),
        "torch function": (lambda: F.jit_setting(), lambda v: setattr(F, "jit_setting", lambda: v)),
        "seed": (lambda: torch.initial_seed(), torch.manual_seed),
        "class": (lambda: Holder.shared, setter(Holder, "shared")),
        "class of an object": (lambda: changeling.value, lambda v: setattr(changeling, "__class__", classes[v])),
        "enum": (lambda: holder.mode.value, lambda v: setattr(holder, "mode", Mode(v))),
        "weak reference": (lambda: reference().a, setter(weakly_held, "a")),
        "weak proxy": (lambda: proxy.b, setter(weakly_held, "b")),
        "weak dict": (lambda: table[holder], functools.partial(table.__setitem__, holder)),
        "thread-local": (lambda: local.value, setter(local, "value")),
        "context variable": (variable.get, variable.set),
        "tensor's attribute": (lambda: tensor.value, setter(tensor, "value")),
        "function's attribute": (lambda: reloaded.value, setter(reloaded, "value")),
        "default": (with_default, lambda v: setattr(with_default, "__defaults__", (v,))),
        "code": (reloaded, lambda v: setattr(reloaded, "__code__", eval(f"lambda: {v}").__code__)),
        "lru_cache": (memoised, remember),
        "logger": (logger.getEffectiveLevel, logger.setLevel),
        "buffer": (lambda: buffer[0], functools.partial(buffer.__setitem__, 0)),
        "shared value": (lambda: shared.value, setter(shared, "value")),
        "array of objects": (lambda: objects[0][0], lambda v: objects.__setitem__(0, [v])),
        "deque": (lambda: recent[0], recent.append),
        "defaultdict": (lambda: defaults["key"], lambda v: defaults.update(key=v)),
        "mapping proxy": (lambda: view["key"], lambda v: plain.update(key=v)),
    }
    with (
        mock.patch.dict(os.environ),
        mock.patch.dict(sys.modules, jit_settings=module),
        mock.patch.object(np, "jit_setting", 1, create=True),
        mock.patch.object(F, "jit_setting", 1, create=True),
    ):
        for _, write in found.values():
            write(1)
        yield found


with places() as _found:
    NAMES = sorted(_found)


@pytest.mark.parametrize("name", NAMES)
def test_a_number_is_followed(name):
    with places() as found:
        read, write = found[name]
        fn = lambda x: x * read()
        step = funcgrad.jit(fn)
        for value in (2, 3):
            write(value)
            assert [agrees(step, fn, torch.ones(1)) for _ in range(3)] == [False, False, True]
            assert step(torch.ones(1)) == value


@pytest.mark.filterwarnings("ignore:jit keeps recording")
@settings(max_examples=15)
@given(st.lists(st.sampled_from(NAMES), min_size=1, max_size=5, unique=True), st.data())
def test_no_series_of_changes_gives_a_stale_result(names, data):
    with places() as found:
        readers = [found[name][0] for name in names]

        def fn(x):
            # Which places are read depends on the first one.
            return [x * read() for read in readers[: 2 * readers[0]()]]

        step = funcgrad.jit(fn)
        assert [agrees(step, fn, torch.ones(1)) for _ in range(3)][-1]
        changes = st.tuples(st.sampled_from(names), st.integers(1, 3), st.integers(0, 3))
        for name, value, calls in data.draw(st.lists(changes, min_size=2, max_size=5)):
            found[name][1](value)
            for _ in range(calls):
                agrees(step, fn, torch.ones(1))


def test_a_weakly_held_object_may_die():
    holder = Holder()
    reference = weakref.ref(holder)
    fn = lambda x: x * (reference() is None)
    step = funcgrad.jit(fn)
    assert [agrees(step, fn, torch.ones(1)) for _ in range(3)][-1]
    del holder
    gc.collect()
    assert step(torch.ones(1)) == 1


def test_the_class_of_an_argument_is_followed():
    @dataclasses.dataclass
    class Options:
        x: torch.Tensor
        scale = 1

    step = funcgrad.jit(lambda options: options.x * options.scale)
    for _ in range(3):
        step(Options(torch.ones(1)))
    Options.scale = 2
    assert step(Options(torch.ones(1))) == 2


def test_other_globals_may_change_freely():
    global UNREAD
    step = funcgrad.jit(lambda x: x * Holder.value)
    replayed = []
    for UNREAD in range(4):  # noqa: B007
        replayed.append(agrees(step, lambda x: x * 1, torch.ones(1)))
    assert replayed == [False, False, True, True]
