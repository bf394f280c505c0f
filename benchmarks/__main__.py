"""Time funcgrad beside its peers, check that they agree, and print Markdown tables."""

import argparse
import sys
import traceback

from benchmarks import catalogue, machine, measure


def report_job(name, job, rounds, with_memory):
    unit = None
    for row in catalogue.rows_of(name, job, rounds, with_memory):
        time = multiple = ""
        if row.seconds is not None:
            unit = unit or row.seconds
            time = f"{row.seconds * 1e3:.1f}"
            multiple = f"{row.seconds / unit:.2f}"
        peak = "" if row.peak is None else f"{row.peak:.0f}"
        print(f"| {name} | {row.contender} | {time} | {multiple} | {peak} | {row.remark} |", flush=True)


def main():
    jobs = catalogue.collect("JOBS")
    reports = catalogue.collect("REPORTS")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"globs over: {', '.join([*jobs, *reports])}")
    parser.add_argument("--skip", nargs="+", default=[], metavar="GLOB", help="leave these out")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--patience", type=float, default=measure.patience, help="seconds after which a job stops")
    parser.add_argument("--no-memory", action="store_true", help="measure no memory for the jobs")
    options = parser.parse_args()
    machine.set_up(options.device, options.threads)
    measure.patience = options.patience

    chosen = set(catalogue.matching([*jobs, *reports], options.patterns))
    chosen -= set(catalogue.matching(chosen, options.skip))
    if not chosen:
        parser.error(f"nothing matches {options.patterns}")
    print(f"{machine.describe()}, median of up to {options.rounds} rounds\n")
    print("| Job | Contender | ms | Multiple of first | Peak MiB | Relative error |\n|---|---|--:|--:|--:|--:|")
    failed = []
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
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"These failed, and the others ran: {' '.join(failed)}")


if __name__ == "__main__":
    main()
