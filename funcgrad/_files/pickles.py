"""Keep results that were saved with `torch.save` readable, wherever their classes are defined."""

import dataclasses
import sys
import types
from collections.abc import Mapping

from funcgrad._linalg.blocks import BlockDiagonal
from funcgrad._linalg.linear_maps import FunctionMap, LinearCombination, LinearMap
from funcgrad._linalg.space import Space
from funcgrad._linalg.systems import SolveSettings

# Versions 0.1 and 0.2 wrote these private module paths into their pickles.
_OLD_MODULES = {
    "funcgrad._curvature.hvp": ["GradAndHvp"],
    "funcgrad._diagnosis.report": ["Finding", "Report"],
    "funcgrad._influence.ranking": ["TopInfluence"],
    "funcgrad._linalg.density": ["SpectralDensity"],
    "funcgrad._linalg.eigen": ["Eigenpairs"],
    "funcgrad._linalg.estimates": ["Estimate"],
    "funcgrad._linalg.parts": ["Function", "Sum"],
    "funcgrad._linalg.solve": ["Solution"],
    "funcgrad._linalg.systems": ["Settings"],
    "funcgrad._model.samples": ["Samples"],
    "funcgrad._samples.clipping": ["ClippedSum"],
    "funcgrad._samples.moments": ["Moments"],
}
# The attributes that those versions did not have.
_NEW_ATTRIBUTES: dict[str, dict[str, object]] = {
    "Report": {"plans": {}, "without_factors": {}},
    "BlockDiagonal": {"is_singular": None},
}


class _OldSum:
    """It had one shift for the whole diagonal, and perhaps a further one for each parameter."""

    def __new__(  # type: ignore[misc]
        cls, space: Space, parts: tuple[tuple[float, LinearMap], ...], shift: float, shifts: tuple[float, ...] = ()
    ) -> LinearCombination:
        return LinearCombination(space, parts, tuple(shift + own for own in shifts or [0.0] * len(space.likes)))


_PRIVATE_CLASSES = {"Function": FunctionMap, "Sum": _OldSum, "Settings": SolveSettings, "BlockDiagonal": BlockDiagonal}


def _restore(instance: object, state: dict[str, object]) -> None:
    vars(instance).update(_NEW_ATTRIBUTES[type(instance).__name__] | state)


def register(public: Mapping[str, object]) -> None:
    """Make new pickles name results, samples and errors as `funcgrad.X`, and let old pickles find them."""
    classes = {name: value for name, value in public.items() if isinstance(value, type)}
    for kind in classes.values():
        if dataclasses.is_dataclass(kind) or issubclass(kind, Exception) or kind is classes["Samples"]:
            kind.__module__ = "funcgrad"
    classes |= _PRIVATE_CLASSES
    for path, names in _OLD_MODULES.items():
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module).update({name: classes[name] for name in names})
    for name in _NEW_ATTRIBUTES:
        classes[name].__setstate__ = _restore  # type: ignore[attr-defined]
