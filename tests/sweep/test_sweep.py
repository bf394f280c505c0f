"""A quick, seeded part of the sweep, and that its judge notices faults."""

import random

import pytest
import torch

import funcgrad
from tests.sweep import families, operators
from tests.sweep.__main__ import Cell, table
from tests.sweep.judge import FALLBACK, FAST, REFUSED, REJECTED, UNJUDGED, Case, faults, judge, rank

pytestmark = pytest.mark.filterwarnings("ignore")

# Their own code has a Function without rules, or picks tokens or edges by a mask.
SLOWER = {"bloom", "mixtral", "qwen3_moe", "wav2vec2", "GCNConv", "GATConv", "ChebConv"}
EXCEPTIONS = {("t5", "checkpointed"): FALLBACK, ("resnet", "training"): REFUSED}
PARTS = 8


@pytest.mark.parametrize(("seed", "key"), list(enumerate(families.groups())), ids=str)
def test_family(seed, key):
    (case,) = families.groups()[key](1, seed)
    verdicts = judge(case)
    allowed = {FAST, FALLBACK if key[1] in SLOWER else EXCEPTIONS.get(case[:2], FAST)}
    assert {rank(verdicts[column]) for column in ("Rows", "hvp", "Saved operator")} <= allowed, verdicts
    assert not faults(case, verdicts)


@pytest.mark.parametrize("part", range(PARTS))
def test_operators_and_layers(part):
    groups = operators.groups()
    keys = [key for key in groups if key[0] != "torch" or random.Random(key[1]).random() < 0.2][part::PARTS]
    # An operator's complex case comes last.
    cases = [case for i, key in enumerate(keys) for case in groups[key](1, 1)[:: -1 if i % 4 == 0 else 1][:1]]
    verdicts = [judge(case) for case in cases]
    assert {case[:2]: found for case, own in zip(cases, verdicts) if (found := faults(case, own))} == {}
    assert sum(own["hvp"] == FAST for own in verdicts) > len(keys) / 2


def test_the_judge_notices_a_wrong_rule(monkeypatch):
    monkeypatch.setattr("funcgrad._rules.registry.FROM_USERS", {})
    funcgrad.register_rule(torch.tanh)(lambda x: torch.tanh(x) + 0.1 * (x - x.detach()) ** 2)
    case = operators.case_of("tanh", 0, lambda _, x: torch.tanh(x), (torch.randn(4, requires_grad=True),), 0)
    assert judge(case._replace(dtype=torch.float64, tolerance=1e-5))["hvp"].startswith("WRONG")


def test_a_reference_that_raises_is_a_fault():
    case = Case("broken", "", lambda: (torch.nn.Linear(2, 2), (torch.ones(3, 2),), lambda model, batch: 1 / 0))
    assert set(map(rank, faults(case, judge(case)).values())) == {REJECTED}


def test_a_cell_without_a_reference_is_not_fast():
    cells = [Cell("eval", "Rows", FAST, False), Cell("eval", "hvp", UNJUDGED, False)]
    slower = [
        Cell("eval", "Rows", FAST, False),
        Cell("LoRA", "Rows", FALLBACK, False),
        Cell("eval", "hvp", FAST, False),
    ]
    text = "\n".join(table("Models", {"flat": cells, "slower": slower}))
    assert "0 of 2 are fast" in text and "No reference for hvp" in text and "| fallback (LoRA) | fast |" in text
