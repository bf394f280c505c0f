"""Saved operators between versions of torch: `python -m tests.exchange write FOLDER`, then `read` with another Python.

Each architecture's Hessian is saved beside a vector and its product by finite differences or double backward.
"""

import argparse
import sys
import warnings
from pathlib import Path

import safetensors.torch
import torch

import funcgrad
from tests import references as ref
from tests.architectures import ARCHITECTURES
from tests.test_architectures import expected_product

NAMES = [name for name, case in ARCHITECTURES.items() if case.hvp not in (None, "refused")]


def write(name, folder):
    case = ARCHITECTURES[name]
    model, batch, forward = case.make()
    f = funcgrad.objective(model, batch, forward=forward)
    funcgrad.hessian_operator(f).save(folder / f"{name}.operator")
    v = ref.direction(f.params)
    pair = {"v": funcgrad.ravel(v), "product": funcgrad.ravel(expected_product(case, batch, v, forward))}
    safetensors.torch.save_file(pair, folder / f"{name}.product")


def read(name, folder):
    pair = safetensors.torch.load_file(folder / f"{name}.product")
    op = funcgrad.load(folder / f"{name}.operator")
    ref.assert_close(op @ pair["v"], pair["product"], ARCHITECTURES[name].tolerance)


def main():
    actions = {"write": write, "read": read}
    parser = argparse.ArgumentParser(prog="python -m tests.exchange", description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("folder", type=Path, help="it must exist")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    failures = 0
    for name in NAMES:
        try:
            actions[options.action](name, options.folder)
        except Exception as error:
            failures += 1
            print(f"{name}: {error!r}")
    print(f"torch {torch.__version__} could {options.action} {len(NAMES) - failures} of {len(NAMES)}")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
