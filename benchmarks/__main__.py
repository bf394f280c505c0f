"""Time funcgrad beside its peers, check that they agree, and print Markdown tables."""

import argparse
import fnmatch

from benchmarks import catalogue, machine, measure


def report_job(name, job, rounds, with_memory):
    calls, remarks = measure.entrants(job)
    seconds = measure.median_seconds(calls, rounds)
    del calls
    unit = next(iter(seconds.values()))
    for contender, remark in remarks.items():
        time = multiple = peak = ""
        if contender in seconds:
            time = f"{seconds[contender] * 1e3:.1f}"
            multiple = f"{seconds[contender] / unit:.2f}"
            if with_memory:
                peak = f"{measure.in_fresh_process(catalogue.peak_of, name, contender):.0f}"
        print(f"| {name} | {contender} | {time} | {multiple} | {peak} | {remark} |", flush=True)


def matching(names, patterns):
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def main():
    jobs = catalogue.collect("JOBS")
    reports = catalogue.collect("REPORTS")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"globs over: {', '.join([*jobs, *reports])}")
    parser.add_argument("--skip", nargs="+", default=[], metavar="GLOB", help="leave these out")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--patience", type=float, default=measure.patience, help="seconds after which 3 rounds do")
    parser.add_argument("--no-memory", action="store_true", help="measure no memory for the jobs")
    options = parser.parse_args()
    machine.set_up(options.device, options.threads)
    measure.patience = options.patience

    chosen = set(matching([*jobs, *reports], options.patterns))
    chosen -= set(matching(chosen, options.skip))
    if not chosen:
        parser.error(f"nothing matches {options.patterns}")
    print(f"{machine.describe()}, median of up to {options.rounds} rounds\n")
    print("| Job | Contender | ms | Multiple of first | Peak MiB | Relative error |\n|---|---|--:|--:|--:|--:|")
    for name in [*jobs, *reports]:
        if name not in chosen:
            continue
        try:
            if name in jobs:
                report_job(name, jobs[name], options.rounds, machine.can_measure_memory() and not options.no_memory)
            else:
                print()
                reports[name](options.rounds)
        except (measure.NotApplicable, ModuleNotFoundError) as reason:
            print(f"| {name} | | | | | skipped: {reason} |", flush=True)


if __name__ == "__main__":
    main()
