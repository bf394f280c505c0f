"""The building blocks, beside the stock code that they replace."""

import math

import torch
from torch import nn

import funcgrad
from benchmarks import gradients, workloads
from benchmarks.measure import Job


def with_checkpoints(prepare):
    return lambda work: prepare(workloads.checkpointed(work))


def forward_and_backward(fn):
    """A contender for a problem that is a tuple of tensors, of which the floating ones get gradients."""

    def prepare(tensors):
        leaves = [t.requires_grad_() for t in tensors if t.is_floating_point()]

        def call():
            result = fn(*tensors)
            return result.detach(), torch.autograd.grad(result, leaves, result.detach())

        return call

    return prepare


def head(tensors):
    return tuple(t[:64] for t in tensors)


GROUPS = 100_000


def edges(width):
    return lambda: (torch.randn(1_000_000, *width), torch.randint(GROUPS, (1_000_000,)))


SCATTERS = {
    "index_add": forward_and_backward(
        lambda src, index: src.new_zeros(GROUPS, *src.shape[1:]).index_add_(0, index, src)
    ),
    "funcgrad": forward_and_backward(lambda src, index: funcgrad.scatter(src, index, 0, dim_size=GROUPS)),
}


class Energies(nn.Module):
    """Two rounds of message passing on fully connected molecules."""

    def __init__(self, molecules, atoms, outputs, width=32):
        super().__init__()
        pairs = (~torch.eye(atoms, dtype=torch.bool)).nonzero()
        sender, receiver = (pairs + atoms * torch.arange(molecules)[:, None, None]).flatten(0, 1).T
        self.molecules = molecules
        self.sender = nn.Buffer(sender)
        self.receiver = nn.Buffer(receiver)
        self.owner = nn.Buffer(torch.arange(molecules).repeat_interleave(atoms))
        self.filters = nn.ModuleList(nn.Sequential(nn.Linear(1, width), nn.SiLU()) for _ in range(2))
        self.updates = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(2))
        self.readout = nn.Linear(width, outputs)

    def forward(self, positions):
        distance = (positions[self.sender] - positions[self.receiver]).norm(dim=-1, keepdim=True)
        state = positions.new_ones(len(positions), 1)
        for spread, update in zip(self.filters, self.updates):
            messages = spread(distance) * state[self.sender]
            state = update(messages.new_zeros(len(positions), messages.shape[1]).index_add(0, self.receiver, messages))
        return self.readout(state.new_zeros(self.molecules, state.shape[1]).index_add(0, self.owner, state))


def molecules():
    return Energies(molecules=4, atoms=5, outputs=16), torch.randn(20, 3)


def forces_by_loop(problem):
    model, positions = problem

    def call():
        x = positions.detach().requires_grad_()
        energies = model(x)
        return torch.stack([torch.autograd.grad(e.sum(), x, create_graph=True)[0] for e in energies.unbind(-1)])

    return call


def our_forces(problem):
    return lambda: funcgrad.output_grads(*problem)[1]


def tokens(length):
    return lambda: (torch.rand(length, 128), torch.randn(length, 128))


def list_and_stack(a, b):
    states = [torch.zeros_like(b[0])]
    for a_t, b_t in zip(a.unbind(), b.unbind()):
        states.append(a_t * states[-1] + b_t)
    return torch.stack(states[1:])


RECURRENCES = {
    "list and stack": forward_and_backward(list_and_stack),
    "funcgrad": forward_and_backward(funcgrad.linear_recurrence),
}


def last_state(checkpointed):
    def run(xs):
        every = math.isqrt(len(xs)) if checkpointed else None
        start = torch.linspace(-1, 1, 1 << 15, device=xs.device)
        return funcgrad.scan(lambda h, x: ((0.9 * h + x).tanh(), None), start, xs, checkpoint_every=every)[0]

    return forward_and_backward(run)


SCANS = {"scan": last_state(False), "scan, checkpoint_every=√length": last_state(True)}

JOBS = {
    "checkpoint/grads": Job(
        workloads.deep,
        {
            "funcgrad": gradients.our_grads,
            "funcgrad, checkpointed": with_checkpoints(gradients.our_grads),
            "vmap(grad)": gradients.vmap_grad,
        },
        gradients.shrink,
        compare_unit=True,
    ),
    "checkpoint/hvp": Job(
        workloads.deep,
        {
            "funcgrad": gradients.our_hvp,
            "funcgrad, checkpointed": with_checkpoints(gradients.our_hvp),
            "jvp(grad)": gradients.jvp_grad,
        },
        gradients.shrink,
        compare_unit=True,
    ),
    "scatter/1": Job(edges(()), SCATTERS, head, compare_unit=True),
    "scatter/32": Job(edges((32,)), SCATTERS, head, compare_unit=True),
    "output_grads": Job(molecules, {"loop": forces_by_loop, "funcgrad": our_forces}, tuple, compare_unit=True),
    **{f"recurrence/{n}": Job(tokens(n), RECURRENCES, head, compare_unit=True) for n in (4096, 40960)},
    **{f"scan/{n}": Job(lambda n=n: (torch.randn(n),), SCANS, head, compare_unit=True) for n in (1024, 4096)},
}
