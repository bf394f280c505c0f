"""How much of the host's memory this process may still take."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

# Set by torchrun, Open MPI, MPICH and Slurm's srun. The innermost launcher comes first.
_RANK_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")

_known_local_ranks = 1


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    reclaimable: tuple[str, str]
    """The fields of memory.stat that count cached files, which the kernel reclaims for new allocations."""


_VERSION_1 = _CgroupFiles(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_VERSION_2 = _CgroupFiles("", "memory.max", "memory.current", ("inactive_file", "active_file"))


def free_bytes() -> int:
    """This rank's share of what the host, and every cgroup around the process, has left."""
    free = min([psutil.virtual_memory().available, *_free_bytes_in_cgroups()])
    return max(free, 0) // ranks_here()


def ranks_here() -> int:
    """How many ranks of this job run on this host. Each reads the same free memory as the others."""
    for name in _RANK_VARIABLES:
        # Slurm writes "4(x2),3" for two hosts with four tasks and one with three.
        counts = re.findall(r"(?:^|,)(\d+)", os.environ.get(name, ""))
        if counts:
            return max(_known_local_ranks, *map(int, counts))
    return _known_local_ranks


def note_ranks_here(count: int) -> None:
    """Count ranks that a process group has shown to be on this host, as no variable tells of spawned ones."""
    global _known_local_ranks
    _known_local_ranks = max(_known_local_ranks, count)


def _free_bytes_in_cgroups() -> Iterator[int]:
    for folder, files in _enclosing_cgroups():
        try:
            limit = int((folder / files.limit).read_text())
            usage = int((folder / files.usage).read_text())
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):
            # The limit is "max", or the folder lies outside this container.
            continue
        yield limit - usage + sum(int(statistics.get(field, 0)) for field in files.reclaimable)


def _enclosing_cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """The process's own cgroup and all above it. Slurm sets its limit on the job, some levels above the task."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        own = PurePosixPath(path.lstrip("/"))
        for cgroup in (own, *own.parents):
            yield _CGROUP_ROOT / files.mount / cgroup, files
