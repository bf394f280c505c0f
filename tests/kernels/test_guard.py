"""When the kernels run, and what happens when they fail. `test_without_a_gpu` runs these in the interpreter."""

import pytest
import torch

import funcgrad
from funcgrad import FallbackWarning, attention
from funcgrad._primitives import triton_use
from funcgrad._primitives.attention_triton import launch, selection
from tests.primitives.blocks import plain_attention
from tests.references import assert_close

pytestmark = [pytest.mark.float32, pytest.mark.only_on("cuda", "cpu")]


def assert_tangent_is_right(device, features=16):
    q, k, v = torch.randn(3, 1, 9, features)
    tangent = lambda fn, q, k, v: torch.func.jvp(lambda q: fn(q, k, v), (q,), (k,))[1]
    actual = tangent(attention, *(t.to(device) for t in (q, k, v)))
    assert_close(actual.cpu(), tangent(plain_attention, q, k, v), 1e-5)


def chosen_tilings():
    return [chosen.tiling for chosen in triton_use._launches.values()]


@pytest.fixture
def one_tile(device, monkeypatch):
    """The interpreter takes about as long for a large tile as for a small one."""
    if device.type == "cpu":
        monkeypatch.setattr(selection, "candidates", lambda configuration: [launch.Tiling(256, 256, 4, 1)])


def test_a_configuration_has_one_self_test_which_draws_nothing(device, first_use, one_tile, stages):
    for _ in range(2):
        assert_tangent_is_right(device)
    assert first_use == ["pushforward"] and stages == ["pushforward"] * 3
    triton_use._launches.clear()
    q = torch.ones(1, 9, 16, device=device)
    before = torch.get_rng_state()
    torch.func.jvp(attention, (q, q, q), (q, q, q))
    assert len(first_use) == 2 and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(("rows", "columns"), [(1, 9), (9, 1)])
def test_a_length_of_one_has_a_self_test_of_its_own(device, first_use, rows, columns):
    def product(fn, q, k):
        return torch.func.jvp(torch.func.grad(lambda k: fn(q, k, k).square().sum()), (k,), (k,))[1]

    q, k = torch.randn(1, rows, 16).half(), torch.randn(1, columns, 16).half()
    actual = product(attention, q.to(device), k.to(device))
    assert_close(actual.cpu().double(), product(plain_attention, q.double(), k.double()), 5e-3)
    assert "curvature" in first_use
    lengths = {(case.has_one_row, case.has_one_column) for case in triton_use._launches}
    assert lengths == {(rows == 1, columns == 1)}


def test_a_float32_mask_beside_half_precision(device, first_use, stages):
    q, alibi = torch.randn(1, 9, 16).half(), 0.7 * torch.arange(9.0)
    tangent = lambda fn, q, mask: torch.func.jvp(lambda q: fn(q, q, q, mask), (q,), (q,))[1]
    actual = tangent(attention, q.to(device), (alibi + 3000).to(device))
    assert_close(actual.cpu().double(), tangent(plain_attention, q.double(), alibi.double()), 5e-3)
    assert "pushforward" in stages


def test_a_wrong_kernel_never_sees_the_users_tensors(device, first_use, one_tile, monkeypatch):
    right = launch.TritonAttention.pushforward
    monkeypatch.setattr(launch.TritonAttention, "pushforward", lambda *arguments: [1.001 * right(*arguments)[0]])
    with pytest.warns(FallbackWarning, match="pushforward .* failed .* differs .* by 1.0e-03") as caught:
        for _ in range(2):
            assert_tangent_is_right(device)
    assert sum(warning.category is FallbackWarning for warning in caught) == len(first_use) == 1


def test_kernels_that_do_not_compile_give_one_warning(device, first_use, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(launch.TritonAttention, "launch", broken)
    with pytest.warns(FallbackWarning, match="(?s)Failed to find C compiler.*use_triton") as caught:
        for features in (16, 32, 16):
            assert_tangent_is_right(device, features)
    assert sum(warning.category is FallbackWarning for warning in caught) == 1


def test_tilings_that_do_not_fit_are_passed_over(device, first_use, monkeypatch):
    from triton.runtime.errors import OutOfResources

    fitting = launch.TritonAttention.launch

    def on_a_small_chip(call, *arguments):
        if call.tiling.held > 32:
            raise OutOfResources(2, 1, "shared memory")
        fitting(call, *arguments)

    monkeypatch.setattr(launch.TritonAttention, "launch", on_a_small_chip)
    assert_tangent_is_right(device)
    assert [tiling.held for tiling in chosen_tilings()] == [32]


def test_running_out_of_memory_is_no_fault_of_the_kernel(device, stages, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(launch.TritonAttention, "empty", full)
        assert_tangent_is_right(device)
    assert_tangent_is_right(device)
    assert "pushforward" in stages


def test_the_switch(device, stages, monkeypatch):
    with funcgrad.use_triton(False):
        assert_tangent_is_right(device)
    monkeypatch.setenv("FUNCGRAD_TRITON", "0")
    assert_tangent_is_right(device)
    assert not stages
    with funcgrad.use_triton(True):
        assert_tangent_is_right(device)
    assert "pushforward" in stages
    with pytest.raises(TypeError, match="True or False"):
        funcgrad.use_triton("off")


def test_kernels_go_on_from_a_forward_pass_by_blocks(device, stages):
    q, k, v = (t.to(device).requires_grad_() for t in torch.randn(3, 1, 9, 16))
    with funcgrad.use_triton(False):
        loss = attention(q, k, v, dropout_p=0.3).square().sum()
        expected = torch.autograd.grad(loss, (q, k, v), retain_graph=True)
    assert_close(torch.autograd.grad(loss, (q, k, v)), expected, 1e-5)
    assert set(stages) == {"forward", "pullback"}


def test_a_learned_query_is_no_reason_for_the_blocks(device, stages):
    q, k = torch.randn(2, 1, 9, 16, device=device)
    with torch.no_grad():
        found = attention(torch.nn.Parameter(q), k, k[..., :8])
    assert_close(found.cpu(), plain_attention(q.cpu(), k.cpu(), k.cpu()[..., :8]), 1e-5)
    assert "forward" in stages


def test_a_tracer_gets_the_blocks(device, stages):
    """It would record the kernels' empty outputs, and not what fills them."""
    from torch.fx.experimental.proxy_tensor import make_fx

    q, other = torch.randn(2, 1, 9, 16, device=device)
    traced = make_fx(lambda q: attention(q, q, q[..., :8]))(q)
    assert not stages
    assert_close(traced(other).cpu(), plain_attention(other.cpu(), other.cpu(), other.cpu()[..., :8]), 1e-5)


def joined_heads_tangent(fn, x):
    def joined_heads(x):
        q = x.view(9, 2, 16).transpose(0, 1)
        return fn(q, q, q).transpose(0, 1).flatten(1)

    return torch.func.jvp(joined_heads, (x,), (x.cos(),))[1]


def test_jit_replays_the_kernels_at_any_address_and_follows_the_switch(
    device, first_use, one_tile, stages, monkeypatch
):
    jitted = funcgrad.jit(lambda x: joined_heads_tangent(attention, x))

    def assert_is_right(offset):
        x = torch.randn(300, device=device)[offset : offset + 288]
        assert_close(jitted(x).cpu(), joined_heads_tangent(plain_attention, x.cpu()), 1e-5)

    for _ in range(2):
        assert_is_right(0)
    stages.clear()
    with monkeypatch.context() as patch:
        patch.setattr(triton_use, "can_run_on", lambda *case: pytest.fail("the function itself ran"))
        for offset in (0, 1):
            assert_is_right(offset)
    assert stages == ["pushforward"] * 2
    with funcgrad.use_triton(False):
        assert_is_right(0)
    assert len(stages) == 2


@pytest.mark.only_on("cuda")
def test_large_inputs_get_the_fastest_tiling_unless_bits_must_repeat(device, first_use, monkeypatch):
    q = torch.randn(32, 2048, 64, device=device, dtype=torch.bfloat16)
    slow, fast = launch.Tiling(16, 16, 4, 1), launch.Tiling(64, 64, 4, 2)
    monkeypatch.setattr(selection, "candidates", lambda *case: [slow, fast])
    torch.func.jvp(attention, (q, q, q), (q, q, q))
    assert chosen_tilings() == [fast] and first_use == ["pushforward"] * 2
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    torch.func.jvp(attention, (q, q, q), (q, q, q))
    assert chosen_tilings() == [fast, slow]
