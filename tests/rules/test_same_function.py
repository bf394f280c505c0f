"""Under the rules a call means what it means in plain torch, however it is spelled."""

import ast
import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from funcgrad._rules import dropped_arguments, registry
from funcgrad._torch import canonical_arguments
from tests import references as ref

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|mismatched|enable_nested_tensor|performance drop)")


def assert_both_calls_agree(model, batch, forward=ref.bowl):
    sample_grads = funcgrad.per_sample_grads(model, batch, forward=forward)
    ref.assert_close(sample_grads, ref.loop_grads(model, batch, forward))
    f, v = funcgrad.objective(model, batch, forward=forward), ref.direction(ref.trainable(model))
    ref.assert_close(funcgrad.hvp(f, f.params, v), ref.differences(model, batch, v, forward), 1e-6)


INDEX, MASK = torch.tensor([[0, 0, 1, 3]]), torch.tensor([True, False, True, False])
SPELLINGS = {
    "norm": lambda h: h / torch.linalg.norm(h, axis=-1, keepdims=True),
    "vector_norm": lambda h: h / torch.linalg.vector_norm(x=h, ord=2, axis=1, keepdims=True),
    "matrix_norm": lambda h: h * torch.linalg.matrix_norm(input=h[:, None], keepdims=False)[:, None],
    "pow": lambda h: torch.pow(input=h, exponent=2) + torch.pow(self=2, exponent=h),
    "mul": lambda h: torch.mul(x1=h, x2=h).mul(other=2),
    "logaddexp": lambda h: torch.logaddexp(x1=h, x2=-h),
    "clip": lambda h: torch.clip(input=h, max=0.5).sin(),
    "cumprod": lambda h: torch.cumprod(a=h, axis=1),
    "roll": lambda h: torch.roll(input=h, shifts=1, dims=1),
    "matmul": lambda h: torch.matmul(input=h, other=torch.ones(4, 4)).sin(),
    "linear": lambda h: F.linear(weight=torch.ones(4, 4), input=h).sin(),
    "scatter_reduce": lambda h: h.scatter_reduce(axis=1, index=INDEX.expand_as(h), src=h, reduce="prod"),
    "masked_scatter": lambda h: h.masked_scatter(source=h[:, :2].sin(), mask=MASK),
    "where": lambda h: torch.where(condition=MASK, input=h, other=h.sin()),
    "layer_norm": lambda h: torch.layer_norm(input=h, normalized_shape=[4], eps=0.1),
    "eigvalsh": lambda h: torch.linalg.eigvalsh(input=torch.diag_embed(h), UPLO="U"),
    "l1_loss": lambda h: F.l1_loss(h.sin(), h, reduction="none", weight=torch.arange(4.0).expand_as(h)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_keywords_and_numpy_names(name):
    assert_both_calls_agree(*ref.sandwich(SPELLINGS[name]))


def test_every_rule_takes_the_arguments_of_its_operator():
    refused = []
    for func, rules in registry.BUILT_IN.items():
        is_bound_in_c = inspect.isbuiltin(func) or inspect.ismethoddescriptor(func)
        if not (is_bound_in_c and canonical_arguments.signatures(func)):
            continue
        operator = getattr(torch.ops.aten, func.__name__)
        for overload, (positional, keywords) in zip(operator.overloads(), canonical_arguments.signatures(func)):
            # Python cannot call the overloads that torch has generated.
            for rule in () if torch.Tag.generated in getattr(operator, overload).tags else rules:
                try:
                    inspect.signature(rule).bind(*positional, **dict.fromkeys(keywords))
                except TypeError as error:
                    refused.append(f"{func.__name__}.{overload}: {error}")
    assert refused == []


ASSIGNMENTS = ast.Assign, ast.AnnAssign


def forgets_an_argument(function):
    """Whether its source neither passes one to `handle_torch_function` nor reads it in an assignment before that."""
    arguments = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for call in ast.walk(function):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("handle_torch_function"):
            before = [
                node for node in ast.walk(function) if isinstance(node, ASSIGNMENTS) and node.lineno < call.lineno
            ]
            parts = [call.args[0], *call.args[2:], *call.keywords, *before]
            if arguments - {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}:
                return True
    return False


def test_no_other_function_of_torchs_drops_an_argument():
    forgetful = set()
    for module in ("torch.nn.functional", "torch.functional", "torch._tensor", "torch.nn.init", "torch.autograd"):
        for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
            if isinstance(node, ast.FunctionDef) and node.name[0] != "_" and forgets_an_argument(node):
                forgetful.add(node.name)
    assert forgetful <= {func.__name__ for func in dropped_arguments.DROP_ARGUMENTS}


PADDINGS = {
    "at the end": [[0, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 1]],
    "at the start": [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]],
}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("held", ["frozen", "under no_grad", "trained"])
@pytest.mark.parametrize("options", [{}, {"norm_first": True}, {"bias": False}], ids=str)
def test_an_encoder_in_eval_mode(padding, held, options):
    """Torch's inference path gives zeros at padded places, and its ordinary path does not."""
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True, activation="gelu", **options)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4)).requires_grad_(held != "frozen")

    def run(m, x, is_padded):
        with torch.set_grad_enabled(held != "under no_grad"):
            features = m.encoder(x, src_key_padding_mask=is_padded)
        return m.head(features.mean(1)).sin()

    model = ref.Lambda(run, encoder=encoder, head=nn.Linear(4, 1)).eval()
    batch = torch.randn(3, 4, 4), torch.tensor(PADDINGS[padding]).bool()
    ref.assert_close(funcgrad.per_sample_grads(model, batch, forward=ref.bowl), ref.loop_grads(model, batch))
    with funcgrad.composable():
        output = model(*batch)
    ref.assert_close(output, model(*batch))


def test_a_frozen_layer_takes_a_float_mask_as_its_kernel_does():
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True).eval().requires_grad_(False)
    x, mask = torch.randn(2, 3, 4), torch.randn(3, 3).triu(1)
    with funcgrad.composable():
        output = layer(x, mask)
    ref.assert_close(output, layer(x, mask))
