import subprocess
import sys
from pathlib import Path


def test_the_benchmarks_time_a_job_and_read_the_devices_memory(accelerator):
    command = [sys.executable, "-m", "benchmarks", "--device", str(accelerator), "--rounds", "1", "hvp/mlp"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| hvp/mlp")]
    peaks = {row[1]: float(row[4]) for row in rows}
    assert {"backward", "funcgrad", "double backward"} <= peaks.keys()
    # The gradient alone takes 7.1 MiB.
    assert 7 <= peaks["backward"] <= 100
