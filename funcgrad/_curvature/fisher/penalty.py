"""The Hessian of an objective's penalty, where it is diagonal."""

import torch
from torch import Tensor

from funcgrad._curvature.fisher.criterion import fixed_probes
from funcgrad._curvature.hessian import HESSIAN
from funcgrad._curvature.objective import Objective, stream_of
from funcgrad._curvature.products import Products
from funcgrad._curvature.stream import Penalty, PenaltyTerm
from funcgrad._curvature.term_products import term_products
from funcgrad._factors.factors import write_grads

REMEDY = "Leave out penalty= here, and add funcgrad.hessian_operator(penalty, objective.params) to the result."


def diagonal_of(objective: Objective, penalty: Penalty) -> list[Tensor]:
    """It is the product with ones, if that also explains the product with another vector."""
    names, params = list(objective.params), list(objective.params.values())
    term = PenaltyTerm(stream_of(objective, objective.params, attached=False), penalty, 1.0)
    probes = fixed_probes(params)
    stacks = [torch.stack([torch.ones_like(probe), probe]) for probe in probes]
    found, products = [torch.empty_like(stack) for stack in stacks], Products(params, 1, False, term.stream.model)
    for done, _ in term_products(products, HESSIAN, [term], lambda leaves: dict(zip(names, leaves)), stacks):
        write_grads(done.result.uses, [own[done.items.start : done.items.stop] for own in found])
    for name, probe, (diagonal, product) in zip(names, probes, found):
        if not (diagonal * probe - product).norm() <= torch.finfo(probe.dtype).eps ** 0.5 * product.norm():
            raise ValueError(f'The Hessian of the penalty is not diagonal at "{name}". {REMEDY}')
    return [own[0] for own in found]
