"""What `jit(compile=True)` gains over a replay, what compiling costs, and after how many calls it has paid.

    python -m benchmarks.compiled [--device cuda] [JOB ...]

Compiling takes minutes, so `python -m benchmarks` leaves this out. The large jobs are for a GPU, and run only by name.
"""

import argparse
import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jvp, vmap

import funcgrad
from benchmarks import gradients, large_workloads, machine, measure, reductions, workloads


class Problem(NamedTuple):
    model: nn.Module
    unit: Callable
    """Plain autograd: a backward pass, or for the users' own transforms the same step."""
    call: Callable
    autocast: Callable = contextlib.nullcontext


def of_workload(make, prepare):
    work = make()
    autocast = getattr(work, "autocast", contextlib.nullcontext)
    with autocast():
        return Problem(work.model, gradients.backward(work), prepare(work), autocast)


def tanh_network(inputs, outputs):
    hidden = [layer for width in (inputs, 64, 64) for layer in (nn.Linear(width, 64), nn.Tanh())]
    model = nn.Sequential(*hidden, nn.Linear(64, outputs)).to(machine.device)
    return model, {name: p.detach() for name, p in model.named_parameters()}


def pinn():
    """The gradient of the mean squared residual of Poisson's equation, on 4,096 points in three dimensions."""
    model, params = tanh_network(3, 1)
    points = torch.rand(4096, 3, device=machine.device)
    source = points.sin().prod(1)

    def loss(params):
        solution = lambda x: functional_call(model, params, (x,))[0]
        return (vmap(lambda x: hessian(solution)(x).trace())(points) - source).square().mean()

    def in_autograd():
        x = points.clone().requires_grad_()
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        laplacian = sum(torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(3))
        return torch.autograd.grad((laplacian - source).square().mean(), model.parameters(), materialize_grads=True)

    return Problem(model, in_autograd, lambda: grad(loss)(params))


def force_loss():
    """Forces are the gradient of an energy, and are fitted to targets."""
    model, params = tanh_network(3, 1)
    positions, targets = torch.randn(2, 512, 3, device=machine.device)

    def loss(params):
        forces = grad(lambda x: -functional_call(model, params, (x,)).sum())(positions)
        return (forces - targets).square().mean()

    def in_autograd():
        x = positions.clone().requires_grad_()
        [forces] = torch.autograd.grad(-model(x).sum(), x, create_graph=True)
        return torch.autograd.grad((forces - targets).square().mean(), model.parameters(), materialize_grads=True)

    return Problem(model, in_autograd, lambda: grad(loss)(params))


def mean_flow():
    """The target of the average velocity u(z, r, t) is v - (t - r) du/dt, with the total derivative from `jvp`."""
    model, params = tanh_network(10, 8)
    z, velocity = torch.randn(2, 512, 8, device=machine.device)
    r, t = torch.rand(2, 512, 1, device=machine.device).sort(0).values

    def loss(params):
        average = lambda z, t: functional_call(model, params, (torch.cat([z, r, t], 1),))
        u, slope = jvp(average, (z, t), (velocity, torch.ones_like(t)))
        return (u - (velocity - (t - r) * slope).detach()).square().mean()

    in_autograd = lambda: torch.autograd.grad(loss(dict(model.named_parameters())), model.parameters())
    return Problem(model, in_autograd, lambda: grad(loss)(params))


SMALL = {
    "clip/tiny": functools.partial(of_workload, workloads.tiny, reductions.our_sum),
    "hvp/thin": functools.partial(of_workload, workloads.thin, gradients.our_hvp),
    "pinn": pinn,
    "force_loss": force_loss,
    "mean_flow": mean_flow,
    "hvp/cnn": functools.partial(of_workload, workloads.cnn, gradients.our_hvp),
}
LARGE = {
    "hvp/nano": functools.partial(of_workload, large_workloads.nano, gradients.our_hvp),
    "hvp/llama_lora": functools.partial(of_workload, large_workloads.llama_lora, gradients.our_hvp),
}


def warmed_up(problem, compile):
    """The jitted call, and the seconds that its two recorded calls took."""
    call = funcgrad.jit(problem.call, problem.model, compile=compile)
    start = time.perf_counter()
    for _ in range(2):
        call()
    machine.synchronize()
    return call, time.perf_counter() - start


def row(problem, rounds):
    with problem.autocast():
        expected = problem.call()
        replayed, recording = warmed_up(problem, compile=False)
        compiled, compiling = warmed_up(problem, compile=True)
        error = measure.relative_error(compiled(), expected)
        calls = {"unit": problem.unit, "eager": problem.call, "jit": replayed, "compiled": compiled}
        unit, eager, replay, fused = measure.median_seconds(calls, rounds).values()
    even = f"{(compiling - recording) / (replay - fused):,.0f}" if fused < 0.97 * replay else "never"
    multiples = " | ".join(f"{seconds / unit:.2f}" for seconds in (eager, replay, fused))
    return f"{unit * 1e3:.2f} | {multiples} | {compiling:.0f} | {even} | {error:.0e}"


def main():
    jobs = SMALL | LARGE
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(SMALL), help=f"any of: {', '.join(jobs)}")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    machine.set_up(options.device, 1)
    print("| Job | Plain autograd, ms | Eager | `jit` | `compile=True` | Compiling, s | Calls to break even | Error |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
        for name in options.jobs:
            torch.manual_seed(0)
            print(f"| `{name}` | {row(jobs[name](), options.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
