"""Batches as people pass them give what a clean one gives."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BatchEncoding

import funcgrad
from tests import references as ref

Pair = collections.namedtuple("Pair", "x labels")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    labels: torch.Tensor
    source: str = "train"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))

    def forward(self, x, mask=None):
        return self.layers(x.x if isinstance(x, Record) else x)


FORMS = {
    "loader_list": lambda x, y: next(iter(DataLoader(TensorDataset(x, y), len(x)))),
    "namedtuple": Pair,
    "dataclass": Record,
    "encoding": lambda x, y: BatchEncoding({"x": x, "labels": y}),
    "numpy": lambda x, y: (x.numpy(), y.numpy()),
    "numpy_reversed_int32": lambda x, y: (x.numpy()[::-1].copy()[::-1], y.numpy().astype(np.int32)),
    "none": lambda x, y: {"x": x, "mask": None, "labels": y},
    "text_column": lambda x, y: {"x": x, "text": list("abcde")[: len(x)], "labels": y},
    "text_array": lambda x, y: {"x": x, "id": np.array(list("abcde")[: len(x)]), "labels": y},
    "strided": lambda x, y: (x.T.contiguous().T, y.repeat_interleave(2)[::2]),
}


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [1, 5])
def test_every_form_gives_the_same(form, size):
    model, clean = Net(), (torch.randn(size, 3), torch.randint(3, (size,)))
    batch, rows, v = FORMS[form](*clean), ref.loop_grads(model, clean, classify), ref.direction(ref.trainable(model))
    ref.assert_close(funcgrad.per_sample_grads(model, batch), rows)
    norms = torch.cat([t.flatten(1) for t in rows.values()], 1).norm(dim=1)
    ref.assert_close(funcgrad.per_sample_norms(model, [batch, batch]), norms.repeat(2))
    for data in (batch, [batch, batch]):
        f = funcgrad.objective(model, data)
        ref.assert_close(funcgrad.hvp(f, f.params, v), ref.double_backward(model, clean, v, classify))
    assert funcgrad.check(model, batch).ok


def test_a_tensor_that_the_model_does_not_take_is_named():
    with pytest.raises(TypeError, match="weights"):
        funcgrad.per_sample_grads(
            Net(), {"x": torch.randn(2, 3), "weights": torch.ones(2), "labels": torch.ones(2).long()}
        )


def test_lists_of_numbers_are_not_taken_for_shared_values():
    with pytest.raises((TypeError, ValueError), match="tensor"):
        funcgrad.per_sample_grads(Net(), {"x": torch.randn(2, 3), "labels": [0, 1]})


def test_a_text_column_is_cut_with_its_samples():
    model, x, tasks = Net(), torch.randn(4, 3), ["a", "b", "b", "a"]

    def forward(model, batch):
        return (
            model(batch["x"]).sum(1) * torch.tensor([1.0 if task == "a" else -2.0 for task in batch["task"]])
        ).mean()

    expected = [
        ref.gradient(model, x[i : i + 1], lambda m, x, i=i: forward(m, {"x": x, "task": tasks[i : i + 1]}))
        for i in range(4)
    ]
    with pytest.warns(funcgrad.FallbackWarning, match="task"):
        rows = funcgrad.per_sample_grads(model, {"x": x, "task": tasks}, forward=forward)
    ref.assert_close(rows, {name: torch.stack([row[name] for row in expected]) for name in rows})


class Wrapper(nn.Module):
    """It reads one column of text from its keywords, and hands the rest on."""

    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, labels, **keywords):
        signs = [1.0 if task == "a" else -1.0 for task in keywords.pop("task", ["a"])]
        return F.cross_entropy(self.net(**keywords) * torch.tensor(signs)[:, None], labels)


def test_text_reaches_a_model_that_takes_any_keyword():
    model, batch = Wrapper(), {"x": torch.randn(3, 3), "labels": torch.randint(3, (3,)), "task": ["a", "b", "b"]}
    expected = torch.stack([model(**{key: own[i : i + 1] for key, own in batch.items()}) for i in range(3)])
    with pytest.warns(funcgrad.FallbackWarning, match="task"):
        _, losses = funcgrad.per_sample_grads_and_losses(model, {**batch, "leftover": ["x", "y", "z"]})
    ref.assert_close(losses, expected.detach())


def test_the_last_entry_is_not_dropped_from_a_model_that_gives_its_own_loss():
    class Weighted(Net):
        def forward(self, x, weights=1.0):
            return (super().forward(x).square().sum(1) * weights).mean()

    with pytest.raises(ValueError, match=r"batch\[1\].*'weights'.*forward="):
        funcgrad.per_sample_grads(Weighted(), (torch.randn(3, 3), torch.rand(3)))


def test_an_item_without_a_common_sample_axis_is_one_sample_of_an_objective():
    model, items = Net(), [(torch.randn(1, 3), torch.randn(count, 3)) for count in (5, 5, 2)]
    rank = lambda m, b: -(m(b[0]) @ m(b[1]).T).log_softmax(1)[0, 0]
    f = funcgrad.objective(model, funcgrad.Samples(items), forward=rank)
    expected = ref.grad_by_name(sum(rank(model, item) for item in items) / 3, ref.trainable(model))
    ref.assert_close(torch.func.grad(f)(f.params), expected)
    v = ref.direction(f.params)
    whole = ref.double_backward(model, items, v, lambda m, b: sum(rank(m, item) for item in b) / 3)
    ref.assert_close(funcgrad.hessian_operator(f) @ v, whole)


def test_a_sample_whose_labels_are_all_ignored():
    model, x, y = Net(), torch.randn(3, 4, 3), torch.randint(3, (3, 4))
    y[1] = -100
    loss = lambda output, y: F.cross_entropy(output.flatten(0, 1), y.flatten())
    rows = funcgrad.per_sample_grads(model, (x, y), loss)
    ref.assert_close(rows, ref.loop_grads(model, (x, y), lambda m, b: loss(m(b[0]), b[1])))
    assert not any(t[1].any() for t in rows.values())
    assert funcgrad.clipped_grad_sum(model, (x, y), loss, max_norm=1.0).norms[1] == 0
    slopes = funcgrad.grad_dots(model, (x, y), loss, direction=(v := ref.direction(ref.trainable(model))))
    ref.assert_close(slopes, sum((rows[name] * v[name]).flatten(1).sum(1) for name in v))
