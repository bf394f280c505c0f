import torch
import torch.nn.functional as F

from funcgrad._torch import grad_mode
from tests.references import assert_close


def uses_every_listed_node(x):
    image, index = x.view(1, 1, 4, 4), torch.tensor([0, 2, 2, 1])
    top = x.abs().detach() + 1
    unary = [
        torch.sin,
        torch.cos,
        torch.exp,
        torch.tanh,
        torch.sigmoid,
        torch.neg,
        F.relu,
        F.leaky_relu,
        F.gelu,
        F.softplus,
    ]
    parts = [
        *(fn(x) for fn in unary),
        *((x + top).log(), (x + top).sqrt(), (x + top).rsqrt(), x**3, 1 - x, x - x.T, x / (x + top), x[...], x.clone()),
        *(x.to(torch.float32).double(), x.t().reshape(-1), x[:1].expand(4, 4), x.permute(1, 0), x.transpose(0, 1)),
        *(x[None].squeeze(), x[1], *x.split(2), *x.split([1, 3]), *x.unbind(), torch.cat([x, x]), torch.stack([x, x])),
        *(x[index], x.index_select(0, index), x.gather(0, index[None]), F.embedding(index, x), F.pad(x, (1, 1))),
        *(torch.where(x > 0, x, x * x), x.masked_fill(x > 0, 0), x.sum(0), x.mean(0), x.softmax(0)),
        *(x @ x, torch.addmm(x, x, x), x[None] @ x[None], torch.baddbmm(x, x[None], x[None]), F.conv2d(image, image)),
        *(F.cross_entropy(x, index), F.cross_entropy(x.view(1, 4, 2, 2), index.view(1, 2, 2))),
        *(F.avg_pool2d(image, 2), F.adaptive_avg_pool2d(image, 3), F.max_pool2d(image, 2)),
        torch.ops.aten._reshape_alias(x, (16,), (1,)),
    ]  # fmt: skip
    return sum((part + 0.3).sin().sum() for part in parts)


def test_listed_nodes_need_no_graph_under_forward_mode():
    x, v = torch.randn(2, 4, 4)
    loss = uses_every_listed_node(x.clone().requires_grad_())
    names, pending = set(), [loss.grad_fn]
    while pending:
        names.add(grad_mode._SUFFIX.sub("", (node := pending.pop()).name()))
        pending += [child for child, _ in node.next_functions if child]
    assert names == grad_mode.SAME_IN_BOTH_MODES - {"Apply"}

    def product(create_graph):
        gradient = lambda x: torch.func.vjp(uses_every_listed_node, x)[1](torch.ones(()), create_graph=create_graph)
        return torch.func.jvp(gradient, (x,), (v,))[1]

    assert grad_mode.ignores_grad_mode([loss])
    assert_close(product(False), product(True))
    assert not grad_mode.ignores_grad_mode([x.clone().requires_grad_().det().sin()])
