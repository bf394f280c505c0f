"""What funcgrad asks of a device, counted on the stand-in: kernel launches, and waits of the host."""

import pytest
import torch
import torch.distributed as dist

import funcgrad
from benchmarks import gradients, large_workloads, machine, reductions, roofline, workloads
from funcgrad._runtime.ranks import checksum

pytestmark = [pytest.mark.float32, pytest.mark.only_on("standin"), pytest.mark.usefixtures("workloads_on_device")]


@pytest.fixture
def workloads_on_device(accelerator, monkeypatch):
    monkeypatch.setattr(machine, "device", accelerator)


def cost(call):
    """That of the second call, as the first also verifies."""
    from tests import standin

    call()
    return standin.cost_of(call)


def of_depth(depth):
    return workloads.language_model(4, 8, 16, width=8, heads=2, depth=depth)


def test_a_clipped_sum_of_a_small_step():
    work = workloads.thin()
    ours = cost(reductions.our_sum(work))
    assert ours.waits <= 1
    assert ours.launches <= 2.5 * cost(gradients.backward(work)).launches


def test_a_product_with_long_attention():
    from tests import standin

    work = workloads.gpt_long()
    halved = work._replace(batch=tuple(t[:, :1024] for t in work.batch))
    with standin.dry_run():
        long, half = (standin.cost_of(roofline.our_hvp(each)) for each in (work, halved))
        assert long.launches <= 12 * standin.cost_of(gradients.backward(work)).launches
    assert long.peak_bytes <= 2.2 * half.peak_bytes


def peaks_of_a_dry_run(workload, **sizes):
    """In GiB: of a backward pass, and of a clipped sum beyond its float32 result."""
    with roofline.dry_run():
        work = roofline.built(workload, **sizes)
        backward, clipped = (
            roofline.counted(work, roofline.CALLS[name])[1] for name in ("backward", "clipped_grad_sum")
        )
    return backward, clipped - 4 * sum(p.numel() for p in work.model.parameters()) / 2**30


def test_the_memory_of_a_clipped_sum_on_a_billion_parameters():
    backward, clipped = peaks_of_a_dry_run(large_workloads.llama)
    assert clipped <= 1.5 * backward


def test_factors_that_are_larger_than_their_rows_are_not_kept():
    def long_sequences():
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(12)))
        return large_workloads.LargeWorkload(model, tuple(torch.empty(2, 4, 16384, 64)), torch.nn.functional.mse_loss)

    backward, clipped = peaks_of_a_dry_run(long_sequences)
    assert clipped <= 1.2 * backward


@pytest.mark.parametrize("build", [funcgrad.hessian_operator, funcgrad.ggn_operator])
def test_the_waits_of_an_operators_set_up_do_not_grow_with_the_tensors(build):
    def waits(depth):
        work = of_depth(depth)
        return cost(lambda: build(funcgrad.objective(*work))).waits

    assert waits(4) <= waits(1)


def test_sketches_keep_their_hashes_on_the_device():
    def uploads(depth):
        work = of_depth(depth)
        return cost(lambda: funcgrad.projected_grads(*work, dim=16)).uploads

    assert uploads(4) <= uploads(1)


def test_a_checksum_waits_once(accelerator):
    tensors = [torch.randn(3, 4, device=accelerator) for _ in range(50)]
    spent = cost(lambda: checksum(tensors))
    assert spent.waits == 1 and spent.launches < 10


@pytest.fixture
def group(monkeypatch):
    """A group of one, whose sums stay as they are. gloo does not take the stand-in's tensors."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, op=None, group=None: None)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_the_waits_of_a_product_over_a_group_do_not_grow_with_the_tensors(group):
    def waits(depth):
        f = funcgrad.objective(*of_depth(depth), group=group)
        op = funcgrad.hessian_operator(f)
        return cost(lambda: op @ f.params).waits, cost(lambda: funcgrad.hvp(f, f.params, f.params)).waits

    assert waits(4) == waits(1)
