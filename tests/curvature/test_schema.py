"""The outputs of format 1 are fixed by the schema, whatever becomes of the engine's classes."""

import dataclasses

import pytest
import torch

from funcgrad import TransformError
from funcgrad._engine import factors
from funcgrad._programs import schema
from funcgrad._programs.program import Code, Ref, Step

X, G = {"value": 0}, {"value": 1}
GEOMETRY = {"stride": [2], "padding": [0], "dilation": [1], "groups": 3}
OUTPUTS = [
    (factors.Dense(None, Ref(1)), "dense", {"input": None, "cotangent": G}),
    (factors.Linear(Ref(0), Ref(1), transposed=True), "linear", {"input": X, "cotangent": G, "transposed": True}),
    (factors.Affine(None, Ref(1), trailing=2), "affine", {"input": None, "cotangent": G, "trailing": 2}),
    (factors.Embedding(Ref(0), Ref(1)), "embedding", {"input": X, "cotangent": G, "padding_idx": -1}),
    (factors.Convolution(Ref(0), Ref(1), (2,), (0,), (1,), 3), "convolution", {"input": X, "cotangent": G, **GEOMETRY}),
]


def written(use):
    return schema.write_code(Code(1, [Step("contiguous", [Ref(0)], {})], [(0, use)], 0))


@pytest.mark.parametrize(("use", "kind", "fields"), OUTPUTS)
def test_each_kind_has_its_fields(use, kind, fields):
    code = written(use)
    assert code["outputs"] == [[0, kind, fields]] and schema.can_write(use)
    assert schema.read_code(code, 1, torch.device("cpu")).outputs == [(0, use)]
    mistyped = [{**fields, name: "text"} for name in fields]
    missing = [{key: fields[key] for key in fields if key != name} for name in fields]
    for wrong in [*mistyped, *missing, {**fields, "further": 1}]:
        with pytest.raises(ValueError):
            schema.read_code({**code, "outputs": [[0, kind, wrong]]}, 1, torch.device("cpu"))


@dataclasses.dataclass(frozen=True)
class Scaled(factors.Linear):
    factor: float = 1.0


@pytest.mark.parametrize("use", [Scaled(Ref(0), Ref(1)), factors.Affine(None, Ref(1), trailing=-1)])
def test_what_the_schema_does_not_know_is_refused(use):
    assert not schema.can_write(use)
    with pytest.raises(TransformError, match="no form"):
        written(use)


def test_a_new_field_is_written_only_at_its_default(monkeypatch):
    monkeypatch.setitem(schema._OUTPUT_KINDS, "linear", schema._OUTPUT_KINDS["linear"]._replace(factor_class=Scaled))
    assert written(Scaled(Ref(0), Ref(1)))["outputs"][0][2] == {"input": X, "cotangent": G, "transposed": False}
    with pytest.raises(TransformError, match="further settings"):
        written(Scaled(Ref(0), Ref(1), factor=2.0))
