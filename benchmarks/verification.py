"""What verification adds to the first call on a model, and to later ones."""

import copy
import functools
import time
from unittest import mock

import torch

import funcgrad
from benchmarks import machine, workloads
from funcgrad._engine.verification import Verifier

REPEATS = 5


def grads(model, work, verify):
    return funcgrad.per_sample_grads(model, work.batch, work.loss, verify=verify)


def clipped(model, work, verify):
    return funcgrad.clipped_grad_sum(model, work.batch, work.loss, max_norm=1.0, verify=verify)


def product(model, work, verify):
    f = funcgrad.objective(model, work.batch, work.loss, verify=verify)
    return funcgrad.hvp(f, f.params, f.params)


def seconds(call, *args):
    machine.synchronize()
    start = time.process_time()
    call(*args)
    machine.synchronize()
    return time.process_time() - start


def later_share(call):
    """The look-up is far below the noise between two calls, so it is timed inside one."""
    spent = []

    def timed(look_up):
        def run(*args):
            start = time.perf_counter()
            found = look_up(*args)
            spent.append(time.perf_counter() - start)
            return found

        return run

    with mock.patch.multiple(
        Verifier, verification_error=timed(Verifier.verification_error), result_check=timed(Verifier.result_check)
    ):
        whole = seconds(call)
    return sum(spent) / whole


def report(rounds):
    print("| Workload | Call | Without (ms) | First call (ms) | Later calls |\n|---|---|---|---|---|")
    for name in ("tiny", "mlp", "cnn", "gpt"):
        torch.manual_seed(0)
        work = getattr(workloads, name)()
        for label, call in (("per_sample_grads", grads), ("clipped_grad_sum", clipped), ("hvp", product)):
            call(work.model, work, None)
            without = min(seconds(call, work.model, work, False) for _ in range(REPEATS))
            first = min(seconds(call, copy.deepcopy(work.model), work, None) for _ in range(REPEATS))
            share = min(later_share(functools.partial(call, work.model, work, None)) for _ in range(REPEATS))
            print(f"| `{name}` | `{label}` | {1e3 * without:.1f} | {1e3 * first:.1f} | +{share:.2%} |", flush=True)


REPORTS = {"verification": report}
