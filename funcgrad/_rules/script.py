"""TorchScript. Once optimised it gives zero second derivatives, and no rule reaches the operators inside it."""

from collections.abc import Callable

from funcgrad._errors import TransformError
from funcgrad._rules import scope
from funcgrad._rules.mode import respecting_no_grad
from funcgrad._rules.registry import redirects
from funcgrad._state.random import note_draw
from funcgrad._torch import calls, levels, nodes, redirect, saved, script
from funcgrad._trees import tree
from funcgrad._trees.tree import PyTree

# Operators that need their rule: in forward mode, and from a given order in reverse mode.
_WRONG_FORWARD = {"embedding", "embedding_bag", "set_grad_enabled", "scatter_reduce", "scatter_reduce_", "grad"}
_WRONG_FORWARD |= {"norm", "frobenius_norm", "linalg_norm", "linalg_vector_norm", "sinc", "special_sinc", "cdist"}
_WRONG_FROM_ORDER = {"_weight_norm": 2, "layer_norm": 3, "batch_norm": 3, "instance_norm": 3, "group_norm": 3}
_WRONG_NESTED_FORWARD = {"det", "linalg_det", "logdet", "slogdet", "linalg_slogdet", "linalg_solve", "cumprod"}


def _wrong_operators(operators: set[str]) -> set[str]:
    kinds = levels.derivatives()
    order = scope.known_order()
    if "aten::grad" in operators:
        order += 1
    names = {name for name, wrong_from in _WRONG_FROM_ORDER.items() if order >= wrong_from}
    if "jvp" in kinds[1:]:
        names |= _WRONG_NESTED_FORWARD | set(_WRONG_FROM_ORDER)
    if "jvp" not in kinds:
        return operators & {f"aten::{name}" for name in names}
    custom = {op for op in operators if not op.startswith(("aten::", "prim::")) or op == "prim::PythonOp"}
    return custom | (operators & {f"aten::{name}" for name in names | _WRONG_FORWARD})


@redirects(*[redirect.of_method(kind, "__call__") for kind in script.CALLABLE_TYPES])
def _call(original: Callable[..., PyTree], scripted: script.Scripted, /, *args: object, **kwargs: object) -> PyTree:
    operators = script.operators(scripted)
    if operators & {"aten::grad", "aten::backward"} and scope.current().order == 1:
        scope.note_inner_derivative()
    if wrong := _wrong_operators(operators):
        raise _refusal(scripted.name, ", ".join(sorted(wrong)))
    note_draw()
    args = tree.substitute(args, scope.current().substitutes)
    first_node = saved.next_node_number()
    result = script.run_unoptimised(scripted, lambda: respecting_no_grad(original, scripted, *args, **kwargs))
    if operators & {"aten::det", "aten::linalg_det"}:
        with calls.disable_torch_function():
            roots = [layer.grad_fn for tensor in tree.tensors(result) for layer in levels.layers(tensor)]
            if nodes.has_singular_det(saved.nodes_since(first_node, roots)):
                raise _refusal(scripted.name, "det on a singular matrix")
    return result


def _refusal(function: str, call: str) -> TransformError:
    return TransformError(
        f"The TorchScript function {function} calls {call}, which torch differentiates wrongly here and no rule can "
        f"reach inside scripted code. Use the unscripted model, or set PYTORCH_JIT=0."
    )
