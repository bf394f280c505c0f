"""What only a real GPU can show."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import funcgrad
from funcgrad._runtime import memory
from tests import references as ref

pytestmark = pytest.mark.only_on("cuda")


@pytest.fixture
def nccl(accelerator, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_group_under_nccl_needs_no_set_device(nccl):
    """The model is on the last GPU, and the current one is the first."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    model, (x,) = ref.sandwich(torch.tanh)
    v = ref.direction(ref.trainable(model))
    expected = ref.double_backward(model, (x,), v)
    f = funcgrad.objective(model.to(device), (x.to(device),), forward=ref.bowl, group=nccl)
    v = {name: t.to(device) for name, t in v.items()}
    for product in (funcgrad.hvp(f, f.params, v), funcgrad.hessian_operator(f) @ v):
        ref.assert_close({name: t.cpu() for name, t in product.items()}, expected)
    assert torch.cuda.current_device() == 0


@pytest.mark.float32
def test_the_memory_fraction_bounds_what_is_free(accelerator):
    total = torch.cuda.mem_get_info(accelerator)[1]
    model = nn.Linear(1024, 1024, device=accelerator)
    batch = torch.randn(512, 1024, device=accelerator), torch.randint(1024, (512,), device=accelerator)
    torch.cuda.set_per_process_memory_fraction(2**30 / total)
    try:
        assert memory.free_bytes(accelerator) <= 2**30
        with pytest.raises(MemoryError, match="GiB free"):
            funcgrad.per_sample_grads(model, batch)
        assert funcgrad.per_sample_norms(model, batch).shape == (512,)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
