"""Measure the tables of docs/benchmarks.md, and write them into that page.

A table lies between `<!-- NAMES -->` and `<!-- end -->`. The names are those of one report, or of jobs, which may be
followed by `threads=N`. Each table is written as soon as it is complete.
"""

import argparse
import contextlib
import io
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from benchmarks import catalogue, machine, measure

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
MARKED = re.compile(r"<!-- (?!end )([^>]+) -->\n.*?<!-- end -->", re.DOTALL)

ROUNDS = 11
PATIENCE = 4.0
LARGE = ("*distilgpt2", "*resnet50", "*smollm2*", "*gpt_long", "checkpoint/*")
"""They take gigabytes, so they share a lane and never run at once."""
WITHOUT_MEMORY = ("*distilgpt2", "*resnet50", "product/*", "*tiny", "*thin", "*graphs", "*forces", "output_grads")
"""Their peaks would take minutes, are in a report, or are too small to read."""


class Task(NamedTuple):
    name: str
    threads: int

    @property
    def needs_both_cores(self):
        return self.threads > 1 or self.name in ("ranks", "sharded")


def tasks_of(marker):
    names, _, threads = marker.partition(" threads=")
    return [Task(name, int(threads or 1)) for name in names.split()]


def run(task):
    """A report's text, or a job's rows."""
    start = time.perf_counter()
    measure.patience = PATIENCE
    if task.name == "machine":
        return machine.describe_host()
    if (job := catalogue.collect("JOBS").get(task.name)) is not None:
        with_memory = task.threads == 1 and not catalogue.matching([task.name], WITHOUT_MEMORY)
        result = list(catalogue.rows_of(task.name, job, ROUNDS, with_memory))
    else:
        with contextlib.redirect_stdout(io.StringIO()) as text:
            catalogue.collect("REPORTS")[task.name](ROUNDS)
        result = text.getvalue().strip()
    print(f"{task.name} took {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return result


def cell(row, unit, fastest):
    if row is None:
        return ""
    if row.seconds is None:
        return "raises" if row.remark.startswith("raises") else row.remark
    multiple = row.seconds / unit if unit else row.seconds * 1e3
    text = f"{multiple:.{2 if multiple < 10 else 1 if multiple < 100 else 0}f}" + ("" if unit else " ms")
    text = f"**{text}**" if row is fastest else text
    text += "" if row.peak is None else f" ({row.peak:.0f})"
    return text + row.remark.replace("disagrees:", ", off by") if row.remark.startswith("disagrees") else text


def table(jobs):
    """A line for each job, and a column for each contender. Times are multiples of "backward" where there is one."""
    columns = list(dict.fromkeys(row.contender for rows in jobs.values() for row in rows))
    lines = [f"| Job | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
    for name, rows in jobs.items():
        by_name = {row.contender: row for row in rows}
        backward = by_name.get("backward")
        entrants = [
            r for r in rows if r.seconds and not r.contender.startswith("backward") and "disagrees" not in r.remark
        ]
        fastest = min(entrants, key=lambda row: row.seconds)
        units = [None if backward is None or column == "backward" else backward.seconds for column in columns]
        cells = [cell(by_name.get(column), unit, fastest) for column, unit in zip(columns, units)]
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def write(page, marker, results):
    first = next(iter(results.values()))
    body = first if isinstance(first, str) else table(results)
    block = f"<!-- {marker} -->\n\n{body}\n\n<!-- end -->"
    text = MARKED.sub(lambda found: block if found[1] == marker else found[0], page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")


def lane(threads):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), machine.set_up, ("cpu", threads))


def results_of(tasks, lanes):
    """Each task with its future, as they finish."""
    with lane(1) as first, lane(1) as second:
        futures = {}
        for task in tasks:
            if not task.needs_both_cores:
                is_large = lanes > 1 and catalogue.matching([task.name], LARGE)
                futures[(second if is_large else first).submit(run, task)] = task
        yield from ((futures[future], future) for future in as_completed(futures))
    for threads in sorted({task.threads for task in tasks}):
        with lane(threads) as only:
            for task in tasks:
                if task.needs_both_cores and task.threads == threads:
                    yield task, only.submit(run, task)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.document", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs: the tables that hold such a name")
    parser.add_argument("--skip", nargs="+", default=[], metavar="GLOB", help="leave the tables with such a name")
    parser.add_argument("--lanes", type=int, choices=(1, 2), default=2, help="how many one-thread jobs run at once")
    parser.add_argument("--page", type=Path, default=PAGE)
    options = parser.parse_args()

    def is_chosen(marker):
        return catalogue.matching(marker.split(), options.patterns) and not catalogue.matching(
            marker.split(), options.skip
        )

    markers = list(filter(is_chosen, MARKED.findall(options.page.read_text(encoding="utf-8"))))
    tasks = list(dict.fromkeys(task for marker in markers for task in tasks_of(marker)))
    results = {}
    for task, future in results_of(tasks, options.lanes):
        if error := future.exception():
            print(f"{task.name} failed: {error!r}", file=sys.stderr, flush=True)
            continue
        results[task] = future.result()
        for marker in markers:
            if task in tasks_of(marker) and results.keys() >= set(tasks_of(marker)):
                write(options.page, marker, {each.name: results[each] for each in tasks_of(marker)})
    if failed := [task.name for task in tasks if task not in results]:
        sys.exit(f"The tables with these are as they were: {' '.join(failed)}")


if __name__ == "__main__":
    main()
