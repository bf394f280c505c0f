"""All benchmarks by name. Any module here may have `JOBS`, a dict of `Job`, and `REPORTS`, a dict of functions.

A report takes the number of rounds, and prints a table of its own.
"""

import importlib
import pkgutil

import benchmarks
from benchmarks import measure

# The first starts a run, and the second imports a peer.
_SKIPPED = ("__main__", "in_jax")


def collect(attribute):
    found = {}
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name not in _SKIPPED:
            found.update(getattr(importlib.import_module(f"benchmarks.{module.name}"), attribute, {}))
    return found


def peak_of(job_name, contender):
    """MiB at the peak of one call, once a tiny problem has loaded all the code."""
    job = collect("JOBS")[job_name]
    prepare = job.contenders[contender]
    prepare(job.shrink(job.problem()))()
    return measure.peak_mib(prepare(job.problem()))
