"""Models under `fully_shard` on two to four ranks. A scenario asserts against a plain copy that has all the data."""

import contextlib
import copy
import functools
import io
import math
import queue
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import funcgrad
from benchmarks import workloads
from funcgrad._runtime import mesh as collectives
from funcgrad._runtime import sharded_ranks, shards, tuning
from tests import references as ref
from tests.distributed.scenarios import assert_bad_arguments_raise_on_all_ranks, on_all_ranks

SCENARIOS = {}
FLOAT32_NORMS = 1e-6
SPANS = {
    2: [[(0, 2), (2, 5)], [(5, 7)]],
    3: [[(0, 3)], [], [(3, 4), (4, 7)]],
    4: [[(0, 2)], [(2, 3), (3, 5)], [], [(5, 7)]],
}


def scenario(*shapes):
    """It runs once on a mesh of each shape."""

    def register(function):
        for shape in shapes:
            mesh = functools.partial(
                init_device_mesh, "cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :]
            )
            run = lambda mesh=mesh: function(mesh())
            SCENARIOS[f"{function.__name__}-{'x'.join(map(str, shape))}"] = math.prod(shape), run
        return function

    return register


# Otherwise these small models stay gathered, which takes far fewer collectives.
with_a_small_cache = mock.patch.object(sharded_ranks, "_LEAST_CACHE_BYTES", 0)
in_small_blocks = mock.patch.object(tuning, "COLLECTIVE_BLOCK_BYTES", tuning.PerDevice(200, 200))


def whole(values):
    if isinstance(values, dict):
        return {name: whole(value) for name, value in values.items()}
    return values.full_tensor() if isinstance(values, DTensor) else values


def rows_of(batch, start, stop):
    return tuple(t[start:stop] for t in batch)


class Problem:
    """`plain` is the model before sharding, and `data` is this rank's share of `batch`."""

    def __init__(self, mesh, model, batch, loss, units=lambda model: [], forward=None, **options):
        self.plain, self.model = copy.deepcopy(model), model
        self.batch, self.loss, self.mesh = batch, loss, mesh
        self.options = {"forward": forward} if forward else {}
        self.forward = lambda model, batch: loss(forward(model, batch) if forward else model(batch[0]), batch[1])
        self.v = ref.direction(ref.trainable(self.plain))
        for unit in [*units(model), model]:
            fully_shard(unit, mesh=mesh, **options)
        spans = SPANS[dist.get_world_size()][dist.get_rank()]
        self.data = [rows_of(batch, *span) for span in spans]
        self.mine = [i for span in spans for i in range(*span)]
        self.sharded_v = self.like_parameters(self.v)
        torch.manual_seed(100 + dist.get_rank())

    def like_parameters(self, values):
        params = dict(self.model.named_parameters())
        return {
            name: distribute_tensor(value, self.mesh, params[name].placements, src_data_rank=None)
            if isinstance(params[name], DTensor)
            else value
            for name, value in values.items()
        }

    def call(self, function, **options):
        return function(self.model, self.data, self.loss, **self.options | options)

    def alone(self, function, **options):
        return function(self.plain, self.batch, self.loss, **self.options | options | {"verify": False})

    def assert_equal(self, actual, expected, tolerance=1e-10):
        params = dict(self.model.named_parameters())
        for name, value in actual.items():
            assert getattr(value, "placements", None) == getattr(params[name], "placements", None), name
        ref.assert_close(whole(actual), expected, tolerance)

    def product(self):
        return ref.double_backward(self.plain, self.batch, self.v, self.forward)

    def assert_clips(self, tolerance=1e-10):
        rows = ref.loop_grads(self.plain, self.batch, self.forward)
        norms = funcgrad.ravel(rows, start_dim=1).norm(dim=1)
        limit = float(norms.median())
        found = self.call(funcgrad.clipped_grad_sum, max_norm=limit)
        weights = (limit / norms).clamp(max=1)
        self.assert_equal(found.grads, {name: torch.tensordot(weights, t, 1) for name, t in rows.items()}, tolerance)
        torch.testing.assert_close(found.norms, norms[self.mine], rtol=tolerance, atol=0)
        return rows

    def assert_moments(self, rows):
        moments = self.call(funcgrad.grad_moments)
        self.assert_equal(moments.mean, {name: t.mean(0) for name, t in rows.items()})
        self.assert_equal(moments.variance, {name: t.var(0) for name, t in rows.items()})
        return moments

    def assert_hvp(self, tolerance=1e-10, weight=None):
        f = self.call(funcgrad.objective, weight=weight)
        self.assert_equal(funcgrad.hvp(f, f.params, self.sharded_v), self.product(), tolerance)
        return f

    def assert_trains(self):
        """FSDP's own pass, on the same batch everywhere."""
        self.forward(self.model, self.batch).backward()
        grads = {name: p.grad for name, p in ref.trainable(self.model).items()}
        self.assert_equal(grads, ref.gradient(self.plain, self.batch, self.forward))


def tokens():
    ids, labels = torch.randint(11, (2, 7, 4))
    return ids, labels.masked_fill(torch.arange(4) > torch.arange(7)[:, None] % 4, -100)


def count_tokens(batch):
    """As `weight=`, it spares the passes that would find the weight, where those are not what is tested."""
    return int((batch[1] != -100).sum())


def gpt(mesh, edit=lambda model: None, **options):
    torch.manual_seed(0)
    model = workloads.Decoder(11, 4, width=8, heads=2, depth=1)
    model.readout[1].weight = model.words.weight
    edit(model)
    return Problem(mesh, model, tokens(), workloads.next_token_loss, lambda model: model.layers, **options)


def llama_config(**options):
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaConfig(vocab_size=11, use_cache=False, initializer_range=0.5, **sizes, **options)


def llama(mesh, checkpoints=False):
    torch.manual_seed(0)
    model = LlamaForCausalLM(llama_config())
    if checkpoints:
        model.gradient_checkpointing_enable()
    forward = lambda model, batch: model(batch[0]).logits
    return Problem(mesh, model, tokens(), workloads.next_token_loss, lambda model: model.model.layers, forward)


def mlp(mesh, middle=nn.Tanh, width=5, dtype=torch.float64, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), middle(), nn.Linear(width, 2)).to(dtype)
    batch = torch.randn(7, 4, dtype=dtype), torch.randint(2, (7,))
    return Problem(mesh, model, batch, F.cross_entropy, lambda model: [model[2]], **options)


def assert_reductions(p):
    rows = p.assert_clips()
    flat = funcgrad.ravel(rows, start_dim=1)
    close = functools.partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)
    close(p.call(funcgrad.per_sample_norms), flat.norm(dim=1)[p.mine])
    close(p.call(funcgrad.grad_dots, direction=p.sharded_v), (flat @ funcgrad.ravel(p.v))[p.mine])
    close(p.call(funcgrad.projected_grads, dim=8), p.alone(funcgrad.projected_grads, dim=8)[p.mine])
    moments = p.assert_moments(rows)
    close(moments.noise_scale, p.alone(funcgrad.grad_moments).noise_scale)


def assert_products(p, tolerance=1e-10, weight=None):
    f, expected = p.call(funcgrad.objective, weight=weight), p.product()
    found = funcgrad.grad_and_hvp(f, f.params, p.sharded_v)
    for value in f(f.params), found.value:
        ref.assert_close(value, p.forward(p.plain, p.batch).detach())
    p.assert_equal(found.grad, ref.gradient(p.plain, p.batch, p.forward), tolerance)
    p.assert_equal(found.product, expected, tolerance)
    p.assert_equal(funcgrad.hessian_operator(f) @ p.sharded_v, expected, tolerance)
    alone = funcgrad.ggn_operator(p.alone(funcgrad.objective), max_memory=0)
    ours = funcgrad.ggn_operator(f)
    p.assert_equal(ours @ p.sharded_v, alone @ p.v, tolerance)
    return found


def seeded():
    return torch.Generator().manual_seed(0)


def assert_solvers(p, tolerance):
    p.data = [tuple(t[p.mine] for t in p.batch)] if p.mine else []
    options = {"verify": False, "weight": count_tokens}
    ours, alone = (funcgrad.hessian_operator(call(funcgrad.objective, **options)) for call in (p.call, p.alone))
    ggns = (funcgrad.ggn_operator(call(funcgrad.objective, **options), max_memory=0) for call in (p.call, p.alone))
    nodes = [funcgrad.spectral_density(op, steps=2, probes=1, generator=seeded()).nodes for op in ggns]
    ref.assert_close(*nodes, tolerance)
    top = [funcgrad.eigenpairs(op, generator=seeded(), tol=tolerance) for op in (ours, alone)]
    ref.assert_close(top[0].values, top[1].values, tolerance)
    found, expected = funcgrad.ravel(whole(top[0].vectors)), top[1].vectors[:, 0]
    ref.assert_close(found * (found @ expected).sign(), expected, 100 * tolerance)
    # Large damping makes the matrix definite, and the solvers quick.
    ours, alone = (op.damped(100 * float(top[1].values)) for op in (ours, alone))
    p.assert_equal(funcgrad.solve(ours, p.sharded_v, tol=1e-6).x, funcgrad.solve(alone, p.v, tol=1e-6).x, tolerance)
    for solver, options, field in (
        (funcgrad.trace, {"products": 4}, "value"),
        (funcgrad.logdet, {"probes": 2}, "value"),
        (funcgrad.spectral_density, {"steps": 3, "probes": 1}, "nodes"),
    ):
        results = [solver(op, generator=seeded(), **options) for op in (ours, alone)]
        ref.assert_close(*(getattr(result, field) for result in results), tolerance)


def assert_every_call(p):
    assert_reductions(p)
    assert_products(p)


@scenario((2,), (3,))
def every_call_on_a_gpt_with_tied_weights(mesh):
    p = gpt(mesh)
    p.options["verify"] = None if mesh.size() == 3 else False
    assert_reductions(p)
    assert_products(p, weight=None if mesh.size() == 3 else count_tokens)
    p.assert_trains()


@scenario((2,), (3,))
def every_call_on_llama(mesh):
    """Llama normalises in float32 whatever its dtype, so a product rounds otherwise if the data is cut otherwise."""
    p = llama(mesh)
    p.options["verify"] = None if mesh.size() == 2 else False
    assert_reductions(p)
    found = assert_products(p, FLOAT32_NORMS, weight=None if mesh.size() == 2 else count_tokens)
    ours = whole(found.grad), whole(found.product)
    if dist.get_rank() == 0:
        batches = [rows_of(p.batch, *span) for spans in SPANS[mesh.size()] for span in spans]
        f = funcgrad.objective(p.plain, batches, p.loss, **p.options | {"verify": False}, weight=count_tokens)
        alone = funcgrad.grad_and_hvp(f, f.params, p.v)
        ref.assert_close(ours, (alone.grad, alone.product), 1e-13)


@scenario((2,), (3,))
def solvers_on_a_gpt(mesh):
    assert_solvers(gpt(mesh), 1e-10)


@scenario((2,), (3,))
def solvers_on_llama(mesh):
    assert_solvers(llama(mesh), FLOAT32_NORMS)


@scenario((2, 2))
def every_call_with_hybrid_sharding(mesh):
    p = mlp(mesh)
    assert_every_call(p)
    p.assert_trains()
    f = p.call(funcgrad.objective)
    with pytest.raises(ValueError, match="tensors of V differ"):
        funcgrad.hvp(f, f.params, {name: v * (1 + dist.get_rank()) for name, v in p.sharded_v.items()})
    ours = funcgrad.hessian_operator(f, {"0.bias": f.params["0.bias"]})
    alone = funcgrad.hessian_operator(p.alone(funcgrad.objective, params=["0.bias"]), max_memory=0)
    torch.testing.assert_close(funcgrad.trace(ours).value, alone.to_dense().trace())


@scenario((2,))
def a_model_with_its_own_loss_grouped_units_and_an_offloaded_part(mesh):
    torch.manual_seed(0)
    model = LlamaForCausalLM(llama_config(tie_word_embeddings=True))
    model.model.layers.requires_grad_(False)
    plain, ids = copy.deepcopy(model), tokens()[0]
    fully_shard(model.model.layers[0], mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    fully_shard([model.model.embed_tokens, model.lm_head], mesh=mesh)
    fully_shard(model, mesh=mesh)
    mask = (torch.arange(4) <= 1 + torch.arange(7)[:, None] % 3).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    own = {key: value[dist.get_rank() :: 2] for key, value in batch.items()}
    ours, alone = (funcgrad.clipped_grad_sum(*pair, max_norm=1.0) for pair in ((model, own), (plain, batch)))
    ref.assert_close(whole(ours.grads), alone.grads)
    f, g = funcgrad.objective(model, own), funcgrad.objective(plain, batch)
    ref.assert_close(
        whole(funcgrad.hvp(f, f.params, ours.grads)), funcgrad.hvp(g, g.params, alone.grads), FLOAT32_NORMS
    )
    assert not any(whole(t).any() for t in funcgrad.clipped_grad_sum(model, [], max_norm=1.0).grads.values())


@scenario((2,))
@with_a_small_cache
def checkpoints(mesh):
    def wrap(model):
        model.layers[0] = checkpoint_wrapper(model.layers[0])

    for p, tolerance in (gpt(mesh, wrap), 1e-10), (llama(mesh, checkpoints=True), FLOAT32_NORMS):
        p.assert_clips()
        p.assert_hvp(tolerance, count_tokens)


class Block(nn.Linear):
    """It calls `on_run(self, x)` in each forward pass and replay. Its weight has a use without factors too."""

    on_run = staticmethod(lambda block, x: None)

    def forward(self, x):
        Block.on_run(self, x)
        return super().forward(x).tanh() * self.weight.cos().mean()


def blocks(mesh):
    """The last is outside the checkpoints."""
    torch.manual_seed(0)
    model = nn.Sequential(checkpoint_wrapper(Block(4, 4)), checkpoint_wrapper(Block(4, 4)), Block(4, 4))
    return Problem(mesh, model, (torch.randn(7, 4), torch.randint(4, (7,))), F.cross_entropy)


@scenario((2,))
@with_a_small_cache
def whole_gradients_are_reduced_during_the_backward_pass(mesh):
    p = blocks(mesh)
    penalty = lambda params: sum(t.pow(4).sum() for t in params.values())
    options = {"penalty": penalty, "weight": lambda batch: len(batch[0])}
    f, g = p.call(funcgrad.objective, verify=False, **options), p.alone(funcgrad.objective, **options)
    p.assert_equal(funcgrad.ggn_operator(f) @ p.sharded_v, funcgrad.ggn_operator(g, max_memory=0) @ p.v)
    V = {name: torch.stack([v, v.cos()]) for name, v in p.v.items()}
    found = funcgrad.grad_and_hvp(f, f.params, V)
    forward = lambda model, batch: p.forward(model, batch) + penalty(ref.trainable(model))
    p.assert_equal(found.grad, ref.gradient(p.plain, p.batch, forward))
    for row in range(2):
        v, product = ({name: t[row] for name, t in stacks.items()} for stacks in (V, whole(found.product)))
        ref.assert_close(product, ref.double_backward(p.plain, p.batch, v, forward))

    events = []
    add = shards.ShardedSums.add
    p.data = [p.batch] if dist.get_rank() == 0 else []
    f = p.call(funcgrad.objective, verify=False)
    with (
        mock.patch.object(Block, "on_run", lambda block, x: events.append("run")),
        mock.patch.object(shards.ShardedSums, "add", lambda *args: events.append(args[1] // 2) or add(*args)),
    ):
        funcgrad.hvp(f, f.params, p.sharded_v)
    # Three blocks run. The last one's use without factors is reduced, each checkpoint after its replay, then factors.
    assert dist.get_rank() or events == ["run"] * 3 + [2, "run", 1, 1, "run", 0, 0, 2, 2], events


@scenario((2,))
@with_a_small_cache
def a_product_counts_once_if_its_backward_pass_is_retried(mesh):
    # An operator puts back the state that its model reads, but cannot do so for a queue.
    script = queue.SimpleQueue()

    def on_run(block, x):
        if not script.empty() and (error := script.get()):
            raise error

    def fail_on_rank_0(error, runs):
        """In these runs of a block. A product has five, and the fifth is its last replay."""
        for number in range(1, 1 + max(runs)) if dist.get_rank() == 0 else ():
            script.put(error if number in runs else None)

    p = blocks(mesh)
    p.data = [p.batch] if dist.get_rank() == 0 else []
    expected, loss = p.product(), p.forward(p.plain, p.batch).detach()
    with mock.patch.object(Block, "on_run", on_run):
        f = p.call(funcgrad.objective, verify=False)
        H = funcgrad.hessian_operator(f)
        fail_on_rank_0(torch.OutOfMemoryError(), [5])
        p.assert_equal(H @ p.sharded_v, expected)
        assert script.empty()
        fail_on_rank_0(NotImplementedError("no forward mode"), [5])
        with pytest.warns(funcgrad.FallbackWarning) if dist.get_rank() == 0 else contextlib.nullcontext():
            found = funcgrad.grad_and_hvp(f, f.params, p.sharded_v)
        p.assert_equal(found.product, expected)
        ref.assert_close(found.value, loss)
        fail_on_rank_0(torch.OutOfMemoryError(), [5, 15, 25])
        with pytest.raises(RuntimeError, match="smaller batches"):
            H @ p.sharded_v


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.base(x) + self.scale * self.up(self.down(x))


@scenario((3,))
def lora_that_is_partly_left_whole(mesh):
    ignored = set()

    def adapt(model):
        model.requires_grad_(False)
        model.layers[0].feed[1] = lora = LoRA(model.layers[0].feed[1])
        model.layers[0] = checkpoint_wrapper(model.layers[0])
        ignored.update([lora.scale, lora.up.weight])

    p = gpt(mesh, adapt, ignored_params=ignored)
    p.assert_clips()
    p.assert_hvp()


@scenario((2,))
@with_a_small_cache
def other_placements_and_collectives(mesh):
    p = mlp(mesh, width=6, shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))
    with mock.patch.object(collectives, "_LARGEST_COPIED", 0), in_small_blocks:
        assert_every_call(p)


@scenario((2,))
def mixed_precision_is_that_of_fsdp(mesh):
    p = mlp(mesh, dtype=torch.float32, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32))
    f = p.call(funcgrad.objective)
    found = funcgrad.grad_and_hvp(f, f.params, p.sharded_v)
    exact = p.forward(p.plain, p.batch)
    with torch.no_grad():
        own = p.forward(p.model, p.batch)
    assert abs(found.value - own) < 1e-6 < abs(own - exact) / 10
    p.model.reshard()
    assert {t.dtype for t in found.product.values()} == {torch.float32}
    p.assert_equal(found.product, p.product(), 0.05)
    p.assert_clips(0.05)


@scenario((3,))
def layouts_blocks_and_other_points(mesh):
    p = mlp(mesh)
    penalty = lambda params: params["0.weight"].pow(4).sum()
    f, g = p.call(funcgrad.objective, penalty=penalty), p.alone(funcgrad.objective, penalty=penalty)
    point = {name: p.v[name] / 2 for name in ("2.bias", "0.weight")}
    V = {name: t + dist.get_rank() for name, t in point.items()}
    with pytest.raises(ValueError, match="tensors of V differ"):
        funcgrad.hvp(f, p.like_parameters(point), V)
    V = {name: torch.stack([p.v[name], p.v[name].cos()]) for name in reversed(point)}
    found = funcgrad.hvp(f, p.like_parameters(point), V)
    assert list(found) == list(V) and found["0.weight"].placements == (Shard(1),)
    ref.assert_close(whole(found), funcgrad.hvp(g, point, V))
    flat = funcgrad.ravel(V, start_dim=1).T
    ref.assert_close(funcgrad.hvp(f, point, flat), funcgrad.hvp(g, point, flat))
    dots = p.call(funcgrad.grad_dots, direction=found, params=p.like_parameters(point))
    torch.testing.assert_close(dots, p.alone(funcgrad.grad_dots, direction=whole(found), params=point)[p.mine])


@scenario((2,))
def the_objective_has_two_derivatives(mesh):
    p = mlp(mesh)
    f = p.call(funcgrad.objective, weight=count_tokens)
    gradient = ref.gradient(p.plain, p.batch, p.forward)
    grad, pullback = torch.func.vjp(torch.func.grad(f), f.params)
    p.assert_equal(grad, gradient)
    p.assert_equal(pullback(p.sharded_v)[0], p.product())
    # DTensors have no forward mode in torch.
    point = whole(f.params)
    ref.assert_close(torch.func.jvp(torch.func.grad(f), (point,), (p.v,))[1], p.product())
    slope = torch.func.jvp(f, (point,), (p.v,))[1]
    torch.testing.assert_close(slope, funcgrad.ravel(gradient) @ funcgrad.ravel(p.v))
    ref.assert_close(torch.func.grad(lambda x: torch.func.jvp(f, (x,), (p.v,))[1])(point), p.product())
    of_bias = lambda f: torch.func.jacrev(torch.func.grad(lambda bias: f({"2.bias": bias}) ** 2))(point["2.bias"])
    ref.assert_close(of_bias(f), of_bias(p.alone(funcgrad.objective)))
    params = {name: t.requires_grad_() for name, t in f.params.items()}
    p.assert_equal(ref.grad_by_name(f(params), params), gradient)
    loss = f(params)
    p.data.pop()
    p.data.append(rows_of(p.batch, 0, 1))
    with pytest.raises(funcgrad.TransformError, match="has changed since the call"):
        loss.backward()


@scenario((3,))
def solvers(mesh):
    p = mlp(mesh, width=15)
    p.data = [p.batch] if dist.get_rank() == 1 else []
    ours, alone = (funcgrad.ggn_operator(call(funcgrad.objective)).damped(1) for call in (p.call, p.alone))
    with torch.no_grad():
        p.model[0].weight.zero_()
    matrix = alone.to_dense()
    assert ours.shape == matrix.shape and ours.blocks == alone.blocks
    pairs = funcgrad.eigenpairs(ours, 2)
    torch.testing.assert_close(pairs.values, torch.linalg.eigvalsh(matrix).flip(0)[:2])
    assert pairs.vectors["0.weight"].to_local().shape == (2, 5, 4)
    vectors = funcgrad.ravel(whole(ours.unravel(pairs.vectors)), start_dim=1).T
    torch.testing.assert_close(matrix @ vectors, vectors * pairs.values)
    assert funcgrad.eigenpairs(ours, 1, start=pairs).values == pytest.approx(float(pairs.values[0]))
    solution = funcgrad.solve(ours, p.sharded_v, preconditioner={name: v * 0 + 2 for name, v in p.sharded_v.items()})
    p.assert_equal(solution.x, alone.unravel(torch.linalg.solve(matrix, funcgrad.ravel(p.v))), 1e-8)
    for solver, options, field in (
        (funcgrad.trace, {"products": 8}, "value"),
        (funcgrad.logdet, {"probes": 2}, "value"),
        (funcgrad.spectral_density, {"steps": 4, "probes": 2}, "nodes"),
    ):
        results = [solver(op, generator=torch.Generator().manual_seed(0), **options) for op in (ours, alone)]
        torch.testing.assert_close(*(getattr(result, field) for result in results))


@scenario((2,))
def small_operators_are_solved_densely(mesh):
    p = mlp(mesh)
    f = p.call(funcgrad.objective, params=["2.*"])
    H = funcgrad.hessian_operator(f)
    matrix = funcgrad.hessian_operator(p.alone(funcgrad.objective, params=["2.*"])).to_dense()
    torch.testing.assert_close(H.to_dense(), matrix)
    torch.testing.assert_close(funcgrad.ravel(whole(funcgrad.diagonal(H).value)), matrix.diagonal())
    pairs = funcgrad.eigenpairs(H)
    vector = funcgrad.ravel(whole(pairs.vectors))
    torch.testing.assert_close(matrix @ vector, torch.linalg.eigvalsh(matrix)[-1] * vector)
    with pytest.raises(ValueError, match="cannot be saved"):
        H.save(io.BytesIO())
    with pytest.raises(ValueError, match="no derivative in V"):
        H @ {name: t.requires_grad_() for name, t in f.params.items()}


@scenario((2,))
def dropout_masks_are_those_of_one_matrix(mesh):
    p = mlp(mesh, lambda: nn.Sequential(nn.Tanh(), nn.Dropout(0.5)))
    f = p.call(funcgrad.objective)
    twice = whole(funcgrad.hvp(f, f.params, {name: torch.stack([v, v]) for name, v in p.v.items()}))
    assert all(torch.equal(*stack) for stack in twice.values())
    H = funcgrad.hessian_operator(f)
    ref.assert_close(whole(H @ p.sharded_v), whole(H @ p.sharded_v))


class Troubled(nn.Module):
    """It does `trouble(x)` on rank 0 alone."""

    trouble = staticmethod(lambda x: None)

    def forward(self, x):
        if dist.get_rank() == 0:
            Troubled.trouble(x)
        return x.tanh()


@scenario((3,))
@with_a_small_cache
def one_rank_falls_back_runs_out_of_memory_or_fails(mesh):
    p = mlp(mesh, Troubled)
    warns = pytest.warns(funcgrad.FallbackWarning) if dist.get_rank() == 0 else contextlib.nullcontext()
    with mock.patch.object(Troubled, "trouble", lambda x: x.sum().item()), warns:
        p.assert_clips()
    failures = [torch.OutOfMemoryError("out of memory")]

    def once(x):
        if failures and torch._C._functorch.is_functorch_wrapped_tensor(x):
            raise failures.pop()

    with mock.patch.object(Troubled, "trouble", once):
        p.assert_clips()
    assert dist.get_rank() or not failures
    f = p.call(funcgrad.objective)
    for call in (
        lambda: p.call(funcgrad.grad_moments),
        lambda: p.call(funcgrad.objective),
        lambda: funcgrad.hvp(f, f.params, p.sharded_v),
        lambda: funcgrad.hessian_operator(f),
    ):
        with (
            mock.patch.object(Troubled, "trouble", lambda x: 1 / 0),
            pytest.raises(Exception, match="division by zero"),
        ):
            call()
    p.assert_trains()


@scenario((2,), (2, 2))
def a_bad_argument_on_one_rank(mesh):
    p = mlp(mesh)
    p.options["verify"] = False
    _, H = assert_bad_arguments_raise_on_all_ranks(p, p.sharded_v)
    p.assert_equal(H @ p.sharded_v, p.product())
    p.assert_trains()


@scenario((3,), (2, 2))
def vectors_with_other_placements(mesh):
    p = mlp(mesh)
    H = funcgrad.hessian_operator(p.call(funcgrad.objective, verify=False))
    for make in (
        lambda t: distribute_tensor(t, mesh, [Replicate()] * mesh.ndim),
        lambda t: distribute_tensor(t, mesh, [Shard(t.ndim - 1)] * mesh.ndim),
        lambda t: DTensor.from_local(t / mesh.size(), mesh, [Partial("sum")] * mesh.ndim),
        lambda t: DTensor.from_local(t, mesh, [Partial("avg")] * mesh.ndim),
    ):
        p.assert_equal(H @ {name: make(t) for name, t in p.v.items()}, p.product())
    with pytest.raises(ValueError, match="redistribute"):
        H @ {name: DTensor.from_local(t, mesh, [Partial("max")] * mesh.ndim) for name, t in p.v.items()}


class ShortOfMemory(TorchDispatchMode):
    """It counts the new tensors with at least `size` entries, and fails to allocate those with these numbers."""

    def __init__(self, size, numbers):
        super().__init__()
        self.size, self.numbers, self.count = size, numbers, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        is_new = type(result) is torch.Tensor and not (func.is_view or func._schema.is_mutable or result.is_meta)
        if is_new and result.is_floating_point() and result.untyped_storage().nbytes() >= 8 * self.size:
            self.count += 1
            if self.count in self.numbers:
                raise torch.OutOfMemoryError("out of memory")
        return result


@scenario((3,))
@in_small_blocks
def a_rank_serves_the_others_without_memory_for_a_whole_weight(mesh):
    p = mlp(mesh, width=13)
    size = p.plain[2].weight.numel()
    rows = ref.loop_grads(p.plain, p.batch, p.forward)
    with ShortOfMemory(size, range(10**6)) if not p.data else contextlib.nullcontext():
        clipped = p.call(funcgrad.clipped_grad_sum, max_norm=math.inf)
        moments = p.call(funcgrad.grad_moments)
        f = p.call(funcgrad.objective)
        product = funcgrad.hvp(f, f.params, p.sharded_v)
    p.assert_equal(clipped.grads, {name: t.sum(0) for name, t in rows.items()})
    p.assert_equal(moments.variance, {name: t.var(0) for name, t in rows.items()})
    p.assert_equal(product, p.product())


@scenario((2,))
def wherever_memory_runs_out_all_ranks_succeed_or_all_raise(mesh):
    p = mlp(mesh, width=8)
    p.data = p.data[:1]
    f = p.call(funcgrad.objective, verify=False)
    H, flat = funcgrad.hessian_operator(f), funcgrad.ravel(p.v)
    by_column = {name: distribute_tensor(t, mesh, [Shard(t.ndim - 1)]) for name, t in p.v.items()}
    point = whole(f.params)
    for call in (
        lambda: p.call(funcgrad.grad_moments, verify=False).variance,
        lambda: (H + H) @ flat,
        lambda: H @ by_column,
        lambda: torch.func.grad(f)(point),
        lambda: funcgrad.spectral_density(H, steps=2, probes=1, generator=seeded()).nodes,
    ):
        with ShortOfMemory(16, ()) as counter:
            expected = call()
        count = on_all_ranks(counter.count)[1]
        failures = []
        for number in {1, 2, 3, count // 2, count - 1, count}:
            try:
                with ShortOfMemory(16, [number] if dist.get_rank() else []):
                    found = call()
            except RuntimeError as error:
                assert "out of memory" in str(error)
                failures.append(number)
            else:
                ref.assert_close(whole(found), whole(expected))
        assert failures and on_all_ranks(failures) == [failures] * 2


@scenario((2, 2))
def wrong_sums_fail_verification(mesh):
    p = mlp(mesh)
    all_reduce = dist.all_reduce

    def without_sums_over_replicas(tensor, op=dist.ReduceOp.SUM, group=None):
        if op != dist.ReduceOp.SUM or group is not mesh.get_group(0):
            all_reduce(tensor, op, group)

    faults = (
        mock.patch.object(collectives.Mesh, "reduce_scatter", lambda self, pieces: None),
        mock.patch.object(dist, "all_reduce", without_sums_over_replicas),
    )
    for fault in faults:
        for function in functools.partial(funcgrad.clipped_grad_sum, max_norm=0.1), funcgrad.grad_moments:
            with fault, pytest.raises(funcgrad.TransformError, match="by the samples' gradients themselves"):
                p.call(function)
    with mock.patch.object(Troubled, "trouble", lambda x: 1 / 0), pytest.raises(Exception, match="division by zero"):
        mlp(mesh, Troubled).call(funcgrad.grad_moments)
    p.assert_clips()


@scenario((2,))
def training_goes_on_after_an_evaluation(mesh):
    p = mlp(mesh)
    p.model.predict = functools.partial(nn.Sequential.forward, p.model)
    register_fsdp_forward_method(p.model, "predict")
    with torch.no_grad():
        p.model(p.batch[0])
    state = lambda: [(type(m), *map(id, m.parameters()), *m._forward_pre_hooks.values()) for m in p.model.modules()]
    before = state()
    expected = p.alone(funcgrad.per_sample_norms)[p.mine]
    torch.testing.assert_close(p.call(funcgrad.per_sample_norms, forward=lambda m, b: m.predict(b[0])), expected)
    f = p.call(funcgrad.objective)
    ref.assert_close(whole(funcgrad.hvp(f, f.params, p.sharded_v)), p.product())
    assert state() == before and all(parameter.grad is None for parameter in p.model.parameters())
    p.assert_trains()
    p.forward(p.plain, p.batch).backward()
    for model in p.model, p.plain:
        torch.optim.SGD(model.parameters(), lr=0.5).step()
    p.assert_equal(funcgrad.hvp(f, f.params, p.sharded_v), p.product())


@scenario((2,))
@with_a_small_cache
def little_is_whole_at_once(mesh):
    """Also during verification, which still finds a model that acts on how it is run."""
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(16, 16), nn.Tanh())))
    p = Problem(mesh, model, (torch.randn(7, 16), torch.randint(16, (7,))), F.cross_entropy)
    storages, most = weakref.WeakSet(), [0]
    gather = shards.Sharding._gather

    def counted(sharding, shard, dtype, whole):
        gather(sharding, shard, dtype, whole)
        if whole is not None:
            storages.add(whole.untyped_storage())
        most[0] = max(most[0], sum(storage.nbytes() for storage in storages))

    with mock.patch.object(shards.Sharding, "_gather", counted):
        p.assert_clips()
        p.assert_hvp()
    assert 0 < most[0] <= 4 * p.plain[0].weight.nbytes
    p.model[1].forward = lambda x: x.tanh() * (2 if torch._C._functorch.is_functorch_wrapped_tensor(x) else 1)
    with pytest.warns(funcgrad.FallbackWarning, match="computes something else"):
        norms = p.call(funcgrad.per_sample_norms, verify=True)
    torch.testing.assert_close(norms, p.alone(funcgrad.per_sample_norms)[p.mine])


@scenario((2,))
def what_is_not_covered_is_refused(mesh):
    p = mlp(mesh)
    f = p.call(funcgrad.objective)
    for function in funcgrad.kfac_operator, funcgrad.diagonal_operator, funcgrad.empirical_fisher_operator:
        with pytest.raises(ValueError, match="FSDP2"):
            function(f)
    with pytest.raises(ValueError, match=r"FSDP2.*create_graph"):
        funcgrad.hvp(f, f.params, p.sharded_v, create_graph=True)
    with pytest.raises(ValueError, match="is a DTensor"):
        funcgrad.hvp(lambda params: 2 * f(params), f.params, p.sharded_v)
    H = funcgrad.hessian_operator(f)
    with pytest.raises(ValueError, match="FSDP2"):
        funcgrad.jit(lambda v: H @ v)(funcgrad.ravel(p.v))
    with pytest.raises(ValueError, match="FSDP2"):
        funcgrad.jit(lambda batch: funcgrad.per_sample_norms(p.model, batch), p.model)(p.batch)
    p.assert_trains()
    with pytest.raises(ValueError, match=r"0\.weight is offloaded"):
        mlp(mesh, offload_policy=CPUOffloadPolicy(pin_memory=False)).call(funcgrad.per_sample_norms)
    both = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(nn.Sequential(nn.Linear(4, 2)), both["tensor"], {"0": RowwiseParallel()})
    with pytest.raises(ValueError, match=r"0\.weight is under tensor parallelism"):
        funcgrad.per_sample_norms(fully_shard(model, mesh=both["data"]), p.batch)
