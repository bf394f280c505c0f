"""Jacobians and kernels beside `vmap(jacrev)`, and the price of the gradient in `grad_and_hvp`."""

import torch
from torch.func import functional_call, jacrev, vmap

import funcgrad
from benchmarks import gradients, workloads
from benchmarks.measure import Job, in_fresh_process, median_seconds, peak_mib

SAMPLES = 32


def with_samples(name, count):
    work = getattr(workloads, name)()
    x = torch.randn(count, *work.batch[0].shape[1:]).to(work.batch[0])
    return work._replace(batch=(x, torch.zeros(count, dtype=torch.int64)))


def vmap_jacrev(work):
    params = gradients.detached(work)
    of_sample = jacrev(lambda params, x: functional_call(work.model, params, (x[None],))[0])
    return lambda: vmap(of_sample, (None, 0))(params, work.batch[0])


def contracted(work):
    jacobians = vmap_jacrev(work)

    def call():
        parts = (J.flatten(2) for J in jacobians().values())
        return sum(torch.einsum("icp,jdp->ijcd", J, J) for J in parts)

    return call


def our_kernel(work):
    return lambda: funcgrad.ntk(work.model, work.batch[0])


def our_jacobians(work):
    return lambda: funcgrad.per_sample_jacobians(work.model, work.batch[0])


def with_gradient(work):
    f, v = funcgrad.objective(work.model, work.batch, work.loss), gradients.direction(work)
    return lambda: funcgrad.grad_and_hvp(f, f.params, v).product


def job(name, contenders):
    return Job(lambda: with_samples(name, SAMPLES), contenders, gradients.shrink, compare_unit=True)


JOBS = {
    **{
        f"ntk/{name}": job(name, {"vmap(jacrev), contracted": contracted, "funcgrad": our_kernel})
        for name in ("mlp", "cnn")
    },
    "jacobians/cnn": job("cnn", {"vmap(jacrev)": vmap_jacrev, "funcgrad": our_jacobians}),
    **{
        f"grad_and_hvp/{name}": Job(
            getattr(workloads, name),
            {"funcgrad hvp": gradients.our_hvp, "funcgrad grad_and_hvp": with_gradient},
            gradients.shrink,
            compare_unit=True,
        )
        for name in ("mlp", "cnn", "gpt")
    },
}


def kernel_peak(name, count):
    our_kernel(with_samples(name, 2))()
    return peak_mib(our_kernel(with_samples(name, count)))


def kernel_growth(rounds):
    print("| Workload | Samples | Seconds | Peak MiB | Result MiB | Jacobians MiB |\n|---|--:|--:|--:|--:|--:|")
    for name in ("mlp", "cnn"):
        for count in (SAMPLES, 10 * SAMPLES):
            work = with_samples(name, count)
            seconds = median_seconds({"": our_kernel(work)}, 1)[""]
            jacobians = count * 10 * sum(p.nbytes for p in work.model.parameters()) / 2**20
            peak = in_fresh_process(kernel_peak, name, count)
            print(f"| {name} | {count} | {seconds:.2f} | {peak:.0f} | {count**2 * 400 / 2**20:.1f} | {jacobians:.0f} |")


REPORTS = {"ntk-growth": kernel_growth}
