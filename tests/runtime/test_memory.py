import types

import pytest
import torch

from funcgrad._runtime import host, memory

CPU = torch.device("cpu")


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A host with 9,000 bytes free and one rank. Gives a function that writes files into its cgroup tree."""
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: types.SimpleNamespace(available=9000))
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_known_local_ranks", 1)
    for name in host._RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def write(folder, files):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")

    return write


def version_2(limit, usage=3000):
    return {
        "memory.max": limit,
        "memory.current": usage,
        "memory.stat": "anon 2000\ninactive_file 400\nactive_file 600\nshmem 100",
    }


def test_a_system_without_cgroups(system):
    assert memory.free_bytes(CPU) == 9000


@pytest.mark.parametrize(("job", "task", "free"), [(5000, "max", 3000), (5000, 4000, 2000), ("max", "max", 9000)])
def test_the_tightest_enclosing_cgroup_counts(system, job, task, free):
    system("", {"membership": "0::/slurm/job/task"})
    system("slurm/job", version_2(job))
    system("slurm/job/task", version_2(task))
    system("slurm/other_job", version_2(2100))
    assert memory.free_bytes(CPU) == free


def test_a_container_that_sees_only_its_own_cgroup_of_version_1(system):
    system("", {"membership": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a"})
    statistics = "total_inactive_file 200\ntotal_active_file 300"
    files = {"memory.limit_in_bytes": 5000, "memory.usage_in_bytes": 3000, "memory.stat": statistics}
    system("memory", files)
    assert memory.free_bytes(CPU) == 2500


def test_a_cgroup_over_its_limit_has_nothing_free(system):
    system("", {"membership": "0::/", **version_2(1000)})
    assert memory.free_bytes(CPU) == 0


@pytest.mark.parametrize(
    ("variables", "free"),
    [
        ({"LOCAL_WORLD_SIZE": "3"}, 3000),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x30),3"}, 3000),
        ({"LOCAL_WORLD_SIZE": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 4500),
        ({"LOCAL_WORLD_SIZE": "auto"}, 9000),
    ],
)
def test_ranks_on_a_host_share_its_memory(system, monkeypatch, variables, free):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory.free_bytes(CPU) == free


def test_a_device_that_does_not_say_gets_a_guess_and_no_refusal(system):
    assert memory.free_bytes(torch.device("meta")) == 9000
    memory.require_memory([(1 << 40, torch.device("meta"))], "The rows", "")
    with pytest.raises(MemoryError, match="The rows need 1,024"):
        memory.require_memory([(1 << 40, CPU)], "The rows", "")


@pytest.mark.parametrize(("fraction", "pool", "free"), [(1.0, 0, 700), (0.5, 0, 400), (0.05, 0, 0), (1.0, 150, 550)])
def test_cudas_memory_fraction_and_graph_pools_count(monkeypatch, fraction, pool, free):
    answers = {
        "memory_stats_as_nested_dict": {"reserved_bytes_by_private_pools": {(0, 1): {"all": {"current": pool}}}},
        "mem_get_info": (500, 1000),
        "memory_allocated": 100,
        "memory_reserved": 300,
        "get_per_process_memory_fraction": fraction,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    assert memory.free_bytes(torch.device("cuda:0")) == free
