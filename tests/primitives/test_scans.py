import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from funcgrad import associative_scan, linear_recurrence, scan
from tests.primitives.blocks import plain_recurrence, plain_scan
from tests.references import assert_close


def with_gradients(fn, *args):
    leaves = [a.clone().requires_grad_() for a in args]
    result = fn(*leaves)
    return result, torch.autograd.grad((result * 0.1).sin().real.sum(), leaves)


@given(length=st.integers(1, 90), reverse=st.booleans(), shared=st.booleans(), last=st.booleans())
def test_recurrence_with_zero_negative_and_tiny_coefficients(length, reverse, shared, last):
    a = torch.tensor([0, -1, 1e-200, 0.9, -0.5, 1.1])[torch.randint(6, (length, 1 if shared else 3))]
    args = a, torch.randn(length, 3), torch.randn(3)

    def ours(a, b, h):
        if last:
            return linear_recurrence(a.T, b.T, -1, initial=h, reverse=reverse).T
        return linear_recurrence(a, b, initial=h, reverse=reverse)

    assert_close(with_gradients(ours, *args), with_gradients(lambda *args: plain_recurrence(*args, reverse), *args))


def test_complex_recurrence():
    args = [0.6 * torch.randn(shape, dtype=torch.complex128) for shape in ((2,), (40, 2), (2,))]
    ours = with_gradients(lambda a, b, h: linear_recurrence(a, b, initial=h), *args)
    torch.testing.assert_close(ours, with_gradients(plain_recurrence, *args))


def test_a_gain_that_overflows_while_the_state_is_zero():
    a, b = torch.full((100,), 1e200), torch.zeros(100)
    b[-1] = 1
    assert torch.equal(linear_recurrence(a, b), b)


def test_recurrence_of_numbers_and_of_nothing():
    assert linear_recurrence(2, torch.ones(3), initial=1).tolist() == [3, 7, 15]
    assert linear_recurrence(torch.ones(0, 1), torch.ones(0, 2)).shape == (0, 2)
    assert linear_recurrence(1, torch.ones(512, dtype=torch.bfloat16))[-1] == 512


@given(length=st.integers(0, 33), reverse=st.booleans(), dim=st.sampled_from([0, 1]))
def test_associative_scan_of_affine_maps(length, reverse, dim):
    def then(first, second):
        return {
            "shift": second["matrix"] @ first["shift"] + second["shift"],
            "matrix": second["matrix"] @ first["matrix"],
        }

    xs = {"matrix": torch.randn(length, 3, 2, 2) / 2, "shift": torch.randn(length, 3, 2, 1)}
    found = associative_scan(then, {k: t.movedim(0, dim) for k, t in xs.items()}, dim, reverse=reverse)
    order = range(length)[:: -1 if reverse else 1]
    assert found["shift"].shape[dim] == length
    for t, expected in zip(order, itertools.accumulate(({k: x[t] for k, x in xs.items()} for t in order), then)):
        assert_close([found[k].select(dim, t) for k in xs], [expected[k] for k in xs])


@given(length=st.integers(1, 9), reverse=st.booleans(), every=st.none() | st.integers(1, 10))
def test_scan(length, reverse, every):
    flipped = lambda t: t.flip(0) if reverse else t
    cell = lambda w: lambda h, x: ((h @ w + x).tanh(), h * x)

    def ours(w, h, xs):
        step = lambda carry, x: ({"h": (out := cell(w)(carry["h"], x[0]))[0]}, (out[1], None))
        carry, (ys, nothing) = scan(step, {"h": h}, [xs], reverse=reverse, checkpoint_every=every)
        assert nothing is None
        return ys + carry["h"]

    def plain(w, h, xs):
        carry, ys = plain_scan(cell(w), h, flipped(xs))
        return flipped(ys) + carry

    args = torch.randn(2, 2), torch.randn(2), torch.randn(length, 2)
    assert_close(with_gradients(ours, *args), with_gradients(plain, *args))


def test_scan_of_no_steps():
    carry, ys = scan(lambda h, x: (h + 1, h * x), torch.ones(2), torch.ones(0, 2))
    assert (carry.tolist(), ys.shape) == ([1, 1], (0, 2))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: scan(lambda h, x: (h, h), x, {"a": x, "b": x[:2]}), ValueError, r'xs\["b"\] has 2 steps'),
        (lambda x: scan(lambda h, x: h, x, x), TypeError, "pair"),
        (lambda x: scan(lambda h, x: (h[1:], h), x, x), ValueError, "at one step"),
        (lambda x: scan(lambda h, x: (h, h), x, x, checkpoint_every=0), ValueError, "checkpoint_every"),
        (lambda x: associative_scan(lambda a, b: (a + b).sum(), x), ValueError, "keep their shape"),
        (lambda x: associative_scan(torch.add, x, 1), ValueError, "no axis 1"),
        (lambda x: linear_recurrence(x[:2], x), ValueError, "do not broadcast"),
        (lambda x: linear_recurrence(x, x, initial=x), ValueError, "initial has shape"),
        (lambda x: linear_recurrence(x, x, 1), ValueError, "axis of time"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(4))
