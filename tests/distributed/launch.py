"""Run the scenarios on gloo ranks, and print a line for each. The exit status says whether all have passed.

python -m tests.distributed.launch [PATTERN ...]
"""

import datetime
import fnmatch
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings

import pytest
import torch
import torch._decomp.decompositions_for_jvp
import torch.distributed as dist

import funcgrad
from tests.distributed import scenarios, sharded

SCENARIOS = scenarios.SCENARIOS | sharded.SCENARIOS
"""By name, the number of ranks and the function that each runs."""
IS_LINUX = sys.platform == "linux"


def on_one_rank(folder, names, rank, passed):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if IS_LINUX else "lo0"
    if IS_LINUX:
        # Otherwise gloo's threads interrupt the rank and then spin on its locks, which doubles a collective's cost.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("error", funcgrad.FallbackWarning)
    timeout = datetime.timedelta(seconds=60)
    for name in names:
        size, run = SCENARIOS[name]
        if rank >= size:
            return
        start = time.process_time()
        dist.init_process_group("gloo", f"file://{folder}/{name}", timeout=timeout, rank=rank, world_size=size)
        try:
            run()
            dist.barrier()
        except (Exception, pytest.fail.Exception):
            # The others may be waiting for this rank, and stop when it has gone.
            sys.exit(f"FAILED {name}, rank {rank}:\n{traceback.format_exc()}")
        dist.destroy_process_group()
        if rank == 0:
            passed.value += 1
            print(f"passed {name}, in about {size * (time.process_time() - start):.1f} core-seconds", flush=True)


def main(*patterns):
    names = [name for name in SCENARIOS if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*")]
    names.sort(key=lambda name: -SCENARIOS[name][0])
    # Forked ranks share the time of the imports, including those that torch would make at its first `jvp`.
    context = multiprocessing.get_context("fork" if IS_LINUX else "spawn")
    gc.freeze()
    gc.set_threshold(20_000)
    has_failed = not names
    while names:
        passed = context.Value("i")
        with tempfile.TemporaryDirectory() as folder:
            size = SCENARIOS[names[0]][0]
            ranks = [context.Process(target=on_one_rank, args=(folder, names, rank, passed)) for rank in range(size)]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join()
        has_failed |= passed.value < len(names)
        names = names[passed.value + 1 :]
    sys.exit(has_failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
