"""The outputs of format 1 are fixed by the schema, whatever becomes of the engine's classes."""

import dataclasses

import pytest
import torch

from funcgrad import TransformError
from funcgrad._factors import factors
from funcgrad._files import codes
from funcgrad._programs import graph, steps
from funcgrad._programs.program import Code

GRAPH = torch.fx.Graph()
INPUT = graph.add_input(GRAPH)
STEP = graph.add_call(GRAPH, steps.operation("contiguous"), [INPUT])
X, G = {"value": 0}, {"value": 1}
GEOMETRY = {"stride": [2], "padding": [0], "dilation": [1], "groups": 3}
OUTPUTS = [
    (factors.Dense(None, STEP), "dense", {"input": None, "cotangent": G}),
    (factors.Linear(INPUT, STEP, transposed=True), "linear", {"input": X, "cotangent": G, "transposed": True}),
    (factors.Affine(None, STEP, trailing=2), "affine", {"input": None, "cotangent": G, "trailing": 2}),
    (factors.Embedding(INPUT, STEP), "embedding", {"input": X, "cotangent": G, "padding_idx": -1}),
    (factors.Convolution(INPUT, STEP, (2,), (0,), (1,), 3), "convolution", {"input": X, "cotangent": G, **GEOMETRY}),
]


def written(use):
    return codes.write_code(Code(GRAPH, [(0, use)], 0))


@pytest.mark.parametrize(("use", "kind", "fields"), OUTPUTS)
def test_each_kind_has_its_fields(use, kind, fields):
    code = written(use)
    assert code["outputs"] == [[0, kind, fields]]
    assert repr(codes.read_code(code, 1, 0, torch.device("cpu")).outputs) == repr([(0, use)])
    mistyped = [{**fields, name: "text"} for name in fields]
    missing = [{key: fields[key] for key in fields if key != name} for name in fields]
    for wrong in [*mistyped, *missing, {**fields, "further": 1}]:
        with pytest.raises(ValueError):
            codes.read_code({**code, "outputs": [[0, kind, wrong]]}, 1, 0, torch.device("cpu"))


@dataclasses.dataclass(frozen=True)
class Scaled(factors.Linear):
    factor: float = 1.0


@pytest.mark.parametrize("use", [Scaled(INPUT, STEP), factors.Affine(None, STEP, trailing=-1)])
def test_what_the_schema_does_not_know_is_refused(use):
    with pytest.raises(TransformError, match="no form"):
        written(use)


def test_a_new_field_is_written_only_at_its_default(monkeypatch):
    monkeypatch.setitem(codes._OUTPUT_KINDS, "linear", codes._OUTPUT_KINDS["linear"]._replace(factor_class=Scaled))
    assert written(Scaled(INPUT, STEP))["outputs"][0][2] == {"input": X, "cotangent": G, "transposed": False}
    with pytest.raises(TransformError, match="further settings"):
        written(Scaled(INPUT, STEP, factor=2.0))


@pytest.mark.parametrize("name", ["dim = 0); print(1", "lambda", ""])
def test_a_keyword_must_be_a_name(name):
    code = {**written(OUTPUTS[0][0]), "steps": [["contiguous", [X], {name: 1}]]}
    with pytest.raises(ValueError, match="keyword"):
        codes.read_code(code, 1, 0, torch.device("cpu"))
