import dataclasses
import functools
import os

import pytest

from funcgrad._primitives import triton_use
from funcgrad._primitives.attention_triton import launch, selection, self_test


def mend_loop_bounds(monkeypatch):
    """Older interpreters call `int` on an array of one entry, which NumPy refuses from 2.4 on."""
    import triton
    from triton.runtime import interpreter

    if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9):
        return
    stock = interpreter._patch_lang_tensor

    def patch(tensor, *scope):
        stock(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


def skip_idle_work(monkeypatch):
    """Most of the interpreter's time goes to two things that have no effect.

    It patches the language again at every call of a helper, and computes overflow checks that only a debug build reads.
    """
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(interpreter, "_patch_lang", functools.cache(interpreter._patch_lang))
    # Nothing is compiled in this process, so the patches can stay, as they do in older versions.
    if hasattr(interpreter, "_LangPatchScope"):
        monkeypatch.setattr(interpreter._LangPatchScope, "restore", lambda scope: None)
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


@pytest.fixture
def device(accelerator, monkeypatch):
    """A GPU, or the CPU under Triton's interpreter. Attention's self-tests, slow there, are left to `first_use`."""
    pytest.importorskip("triton")
    if accelerator.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("kernels run on the CPU only with TRITON_INTERPRET=1")
        monkeypatch.setattr(selection, "run_self_test", lambda *case: None)
        mend_loop_bounds(monkeypatch)
        skip_idle_work(monkeypatch)
    monkeypatch.setattr(triton_use, "_launches", {})
    monkeypatch.setattr(triton_use, "_reported", set())
    return accelerator


@pytest.fixture
def first_use(device, monkeypatch):
    """The stages that have had a self-test."""
    stages = []

    def noted(configuration, tiling):
        stages.append(configuration.stage)
        self_test.run_self_test(configuration, tiling)

    monkeypatch.setattr(selection, "run_self_test", noted)
    return stages


@pytest.fixture
def stages(monkeypatch):
    """The stages that kernels have run to the end, in self-tests too."""
    names = []

    def noted(name, method):
        def run(*arguments):
            results = method(*arguments)
            names.append(name)
            return results

        return run

    for name in ("forward", "pullback", "pushforward", "curvature"):
        monkeypatch.setattr(launch.TritonAttention, name, noted(name, getattr(launch.TritonAttention, name)))
    return names
