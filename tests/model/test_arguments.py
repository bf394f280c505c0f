"""The arguments that every call on a model shares."""

from collections import UserDict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import BatchEncoding

from funcgrad import objective, per_sample_grads
from tests import references as ref
from tests.architectures import tied

Pair = namedtuple("Pair", "x labels")


@dataclass(frozen=True)
class Record:
    x: object
    labels: object
    note: str = "passes through"


class OwnMapping(Mapping):
    def __init__(self, x, labels):
        self.store = {"x": x, "labels": labels}

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return 2


class Classifier(nn.Linear):
    def __init__(self):
        super().__init__(3, 4)

    def forward(self, x):
        return super().forward(x.x if isinstance(x, Record) else x)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.fixture
def problem():
    model, x, y = Classifier(), torch.randn(4, 3), torch.tensor([0, 3, 1, 1])
    return model, x, y, ref.loop_grads(model, (x, y), cross_entropy)


BATCHES = {
    "tuple": lambda x, y: (x, y),
    "list": lambda x, y: [x, y],
    "namedtuple": Pair,
    "dataclass": Record,
    "dict": lambda x, y: {"labels": y, "x": x},
    "UserDict": lambda x, y: UserDict(x=x, labels=y),
    "BatchEncoding": lambda x, y: BatchEncoding({"x": x, "labels": y}),
    "read-only": lambda x, y: MappingProxyType({"x": x, "labels": y}),
    "own Mapping": OwnMapping,
    "numpy": lambda x, y: (x.flip(0).numpy()[::-1], y.numpy().astype(np.int32)),
    "strided": lambda x, y: (x.T.contiguous().T, y),
}


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize("loss", [None, F.cross_entropy, nn.CrossEntropyLoss()])
def test_kinds_of_batch(problem, kind, loss):
    model, x, y, expected = problem
    loss = None if kind == "numpy" else loss
    ref.assert_close(per_sample_grads(model, BATCHES[kind](x, y), loss), expected)
    f = objective(model, BATCHES[kind](x, y), loss)
    ref.assert_close(f(f.params), cross_entropy(model, (x, y)))


def test_forward_gets_the_real_module_and_the_users_containers(problem):
    model, x, y, expected = problem

    def forward(module, batch):
        assert module is model and isinstance(batch["inner"], BatchEncoding) and batch["rest"] == ["text", None, 3]
        return F.cross_entropy(module(batch["inner"].x), batch["y"]) * batch["scale"]

    batch = {"inner": BatchEncoding({"x": x}), "y": y, "rest": ["text", None, 3], "scale": torch.tensor(1.0)}
    ref.assert_close(per_sample_grads(model, batch, forward=forward), expected)


@pytest.mark.parametrize("batch_dim", [(1, {"y": -1, "shift": None}), [-1, {"shift": None, "y": 0}]])
def test_batch_dim(problem, batch_dim):
    model, x, y, expected = problem
    forward = lambda m, b: F.cross_entropy(m(b[0].T + b[1]["shift"][0]), b[1]["y"])
    batch = x.T - 1, {"y": y, "shift": torch.ones(7)}
    ref.assert_close(per_sample_grads(model, batch, forward=forward, batch_dim=batch_dim), expected)


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: {"loss": v}, lambda v: SimpleNamespace(loss=v)])
def test_model_that_takes_the_whole_batch_and_gives_its_loss(problem, wrap):
    model, x, y, expected = problem

    class Whole(nn.Module):
        def forward(self, x, y):
            return wrap(F.cross_entropy(self.inner(x), y))

    whole = Whole()
    whole.inner = model
    ref.assert_close(list(per_sample_grads(whole, (x, y)).values()), list(expected.values()))


@pytest.mark.parametrize("axis", [1, 2])
def test_default_loss_finds_the_class_axis(axis):
    model = ref.Lambda(lambda m, x: m.layer(x).movedim(-1, axis), layer=nn.Linear(3, 5))
    batch = torch.randn(2, 4, 3), torch.randint(5, (2, 4))
    expected = ref.loop_grads(model, batch, lambda m, b: F.cross_entropy(m(b[0]).movedim(axis, 1), b[1]))
    ref.assert_close(per_sample_grads(model, batch), expected)


def test_loss_without_a_target(problem):
    model, x, _, _ = problem
    expected = ref.loop_grads(model, (x,))
    for loss in (lambda out: (out - 0.4).square().mean(), lambda out, _: (out - 0.4).square().mean()):
        ref.assert_close(per_sample_grads(model, x, loss), expected)


def test_selecting_parameters():
    model, batch = ref.sandwich(torch.tanh)
    expected = ref.loop_grads(model, batch)
    model.first.bias.requires_grad_(False)
    for params, names in [
        (["last.bias", "first.*"], ["first.weight", "last.bias"]),
        ("*.weight", ["first.weight", "last.weight"]),
        (["first.bias"], ["first.bias"]),
        (None, ["first.weight", "last.weight", "last.bias"]),
    ]:
        ref.assert_close(
            per_sample_grads(model, batch, forward=ref.bowl, params=params), {n: expected[n] for n in names}
        )


def test_substituting_parameters():
    model, batch = ref.sandwich(torch.tanh)
    weight, before = torch.randn(2, 4), ref.fingerprint(model)
    rows = per_sample_grads(model, batch, forward=ref.bowl, params={"last.weight": weight})
    assert ref.fingerprint(model) == before
    model.last.weight.data = weight
    ref.assert_close(rows, {"last.weight": ref.loop_grads(model, batch)["last.weight"]})


def test_tied_weight_by_its_second_name():
    model, batch = tied()
    rows = per_sample_grads(model, batch, forward=ref.bowl, params=["2.weight"])
    ref.assert_close(rows["2.weight"], ref.loop_grads(model, batch)["0.weight"])
    with pytest.raises(ValueError, match="tied"):
        objective(model, batch, params={"0.weight": torch.zeros(30, 4), "2.weight": torch.ones(30, 4)})


X, Y = torch.zeros(4, 3, dtype=torch.float64), torch.zeros(4).long()
BAD = [
    ({"batch": {"x": X, "labels": Y[:3]}}, r'batch\["labels"\] has 3 samples on axis 0 but batch\["x"\] has 4.*None'),
    ({"batch": Record(X, Y[:3])}, r"batch.labels has 3 samples"),
    ({"batch_dim": 1}, r"batch\[1\] has shape \(4,\)"),
    ({"batch_dim": (0, 0, 0)}, "same parts"),
    ({"batch_dim": "first"}, "Pass an int"),
    ({"batch": (X, torch.zeros(4, 4))}, "loss=torch.nn.functional.mse_loss"),
    ({"batch": (X[:, None].expand(4, 4, 3), torch.zeros(4, 4).long())}, r"Axes \[1, 2\].*loss="),
    ({"batch": X}, "target is missing"),
    ({"batch": X, "loss": F.mse_loss}, "needs a target"),
    ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"must be a scalar, but has shape.*\.mean\(\)"),
    ({"loss": lambda out, y: 1.0}, "is a float"),
    ({"loss": nn.CrossEntropyLoss}, "an instance"),
    ({"params": ["wieght"]}, '"wieght".*such as weight'),
    ({"params": []}, "No parameter"),
    ({"params": [X]}, "holds a Tensor"),
    ({"params": {"bias": torch.zeros(5)}}, r'params\["bias"\] has shape \(5,\)'),
    ({"params": {"bias": Y}}, r'params\["bias"\] is torch.int64'),
    ({"model": nn.LazyLinear(4)}, "lazy module"),
    ({"model": torch.sin}, "torch.nn.Module"),
]


@pytest.mark.parametrize(("change", "message"), BAD)
def test_bad_arguments(change, message):
    options = {"model": Classifier(), "batch": (X, Y)} | change
    model, batch = options.pop("model"), options.pop("batch")
    with pytest.raises((ValueError, TypeError), match=message):
        per_sample_grads(model, batch, **options)
    with pytest.raises((ValueError, TypeError), match=message):
        (f := objective(model, batch, **options))(f.params)
