"""Importing this adds the torch device "standin", for testing accelerator code where there is no accelerator.

Its kernels are the CPU's, but it keeps a GPU's rules: no mixing with CPU tensors or generators, no `.numpy()`, a random
stream of its own, backward on another thread, CUDA's autocast lists and cache, and no CPU-only kernels. It says nothing
about CUDA's kernels or timing.

It becomes the process's accelerator, and must be there before the first backward pass, so it needs a process of its
own: `pytest tests/devices --device standin`. The first import compiles standin.cpp, with a C++ compiler and ninja.
"""

import atexit
import contextlib
import dataclasses
import math
import os
import time
import types
from pathlib import Path
from typing import NamedTuple

import ninja
import torch
from torch.utils.cpp_extension import load

# torch looks for ninja on the path, where a virtual environment that was not activated is missing.
os.environ["PATH"] += os.pathsep + ninja.BIN_DIR

torch.utils.rename_privateuse1_backend("standin")
_native = load(
    "funcgrad_standin_" + torch.__version__.replace("+", "_").replace(".", "_"),
    [str(Path(__file__).with_name("standin.cpp"))],
    extra_cflags=["-O1"],
)
_backend = types.SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda index: contextlib.nullcontext(),
    synchronize=lambda device=None: None,
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    manual_seed_all=_native.generator().manual_seed,
    get_rng_state=lambda device=None: _native.generator().get_state(),
    set_rng_state=lambda state, device=None: _native.generator().set_state(state),
    memory_allocated=lambda device=None: _native.allocated(),
    max_memory_allocated=lambda device=None: _native.peak(),
    reset_peak_memory_stats=lambda device=None: _native.reset_peak(),
)
torch._register_device_module("standin", _backend)
# So that tied weights stay tied, as they do on CUDA.
torch.__future__.set_swap_module_params_on_conversion(True)
# After a backward pass has returned, the device's thread still needs the GIL to drop its Python objects. If the
# interpreter is shutting down by then, the process aborts. torch offers no way to wait for that thread.
atexit.register(time.sleep, 0.5)


def _gates(from_input, from_hidden, input_bias, hidden_bias):
    if input_bias is None:
        return from_input, from_hidden
    return from_input + input_bias, from_hidden + hidden_bias


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    from_input, from_hidden = (t.chunk(3, 1) for t in _gates(from_input, from_hidden, input_bias, hidden_bias))
    reset = (from_input[0] + from_hidden[0]).sigmoid()
    update = (from_input[1] + from_hidden[1]).sigmoid()
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    return candidate + update * (hidden - candidate), hidden.new_empty(0)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    admit, forget, candidate, emit = sum(_gates(from_input, from_hidden, input_bias, hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


# Stock recurrent layers call these on every accelerator, and the CPU has no kernel for them.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


@contextlib.contextmanager
def without_float64():
    """Refuse float64, as Apple's GPUs do."""
    _native.set_float64(False)
    try:
        yield
    finally:
        _native.set_float64(True)


@dataclasses.dataclass
class Cost:
    launches: int
    """Kernels."""
    waits: int
    """Reads by the host."""
    uploads: int
    """Copies to the device."""
    peak_bytes: int


def cost_of(call):
    """What a call asks of the device."""
    counts_before = _native.counts()
    bytes_before = _native.allocated()
    _native.reset_peak()
    call()
    counts = [now - before for now, before in zip(_native.counts(), counts_before)]
    return Cost(*counts, _native.peak() - bytes_before)


class Layout(NamedTuple):
    shape: list[int]
    strides: list[int]
    item_size: int

    @property
    def nbytes(self):
        """Entries that an expanded axis repeats count once."""
        return self.item_size * math.prod(size for size, stride in zip(self.shape, self.strides) if stride)


class Launch(NamedTuple):
    name: str
    operands: list[Layout]
    results: list[Layout]

    @property
    def multiplications(self):
        """Of a matrix product. Zero for any other kernel."""
        if self.name.removesuffix("_") not in ("mm", "bmm", "addmm", "baddbmm"):
            return 0
        left, right = self.operands[-2:]
        return math.prod(left.shape) * right.shape[-1]


def journal(call):
    """The kernels that a call launches."""
    _native.start_journal()
    try:
        call()
    finally:
        entries = _native.end_journal()
    as_layouts = lambda tensors: [Layout(*tensor) for tensor in tensors]
    return [Launch(name, as_layouts(operands), as_layouts(results)) for name, operands, results in entries]


@contextlib.contextmanager
def dry_run():
    """Skip the arithmetic on large tensors, so that launches and memory can be counted at any size.

    Results have their shapes and dtypes, and meaningless values.
    """
    _native.set_dry_run(True)
    try:
        yield
    finally:
        _native.set_dry_run(False)
