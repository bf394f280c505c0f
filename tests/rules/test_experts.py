"""The grouped product and the histogram of a mixture of experts."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.func import vmap

import funcgrad
from funcgrad._factors.factors import Experts
from tests import references as ref
from tests.compositions import compose, subsets
from tests.references import assert_close
from tests.samples.reductions import check_reductions


def by_rows(x, matrices, sizes):
    groups = (torch.arange(len(x))[:, None] >= sizes.cumsum(0)).sum(1)
    return (x[:, None] @ matrices[groups])[:, 0]


def grouped(x, matrices, sizes):
    return torch._grouped_mm(x, matrices, offs=sizes.cumsum(0, dtype=torch.int32))


@pytest.mark.parametrize("steps", [("jvp",), ("grad", "vmap"), ("grad", "jvp"), ("grad", "jvp", "vmap")], ids="-".join)
def test_grouped_mm(steps):
    args = torch.randn(5, 4), torch.randn(3, 8, 4).mT, torch.tensor([2, 0, 3])
    for batched in subsets(3, steps):
        with funcgrad.composable():
            found = compose(grouped, args, steps, batched)
        assert_close(found, compose(by_rows, args, steps, batched))


@given(st.integers(2, 300), st.integers(0, 1000))
def test_histogram_of_experts(experts, seed):
    chosen = torch.randint(-1, experts + 1, (2, 400), generator=torch.Generator().manual_seed(seed)).float()
    count = lambda chosen: torch.histc(chosen, bins=experts, min=0, max=experts - 1)
    with funcgrad.composable():
        found = vmap(count)(chosen)
    assert torch.equal(found, torch.stack([count(row) for row in chosen]))


@pytest.fixture
def mixture():
    """Torch's kernel takes no float64."""
    if torch.__version__ < "2.11":
        warnings.simplefilter("ignore", funcgrad.FallbackWarning)  # There transformers reads the tensors' addresses.
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=30, num_hidden_layers=1, num_local_experts=4, initializer_range=0.3, **sizes
    )
    model = transformers.MixtralForCausalLM(config)
    eager = copy.deepcopy(model).double()
    model.set_experts_implementation("grouped_mm")
    eager.set_experts_implementation("eager")
    return model, eager, (torch.randint(30, (3, 6)),)


def own_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[0]).loss


def in_float32(named):
    return {name: t.float() for name, t in named.items()}


@pytest.mark.float32
@pytest.mark.parametrize("is_ragged", [False, True])
def test_experts_have_factors(mixture, is_ragged):
    model, eager, (ids,) = mixture
    items = [(row[None, : 6 - is_ragged * i],) for i, row in enumerate(ids)]
    grads = [ref.gradient(eager, item, own_loss) for item in items]
    sample_grads = in_float32({name: torch.stack([grad[name] for grad in grads]) for name in grads[0]})
    with mock.patch.object(Experts, "write", autospec=True, side_effect=Experts.write) as write:
        assert_close(funcgrad.per_sample_grads(model, funcgrad.Samples(items), forward=own_loss), sample_grads, 1e-4)
    assert {call.args[1].shape[1:] for call in write.call_args_list} == {(4, 16, 16), (4, 16, 8)}
    check_reductions(model, funcgrad.Samples(items), sample_grads, 1e-4, forward=own_loss)


@pytest.mark.float32
def test_products_of_experts_run_in_forward_mode(mixture):
    model, eager, batch = mixture
    f = funcgrad.objective(model, batch, forward=own_loss)
    v = ref.direction(f.params)
    expected = in_float32(ref.double_backward(eager, batch, {name: t.double() for name, t in v.items()}, own_loss))
    assert_close(funcgrad.hvp(f, f.params, v), expected, 1e-4)


@pytest.mark.float32
@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_grouped_experts_have_the_kronecker_block_of_looped_ones(is_transposed, corrected):
    def stack(m):
        return m.experts.mT if is_transposed else m.experts

    def by_groups(m, x):
        return torch.stack([grouped(own, stack(m), torch.tensor([2, 1, 3])) for own in x]).tanh()

    def by_loop(m, x):
        return torch.cat([own @ stack(m)[i] for i, own in enumerate(x.split([2, 1, 3], 1))], 1).tanh()

    def matrix(forward):
        f = funcgrad.objective(ref.Lambda(forward, experts=experts), batch, torch.nn.MSELoss())
        op = funcgrad.kfac_operator(f, fisher="exact", corrected=corrected)
        assert op.forms == {"experts": "kronecker"}
        return op.to_dense()

    experts = torch.nn.Parameter(0.3 * torch.randn((3, 8, 4) if is_transposed else (3, 4, 8)))
    batch = torch.randn(9, 6, 4), torch.randn(9, 6, 8)
    assert_close(matrix(by_groups), matrix(by_loop), 1e-3)


@pytest.mark.float32
def test_a_mixture_has_kronecker_blocks(mixture):
    model, eager, batch = mixture
    op = funcgrad.kfac_operator(funcgrad.objective(model, batch, forward=own_loss), fisher="empirical")
    assert [form for name, form in op.forms.items() if "experts" in name] == ["kronecker"] * 2
    sample_grads = funcgrad.ravel(ref.loop_grads(eager, batch, own_loss), start_dim=1)
    assert_close(funcgrad.trace(op).value, sample_grads.square().sum(1).mean().float(), 1e-4)
