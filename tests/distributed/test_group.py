"""`group=` and `fully_shard`, with real gloo processes on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.scenarios import SCENARIOS

ROOT = Path(__file__).parents[2]
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="on Windows, gloo cannot be bound to loopback by name")


def test_scenarios(tmp_path):
    command = [sys.executable, "-m", "tests.distributed.scenarios", str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=LOOPBACK) for rank in range(2)]
    try:
        codes = [rank.wait(600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    outcomes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    failures = [f"{name}, rank {i}:\n{text}" for i, own in enumerate(outcomes) for name, text in own.items() if text]
    assert not failures, "\n".join(failures)
    assert codes == [0, 0] and list(outcomes[0]) == list(outcomes[1]) == list(SCENARIOS)


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_sharded_scenarios(tmp_path):
    command = [sys.executable, "-m", "tests.distributed.sharded", str(tmp_path)]
    names = subprocess.run(
        command, cwd=ROOT, env=LOOPBACK, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.split()
    outcomes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    failures = [f"{name}, rank {i}:\n{text}" for i, own in enumerate(outcomes) for name, text in own.items() if text]
    assert not failures, "\n".join(failures)
    assert names and list(outcomes[0]) == list(outcomes[1]) == names


def test_the_example_gives_the_same_when_sharded():
    def top_value(launcher=(), options=()):
        command = [sys.executable, *launcher, "-m", "examples.spectrum", "-k", "1", "--max-tokens", "12", *options]
        done = subprocess.run(command, cwd=ROOT, env=LOOPBACK, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return float(done.stdout.split()[-2])

    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    assert top_value(torchrun, ["--shard"]) == pytest.approx(top_value(), rel=1e-3)
