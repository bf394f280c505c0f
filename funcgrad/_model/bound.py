"""A model with its loss, as a function of parameters and batch that leaves all three as they were."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from funcgrad._data import graphs
from funcgrad._data.batch import Batch, target_of
from funcgrad._model import float32_criterion, parallelism, parameters
from funcgrad._model.loss import Forward, Loss, criterion, loss_source, predict, require_whole_batch_used
from funcgrad._model.loss_checks import LossChecks
from funcgrad._model.model_state import ModelState, as_autograd_input, private_copy, saved_state
from funcgrad._model.prediction import Prediction
from funcgrad._rules import scope
from funcgrad._runtime.ranks import checksum
from funcgrad._state import module_locks
from funcgrad._state.random import RandomState
from funcgrad._torch import levels


class Evaluation(NamedTuple):
    """One forward pass."""

    loss: Tensor
    prediction: Prediction | None = None
    """None for a plain function, which has a value and nothing else."""
    scale: float = 1.0
    """What is differentiated is the loss times this."""
    terms: Tensor | None = None
    """What the loss is the sum of, if the criterion gave more than a scalar."""
    target: object = None
    before_pullback: Callable[[Sequence[Tensor | GradientEdge], Sequence[Tensor]], None] | None = None
    """Is given the roots and the leaves of a backward pass for the parameters' gradients."""


class BoundModel:
    """The arguments that every call on a model shares."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None,
        forward: Forward | None,
        params: parameters.Selection,
        verify: bool | None = False,
        *,
        allows_terms: bool = False,
    ) -> None:
        parallelism.require_no_pipeline(model)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module; forward= says how to call it.")
        for name, fn in (("loss", loss), ("forward", forward)):
            if fn is not None and (not callable(fn) or isinstance(fn, type)):
                raise TypeError(
                    f"{name} is {fn!r}. Pass a function or an instance, such as loss=nn.CrossEntropyLoss()."
                )
        if verify is not None and not isinstance(verify, bool):
            raise TypeError(f"verify is {verify!r}. Pass True, False, or None for the first call only.")
        self.model = model
        self.loss = loss
        self.forward = forward
        self.verify = verify
        self.allows_terms = allows_terms
        """Whether the criterion may give a term for each token, and not their sum."""
        self.loss_checks = LossChecks()
        with module_locks.claimed(lambda: list(model.modules()), iter) as self.members:
            parallelism.require_unsharded(model.named_modules())
            self.originals, self.values = parameters.select(model, params)
            parallelism.require_in_memory(model, self.originals, self.values)

    def with_values(self, values: dict[str, Tensor], originals: dict[str, Tensor] | None = None) -> "BoundModel":
        """A copy that runs at other parameter values. `originals` are the tensors in the model that they replace."""
        other = copy.copy(self)
        other.values = values
        other.originals = self.originals if originals is None else originals
        return other

    def with_loss(self, loss: Loss | None, *, allows_terms: bool) -> "BoundModel":
        other = copy.copy(self)
        other.loss = loss
        other.allows_terms = allows_terms
        return other

    def at_own_values(self) -> "BoundModel":
        """A copy at the model's own parameter values, for a trial that needs no verification itself."""
        own = self.with_values(self.originals)
        own.verify = False
        own.loss_checks = LossChecks()
        return own

    def saved_state(self, batches: Iterable[Batch] = ()) -> AbstractContextManager[ModelState]:
        """Lock and snapshot the model, the loss and the objects in these batches, for one or several forward passes."""
        objects = [leaf for batch in batches for leaf in batch.leaves if not isinstance(leaf, Tensor)]
        # Graphs are copied with the batch.
        return saved_state([self.model, self.loss, self.forward, *(o for o in objects if not graphs.is_graph(o))])

    @contextmanager
    def evaluated(
        self, state: ModelState, params: Mapping[str, Tensor], batch: Batch, *, attached: bool, copies: bool
    ) -> Iterator[Evaluation]:
        """The prediction, then the criterion. The stand-ins stay in place inside, as a backward pass may need them.

        With `attached`, the loss keeps its graph to the batch and to the model's other trainable parameters.
        """
        given = {id(self.originals[name]): p for name, p in params.items()}
        batch = batch.copied(private_copy(t, attached) for t in batch.tensors)
        with state.running(given, attached=attached, copies=copies) as run:
            needs_criterion = scope.needs_criterion()
            with (
                scope.changed(rules=scope.with_rules(float32_criterion.RULES if needs_criterion else {})),
                scope.changed(rules=scope.with_rules(self.loss_checks.rules())),
                run.forward_pass(),
            ):
                value = batch.value()
                prediction = Prediction(predict(self.model, value, self.forward))
                if self.forward is None and self.loss is None:
                    require_whole_batch_used(self.model, value, prediction.output)
                with float32_criterion.in_float32(prediction) if needs_criterion else nullcontext():
                    terms = criterion(prediction.output, value, batch, self.loss, self.allows_terms)
                loss = terms.sum() if terms.ndim else terms
            run.derived.require_unused(loss)
            self.loss_checks.note_loss(loss, params.values())
            self.loss_checks.source = loss_source(prediction.output, self.loss)
            yield Evaluation(loss, prediction, terms=terms if terms.ndim else None, target=target_of(value))

    def dry_run(self, batch: Batch, rules: Mapping[scope.TorchFunction, scope.Rule], *, copies: bool) -> None:
        """One forward pass, for what it raises or shows to the `rules`. It gives no warning and uses up no draws."""
        params = {name: as_autograd_input(levels.first_sample(p), False).detach() for name, p in self.values.items()}
        with (
            RandomState(params.values()).replayed(),
            torch.enable_grad(),
            scope.fresh(order=1, observers=(scope.SuppressWarnings(),)),
        ):
            params = {name: p.requires_grad_() for name, p in params.items()}
            with (
                scope.changed(rules=scope.with_rules(rules)),
                self.saved_state([batch]) as state,
                self.evaluated(state, params, batch, attached=False, copies=copies),
            ):
                pass

    def identity(self) -> dict[str, object]:
        """What the ranks of a group must agree on, keyed by its description in the error message."""
        layout = [(name, p.shape, p.dtype) for name, p in self.values.items()]
        return {
            "The parameters": (layout, checksum([*self.values.values(), *self.model.parameters()])),
            "The model's buffers, such as BatchNorm's statistics after DDP training,": checksum(self.model.buffers()),
        }
