"""The torch calls that can be sites. The rules for most of them are in the files named `*_sites.py`."""

import functools

import torch
from torch import Tensor

from funcgrad._factors import affine_sites, convolution_sites, matmul_sites, views
from funcgrad._factors.factors import Embedding
from funcgrad._factors.sites import RuleResult, SiteRules, Sites, is_plain
from funcgrad._rules.registry import built_in
from funcgrad._rules.scope import Rule, TorchFunction


def _embedding(
    sites: Sites,
    func: TorchFunction,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> RuleResult:
    view = sites.view(weight)
    if view is None or scale_grad_by_freq or not (view.is_like_parameter and is_plain(indices)):
        return NotImplemented
    output = built_in(func, view.twin(), indices, padding_idx)
    return sites.record(output, (view, indices, functools.partial(Embedding, padding_idx=padding_idx)))


_RULES: SiteRules = {
    Sites.follow: [*views.VIEWS, *views.COPIES],
    Sites.forget: [Tensor.register_hook, Tensor.retain_grad],
    _embedding: [torch.embedding],
}
_RULES |= matmul_sites.RULES | convolution_sites.RULES | affine_sites.RULES


def rules_of(sites: Sites) -> dict[TorchFunction, Rule]:
    """The rules that fill these sites."""
    return {func: functools.partial(rule, sites, func) for rule, funcs in _RULES.items() for func in funcs}
