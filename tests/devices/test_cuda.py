"""What only a real GPU can show."""

import copy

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


@pytest.fixture(params=["cudnn", "cudnn and matmul"])
def tf32(request, accelerator):
    """The first is torch's default."""
    torch.backends.cuda.matmul.allow_tf32 = "matmul" in request.param
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        yield
    torch.backends.cuda.matmul.allow_tf32 = False


# Each is too large to be written out with the small ones. The shapes are those of one sample's input.
WIDE_LAYERS = {
    "one term": (lambda: nn.Linear(2048, 2048), (2048,)),
    "few terms": (lambda: nn.Linear(2048, 2048), (32, 2048)),
    "many terms": (lambda: nn.Linear(2048, 2048), (2048, 2048)),
    "few positions": (lambda: nn.Conv2d(512, 512, 3, padding=1), (512, 4, 4)),
    "many positions": (lambda: nn.Conv2d(512, 512, 3, padding=1), (512, 48, 48)),
}


@pytest.mark.float32
@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("name", WIDE_LAYERS)
@pytest.mark.parametrize("rounds_up", [False, True])
def test_the_clipping_bound_holds_under_tf32(name, rounds_up, accelerator):
    make, shape = WIDE_LAYERS[name]
    model = make().to(accelerator)
    for limit in torch.linspace(1, 2, 12).tolist():
        x, g = torch.randn(2, 1, *shape, device=accelerator)
        if rounds_up:
            # All entries have the same digits, so that their roundings add up.
            x, g = x.sign() * 1.0005, g.sign() * 1.0005
        grads = funcgrad.clipped_grad_sum(model, (x, g), lambda y, g: (y * g).sum(), max_norm=limit).grads
        assert 0.995 * limit < funcgrad.ravel(grads).double().norm() <= limit


@pytest.mark.float32
@pytest.mark.usefixtures("tf32")
def test_checks_and_solvers_allow_for_tf32(accelerator):
    """Its rounding is no reason to fall back, to refuse, or to go on iterating."""
    layers = nn.Conv2d(16, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Tanh(), nn.Flatten(), nn.Linear(1024, 16)
    model, batch = nn.Sequential(*layers).to(accelerator), (torch.randn(32, 16, 8, 8, device=accelerator),)
    exact, exact_batch = copy.deepcopy(model).double(), (batch[0].double(),)
    rows = funcgrad.per_sample_grads(model, batch, forward=ref.bowl)
    ref.assert_close({name: t.double() for name, t in rows.items()}, ref.loop_grads(exact, exact_batch), 1e-2)
    assert funcgrad.check(model, batch, forward=ref.bowl).ok

    op = funcgrad.hessian_operator(funcgrad.objective(model, batch, forward=ref.bowl))
    top = funcgrad.eigenpairs(op, 1)
    b = top.vectors[:, 0] + torch.randn_like(top.vectors[:, 0]) / 300
    x = funcgrad.solve(op.damped(2 * top.values.item()), b).x

    def exact_product(v):
        return funcgrad.ravel(
            ref.double_backward(exact, exact_batch, funcgrad.unravel(v.double(), ref.trainable(exact)))
        )

    ref.assert_close(exact_product(top.vectors[:, 0]), (top.values * top.vectors[:, 0]).double(), 2e-2)
    ref.assert_close(exact_product(x) + 2 * top.values * x, b.double(), 2e-2)
