"""Run this folder on the stand-in device, in a process of its own, and check that the stand-in is strict."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def test_this_folder_passes_on_the_stand_in(request):
    if request.config.getoption("device"):
        pytest.skip("this run has a device of its own")
    if sys.platform != "linux":
        pytest.skip("the stand-in is built for Linux")
    if not shutil.which(os.environ.get("CXX", "c++")) and not os.environ.get("CI"):
        pytest.skip("the stand-in needs a C++ compiler")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--device", "standin"]
    # Each of its kernels copies its operands, which is several times faster with huge pages.
    env = {**os.environ, "THP_MEM_ALLOC_ENABLE": "1"}
    done = subprocess.run([*command, HERE], cwd=HERE.parents[1], env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]


@pytest.mark.only_on("standin")
def test_it_keeps_a_gpus_rules(accelerator):
    from tests import standin

    x = torch.ones(3, device=accelerator, requires_grad=True)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device=accelerator, generator=torch.Generator())
    with standin.without_float64(), pytest.raises(TypeError, match="no float64"):
        torch.ones(3, dtype=torch.float64, device=accelerator)
    with torch.autocast("standin", torch.float16):
        assert x.half().softmax(0).dtype == torch.float32
    threads = []
    x.register_hook(lambda grad: threads.append(threading.current_thread()))
    x.sum().backward()
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


@pytest.mark.only_on("standin")
def test_it_counts(accelerator):
    from tests import standin

    cost = standin.cost_of(lambda: torch.ones(100).to(accelerator).sin().cos().tolist())
    assert cost == standin.Cost(launches=2, waits=1, uploads=1, peak_bytes=cost.peak_bytes)
    assert 1600 <= cost.peak_bytes <= 2400
