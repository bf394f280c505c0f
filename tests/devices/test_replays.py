"""A replay on a device waits once, at its end. In the capture of a CUDA graph it never waits, or is refused.

The stand-in has no graphs. It is told that a capture is under way, and shows what the replay then asks of the device.
"""

import contextlib
import io
import json
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad

import funcgrad
from funcgrad._factors.factors import Dense
from funcgrad._files import codes
from funcgrad._programs.constants import Copies, FrozenValues
from funcgrad._programs.jit import capture
from funcgrad._programs.linearise import without_writes
from funcgrad._programs.program import Program
from funcgrad._programs.recorder import Recorder
from tests import references as ref
from tests.programs.replays import assert_same, replays

pytestmark = pytest.mark.float32


def capturing():
    return mock.patch.object(capture, "is_active", lambda: True)


def loss(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


def product(model, batch):
    f = funcgrad.objective(model, batch, loss)
    return funcgrad.hvp(f, f.params, f.params)


def checkpointed(model, batch):
    block = lambda h: F.dropout(h, 0.5).square()
    return grad(lambda h: funcgrad.checkpoint(block, h).sum())(batch[0].float() + 1)


CALLS = {
    "clipped sum": lambda m, b: funcgrad.clipped_grad_sum(m, b, loss, max_norm=1.0),
    "rows": lambda m, b: funcgrad.per_sample_grads(m, b, loss),
    "hvp": product,
    "checkpoint with dropout": checkpointed,
    "comparisons": lambda m, b: b[0] * torch.equal(b[0], b[0].abs()) * b[1].float().allclose(b[1] + 0.5),
    "mask": lambda m, b: grad(lambda x: x[x >= 0].sin().sum())(b[0].float()),
}


def warmed_up(name, device):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(9, 8), layer, nn.Linear(8, 9)).to(device)
    fn = lambda batch: CALLS[name](model, batch)
    step = funcgrad.jit(fn, model)
    batches = [tuple(batch) for batch in torch.randint(9, (3, 2, 4, 4)).to(device)]
    for batch in batches[:2]:
        step(batch)
    return fn, step, batches[2]


def seeded(call):
    torch.manual_seed(0)
    return call()


@pytest.mark.only_on("standin")
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_waits_once_at_its_end_and_never_in_a_capture(name, accelerator):
    from tests import standin

    fn, step, batch = warmed_up(name, accelerator)
    with replays() as found:
        cost = standin.cost_of(lambda: step(batch))
        names = [launch.name for launch in standin.journal(lambda: step(batch))]
        with capturing():
            captured = standin.cost_of(lambda: step(batch))
            assert_same(seeded(lambda: step(batch)), seeded(lambda: fn(batch)), 1e-4)
    assert len(found) == 4
    assert cost.waits <= 1 and not cost.uploads and "_local_scalar_dense" not in names[:-1]
    assert not captured.waits and not captured.uploads


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("name", CALLS)
def test_a_cuda_graph_gives_what_the_function_gives(name, accelerator):
    fn, step, batch = warmed_up(name, accelerator)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(batch)
    batch[0].random_(9)
    seeded(graph.replay)
    assert_same(found, seeded(lambda: fn(batch)), 1e-3)


def test_a_failed_check_changes_nothing_and_no_index_leaves_its_range(accelerator):
    total, table = torch.zeros(2, device=accelerator), torch.arange(3.0, device=accelerator)

    @funcgrad.jit
    def step(index):
        total.add_(index)
        return table[index if index.max() < 3 else index % 3]

    with replays() as found:
        results = [step(torch.tensor([0, last]).to(accelerator)).tolist() for last in (1, 2, 1, 700, 2)]
    assert results == [[0, 1], [0, 2], [0, 1], [0, 1], [0, 2]] and total.tolist() == [0, 706] and len(found) == 2


def test_a_misaligned_argument_has_a_program_of_its_own(accelerator):
    flat = torch.randn(16, device=accelerator)
    step = funcgrad.jit(lambda x: x * 2)
    with replays() as found:
        for start in (0, 0, 4, 1):
            step(flat[start : start + 4])
    assert len(found) == 1


LOG = []
FROZEN = {
    "draws random numbers on the host": lambda x: x + torch.randn(()),
    "on the host": lambda x: x.cpu().cumsum(0).to(x.device),
    "the host waits for aten._unique2": lambda x: x.unique(),
    "sets the state": lambda x: torch.bernoulli(x / 3, generator=torch.Generator(x.device).manual_seed(0)),
    "changes `LOG`": lambda x: (LOG.append(1), x * 2)[1],
}


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
@pytest.mark.parametrize("cause", FROZEN)
def test_what_a_capture_would_freeze_is_refused(cause, accelerator):
    step, x = funcgrad.jit(FROZEN[cause]), torch.arange(3.0, device=accelerator)
    for _ in range(3):
        step(x)
    with capturing(), pytest.raises(funcgrad.TransformError, match=cause):
        step(x)


@pytest.mark.parametrize("calls", [0, 1])
def test_a_capture_needs_one_call_before_it(calls, accelerator):
    step, x = funcgrad.jit(lambda x: x * 2), torch.ones(3, device=accelerator)
    for _ in range(calls):
        step(x)
    with capturing(), contextlib.nullcontext() if calls else pytest.raises(funcgrad.TransformError, match="not seen"):
        assert step(x).tolist() == [2, 2, 2]


@pytest.mark.parametrize("make", [funcgrad.hessian_operator, funcgrad.ggn_operator])
def test_an_operator_in_half_precision_loads_on_a_cpu(make, accelerator):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.LogSigmoid(), nn.Softmax(-1), nn.Linear(8, 3))
    batch = torch.randn(16, 8).to(accelerator), torch.randint(3, (16,)).to(accelerator)
    with torch.autocast(accelerator.type, torch.bfloat16):
        op = make(funcgrad.objective(model.to(accelerator), batch))
    v = torch.randn(op.shape[0])
    op.save(file := io.BytesIO())
    ref.assert_close(funcgrad.load(io.BytesIO(file.getvalue())) @ v, (op @ v.to(accelerator)).cpu(), 0.03)


@pytest.mark.parametrize("uses_out", [False, True])
def test_products_with_float32_sums_are_recorded_saved_and_run_on_a_cpu(uses_out, accelerator):
    matrices = torch.randn(1, 8, 8).bfloat16().to(accelerator)

    def multiply(x):
        left = x.bfloat16().view(1, 1, 8)
        out = {"out": x.new_empty(1, 1, 8)} if uses_out else {}
        once = torch.bmm(left, matrices, torch.float32, **out).view(1, 8)
        return (once + torch.mm(left[0], matrices[0], torch.float32)).view(8)

    v = torch.randn(8)
    expected = 2 * v.bfloat16().float() @ matrices[0].cpu().float()
    step = funcgrad.jit(multiply)
    with replays() as found:
        ref.assert_close([step(v.to(accelerator)).cpu() for _ in range(3)][-1], expected, 1e-6)
    assert found
    ref.assert_close(on_a_cpu(multiply, v.to(accelerator)), expected, 1e-6)


def on_a_cpu(linear_map, v):
    """By way of the description that a file has."""
    frozen = FrozenValues(Copies([]), math.inf)
    recorder = Recorder([v], frozen=frozen)
    with recorder.recording():
        result = recorder.present_value(linear_map(v)[None])
    program = Program.assemble(without_writes(recorder.graph, [result]), [(0, Dense(None, result))], [v])
    written = json.loads(json.dumps(codes.write_code(program.code)))
    assert {"aten.bmm.dtype", "aten.mm.dtype"} <= {step[0] for step in written["steps"]}
    code = codes.read_code(written, 1, len(program.constants), torch.device("cpu"))
    Program(code, [t.cpu() for t in program.constants], [v.cpu()]).write(
        [out := torch.empty(1, 8)], [v.cpu()[None]], False, 1
    )
    return out[0]
