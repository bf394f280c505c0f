"""Stop-gradients that stock forward mode, or an outer transform, goes through."""

from torch import Tensor

from funcgrad._rules import scope
from funcgrad._torch import levels
from funcgrad._trees import tree


def no_grad_stops_tangents() -> bool:
    """With grad mode off: whether the code being differentiated in forward mode turned it off, meaning "constant"."""
    kinds = levels.transforms()
    if "jvp" not in kinds:
        return False
    depth = len(kinds) - kinds[::-1].index("jvp")
    return "grad" in kinds[depth:] or scope.current().stops_tangents.get(depth, False)


def detached(result: tree.PyTree, args: tuple[object, ...]) -> tree.PyTree:
    """A view would still find its base's tangent. An argument that is handed back stays itself."""
    if not (isinstance(result, Tensor | tuple | list) and tree.tensors(result)):
        return result
    return tree.map_tensors(lambda t: t if any(t is arg for arg in args) else t.detach(), result)
