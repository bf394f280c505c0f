"""A GPT of 98 million parameters under `fully_shard`, on gloo ranks of one thread each. It needs Linux."""

import ctypes
import gc
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import funcgrad
from benchmarks import workloads
from benchmarks.measure import require_device

SIZES = 8192, 768, 12
"""The vocabulary, the width and the depth."""
BATCH = 2, 32
"""For each rank."""
LANCZOS_STEPS = 20


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak():
    """Hand free memory back to the system, and let the peak start from what is left."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def make_problem(vocabulary, width, depth):
    """A model that is never whole on a rank, and a batch."""
    with torch.device("meta"):
        model = workloads.Decoder(vocabulary, BATCH[1], width=width, heads=12, depth=depth)
    if dist.get_world_size() > 1:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh)
    model.to_empty(device="cpu")
    for name, shard in shards_of(dict(model.named_parameters())).items():
        is_scale = shard.ndim == 1 and name.endswith("weight")
        shard.normal_(float(is_scale), 0.02)
    return model, tuple(torch.randint(vocabulary, (2, *BATCH)))


def shards_of(tensors):
    return {name: t.detach().to_local() if hasattr(t, "to_local") else t.detach() for name, t in tensors.items()}


def random_vector(f):
    vector = {name: torch.empty_like(p) for name, p in f.params.items()}
    for shard in shards_of(vector).values():
        shard.normal_(0, 0.01)
    return vector


def hvp(f):
    funcgrad.hvp(f, f.params, random_vector(f))


def operator(f):
    return funcgrad.hessian_operator(f, max_memory=0)


def lanczos(f, steps=LANCZOS_STEPS):
    funcgrad.spectral_density(operator(f), steps=steps, probes=1)


def peaks(sizes, jobs=((hvp, False), (lanczos, False), (hvp, True), (operator, True))):
    """The memory of the imports, and then the peak of each job with that `verify=`. One launch measures them all."""
    # Torch imports much only when it is first used.
    lanczos(funcgrad.objective(*make_problem(12, 12, 0), workloads.next_token_loss), steps=1)
    reset_peak()
    figures = [mebibytes("VmRSS")]
    model, batch = make_problem(*sizes)
    for job, verify in jobs:
        reset_peak()
        job(funcgrad.objective(model, batch, workloads.next_token_loss, verify=verify))
        figures.append(mebibytes("VmHWM"))
    return figures


def times(sizes, rounds):
    """The best of each job's times. Only a first call is verified, so none is."""
    model, batch = make_problem(*sizes)
    loss = workloads.next_token_loss

    def backward():
        loss(model(batch[0]), batch[1]).backward()
        model.zero_grad()

    f = funcgrad.objective(model, batch, loss, verify=False)
    weighted = funcgrad.objective(model, batch, loss, weight=lambda batch: batch[1].numel(), verify=False)
    vector = random_vector(f)
    clipped = lambda: funcgrad.clipped_grad_sum(model, batch, loss, max_norm=1.0, verify=False)
    jobs = [backward, clipped, *(lambda g=g: funcgrad.hvp(g, g.params, vector) for g in (f, weighted))]
    seconds = [[] for _ in jobs]
    for _ in range(rounds):
        for job, own in zip(jobs, seconds):
            dist.barrier()
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return [min(own) for own in seconds]


def on_this_rank(job, rounds, *sizes):
    if job == "memory":
        # With more ranks than cores, gloo's threads would spend much time spinning on each other's locks.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    sizes = list(map(int, sizes))
    largest = torch.tensor(peaks(sizes) if job == "memory" else times(sizes, int(rounds)))
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(*largest.tolist())
    dist.destroy_process_group()


def launched(ranks, job, rounds=1):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", "-m", __name__, job, *map(str, (rounds, *SIZES))]
    return map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split())


def report(rounds):
    require_device("cpu")
    (imports, *alone), (rank_imports, *on_ranks) = launched(1, "memory"), launched(4, "memory")
    print("| Peak memory, MiB | One process | Each of four ranks | Ratio | With the imports |\n|---|--:|--:|--:|--:|")
    for figures in alone, on_ranks:
        # An operator is verified when it is made, so its steps need not run again.
        figures[3] = max(figures[1], figures[3])
    labels = ["`hvp`", f"{LANCZOS_STEPS} Lanczos steps"]
    for label, one, each in zip([*labels, *(f"{label}, verified" for label in labels)], alone, on_ranks):
        own, shard = one - imports, each - rank_imports
        print(f"| {label} | {own:,.0f} | {shard:,.0f} | {shard / own:.2f} | {each / one:.2f} |", flush=True)
    # The first round touches new memory, and each takes half a minute.
    backward, *ours = launched(2, "time", min(max(rounds, 2), 3))
    print(f"\n| On two ranks | Seconds | Ratio |\n|---|--:|--:|\n| FSDP2's forward and backward | {backward:.2f} | |")
    for label, seconds in zip(("`clipped_grad_sum`", "`hvp`", "`hvp`, with `weight=`"), ours):
        print(f"| {label} | {seconds:.2f} | {seconds / backward:.2f} |")


REPORTS = {"sharded": report}

if __name__ == "__main__":
    on_this_rank(*sys.argv[1:])
