"""Large arrays, long containers and iterators are put back if the forward pass changes them, and else not copied."""

import copy
import itertools
import tracemalloc
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests import references as ref

LONG = 100_001


def classes(count=4):
    return torch.randn(count, 3), torch.randint(3, (count,))


def scaled_by(change, value):
    """A model that holds the value, and whose output is scaled by what `change(model)` returns."""
    model = ref.Lambda(lambda m, x: m.linear(x) * change(m), linear=nn.Linear(3, 3))
    model.held = value
    return model


def assert_each_sample_sees(model, scale):
    batch = classes()
    expected = ref.loop_grads(model, batch, lambda m, b: F.cross_entropy(m.linear(b[0]) * scale, b[1]))
    ref.assert_close(funcgrad.per_sample_grads(model, batch, chunk_size=2), expected)


def by_index(m):
    m.held[-1] += 2
    return float(m.held[-1])


def by_a_view(m):
    tail = m.held[-5:]
    tail += 2
    return float(tail[-1])


def by_a_function(m):
    np.add.at(m.held, -1, 2)
    return float(m.held[-1])


def by_out(m):
    return float(np.add(m.held[-1:], 2, out=m.held[-1:])[0])


def by_a_tensor(m):
    return torch.from_numpy(m.held)[-1].add_(2).item()


def by_a_string(m):
    getattr(m, "held")[-1] += 2  # noqa: B009
    return 2


namespace = {}
exec("def without_source(m):\n    m.held[-1] += 2\n    return float(m.held[-1])", namespace)


@pytest.mark.parametrize(
    "change", [by_index, by_a_view, by_a_function, by_out, by_a_tensor, by_a_string, namespace["without_source"]]
)
def test_a_large_array(change):
    array = np.zeros(200_000)
    model = scaled_by(change, array)
    assert_each_sample_sees(model, 2)
    assert model.held is array and not array.any()


class Bank:
    def __init__(self):
        self.parts = {"keys": np.zeros(200_000)}

    def store(self):
        self.parts["keys"][0] += 2
        return float(self.parts["keys"][0])


def test_a_large_array_that_a_method_changes_only_in_a_later_call():
    model = scaled_by(lambda m: m.held.store() if m.training else 1, Bank()).eval()
    assert_each_sample_sees(model, 1)
    assert_each_sample_sees(model.train(), 2)
    assert not model.held.parts["keys"].any()


def test_an_array_in_a_closure_goes_back_with_its_count():
    array, filled = np.zeros(200_000), 0

    def store(m):
        nonlocal filled
        array[filled] = 2
        filled += 1
        return float(array.sum())

    assert_each_sample_sees(scaled_by(store, None), 2)
    assert not array.any() and filled == 0


def in_an_item(m):
    entry = m.held[-1]
    entry["count"] += 2
    return entry["count"]


def in_a_tensor(m):
    return m.held[-1].add_(2)


CONTAINERS = {
    "list": (lambda: [0] * LONG, by_index),
    "dict": (lambda: dict.fromkeys(range(-1, LONG), 0), by_index),
    "pop": (lambda: [1] * LONG + [2], lambda m: m.held.pop()),
    "set": (lambda: set(range(LONG)), lambda m: (m.held.add(-len(m.held)), len(m.held) - LONG + 1)[1]),
    "item": (lambda: [{"count": 0} for _ in range(20_001)], in_an_item),
    "tensor": (lambda: [0] * 2001 + [torch.zeros(())], in_a_tensor),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_long_container(name):
    make, change = CONTAINERS[name]
    model = scaled_by(change, make())
    assert_each_sample_sees(model, 2)
    assert model.held == make()


def test_an_object_behind_many_others():
    def count(m):
        m.held.inner.inner.inner.wanted.count += 2
        return m.held.inner.inner.inner.wanted.count

    space = types.SimpleNamespace
    crowd = space(first=[space() for _ in range(1001)], wanted=space(count=0), last=[space() for _ in range(1001)])
    assert_each_sample_sees(scaled_by(count, space(inner=space(inner=space(inner=crowd)))), 2)
    assert crowd.wanted.count == 0


class Reader(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.dataset = types.SimpleNamespace(data=np.zeros(1 << 21), names=["name"] * (1 << 20))
        self.vocabulary = dict.fromkeys(range(200_000), 1)
        self.table = np.zeros((1 << 19, 3))

    def forward(self, x):
        number = self.vocabulary[7] + self.vocabulary.get(len(self.vocabulary), 0)
        return super().forward(x.data + torch.from_numpy(self.table[number]))

    def reset(self):
        self.table[:] = 0


def test_what_is_only_held_or_read_is_not_copied():
    model, batch = Reader(), classes()
    funcgrad.per_sample_grads(model, batch)
    tracemalloc.start()
    try:
        funcgrad.per_sample_grads(model, batch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20


def in_a_checkpoint(m, x):
    return funcgrad.checkpoint(lambda x: m.linear(x) * next(m.held), x)


@pytest.mark.parametrize("make", [lambda: itertools.count(2, 0.5), lambda: iter([2, 3]), lambda: iter(range(2, 9))])
@pytest.mark.parametrize("forward", [lambda m, x: m.linear(x) * next(m.held), in_a_checkpoint])
def test_an_iterator_stays_where_it_is(make, forward):
    model, batch = ref.Lambda(forward, linear=nn.Linear(3, 3)), classes()
    model.held = iterator = make()
    assert_each_sample_sees(model, 2)
    f = funcgrad.objective(model, batch)
    expected = ref.double_backward(model, batch, f.params, lambda m, b: F.cross_entropy(m.linear(b[0]) * 2, b[1]))
    ref.assert_close(funcgrad.hessian_operator(f, max_memory=0) @ f.params, expected)
    assert model.held is iterator and next(iterator) == 2


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
def test_each_sample_of_a_loop_starts_an_iterator_anew():
    model = ref.Lambda(lambda m, x: m.linear(x) * next(m.held) * (1 if x.sum() < 99 else 0), linear=nn.Linear(3, 3))
    model.held, batch = itertools.count(2), classes(40)
    twin = copy.deepcopy(model.linear)
    expected = ref.loop_grads(twin, batch, lambda m, b: F.cross_entropy(m(b[0]) * 2, b[1]))
    ref.assert_close(funcgrad.per_sample_grads(model, batch)["linear.weight"], expected["weight"])


@pytest.mark.parametrize("make", [lambda: (i for i in [2, 3]), lambda: itertools.cycle([2, 3]), lambda: map(abs, [2])])
def test_an_iterator_that_cannot_be_copied_is_refused_before_it_moves(make):
    assert_each_sample_sees(scaled_by(lambda m: 2, make()), 2)
    model = scaled_by(lambda m: next(m.held), make())
    with pytest.raises(funcgrad.TransformError, match=r"`held`, a \w+, which cannot be rewound"):
        funcgrad.per_sample_grads(model, classes())
    assert next(model.held) == 2
