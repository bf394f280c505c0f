"""Hold a jitted function against the function itself, and tell whether it replayed."""

import contextlib
from unittest import mock

import torch

from funcgrad._programs.jit.recording import JitProgram
from funcgrad._trees import tree


@contextlib.contextmanager
def replays():
    """The list gains an item for each call that is answered by a replay."""
    found = []
    stock = JitProgram.result

    def result(self, outputs):
        found.append(self)
        return stock(self, outputs)

    with mock.patch.object(JitProgram, "result", result):
        yield found


def assert_same(actual, expected, tolerance=1e-12):
    leaves, spec = tree.flatten(actual)
    expected_leaves, expected_spec = tree.flatten(expected)
    assert spec == expected_spec
    for ours, theirs in zip(leaves, expected_leaves):
        assert type(ours) is type(theirs)
        if isinstance(theirs, torch.Tensor):
            assert ours.requires_grad == theirs.requires_grad
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
        else:
            assert ours == theirs


def agrees(jitted, fn, *args, tolerance=1e-12):
    """Both give the same from the same random state, and leave it the same. The result says whether it replayed."""
    start = torch.get_rng_state()
    with replays() as found:
        actual = jitted(*args)
    end = torch.get_rng_state()
    torch.set_rng_state(start)
    assert_same(actual, fn(*args), tolerance)
    assert torch.equal(end, torch.get_rng_state())
    return bool(found)
