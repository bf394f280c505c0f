"""Repeated Hessian products, their set-up, and eigenpairs: funcgrad and its peers."""

import time

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import funcgrad
from benchmarks import gradients, machine, workloads
from benchmarks.measure import NotApplicable, in_fresh_process, median_seconds, peak_mib


def our_operator(work):
    return funcgrad.hessian_operator(funcgrad.objective(work.model, work.batch, work.loss))


def our_product(work):
    op = our_operator(work)
    v = gradients.direction(work)
    return lambda: op @ v


def retained(work):
    params = list(gradients.trainable(work).values())
    v = gradients.direction(work)
    x, y = work.batch
    with sdpa_kernel(SDPBackend.MATH):
        grads = torch.autograd.grad(work.loss(work.model(x), y), params, create_graph=True)
    return lambda: dict(zip(v, torch.autograd.grad(grads, params, list(v.values()), retain_graph=True)))


class Criterion(nn.Module):
    reduction = "mean"

    def __init__(self, loss):
        super().__init__()
        self.forward = loss


def curvlinops_operator(work):
    from curvlinops import HessianLinearOperator

    params = list(gradients.trainable(work).values())
    return HessianLinearOperator(work.model, Criterion(work.loss), params, [work.batch], check_deterministic=False)


def curvlinops_product(work):
    op = curvlinops_operator(work)
    v = gradients.direction(work)
    return sdpa_kernel(SDPBackend.MATH)(lambda: dict(zip(v, op @ list(v.values()))))


def jax_product(linearised):
    def prepare(work):
        if machine.device.type not in ("cpu", "cuda") or isinstance(work.model, workloads.Logits):
            raise NotApplicable
        from benchmarks import in_jax

        return in_jax.product(work, gradients.direction(work), linearised)

    return prepare


PRODUCTS = {
    "backward": gradients.backward,
    "funcgrad": our_product,
    "funcgrad, default matmul": gradients.with_default_matmul(our_product),
    "retained": retained,
    "curvlinops": curvlinops_product,
    "JAX, jvp(grad)": jax_product(linearised=False),
    "JAX, linearize": jax_product(linearised=True),
}
NAMES = "mlp", "cnn", "gpt", "gpt_long", "lora", "distilgpt2", "resnet50"
JOBS = {f"product/{name}": gradients.job(name, PRODUCTS) for name in NAMES}


def memory(workload, contender):
    """MiB at the peak of set-up, and kept after it together with the peak of a product. V is not counted."""
    work = getattr(workloads, workload)()
    prepare = PRODUCTS[contender]
    prepare(gradients.shrink(work))()
    vector = sum(p.nbytes for p in gradients.trainable(work).values()) / machine.MIB
    machine.forget_highest()
    before = machine.used_mib()
    product = prepare(work)
    set_up = machine.highest_mib() - before - vector
    peak_mib(product)
    in_use = machine.highest_mib() - before - vector
    return f"{set_up:.0f} | {in_use:.0f}"


def report_set_up(rounds):
    columns = "Set-up, in backwards | Products to beat `hvp` | Set-up MiB | Product MiB | Retained: set-up | product"
    print(f"| Workload | {columns} |\n|---|--:|--:|--:|--:|--:|--:|")
    for name in NAMES[:4]:
        work = getattr(workloads, name)()
        calls = [
            gradients.backward(work),
            lambda work=work: our_operator(work),
            our_product(work),
            gradients.our_hvp(work),
        ]
        unit, set_up, product, hvp = median_seconds(dict(enumerate(calls)), rounds).values()
        sizes = [in_fresh_process(memory, name, who) for who in ("funcgrad", "retained")]
        even = f"{set_up / (hvp - product):.0f}" if hvp > product else "never"
        print(f"| {name} | {set_up / unit:.1f} | {even} | {' | '.join(sizes)} |", flush=True)


def report_eigenpairs(rounds, k=10, tol=1e-4):
    from scipy.sparse.linalg import LinearOperator, eigsh

    torch.manual_seed(0)
    work = workloads.gpt()

    def ours():
        found = funcgrad.eigenpairs(our_operator(work), k, tol=tol)
        return found.values, found.vectors, found.products

    def theirs():
        op = curvlinops_operator(work).to_scipy()
        products = 0

        def product(vector):
            nonlocal products
            products += 1
            return op @ vector

        counted = LinearOperator(op.shape, product, dtype="float32")
        with sdpa_kernel(SDPBackend.MATH):
            values, vectors = eigsh(counted, k, which="LA", tol=tol, rng=0)
        return machine.to_device((torch.from_numpy(values), torch.from_numpy(vectors), products))

    judge = our_operator(work)
    print(f"| Top {k} of `gpt` | Seconds | Products | Largest residual | Sum of values |\n|---|--:|--:|--:|--:|")
    for name, solve in {"curvlinops and eigsh": theirs, "funcgrad": ours}.items():
        start = time.perf_counter()
        values, vectors, products = solve()
        machine.synchronize()
        taken = time.perf_counter() - start
        residual = (judge @ vectors - vectors * values).norm(dim=0).max()
        print(f"| {name} | {taken:.1f} | {products} | {residual:.1e} | {values.sum():.4f} |", flush=True)
        # funcgrad then has to reach the residual that its peer did.
        tol = float(residual / values.max())


REPORTS = {"set-up": report_set_up, "eigenpairs": report_eigenpairs}
