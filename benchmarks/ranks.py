"""The spectrum of `gpt` over many batches, on one and on two ranks of one thread each."""

import subprocess
import sys
import time

import torch
import torch.distributed as dist

import funcgrad
from benchmarks import workloads

BATCHES, STEPS = 32, 12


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
    print(f"| Ranks | Set-up, s | With {STEPS} Lanczos steps, s | Speed-up | Top node |\n|--:|--:|--:|--:|--:|")
    alone = None
    for ranks in (1, 2):
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        done = subprocess.run(
            [sys.executable, *launcher, "-m", __name__], check=True, stdout=subprocess.PIPE, text=True
        )
        set_up, total, top = map(float, done.stdout.split())
        alone = alone or total
        print(f"| {ranks} | {set_up:.0f} | {total:.0f} | {alone / total:.2f} | {top:.5f} |", flush=True)


if __name__ == "__main__":
    on_this_rank()
