"""Run the sweep and print its faults. A whole run of a part, without any, rewrites that part's tables."""

import argparse
import faulthandler
import fnmatch
import functools
import logging
import multiprocessing
import os
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from tests.sweep import families, libraries, nested, operators
from tests.sweep.judge import FALLBACK, FAST, LOOP, RANKS, REJECTED, UNJUDGED, faults, judge, rank

DOCS = Path(__file__).parents[2] / "docs"
MARK = "<!-- The rest is written by the sweep. -->"
COLUMNS = "Gradients", "hvp", "Third order", "Saved operator", *nested.COLUMNS


class Part(NamedTuple):
    judge: Callable
    page: Path
    cases: int
    """For each name, by default."""


PARTS = {"calls": Part(judge, DOCS / "support.md", 6), "nested": Part(nested.judge_nested, DOCS / "nested.md", 3)}


class Cell(NamedTuple):
    variant: str
    column: str
    rank: str
    is_fault: bool


def groups(part):
    models = {**families.groups(), **libraries.groups()} if part == "calls" else {}
    return models | operators.groups()


def run(part, options, key):
    """A cell for each case and column."""
    faulthandler.enable()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    cells = []
    for case in groups(part)[key](options.cases or PARTS[part].cases, options.seed):
        verdicts = PARTS[part].judge(case)
        for column, text in verdicts.items():
            cells.append(Cell(case.variant, column, rank(text), column in faults(case, verdicts)))
            is_expected = text == FAST or (column, rank(text)) == (LOOP, FALLBACK)
            if cells[-1].is_fault or (options.verbose and not is_expected):
                print(f"{'/'.join(key)} [{case.variant}] {column}: {' '.join(text.split())[:330]}", flush=True)
    return cells


def entry(cells, column, names_cases):
    """The worst route in this column, and the cases that took it unless all did."""
    judged = [cell for cell in cells if cell.column == column and cell.rank in RANKS]
    if not judged:
        return UNJUDGED
    worst = max((cell.rank for cell in judged), key=RANKS.index)
    variants = [cell.variant for cell in judged if cell.rank == worst]
    if len(variants) == len(judged):
        return worst
    return f"{worst} ({'; '.join(variants) if names_cases else f'{len(variants)} of {len(judged)}'})"


def table(section, results):
    columns = [column for column in COLUMNS if any(cell.column == column for own in results.values() for cell in own)]
    is_models = not section.startswith("torch")
    rows = {name: [entry(cells, column, is_models) for column in columns] for name, cells in results.items() if cells}
    fast = [name for name, row in rows.items() if set(row) == {FAST}]
    yield f"\n## {section}\n"
    listed = f": {', '.join(fast)}" if is_models and fast else ""
    yield f"{len(fast)} of {len(rows)} are fast in every case and column{listed}."
    unjudged = defaultdict(list)
    for name, row in rows.items():
        if UNJUDGED in row and set(row) <= {FAST, UNJUDGED}:
            unjudged[", ".join(column for column, text in zip(columns, row) if text == UNJUDGED)].append(name)
    for lacking, names in sorted(unjudged.items()):
        yield f"\nNo reference for {lacking}; fast in any other column: {', '.join(f'`{name}`' for name in names)}."
    if slower := sorted(name for name, row in rows.items() if not set(row) <= {FAST, UNJUDGED}):
        yield f"\n| | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}"
        yield from (f"| `{name}` | {' | '.join(rows[name])} |" for name in slower)


def summary(results):
    ranks = Counter(cell.rank for cells in results.values() for cell in cells)
    wrong = sum(cell.is_fault for cells in results.values() for cell in cells)
    return (
        f"On torch {torch.__version__}: {sum(ranks[name] for name in RANKS):,} results are right or refused, with "
        f"{wrong} faults. {ranks[UNJUDGED]:,} more have no reference, and for {ranks[REJECTED]:,} plain torch raises."
    )


def write_page(page, results):
    lines = [page.read_text().partition(MARK)[0] + MARK, "", summary(results)]
    for section in dict.fromkeys(section for section, _ in results):
        lines += table(section, {name: cells for (own, name), cells in results.items() if own == section})
    page.write_text("\n".join(lines) + "\n")


def sweep(part, options):
    """Whether it has found a fault."""
    keys = [key for key in groups(part) if any(fnmatch.fnmatch("/".join(key), p) for p in options.patterns or ["*"])]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork")) as pool:
        results = dict(zip(keys, pool.map(functools.partial(run, part, options), keys)))
    print(summary(results))
    wrong = any(cell.is_fault for cells in results.values() for cell in cells)
    if not (wrong or options.patterns):
        write_page(PARTS[part].page, results)
    return wrong


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", help='globs over "section/name", such as "torch.nn/Conv*"')
    parser.add_argument("--cases", type=int, help="for each name")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="also say why a case is not fast")
    parser.add_argument("--part", choices=PARTS, help="only funcgrad's calls, or only nested transforms")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count()))
    options = parser.parse_args()
    faulty = [sweep(part, options) for part in PARTS if options.part in (None, part)]
    return any(faulty)


if __name__ == "__main__":
    sys.exit(main())
