"""The device that the benchmarks run on: waiting for it, and reading its memory."""

import ctypes
import gc
import importlib
import os
import platform
import re
import sys
import warnings
from pathlib import Path

import torch

from funcgrad import FallbackWarning
from funcgrad._torch import matmul

MIB = 2**20

device = torch.device("cpu")


def set_up(device_name, threads):
    """Prepare this process for measuring. A slow route of funcgrad's is an error, so that none is timed unseen."""
    global device
    if device_name == "standin":
        importlib.import_module("tests.standin")
    device = torch.device(device_name)
    torch.set_num_threads(threads)
    # Contenders are compared to four digits, and TF32 has three.
    torch.backends.cudnn.allow_tf32 = False
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", FallbackWarning)


def is_host():
    return device.type == "cpu"


def describe():
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"torch {torch.__version__} on {where}, {torch.get_num_threads()} thread(s)"


def describe_host():
    chip = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = "oneDNN's" if matmul.is_faster(1 << 30) else "torch's default"
    return (
        f"Measured on {os.cpu_count()} cores of an {chip[1] if chip else platform.machine()} "
        f"({torch.backends.cpu.get_cpu_capability()}) with {memory:.0f} GiB, under torch {torch.__version__},\n"
        f"with {kernel} matrix kernel."
    )


def to_device(problem):
    """Tensors, modules and graphs on the device, also inside tuples and dicts."""
    if hasattr(problem, "to"):
        return problem.to(device)
    if isinstance(problem, dict):
        return {key: to_device(value) for key, value in problem.items()}
    if isinstance(problem, tuple):
        items = [to_device(item) for item in problem]
        return problem._make(items) if hasattr(problem, "_make") else tuple(items)
    return problem


def synchronize():
    """Wait until the device has done all that it was given."""
    torch.get_device_module(device).synchronize(device)


def can_measure_memory():
    if is_host():
        return sys.platform == "linux"
    return hasattr(torch.get_device_module(device), "max_memory_allocated")


def _status_mib(field):
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(f"{field}:") + 1]) / 1024


def used_mib():
    """Resident memory on the host; the memory of live tensors on an accelerator."""
    if is_host():
        return _status_mib("VmRSS")
    return torch.get_device_module(device).memory_allocated(device) / MIB


def highest_mib():
    """The most that `used_mib` has been since `forget_highest`."""
    if is_host():
        return _status_mib("VmHWM")
    return torch.get_device_module(device).max_memory_allocated(device) / MIB


def forget_highest():
    gc.collect()
    if is_host():
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.get_device_module(device).reset_peak_memory_stats(device)
