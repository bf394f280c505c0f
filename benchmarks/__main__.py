"""Time funcgrad beside its peers, check that they agree, and print Markdown tables."""

import argparse
import ast
import fnmatch
import importlib
import sys
import warnings

import torch

from benchmarks import blocks, columns, compiled, curves, gradients, measure, operators, ranks, reductions
from funcgrad import FallbackWarning

JOBS = {**gradients.JOBS, **reductions.JOBS, **operators.JOBS, **blocks.JOBS}
REPORTS = {
    "columns": columns.report,
    "reductions": reductions.report,
    "set-up": operators.report_set_up,
    "eigenpairs": operators.report_eigenpairs,
    "ranks": ranks.report,
    "compile": compiled.report,
    "curves": curves.report,
}
HAS_MEMORY = sys.platform == "linux"


def report_job(name, rounds, memory):
    job = JOBS[name]
    calls, remarks = measure.entrants(job)
    seconds = measure.median_seconds(calls, rounds)
    unit = next(iter(seconds.values()))
    del calls
    for contender, remark in remarks.items():
        cells = ["", "", ""]
        if taken := seconds.get(contender):
            peak = measure.in_fresh_process("--peak", name, contender).strip() if memory else ""
            cells = [f"{taken * 1e3:.1f}", f"{taken / unit:.2f}", peak]
        print(f"| {' | '.join([name, contender, *cells, remark])} |", flush=True)


def call_by_name(text):
    """Run "module.function(literals)" from this package."""
    call = ast.parse(text, mode="eval").body
    module = importlib.import_module(f"benchmarks.{call.func.value.id}")
    return getattr(module, call.func.attr)(*map(ast.literal_eval, call.args))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"globs over: {', '.join([*JOBS, *REPORTS])}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-memory", action="store_true", help="skip the fresh processes that measure memory")
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", FallbackWarning)
    if options.peak:
        return print(f"{measure.peak_here(JOBS[options.peak[0]], options.peak[1]):.0f}")
    if options.call:
        return print(call_by_name(options.call))

    memory = HAS_MEMORY and not options.no_memory
    chosen = [name for name in [*JOBS, *REPORTS] if any(fnmatch.fnmatch(name, p) for p in options.patterns)]
    if not chosen:
        parser.error(f"nothing matches {options.patterns}")
    print(f"torch {torch.__version__}, {options.threads} thread(s), median of up to {options.rounds} rounds\n")
    print("| Job | Contender | ms | Multiple of first | Peak MiB | Relative error |\n|---|---|--:|--:|--:|--:|")
    for name in chosen:
        if name in JOBS:
            report_job(name, options.rounds, memory)
        elif memory:
            print()
            REPORTS[name](options.rounds)


if __name__ == "__main__":
    main()
