"""`group=` on two ranks, and what is refused there. A scenario asserts against plain autograd on the whole data."""

import contextlib
import io
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import funcgrad
from tests import references as ref

SCENARIOS = {}
SHARDS = {
    "uneven": ([(0, 2), (2, 3), (3, 6)], [(6, 7)]),
    "one_empty": ([], [(0, 4), (4, 7)]),
    "one_batch": ([(0, 7)], []),
}


def token_loss(logits, labels, reduction="mean"):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction)


class Problem:
    def __init__(self, shards="uneven", reduction="mean"):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(9, 6), nn.Tanh(), nn.Linear(6, 9))
        ids, labels = torch.randint(9, (2, 7, 5))
        self.whole = ids, labels.masked_fill(torch.arange(5) > torch.arange(7)[:, None] % 4, -100)
        self.loss = lambda logits, labels: token_loss(logits, labels, reduction)
        self.forward = lambda model, batch: self.loss(model(batch[0]), batch[1])
        spans = SHARDS[shards][dist.get_rank()]
        self.shard = [tuple(t[start:stop] for t in self.whole) for start, stop in spans]
        self.mine = [i for span in spans for i in range(*span)]
        self.v = ref.direction(ref.trainable(self.model))
        torch.manual_seed(100 + dist.get_rank())

    def call(self, function, **options):
        return function(self.model, self.shard, self.loss, group=dist.group.WORLD, **options)

    def rows(self):
        return torch.cat([t.flatten(1) for t in ref.loop_grads(self.model, self.whole, self.forward).values()], 1)

    def product(self):
        return ref.double_backward(self.model, self.whole, self.v, self.forward)


def scenario(*variants):
    def add(function):
        for variant in variants or [()]:
            SCENARIOS["-".join([function.__name__, *variant])] = 2, lambda own=variant: function(Problem(*own))

    return add


def on_all_ranks(tensor):
    dist.all_gather_object(copies := [None] * dist.get_world_size(), tensor)
    return copies


@scenario(*((shards, reduction) for shards in SHARDS for reduction in ("mean", "sum")))
def products(p):
    f, rows, flat = p.call(funcgrad.objective), p.rows(), funcgrad.ravel(p.v)
    ref.assert_close(f(f.params), p.forward(p.model, p.whole).detach())
    ref.assert_close(torch.func.grad(f)(f.params), ref.gradient(p.model, p.whole, p.forward))
    ref.assert_close(torch.func.jvp(torch.func.grad(f), (f.params,), (p.v,))[1], p.product())
    ref.assert_close(funcgrad.hvp(f, f.params, p.v), p.product())
    for max_memory in (None, 0):
        ref.assert_close(funcgrad.hessian_operator(f, max_memory=max_memory) @ p.v, p.product())
    alone = funcgrad.objective(p.model, p.whole, p.loss)
    ref.assert_close(funcgrad.ggn_operator(f) @ flat, funcgrad.ggn_operator(alone) @ flat)
    is_mean = p.forward(p.model, p.whole) < 5
    ref.assert_close(funcgrad.empirical_fisher_operator(f) @ flat, rows.T @ (rows @ flat) / (7 if is_mean else 1))


@scenario(*((shards,) for shards in SHARDS))
def reductions(p):
    rows, flat = p.rows(), funcgrad.ravel(p.v)
    clipped, moments, mine = (
        p.call(funcgrad.clipped_grad_sum, max_norm=0.5),
        p.call(funcgrad.grad_moments),
        rows[p.mine],
    )
    ref.assert_close(funcgrad.ravel(clipped.grads), (0.5 / rows.norm(dim=1)).clamp(max=1) @ rows)
    ref.assert_close([funcgrad.ravel(moments.mean), funcgrad.ravel(moments.variance)], [rows.mean(0), rows.var(0)])
    assert moments.count == 7
    ref.assert_close([clipped.norms, p.call(funcgrad.per_sample_norms)], [mine.norm(dim=1)] * 2)
    ref.assert_close(p.call(funcgrad.grad_dots, direction=flat), mine @ flat)
    ref.assert_close(p.call(funcgrad.grad_gram), mine @ mine.T)
    sketches = funcgrad.projected_grads(p.model, p.whole, p.loss, dim=8)
    ref.assert_close(p.call(funcgrad.projected_grads, dim=8), sketches[p.mine])


@scenario(*((shards, reduction) for shards in SHARDS for reduction in ("mean", "sum")))
def kronecker(p):
    shared, alone = p.call(funcgrad.objective), funcgrad.objective(p.model, p.whole, p.loss)
    for make in (funcgrad.kfac_operator, funcgrad.diagonal_operator):
        for fisher in ("exact", "empirical"):
            ref.assert_close(make(shared, fisher=fisher).to_dense(), make(alone, fisher=fisher).to_dense(), 1e-8)
    assert torch.equal(*on_all_ranks(funcgrad.kfac_operator(shared).to_dense()))
    result = funcgrad.grad_and_hvp(shared, shared.params, p.v)
    expected = p.forward(p.model, p.whole).detach(), ref.gradient(p.model, p.whole, p.forward), p.product()
    ref.assert_close((result.value, result.grad, result.product), expected)


@scenario(("uneven",), ("one_empty",))
def influence(p):
    f, rows, options = p.call(funcgrad.objective), p.rows(), {"damping": 0.1, "group": dist.group.WORLD}
    for op in (funcgrad.ggn_operator(f), funcgrad.kfac_operator(f)):
        expected = rows @ torch.linalg.solve(op.damped(0.1).to_dense(), rows[p.mine].T)
        ref.assert_close(funcgrad.influence(p.model, p.shard, p.whole, p.loss, curvature=op, **options), expected, 1e-8)
    ref.assert_close(p.call(funcgrad.self_influence, curvature=op, damping=0.1), expected[p.mine].diagonal())
    assert p.call(funcgrad.self_influence).shape == (len(p.mine),)


@scenario()
def one_collective_for_a_block(p):
    f = p.call(funcgrad.objective)
    H, V = funcgrad.hessian_operator(f), torch.eye(len(funcgrad.ravel(p.v)))[:, :5]
    for product in (lambda: H @ V, lambda: funcgrad.hvp(f, f.params, V, chunk_size=2)):
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as adds,
            mock.patch.object(dist, "all_gather_object") as gathers,
        ):
            product()
        # The others are the barriers before it and at the end of the call.
        assert [len(call.args[0]) for call in adds.call_args_list] == [2, V.numel() + 1, 2]
        assert not gathers.called


@scenario(("uneven",), ("one_empty",))
def solvers(p):
    H = funcgrad.hessian_operator(p.call(funcgrad.objective))
    dense, b = H.to_dense(), funcgrad.ravel(p.v)
    top, solution = funcgrad.eigenpairs(H, 3), funcgrad.solve(H.damped(5), b)
    ref.assert_close(top.values, torch.linalg.eigvalsh(dense).flip(0)[:3], 1e-8)
    ref.assert_close(dense @ solution.x + 5 * solution.x, b, 1e-8)
    estimates = [solver(H, products=16).value for solver in (funcgrad.trace, funcgrad.diagonal)]
    for result in (top.vectors, solution.x, *estimates, funcgrad.spectral_density(H, steps=8, probes=2).nodes):
        assert torch.equal(*on_all_ranks(result))


@scenario()
def an_error_on_one_rank(p):
    f = p.call(funcgrad.objective)
    if dist.get_rank() == 1:
        p.shard.append((p.whole[0] + 100, p.whole[1]))
    for call in (
        lambda: f(f.params),
        lambda: funcgrad.hvp(f, f.params, p.v),
        lambda: funcgrad.hessian_operator(f),
        lambda: funcgrad.empirical_fisher_operator(f),
        lambda: p.call(funcgrad.clipped_grad_sum, max_norm=1.0),
        lambda: p.call(funcgrad.grad_moments),
        lambda: p.call(funcgrad.per_sample_norms),
        lambda: p.call(funcgrad.grad_gram),
        lambda: p.call(funcgrad.projected_grads, dim=4),
    ):
        with pytest.raises(IndexError if dist.get_rank() else RuntimeError, match="out of range"):
            call()


def assert_all_ranks_raise(*calls):
    """Each call is told whether to pass an argument that is rejected, which it does on the last rank."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    for call in calls:
        with pytest.raises((TypeError, ValueError) if is_last else RuntimeError) as raised:
            call(is_last)
        *others, own = on_all_ranks(str(raised.value))
        assert all("of the group failed" in message and message.endswith(own) for message in others), others


def assert_bad_arguments_raise_on_all_ranks(p, v):
    """For the calls that take a sharded model too."""
    f = p.call(funcgrad.objective)
    H = funcgrad.hessian_operator(f)
    assert_all_ranks_raise(
        lambda bad: p.call(funcgrad.objective, params=["nothing" if bad else "*"]),
        lambda bad: p.call(funcgrad.per_sample_norms, params=["nothing" if bad else "*"]),
        lambda bad: p.call(funcgrad.grad_moments, chunk_size=0 if bad else None),
        lambda bad: p.call(funcgrad.grad_moments, **{"misspelt": 1} if bad else {}),
        lambda bad: p.call(funcgrad.clipped_grad_sum, max_norm=-1.0 if bad else 1.0),
        lambda bad: p.call(funcgrad.grad_dots, direction={} if bad else v),
        lambda bad: p.call(funcgrad.projected_grads, dim=0 if bad else 4),
        lambda bad: f([] if bad else f.params),
        lambda bad: torch.func.grad(f)({"nothing": torch.ones(1)} if bad else f.params),
        lambda bad: funcgrad.hvp(f, f.params, v, chunk_size=0 if bad else None),
        lambda bad: funcgrad.hvp(f, f.params, v, create_graph=bad),
        lambda bad: funcgrad.grad_and_hvp(f, f.params, {} if bad else v),
        lambda bad: funcgrad.hessian_operator(f=f, args=(1,) if bad else ()),
        lambda bad: funcgrad.ggn_operator(f, max_memory=-1 if bad else None),
        lambda bad: H @ (H if bad else v),
        lambda bad: H.to_dense(chunk_size=0 if bad else None),
        lambda bad: H.inverse(tol=-1.0 if bad else None),
        lambda bad: funcgrad.eigenpairs(op=H, k=0 if bad else 1),
        lambda bad: funcgrad.solve(H, {} if bad else v),
        lambda bad: funcgrad.trace(H, products=0 if bad else 4),
        lambda bad: funcgrad.diagonal(H, products=0 if bad else 4),
        lambda bad: funcgrad.logdet(H, probes=0 if bad else 2),
        lambda bad: funcgrad.spectral_density(H, steps=0 if bad else 2),
    )
    with pytest.raises(ValueError, match="differ between"):
        H @ {name: torch.stack([t] * (1 + dist.get_rank())) for name, t in v.items()}
    with pytest.raises(ValueError, match=r"differ between.*the same calls"):
        funcgrad.spectral_density(H, steps=2 + dist.get_rank(), probes=1)
    return f, H


@scenario()
def a_bad_argument_on_one_rank(p):
    f, H = assert_bad_arguments_raise_on_all_ranks(p, p.v)
    kfac, group = funcgrad.kfac_operator(f), dist.group.WORLD
    optimizer = torch.optim.SGD(p.model.parameters(), 0.1)
    inputs = p.whole[0][p.mine]
    assert_all_ranks_raise(
        lambda bad: p.call(funcgrad.grad_gram, chunk_size=0 if bad else None),
        lambda bad: funcgrad.ntk(p.model, inputs, group=group, outputs="other" if bad else "trace"),
        lambda bad: funcgrad.output_covariance(p.model, inputs, None if bad else kfac, group=group),
        lambda bad: funcgrad.empirical_fisher_operator(f, chunk_size=0 if bad else None),
        lambda bad: funcgrad.kfac_operator(f, samples=0 if bad else 1),
        lambda bad: funcgrad.diagonal_operator(f, fisher="other" if bad else "exact"),
        lambda bad: p.call(funcgrad.self_influence, damping=-1.0 if bad else 1.0),
        lambda bad: funcgrad.influence(p.model, p.shard, [] if bad else p.whole, p.loss, curvature=H, group=group),
        lambda bad: funcgrad.training_influence(
            p.model, optimizer, p.shard, [] if bad else p.whole, p.loss, group=group
        ),
    )
    ref.assert_close(H @ p.v, p.product())


@scenario()
def parameters_or_vectors_that_differ(p):
    f = p.call(funcgrad.objective)
    H, own = funcgrad.hessian_operator(f), {name: torch.randn_like(t) for name, t in p.v.items()}
    for call in (
        lambda: H @ own,
        lambda: funcgrad.hvp(f, f.params, own),
        lambda: funcgrad.hvp(f, own, p.v),
        lambda: f(own),
    ):
        with pytest.raises(ValueError, match="differ between"):
            call()
    p.model[2].bias.data[3] += 1e-9 * dist.get_rank()
    for function in (funcgrad.objective, funcgrad.grad_moments):
        with pytest.raises(ValueError, match="differ between"):
            p.call(function)


@scenario()
def under_jit_and_inference_mode(p):
    H, expected = funcgrad.hessian_operator(p.call(funcgrad.objective)), p.rows().mean(0)
    mean = lambda: funcgrad.ravel(p.call(funcgrad.grad_moments).mean)
    with torch.inference_mode():
        ref.assert_close(mean(), expected)
    for step, result in (funcgrad.jit(mean, p.model), expected), (funcgrad.jit(lambda: H @ p.v), p.product()):
        with pytest.warns(funcgrad.FallbackWarning):
            for _ in range(3):
                ref.assert_close(step(), result)


@scenario()
def saving_is_refused(p):
    with pytest.raises(ValueError, match="no rank holds all"):
        funcgrad.hessian_operator(p.call(funcgrad.objective)).save(io.BytesIO())


@scenario()
def synchronised_batch_norm_is_refused(p):
    p.model.insert(1, nn.SyncBatchNorm(5))
    with pytest.raises(funcgrad.TransformError, match=r"mixes the samples(.|\n)*'1' \(SyncBatchNorm\)"):
        p.call(funcgrad.clipped_grad_sum, max_norm=1.0)
    p.model.eval()
    ref.assert_close(p.call(funcgrad.per_sample_norms), p.rows()[p.mine].norm(dim=1))


@scenario()
def a_replicated_model(p):
    expected, p.model = p.product(), nn.parallel.DistributedDataParallel(p.model)
    f = p.call(funcgrad.objective)
    ref.assert_close(funcgrad.hvp(f, f.params, funcgrad.ravel(p.v)), funcgrad.ravel(expected))


@scenario()
def buffers_that_differ_are_refused(p):
    p.model.register_buffer("adjacency", torch.eye(3).to_sparse())
    p.model.register_buffer("statistics", torch.full((2,), float(dist.get_rank())))
    for function in (funcgrad.objective, funcgrad.grad_moments):
        with pytest.raises(ValueError, match=r"buffers.*differ between.*broadcast"):
            p.call(function)
    dist.broadcast(p.model.statistics, 0)
    assert p.call(funcgrad.grad_moments).count == 7


def assert_refused_and_unharmed(p, words, also=(), functions=(funcgrad.objective,)):
    """Before and after an evaluation, which leaves FSDP2's root with whole parameters."""
    for _ in range(2):
        for model in (p.model, *also):
            for function in (*functions, funcgrad.per_sample_grads, funcgrad.check):
                with pytest.raises(ValueError, match=words):
                    function(model, p.whole, p.loss)
        with pytest.raises(ValueError, match=words):
            funcgrad.hvp(lambda t: (t * p.model(p.whole[0])).exp().sum(), torch.ones(()), torch.ones(()))
        with torch.no_grad():
            p.model(p.whole[0])
    p.forward(p.model, p.whole).backward()
    assert any(parameter.grad is not None for parameter in p.model.parameters())


@scenario()
def fsdp2_is_refused_by_other_calls(p):
    fsdp.fully_shard(p.model, mesh=init_device_mesh("cpu", (2,)))
    assert_refused_and_unharmed(p, "FSDP2", functions=[funcgrad.grad_gram])


@scenario()
def fsdp1_is_refused(p):
    for original in False, True:
        inner = Problem().model
        p.model = fsdp.FullyShardedDataParallel(inner, device_id=torch.device("cpu"), use_orig_params=original)
        assert_refused_and_unharmed(p, "FSDP1.*fully_shard", also=[inner])


@scenario()
def tensor_parallelism_is_refused(p):
    parallelize_module(p.model, init_device_mesh("cpu", (2,)), {"2": RowwiseParallel(input_layouts=Replicate())})
    assert_refused_and_unharmed(p, r"\.weight.*tensor parallelism")


@scenario(("uneven", "mean"), ("one_empty", "mean"), ("uneven", "sum"))
def training(p):
    """A step trains on the next batch of each rank as on one batch."""
    shards = on_all_ranks(p.shard)
    steps = [[shard[i] for shard in shards if i < len(shard)] for i in range(max(map(len, shards)))]
    whole = [tuple(map(torch.cat, zip(*batches))) for batches in steps]
    owners = [r for i in range(len(steps)) for r, shard in enumerate(shards) if i < len(shard) for _ in shard[i][0]]
    arguments = p.model, torch.optim.Adam(p.model.parameters(), 0.01, eps=1e-3)
    expected = funcgrad.training_influence(*arguments, whole, p.whole, p.loss, max_grad_norm=0.5)
    group = dist.group.WORLD
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = funcgrad.training_influence(
            *arguments, p.shard, p.whole, p.loss, max_grad_norm=0.5, group=group, verify=True
        )
    ref.assert_close(found.params, expected.params)
    torch.testing.assert_close(found.scores, expected.scores[:, torch.tensor(owners) == dist.get_rank()])


@scenario()
def pipeline_parallelism_is_refused(p):
    stage = PipelineStage(p.model, dist.get_rank(), 2, torch.device("cpu"))
    for model in stage, ScheduleGPipe(stage, 2), stage.submod:
        with pytest.raises(ValueError, match="pipeline parallelism"):
            funcgrad.per_sample_norms(model, p.whole, p.loss)
    del stage, model
    assert len(p.call(funcgrad.per_sample_norms)) == len(p.mine)


@scenario()
def other_libraries_are_refused(p):
    """By the attributes that they give to a layer and to its weight."""
    megatron = {"tensor_model_parallel": True}
    for of_layer, of_weight, words in (
        ({}, {"ds_id": 0}, "DeepSpeed ZeRO-3"),
        ({}, megatron, "Megatron"),
        ({"tp_size": 2}, megatron, "Megatron"),
        ({"output_size": 18, "output_size_per_partition": 9}, megatron, "Megatron"),
        ({"input_size_per_partition": 3}, {}, "Megatron"),
        ({"tp_size": 1}, megatron, None),
        ({"output_size": 9, "output_size_per_partition": 9}, megatron, None),
    ):
        layer = p.model[2]
        raises = pytest.raises(ValueError, match=f'"2" is split.*{words}') if words else contextlib.nullcontext()
        with mock.patch.dict(vars(layer), of_layer), mock.patch.dict(vars(layer.weight), of_weight), raises:
            ref.assert_close(funcgrad.per_sample_norms(p.model, p.whole, p.loss), p.rows().norm(dim=1))
