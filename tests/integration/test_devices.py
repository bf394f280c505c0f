"""Run tests/devices on the stand-in device, which needs a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_device_tests_pass_on_the_stand_in(request):
    if request.config.getoption("device"):
        pytest.skip("this run has a device of its own")
    if sys.platform != "linux":
        pytest.skip("the stand-in is built for Linux")
    if not shutil.which(os.environ.get("CXX", "c++")) and not os.environ.get("CI"):
        pytest.skip("the stand-in needs a C++ compiler")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--device", "standin"]
    command = [sys.executable, "-m", "pytest", "tests/devices", *options]
    # Each of its kernels copies its operands, which is several times faster with huge pages.
    env = {**os.environ, "THP_MEM_ALLOC_ENABLE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]
