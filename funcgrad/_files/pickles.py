"""Keep results that were saved with `torch.save` readable, wherever their classes are defined."""

import dataclasses
import sys
import types
from collections.abc import Mapping

from funcgrad._linalg.linear_maps import FunctionMap, LinearCombination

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
    "funcgrad._model.samples": ["Samples"],
    "funcgrad._samples.clipping": ["ClippedSum"],
    "funcgrad._samples.moments": ["Moments"],
}
_RENAMED = {"Function": FunctionMap, "Sum": LinearCombination}


def _restore_report(report: object, state: dict[str, object]) -> None:
    """Version 0.1 had neither of these fields."""
    vars(report).update({"plans": {}, "without_factors": {}, **state})


def register(public: Mapping[str, object]) -> None:
    """Make new pickles name results, samples and errors as `funcgrad.X`, and let old pickles find them."""
    classes = {name: value for name, value in public.items() if isinstance(value, type)}
    for kind in classes.values():
        if dataclasses.is_dataclass(kind) or issubclass(kind, Exception) or kind is classes["Samples"]:
            kind.__module__ = "funcgrad"
    classes |= _RENAMED
    for path, names in _OLD_MODULES.items():
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module).update({name: classes[name] for name in names})
    classes["Report"].__setstate__ = _restore_report  # type: ignore[attr-defined]
