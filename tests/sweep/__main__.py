"""Run the sweep and print its faults. A whole run without any rewrites the tables of docs/support.md."""

import argparse
import faulthandler
import fnmatch
import multiprocessing
import os
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from tests.sweep import families, operators
from tests.sweep.judge import FAST, RANKS, UNJUDGED, faults, judge, rank

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
MARK = "<!-- The rest is written by the sweep. -->"
COLUMNS = "Rows", "hvp", "Third order", "Saved operator"


def groups():
    return {**families.groups(), **operators.groups()}


def run(key, options):
    """The worst rank in each column, the number of judged results, and the number of faults."""
    faulthandler.enable()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    ranks, judged, wrong = defaultdict(list), 0, 0
    for case in groups()[key](options.cases, options.seed):
        verdicts = judge(case)
        wrong += len(faults(verdicts))
        for column, text in verdicts.items():
            judged += text != UNJUDGED
            ranks[column] += [rank(text)] * (rank(text) in RANKS)
            if column in faults(verdicts) or (options.verbose and text != FAST):
                print(f"{'/'.join(key)} [{case.variant}] {column}: {' '.join(text.split())[:330]}", flush=True)
    return {column: max(found, key=RANKS.index) for column, found in ranks.items() if found}, judged, wrong


def tables(results):
    for section in dict.fromkeys(section for section, _ in results):
        rows = {name: ranks for (own, name), (ranks, _, _) in results.items() if own == section and ranks}
        fast = [name for name, ranks in rows.items() if set(ranks.values()) == {FAST}]
        names = f": {', '.join(fast)}" if len(fast) < 40 else ""
        yield f"\n## {section}\n\n{len(fast)} of {len(rows)} are fast throughout{names}."
        if len(fast) < len(rows):
            yield f"\n| | {' | '.join(COLUMNS)} |\n|{'---|' * (1 + len(COLUMNS))}"
        for name in sorted(rows.keys() - set(fast)):
            yield f"| `{name}` | {' | '.join(rows[name].get(column, '') for column in COLUMNS)} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", help='globs over "section/name", such as "torch.nn/Conv*"')
    parser.add_argument("--cases", type=int, default=6, help="for each name")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="also say why a case is not fast")
    options = parser.parse_args()
    keys = [key for key in groups() if any(fnmatch.fnmatch("/".join(key), p) for p in options.patterns or ["*"])]
    with ProcessPoolExecutor(min(8, os.cpu_count()), multiprocessing.get_context("fork")) as pool:
        results = dict(zip(keys, pool.map(run, keys, [options] * len(keys))))
    judged, wrong = (sum(result[i] for result in results.values()) for i in (1, 2))
    print(f"{judged} results, {wrong} faults")
    if not (wrong or options.patterns):
        summary = f"\nOn torch {torch.__version__}: {judged:,} results, none wrong."
        PAGE.write_text("\n".join([PAGE.read_text().partition(MARK)[0] + MARK, summary, *tables(results)]) + "\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
