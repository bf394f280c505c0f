"""The sites of one forward pass: the uses of parameters whose gradients can be built from factors.

Each parameter enters the pass as two leaves of one value. A site computes with the twin, whose gradient is never asked
for, so autograd skips that work. Every other use, seen or not, goes through the parameter itself and gets a dense
gradient from autograd. `site_rules.py` lists the calls that can be sites.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import NotImplementedType

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from funcgrad._factors import early_grads, views
from funcgrad._factors.factors import Factors, Uses
from funcgrad._factors.views import View
from funcgrad._rules import scope
from funcgrad._torch import calls, kernels, levels
from funcgrad._trees.tree import PyTree

MakeFactors = Callable[..., Factors]
"""The factors of a site, from its input, which may be None, and the cotangent of its output."""

SiteRules = dict[Callable[..., PyTree], Sequence[scope.TorchFunction]]
"""Each rule with the functions that it is for. A rule takes the `Sites`, the function, and the call's arguments.

It returns NotImplemented for a call that takes no parameter in a way that it knows. That one gets a dense gradient.
"""

RuleResult = Tensor | NotImplementedType


@dataclass
class Site:
    parameter: int
    shape: torch.Size
    """The shape of the parameter."""
    make: MakeFactors
    input: Tensor | None
    input_version: int
    output: int | None
    """An index into `Sites.edges`, or None if the gradients are materialised as the cotangent arrives."""


class Sites(scope.Observer):
    """If it `is_lean`, dense gradients take the place of factors where they need less memory."""

    def __init__(
        self,
        known: Sequence[View],
        *,
        is_lean: bool,
        for_products: bool,
        in_replay: bool = False,
        has_one_pullback: bool = False,
    ) -> None:
        self.views = {id(view.tensor): view for view in known if view.tensor.is_floating_point()}
        self.is_lean = is_lean
        self.for_products = for_products
        """Factors of products may be saved, so they must be of the kinds that a file knows."""
        self.in_replay = in_replay
        """Whether this is the replay of a checkpoint, where the point is to keep no activations."""
        self.may_write_early = is_lean and has_one_pullback
        self.early_grads: Uses = []
        self.depth = levels.depth()
        self.is_paused = False
        self.sites: list[Site] = []
        self.edges: list[GradientEdge] = []
        self.by_storage: dict[int, list[Site | View]] = defaultdict(list)
        self.unsorted: list[Site | View] = list(known)
        """Those that are not yet in `by_storage`."""

    def is_own_pass(self) -> bool:
        """Whether our own backward pass differentiates this call, and not a replay or an inner transform."""
        return torch.is_grad_enabled() and levels.depth() == self.depth and not self.is_paused

    def view(self, tensor: object) -> View | None:
        """The parameter that this argument is, if a call that takes it here can be a site."""
        view = self.views.get(id(tensor))
        return view if view is not None and self.is_own_pass() else None

    def vector(self, tensor: object) -> View | None:
        """As `view`, for a bias or a scale, which must be the whole parameter."""
        view = self.view(tensor)
        return view if view is not None and view.is_whole else None

    def is_worth_keeping(self, factor_size: int, weight: Tensor) -> bool:
        """A checkpoint is there to save memory, so in one, factors larger than the gradients are multiplied at once."""
        return not (self.in_replay and self.is_lean) or factor_size < weight.numel()

    def follow(self, func: scope.TorchFunction, /, *args: object, **kwargs: object) -> PyTree:
        """The rule for views and casts."""
        if not args or (source := self.view(args[0])) is None:
            return NotImplemented
        result, found = views.followed(source, func, args[1:], kwargs)
        self.views.update({id(view.tensor): view for view in found})
        self.unsorted += found
        return result

    def forget(
        self, func: scope.TorchFunction, tensor: Tensor, /, *args: object, **kwargs: object
    ) -> NotImplementedType:
        """The rule for hooks, which must see the tensor's gradient."""
        self.views.pop(id(tensor), None)
        return NotImplemented

    def record(self, output: Tensor, *uses: tuple[View | None, Tensor | None, MakeFactors]) -> Tensor:
        """Note each (parameter, input, kind of factors). Hooks and in-place writes then reach only an alias."""
        sites = []
        factors = [output]
        for view, input, make in uses:
            if view is not None:
                anchor = view.tensor
                version = 0 if input is None else levels.version(input)
                sites.append(Site(view.parameter, view.shape, _with_scale(view, make), input, version, len(self.edges)))
                factors += [] if input is None else [input]
        self.sites += sites
        self.unsorted += sites
        if self.may_write_early and early_grads.saves_memory(factors, [site.shape for site in sites]):
            for site in sites:
                site.output = None
            return early_grads.OnCotangent(functools.partial(self.materialize, sites))(output, anchor)[0]
        self.edges.append(get_gradient_edge(output))
        return kernels.alias(output)

    def materialize(self, sites: list[Site], cotangent: Tensor) -> None:
        for site in sites:
            self.early_grads.append(
                (site.parameter, early_grads.as_dense(site.make(site.input, cotangent), site.shape))
            )
            site.input = None

    def writes(self, target: Tensor) -> None:
        """Sites keep copies of inputs that are about to change, and a parameter's copy that changes is one no more."""
        with calls.disable_torch_function():
            # Most passes write to nothing, so memory is looked up only now.
            while self.unsorted:
                reader = self.unsorted.pop()
                tensor = reader.tensor if isinstance(reader, View) else reader.input
                if tensor is not None:
                    self.by_storage[levels.storage_key(tensor)].append(reader)
            for reader in self.by_storage.pop(levels.storage_key(target), ()):
                if isinstance(reader, View):
                    self.views.pop(id(reader.tensor), None)
                elif reader.input is not None:
                    reader.input = reader.input.clone()
                    reader.input_version = levels.version(reader.input)

    def inputs_are_intact(self) -> bool:
        """False if code that no rule sees has written to a site's input."""
        return all(site.input is None or levels.version(site.input) == site.input_version for site in self.sites)

    def release(self) -> None:
        """A checkpoint's node refers to the sites and they to the graph, a cycle that the collector cannot see."""
        for held in (self.views, self.sites, self.edges, self.by_storage, self.unsorted, self.early_grads):
            held.clear()

    def factors(self, cotangents: Sequence[Tensor | None]) -> Uses:
        """The factors of all sites, from the cotangent at each of `edges`."""
        return self.early_grads + [
            (site.parameter, site.make(site.input, cotangent))
            for site in self.sites
            if site.output is not None and (cotangent := cotangents[site.output]) is not None
        ]


def _with_scale(view: View, make: MakeFactors) -> MakeFactors:
    """A weight's scale goes into the input where it can, so that the weight and its bias keep one cotangent."""
    if (scale := view.scale) is None:
        return make

    def scaled(input: Tensor | None, cotangent: Tensor) -> Factors:
        if input is not None and input.is_floating_point():
            return make(input * scale, cotangent)
        return make(input, cotangent * scale)

    return scaled


def twin_or(view: View | None, tensor: Tensor | None) -> Tensor | None:
    """The argument that a site computes with: the parameter's twin, or else the tensor as it was given."""
    return tensor if view is None else view.twin()


def is_plain(input: object) -> bool:
    """Whether it is a real, strided tensor."""
    return isinstance(input, Tensor) and input.layout == torch.strided and not (input.is_nested or input.is_complex())
