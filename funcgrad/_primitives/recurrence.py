"""`linear_recurrence`: h[t] = a[t] h[t-1] + b[t], by chunks, with only products and sums."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._primitives.kernel import BatchedKernel, Operand, Tensors
from funcgrad._runtime import tuning
from funcgrad._runtime.devices import wide_dtype
from funcgrad._runtime.sizes import broadcasts_to


def linear_recurrence(
    a: Tensor | complex, b: Tensor, dim: int = 0, *, initial: Tensor | complex | None = None, reverse: bool = False
) -> Tensor:
    """All of `h[t] = a[t] * h[t-1] + b[t]` along `dim`, from `h[-1] = initial` (zero by default).

    It never divides or takes logarithms, so `a` may be zero, negative, tiny or complex.

    Args:
        a: The gates. They broadcast against `b`.
        b: The inputs.
        dim: The axis of time.
        initial: The state before the first step. It broadcasts against one step.
        reverse: Run from the end: `h[t] = a[t] * h[t+1] + b[t]`.

    Returns:
        All states h, in the shape that `a` and `b` broadcast to.

    Raises:
        ValueError: If the shapes do not broadcast, or have no axis `dim`.

    >>> linear_recurrence(torch.tensor(0.5), torch.ones(3))
    tensor([1.0000, 1.5000, 1.7500])
    """
    given = [x for x in (a, b, initial) if x is not None]
    tensors = [x for x in given if isinstance(x, Tensor)]
    if not tensors or a is None or b is None or not all(isinstance(x, Tensor | int | float | complex) for x in given):
        raise TypeError("a, b and initial must be tensors or numbers, with a tensor among them.")
    dtype = torch.result_type(a, b)
    if initial is not None:
        dtype = torch.result_type(torch.empty(1, dtype=dtype), initial)
    wide = wide_dtype(dtype) if dtype.is_floating_point else dtype
    a, b, initial = (_as_tensor(x, tensors[0], wide) for x in (a, b, 0 if initial is None else initial))
    try:
        shape = a.shape if a.shape == b.shape else torch.broadcast_shapes(a.shape, b.shape)
    except RuntimeError:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b has {tuple(b.shape)}, which do not broadcast. Add axes of size one."
        ) from None
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim is {dim}, but a and b broadcast to {tuple(shape)}. Pass the axis of time.")
    dim = dim % len(shape) - len(shape)
    step = tuple(size for axis, size in enumerate(shape, -len(shape)) if axis != dim)
    if not broadcasts_to(initial.shape, step):
        raise ValueError(f"initial has shape {tuple(initial.shape)}. Pass one that broadcasts to a step, {step}.")
    if 0 in shape:
        return (a * b).to(dtype)
    return Recurrence(dim, reverse)(a.expand(shape), b.expand(shape), initial.expand(step).unsqueeze(dim))[0].to(dtype)


def _as_tensor(value: Tensor | complex, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Numbers, and tensors with no axes, go to the device of `like`."""
    if not isinstance(value, Tensor):
        return like.new_full((), value, dtype=dtype)
    return value.to(value.device if value.ndim else like.device, dtype)


@dataclass(frozen=True)
class _AlongTime(BatchedKernel):
    dim: int
    reverse: bool

    def first(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, -1 if self.reverse else 0, 1)

    def delayed(self, x: Tensor, first: Tensor) -> Tensor:
        """x[t-1] at each t."""
        rest = x.narrow(self.dim, int(self.reverse), x.shape[self.dim] - 1)
        return torch.cat([rest, first] if self.reverse else [first, rest], self.dim)


class Recurrence(_AlongTime):
    """(a, b, initial) -> h. `initial` keeps the time axis, with one entry."""

    def as_step(self) -> tuple[str, dict[str, object]]:
        return "recurrence", {"dim": self.dim, "reverse": self.reverse}

    def run(self, *inputs: Operand) -> tuple[Operand, ...]:
        h = torch.empty_like(inputs[1], memory_format=torch.contiguous_format)
        a, b, initial, out = (t.movedim(self.dim, 0) for t in (*inputs, h))
        _by_chunks(a, b, initial[0], out, self.reverse)
        return (h,)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[0], outputs[0], inputs[2]

    def backward(self, saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        # The total gradient of h runs the other way: g[t] = a[t+1] g[t+1] + cotangent[t].
        a, h, initial = saved
        back = Recurrence(self.dim, not self.reverse)
        zero = torch.zeros_like(initial)
        (g,) = back(back.delayed(a, zero).conj(), cotangents[0], zero)
        return (
            g * self.delayed(h, initial).conj() if wanted[0] else None,
            g,
            self.first(g) * self.first(a).conj() if wanted[2] else None,
        )

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return _RecurrenceTangent(self.dim, self.reverse)(*saved, *tangents)


class _RecurrenceTangent(_AlongTime):
    """dh[t] = a[t] dh[t-1] + (da[t] h[t-1] + db[t])"""

    def formula(self, *inputs: Operand) -> tuple[Tensor, ...]:
        a, h, initial, da, db, dinitial = inputs
        source = torch.zeros_like(h) if db is None else db
        if da is not None:
            source = source + da * self.delayed(h, initial)
        start = torch.zeros_like(initial) if dinitial is None else dinitial
        return Recurrence(self.dim, self.reverse)(a, source, start)


def _by_steps(a: Tensor, b: Tensor, state: Tensor, out: Tensor, reverse: bool) -> Tensor:
    """Fill `out` along axis 0, and return the last state."""
    steps = list(zip(a.unbind(), b.unbind(), out.unbind()))
    for a_t, b_t, h_t in reversed(steps) if reverse else steps:
        state = torch.addcmul(b_t, a_t, state, out=h_t)
    return state


def _by_chunks(a: Tensor, b: Tensor, state: Tensor, out: Tensor, reverse: bool) -> None:
    """Step through all chunks at once, twice: from zero to find what each adds, then from its true starting state."""
    length = len(a)
    count = min(math.isqrt(length), tuning.RECURRENCE_STEP_ENTRIES.on(a.device) // state.numel())
    if count < 4:
        _by_steps(a, b, state, out, reverse)
        return
    covered = length - length % count
    whole, rest = (slice(-covered, None), slice(-covered)) if reverse else (slice(covered), slice(covered, None))
    a_c, b_c, out_c = (t[whole].unflatten(0, (count, -1)).transpose(0, 1) for t in (a, b, out))
    gain = torch.ones_like(out_c[0])
    added = torch.zeros_like(gain)
    steps = list(zip(a_c.unbind(), b_c.unbind()))
    for a_t, b_t in reversed(steps) if reverse else steps:
        torch.addcmul(b_t, a_t, added, out=added)
        gain.mul_(a_t)
    ends = torch.empty_like(added)
    last = _by_steps(gain, added, state, ends, reverse)
    if not last.isfinite().all():
        # A chunk's gain can overflow where no state does, for instance while the state is still zero.
        _by_steps(a, b, state, out, reverse)
        return
    _by_steps(a_c, b_c, torch.cat([ends[1:], state[None]] if reverse else [state[None], ends[:-1]]), out_c, reverse)
    _by_steps(a[rest], b[rest], last, out[rest], reverse)
