"""A GPT of 98 million parameters under `fully_shard`, on gloo ranks of one thread each. It needs Linux."""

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

VOCABULARY = 8192
BATCH = 2, 32
"""For each rank."""
LANCZOS_STEPS = 20


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def make_model():
    """It is never whole on a rank."""
    with torch.device("meta"):
        model = workloads.Decoder(VOCABULARY, BATCH[1], width=768, heads=12, depth=12)
    if dist.get_world_size() > 1:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh)
    model.to_empty(device="cpu")
    for name, shard in shards_of(dict(model.named_parameters())).items():
        is_scale = shard.ndim == 1 and name.endswith("weight")
        shard.normal_(float(is_scale), 0.02)
    return model


def shards_of(tensors):
    return {name: t.detach().to_local() if hasattr(t, "to_local") else t.detach() for name, t in tensors.items()}


def random_vector(f):
    vector = {name: torch.empty_like(p) for name, p in f.params.items()}
    for shard in shards_of(vector).values():
        shard.normal_(0, 0.01)
    return vector


def times(model, batch, f, rounds):
    def backward():
        workloads.next_token_loss(model(batch[0]), batch[1]).backward()
        model.zero_grad()

    vector = random_vector(f)
    clipped = lambda: funcgrad.clipped_grad_sum(model, batch, workloads.next_token_loss, max_norm=1.0)
    weighted = funcgrad.objective(model, batch, workloads.next_token_loss, weight=lambda batch: batch[1].numel())
    jobs = [backward, clipped, *(lambda g=g: funcgrad.hvp(g, g.params, vector) for g in (f, weighted))]
    seconds = [[] for _ in jobs]
    # The first round verifies, and is not the best.
    for _ in range(1 + rounds):
        for job, own in zip(jobs, seconds):
            dist.barrier()
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return [min(own) for own in seconds]


def on_this_rank(job, rounds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    before = mebibytes("VmRSS")
    model, batch = make_model(), tuple(torch.randint(VOCABULARY, (2, *BATCH)))
    f = funcgrad.objective(model, batch, workloads.next_token_loss)
    if job == "time":
        figures = times(model, batch, f, int(rounds))
    else:
        if job == "hvp":
            funcgrad.hvp(f, f.params, random_vector(f))
        else:
            funcgrad.spectral_density(funcgrad.hessian_operator(f, max_memory=0), steps=LANCZOS_STEPS, probes=1)
        figures = [mebibytes("VmHWM") - before, mebibytes("VmHWM")]
    largest = torch.tensor(figures)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(*largest.tolist())
    dist.destroy_process_group()


def launched(ranks, job, rounds=1):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", "-m", __name__, job, str(rounds)]
    return map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split())


def report(rounds):
    require_device("cpu")
    print("| Peak memory, MiB | One process | Each of four ranks | Ratio | With the imports |\n|---|--:|--:|--:|--:|")
    for job, label in (("hvp", "`hvp`"), ("lanczos", f"{LANCZOS_STEPS} Lanczos steps")):
        (alone, all_alone), (shard, all_shard) = launched(1, job), launched(4, job)
        print(
            f"| {label} | {alone:,.0f} | {shard:,.0f} | {shard / alone:.2f} | {all_shard / all_alone:.2f} |", flush=True
        )
    backward, *ours = launched(2, "time", rounds)
    print(f"\n| On two ranks | Seconds | Ratio |\n|---|--:|--:|\n| FSDP2's forward and backward | {backward:.2f} | |")
    for label, seconds in zip(("`clipped_grad_sum`", "`hvp`", "`hvp`, with `weight=`"), ours):
        print(f"| {label} | {seconds:.2f} | {seconds / backward:.2f} |")


REPORTS = {"sharded": report}

if __name__ == "__main__":
    on_this_rank(*sys.argv[1:])
