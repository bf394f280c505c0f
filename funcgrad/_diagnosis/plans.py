"""The plans that the driver arrives at for a model, and why some parameters have no factors."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import Node

from funcgrad._curvature.hessian import HESSIAN
from funcgrad._curvature.products import Products
from funcgrad._curvature.stream import ObjectiveSource, TermStream
from funcgrad._data.batch import Batch
from funcgrad._data.samples import SampleGroup
from funcgrad._engine import tape
from funcgrad._engine.outcome import Outcome
from funcgrad._engine.plan import Factoring, Plan
from funcgrad._engine.request import SampleRequest
from funcgrad._engine.sample_routes import SampleProblem
from funcgrad._factors.factors import Dense
from funcgrad._model.bound import BoundModel
from funcgrad._torch import nodes

_VIEWS = nodes.RESHAPES | {"T", "Transpose", "Permute", "Reshape", "Expand", "ToCopy", "AccumulateGrad"}


def plan_of_per_sample_grads(bound: BoundModel, groups: Sequence[SampleGroup]) -> tuple[Plan, dict[str, str]]:
    """The plan of `per_sample_grads`, and the reason for each parameter whose gradients are materialised."""
    plan, dense, _ = _dense_parameters(bound, groups, "lean")
    if plan.factoring == "none" or not dense:
        return plan, dict.fromkeys(dense, plan.why_no_factors or "")
    _, always_dense, users = _dense_parameters(bound, groups, "all")
    reasons = {}
    for name in dense:
        if name not in always_dense:
            reasons[name] = "its per-sample gradients are smaller or faster than its factors"
        elif users[name]:
            reasons[name] = f"it is used in {' and '.join(sorted(users[name]))}, in a way that has no factors"
        else:
            reasons[name] = "a hook or a custom backward pass gives its gradient"
    return plan, reasons


def plan_of_hvp(bound: BoundModel, batch: Batch) -> Plan:
    """The plan of `hvp`."""
    params = {name: p.detach() for name, p in bound.values.items()}
    (term,) = TermStream(ObjectiveSource(bound, batch, None, None), params, params, attached=False)
    products = Products(list(params.values()), None, False, bound.model)
    function = lambda attempt, leaves: term.evaluated(attempt, dict(zip(params, leaves)))
    with warnings.catch_warnings(action="ignore"), products.differentiator.grad_mode():
        (done,) = products.chunks(HESSIAN, function, [torch.zeros_like(p)[None] for p in products.params])
    return done.plan


def _dense_parameters(
    bound: BoundModel, groups: Sequence[SampleGroup], factoring: Factoring
) -> tuple[Plan, list[str], Mapping[str, set[str]]]:
    """The plan, the parameters with a dense gradient, and the operations that use each in an unfactored way."""
    names = list(bound.values)
    users: defaultdict[str, set[str]] = defaultdict(set)
    dense: set[int] = set()

    def work(recorded: tape.Tape) -> Outcome:
        for index, operation in _direct_uses(recorded.loss, recorded.leaves):
            users[names[index]].add(operation)
        return tape.gradient(recorded)

    request = SampleRequest(None, "same", factoring=factoring)
    if factoring == "all":
        request = replace(request, work=work, wraps_gradient=True)
    problem = SampleProblem(bound, request)
    with warnings.catch_warnings(action="ignore"), problem.differentiator.grad_mode():
        for chunk in problem.chunks(groups):
            dense.update(index for index, factors in chunk.uses if isinstance(factors, Dense))
    return chunk.plan, [names[index] for index in sorted(dense)], users


def _direct_uses(loss: Tensor, leaves: Sequence[Tensor]) -> Iterator[tuple[int, str]]:
    """Each leaf's number, with each operation that takes it or a view of it."""
    numbers = {id(leaf): index for index, leaf in enumerate(leaves)}
    users = [("the loss", [loss.grad_fn])]
    for user in nodes.walk([loss.grad_fn]):
        if not _is_view(user):
            users.append((_name_of(user), [node for node, _ in user.next_functions]))
    for name, operands in users:
        for node in nodes.walk(operands, _is_view):
            if (key := id(getattr(node, "variable", None))) in numbers:
                yield numbers[key], name


def _is_view(node: Node) -> bool:
    return nodes.operation(node) in _VIEWS


def _name_of(node: Node) -> str:
    operation = nodes.operation(node)
    return node.name().removesuffix("Backward").removesuffix("Generated") if operation == nodes.FUNCTION else operation
