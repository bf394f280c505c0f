"""The spectrum of `gpt` over many batches, on one and on two ranks of one thread each."""

import subprocess
import sys
import time

import torch
import torch.distributed as dist

import funcgrad
from benchmarks import workloads
from benchmarks.measure import require_device

BATCHES = 32
STEPS = 12


def on_this_rank():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    work = workloads.gpt()
    batches = [tuple(torch.randint(2048, (2, *work.batch[0].shape))) for _ in range(BATCHES)]
    shard = batches[dist.get_rank() :: dist.get_world_size()]
    dist.barrier()
    start = time.perf_counter()
    f = funcgrad.objective(work.model, shard, work.loss, group=dist.group.WORLD)
    H = funcgrad.hessian_operator(f, max_memory=len(shard) << 29)
    ready = time.perf_counter()
    density = funcgrad.spectral_density(H, steps=STEPS, probes=1, generator=torch.Generator().manual_seed(0))
    if dist.get_rank() == 0:
        print(ready - start, time.perf_counter() - start, float(density.nodes[-1]))
    dist.destroy_process_group()


def report(rounds):
    require_device("cpu")
    print(f"| Ranks | Set-up, s | With {STEPS} Lanczos steps, s | Speed-up | Top node |\n|--:|--:|--:|--:|--:|")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    totals = []
    for ranks in (1, 2):
        command = [*launcher, f"--nproc-per-node={ranks}", "-m", __name__]
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
        set_up, total, top = map(float, done.stdout.split())
        totals.append(total)
        print(f"| {ranks} | {set_up:.0f} | {total:.0f} | {totals[0] / total:.2f} | {top:.5f} |", flush=True)


REPORTS = {"ranks": report}

if __name__ == "__main__":
    on_this_rank()
