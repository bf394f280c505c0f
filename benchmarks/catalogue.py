"""All benchmarks by name. Any module here may have `JOBS`, a dict of `Job`, and `REPORTS`, a dict of functions.

A report takes the number of rounds, and prints a table of its own.
"""

import fnmatch
import importlib
import pkgutil
from typing import NamedTuple

import benchmarks
from benchmarks import measure

# The first two start runs, and the last imports a peer.
_SKIPPED = ("__main__", "document", "in_jax")


class Row(NamedTuple):
    contender: str
    seconds: float | None
    peak: float | None
    remark: str


def collect(attribute):
    found = {}
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name not in _SKIPPED:
            found.update(getattr(importlib.import_module(f"benchmarks.{module.name}"), attribute, {}))
    return found


def matching(names, patterns):
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def rows_of(name, job, rounds, with_memory):
    calls, remarks = measure.entrants(job)
    seconds = measure.median_seconds(calls, rounds)
    del calls
    for contender, remark in remarks.items():
        peak = measure.in_fresh_process(peak_of, name, contender) if with_memory and contender in seconds else None
        yield Row(contender, seconds.get(contender), peak, remark)


def peak_of(job_name, contender):
    """MiB at the peak of one call, once a tiny problem has loaded all the code."""
    job = collect("JOBS")[job_name]
    prepare = job.contenders[contender]
    prepare(job.shrink(job.problem()))()
    return measure.peak_mib(prepare(job.problem()))
