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


def rows(model, work, verify):
    return funcgrad.per_sample_grads(model, work.batch, work.loss, verify=verify)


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
    flaw, spent = Verifier.flaw, []

    def timed(*args):
        start = time.perf_counter()
        found = flaw(*args)
        spent.append(time.perf_counter() - start)
        return found

    with mock.patch.object(Verifier, "flaw", timed):
        whole = seconds(call)
    return sum(spent) / whole


def report(rounds):
    print("| Workload | Call | Without (ms) | First call (ms) | Later calls |\n|---|---|---|---|---|")
    for name in ("tiny", "mlp", "cnn", "gpt"):
        torch.manual_seed(0)
        work = getattr(workloads, name)()
        for label, call in (("per_sample_grads", rows), ("hvp", product)):
            call(work.model, work, None)
            without = min(seconds(call, work.model, work, False) for _ in range(REPEATS))
            first = min(seconds(call, copy.deepcopy(work.model), work, None) for _ in range(REPEATS))
            share = min(later_share(functools.partial(call, work.model, work, None)) for _ in range(REPEATS))
            print(f"| `{name}` | `{label}` | {1e3 * without:.1f} | {1e3 * first:.1f} | +{share:.2%} |", flush=True)


REPORTS = {"verification": report}
