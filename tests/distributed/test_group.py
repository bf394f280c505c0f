"""`group=` and `fully_shard`, with real gloo processes on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from examples import spectrum

ROOT = Path(__file__).parents[2]
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="on Windows, gloo cannot be bound to loopback by name")


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=LOOPBACK, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_scenarios():
    print(output_of("-m", "tests.distributed.launch"))


@pytest.mark.float32
def test_the_example_gives_the_same_when_sharded(monkeypatch, capsys):
    options = ["-k", "1", "--max-tokens", "12"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    sharded = output_of(*torchrun, "-m", "examples.spectrum", *options, "--shard")
    monkeypatch.setattr(sys, "argv", ["spectrum", *options])
    spectrum.main()
    assert float(sharded.split()[-2]) == pytest.approx(float(capsys.readouterr().out.split()[-2]), rel=1e-3)
