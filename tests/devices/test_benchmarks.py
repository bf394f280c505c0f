import subprocess
import sys
from pathlib import Path

from benchmarks import large, large_workloads, machine, measure


def test_the_benchmarks_time_a_job_and_read_the_devices_memory(accelerator):
    command = [sys.executable, "-m", "benchmarks", "--device", str(accelerator), "--rounds", "1", "hvp/mlp"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| hvp/mlp")]
    peaks = {row[1]: float(row[4]) for row in rows}
    assert {"backward", "funcgrad", "double backward"} <= peaks.keys()
    # The gradient alone takes 7.1 MiB.
    assert 7 <= peaks["backward"] <= 100


def test_the_large_benchmark_writes_each_line_and_goes_on_after_a_failure(accelerator, monkeypatch, tmp_path):
    path = tmp_path / "large.md"

    def fail(work):
        raise MemoryError(f"after {len(path.read_text().splitlines())} lines")

    monkeypatch.setattr(machine, "device", accelerator)
    monkeypatch.setattr(machine, "forget_highest", lambda: None)
    monkeypatch.setattr(large, "ROUNDS", 1)
    monkeypatch.setattr(measure, "SHORTEST_TURN", 1e-4)
    monkeypatch.setitem(large.JOBS_IN_ORDER["clip"], "Opacus hooks", fail)
    monkeypatch.delitem(large.JOBS_IN_ORDER["clip"], "Opacus ghost")
    monkeypatch.delitem(large.JOBS_IN_ORDER["grads"], "Opacus")
    large.run_workload("cifar", large_workloads.cifar(samples=2), path)
    rows = [line.strip("| ").split(" | ") for line in path.read_text().splitlines()]
    assert [row[1] for row in rows[1:]] == [name for job in large.JOBS_IN_ORDER.values() for name in job]
    assert rows[4][-1] == "raises MemoryError: after 4 lines"
    gaps = [float(row[6]) for row in rows if row[1] in ("loop", "double backward", "retained")]
    assert len(gaps) == 4 and max(gaps) < 1e-2
