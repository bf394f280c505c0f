"""A quick, seeded part of the sweep, and that its judge notices faults."""

import random

import pytest
import torch

import funcgrad
from funcgrad._rules import registry
from tests.sweep import families, operators
from tests.sweep.__main__ import Cell, table
from tests.sweep.judge import FALLBACK, FAST, REFUSED, REJECTED, UNJUDGED, Case, faults, judge, rank
from tests.sweep.nested import judge_nested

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
    assert {rank(verdicts[column]) for column in ("Gradients", "hvp", "Saved operator")} <= allowed, verdicts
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


def assert_no_nested_faults(keys, seed):
    cases = [case for key in keys for case in operators.groups()[key](1, seed)[:1]]
    verdicts = [judge_nested(case) for case in cases]
    assert {case[:2]: found for case, own in zip(cases, verdicts) if (found := faults(case, own))} == {}
    assert sum(own["vmap(hessian)"] == FAST for own in verdicts) > len(keys) / 2


def test_a_sample_of_operators_and_layers_under_nested_transforms():
    assert_no_nested_faults(random.Random(0).sample(list(operators.groups()), 24), seed=1)


def test_operators_that_were_wrong_under_nested_transforms():
    names = {
        "linalg.det",
        "logdet",
        "linalg.slogdet",
        "linalg.solve",
        "linalg.lu_solve",
        "linalg.eig",
        "prelu",
        "PReLU",
    }
    assert_no_nested_faults([key for key in operators.groups() if key[1] in names], seed=2)


def test_the_nested_judge_notices_a_stock_fault(monkeypatch):
    monkeypatch.delitem(registry.BUILT_IN, torch.linalg.slogdet)
    matrix = (torch.randn(3, 3) + 2 * torch.eye(3)).requires_grad_()
    cases = [operators.case_of("slogdet", i, lambda _, a: torch.linalg.slogdet(a), (matrix,), 0) for i in range(3)]
    assert any(judge_nested(case)["vmap(jacfwd)"].startswith("WRONG") for case in cases)


def test_the_judge_notices_a_wrong_rule(monkeypatch):
    monkeypatch.setattr("funcgrad._rules.registry.FROM_USERS", {})
    funcgrad.register_rule(torch.tanh)(lambda x: torch.tanh(x) + 0.1 * (x - x.detach()) ** 2)
    case = operators.case_of("tanh", 0, lambda _, x: torch.tanh(x), (torch.randn(4, requires_grad=True),), 0)
    assert judge(case._replace(dtype=torch.float64, tolerance=1e-5))["hvp"].startswith("WRONG")


def test_a_reference_that_raises_is_a_fault():
    case = Case("broken", "", lambda: (torch.nn.Linear(2, 2), (torch.ones(3, 2),), lambda model, batch: 1 / 0))
    assert set(map(rank, faults(case, judge(case)).values())) == {REJECTED}


def test_a_cell_without_a_reference_is_not_fast():
    cells = [Cell("eval", "Gradients", FAST, False), Cell("eval", "hvp", UNJUDGED, False)]
    slower = [
        Cell("eval", "Gradients", FAST, False),
        Cell("LoRA", "Gradients", FALLBACK, False),
        Cell("eval", "hvp", FAST, False),
    ]
    text = "\n".join(table("Models", {"flat": cells, "slower": slower}))
    assert "0 of 2 are fast" in text and "No reference for hvp" in text and "| fallback (LoRA) | fast |" in text
