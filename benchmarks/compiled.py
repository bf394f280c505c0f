"""What `torch.compile` would gain on the linearised product and on the per-sample path, and after how many calls."""

import time
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import funcgrad
from benchmarks import gradients, operators, workloads
from benchmarks.fused import Fused
from benchmarks.measure import median_seconds, relative_error
from funcgrad._engine.factors import write_rows
from funcgrad._linalg.operator import sum_of
from funcgrad._programs.program import Program


def compiled_product(work):
    """The program's steps, as one graph."""
    (program,) = sum_of(operators.our_operator(work)).parts[0][1].pieces
    assert isinstance(program, Program)
    v = gradients.direction(work)

    def steps(*values):
        outs = [torch.empty(1, *t.shape) for t in v.values()]
        program.code.run(list(values), lambda index, uses: write_rows(uses, [outs[index]]), False)
        return [out[0] for out in outs]

    return compiled(steps, [*v.values(), *program.constants], v)


def safely_compiled_product(work):
    op, v = operators.our_operator(work), gradients.direction(work)
    (program,) = sum_of(op).parts[0][1].pieces
    fused = Fused(program.code)

    def alone(inputs, constants, outs, add):
        fused.run([*inputs, *constants], lambda index, uses: write_rows(uses, [outs[index]], add))

    program.alone = alone
    return lambda: op @ v


def compiled_rows(work):
    """The rules cannot be compiled, so this is the graph that they leave."""
    names = gradients.detached(work)

    def rows(x, y, *params):
        found = funcgrad.per_sample_grads(work.model, (x, y), work.loss, params=dict(zip(names, params)))
        return list(found.values())

    return compiled(rows, [*work.batch, *names.values()], names)


def compiled(fn, inputs, names):
    # The trace must see plain operators, and results that torch itself has allocated.
    with gradients.default_matmul(), mock.patch("funcgrad._runtime.memory._HUGE_PAGE", 1 << 62), torch.no_grad():
        graph = make_fx(fn, _error_on_data_dependent_ops=False)(*inputs)
    fast = torch.no_grad()(torch.compile(graph, dynamic=False))
    return lambda: dict(zip(names, fast(*inputs)))


PATHS = {
    "safe product": (operators.our_product, safely_compiled_product),
    "traced product": (operators.our_product, compiled_product),
    "traced rows": (gradients.our_rows, compiled_rows),
}


def report(rounds):
    print("| Job | Eager, ms | Compiled, ms | Compiling, s | Calls to break even | Relative error |")
    print("|---|--:|--:|--:|--:|--:|")
    for path, (eager, compiling) in PATHS.items():
        for name in ("mlp", "cnn", "gpt"):
            torch.manual_seed(0)
            work = getattr(workloads, name)()
            plain, start = eager(work), time.perf_counter()
            result = (fast := compiling(work))()
            taken, error = time.perf_counter() - start, relative_error(result, plain())
            before, after = median_seconds({"eager": plain, "compiled": fast}, rounds).values()
            even = f"{taken / (before - after):,.0f}" if after < before else "never"
            print(
                f"| {path}/{name} | {before * 1e3:.0f} | {after * 1e3:.0f} | {taken:.0f} | {even} | {error:.0e} |",
                flush=True,
            )
