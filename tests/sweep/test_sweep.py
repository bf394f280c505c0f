"""A quick, seeded part of the sweep, and that its judge notices faults."""

import random

import pytest
import torch

import funcgrad
from tests.sweep import families, operators
from tests.sweep.judge import FALLBACK, FAST, faults, judge, rank

pytestmark = pytest.mark.filterwarnings("ignore")

# Their own code has a Function without rules, or picks tokens or edges by a mask.
SLOWER = {"bloom", "mixtral", "qwen3_moe", "wav2vec2", "GCNConv", "GATConv", "ChebConv"}
PARTS = 8


@pytest.mark.parametrize(("seed", "key"), list(enumerate(families.groups())), ids=str)
def test_family(seed, key):
    (case,) = families.groups()[key](1, seed)
    verdicts = judge(case)
    allowed = {FAST, FALLBACK} if key[1] in SLOWER else {FAST}
    assert {rank(verdicts[column]) for column in ("Rows", "hvp", "Saved operator")} <= allowed, verdicts
    assert not faults(verdicts)


@pytest.mark.parametrize("part", range(PARTS))
def test_operators_and_layers(part):
    groups = operators.groups()
    keys = [key for key in groups if key[0] != "torch" or random.Random(key[1]).random() < 0.2][part::PARTS]
    verdicts = {(case.name, case.variant): judge(case) for key in keys for case in groups[key](1, 1)}
    assert {case: faults(found) for case, found in verdicts.items() if faults(found)} == {}
    assert sum(found["hvp"] == FAST for found in verdicts.values()) > len(keys) / 2


def test_the_judge_notices_a_wrong_rule(monkeypatch):
    monkeypatch.setattr("funcgrad._rules.registry.FROM_USERS", {})
    funcgrad.register_rule(torch.tanh)(lambda x: torch.tanh(x) + 0.1 * (x - x.detach()) ** 2)
    case = operators.case_of("tanh", 0, lambda _, x: torch.tanh(x), (torch.randn(4, requires_grad=True),), 0)
    assert judge(case._replace(dtype=torch.float64, tolerance=1e-5))["hvp"].startswith("WRONG")
