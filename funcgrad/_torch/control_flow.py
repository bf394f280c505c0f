"""Torch's operators for control flow. A torch that lacks one cannot call it either."""

from funcgrad._torch.probe import optional, required

FUNCTIONS = {
    name: optional(f"torch._higher_order_ops.{name}:{name}") for name in ("cond", "while_loop", "associative_scan")
}
"""The functions that users call, by name."""

OPERATOR_CALLS = {
    name: optional(f"torch._higher_order_ops.{name}:{kind}.__call__")
    for name, kind in {"cond": "CondOp", "while_loop": "WhileLoopOp", "scan": "ScanOp", "map": "MapImpl"}.items()
}
"""The `__call__` methods of the operators behind them."""

flatten = required("torch.utils._pytree.tree_flatten")
"""These operators put leaves in the order of torch's own pytrees."""
