"""EKFAC beside curvlinops, and a Laplace approximation beside laplace-torch."""

import copy
import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from benchmarks import gradients, workloads
from benchmarks.measure import Job, in_fresh_process, median_seconds, peak_mib

BATCHES = 9


def layers_of(model):
    """The parameters that curvlinops can take."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}
    return {f"{prefix}.{name}": p for prefix, layer in layers.items() for name, p in layer.named_parameters()}


def batches_of(work, count=BATCHES):
    """The same inputs in other orders and with other targets, so that no batch repeats."""
    x, y = work.batch
    return [(x.roll(i, 0).roll(i, -1), y) for i in range(count)]


def our_ekfac(work, count=BATCHES):
    data, names = batches_of(work, count), list(layers_of(work.model))

    def call():
        funcgrad.kfac_operator(funcgrad.objective(work.model, data, work.loss, params=names))

    return call


class Rows(nn.Module):
    """Curvlinops corrects eigenvalues only for outputs with two axes."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).flatten(0, -2)


def curvlinops_ekfac(work):
    from curvlinops import EKFACLinearOperator

    data, params = [(x, y.flatten()) for x, y in batches_of(work)], list(layers_of(work.model).values())
    options = {"fisher_type": "mc", "separate_weight_and_bias": False, "check_deterministic": False}

    def call():
        # It is fitted when something is first asked of it.
        float(EKFACLinearOperator(Rows(work.model), nn.CrossEntropyLoss(), params, data, **options).trace)

    return call


PRIOR = 2.0


def classifier():
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 10))
    return workloads.workload(model, (torch.randn(2048, 64), torch.randint(10, (2048,))), nn.CrossEntropyLoss())


def probit(logits, covariances):
    return (logits / (1 + math.pi / 8 * covariances.diagonal(0, 1, 2)).sqrt()).softmax(1)


def our_laplace(fit):
    def prepare(work):
        model, (x, y) = work.model, work.batch
        data = DataLoader(TensorDataset(x, y), 256)

        def call():
            precision = (len(x) * fit(funcgrad.objective(model, data))).damped(PRIOR)
            with torch.no_grad():
                theta, logits = funcgrad.ravel(list(model.parameters())), model(x)
            joint = -len(x) * work.loss(logits, y) - PRIOR * theta.square().sum() / 2
            evidence = joint + (len(theta) * math.log(PRIOR) - funcgrad.logdet(precision).value) / 2
            covariances = funcgrad.output_covariance(model, x[:256], precision.inverse())
            # Each is of order one, so that the comparison sees both.
            return evidence / len(x), probit(logits[:256], covariances)

        return call

    return prepare


def their_laplace(structure):
    def prepare(work):
        from laplace import Laplace

        model, (x, y) = copy.deepcopy(work.model), work.batch
        data = DataLoader(TensorDataset(x, y), 256)

        def call():
            posterior = Laplace(model, "classification", "all", structure, prior_precision=PRIOR)
            posterior.fit(data)
            evidence = posterior.log_marginal_likelihood().detach()
            return evidence / len(x), posterior(x[:256], pred_type="glm", link_approx="probit")

        return call

    return prepare


def without_biases():
    """Laplace-torch gives a bias a block of its own, so only then is its Kronecker approximation the same."""
    work = classifier()
    for layer in work.model[::2]:
        layer.bias = None
    return work


def plain_kfac(f):
    return funcgrad.kfac_operator(f, fisher="exact", corrected=False)


JOBS = {
    **{
        f"ekfac/{name}": Job(
            getattr(workloads, name),
            {"backward": gradients.backward, "funcgrad": our_ekfac, "curvlinops": curvlinops_ekfac},
            gradients.shrink,
        )
        for name in ("mlp", "cnn", "gpt")
    },
    **{
        f"laplace/{structure}": Job(
            make, {"funcgrad": our_laplace(fit), "laplace-torch": their_laplace(structure)}, gradients.shrink, True
        )
        for structure, make, fit in [
            ("diag", classifier, funcgrad.diagonal_operator),
            ("kron", without_biases, plain_kfac),
        ]
    },
}


def scoring(count):
    work = workloads.gpt()
    queries = tuple(t[:4] for t in work.batch)
    return lambda: funcgrad.influence(work.model, batches_of(work, count), queries, work.loss)


def scoring_peak(count):
    work = gradients.shrink(workloads.gpt())
    funcgrad.influence(work.model, work.batch, work.batch, work.loss)
    return peak_mib(scoring(count))


def growth(rounds):
    print("| Batches of `gpt` | Seconds to fit and score 4 queries | Peak MiB |\n|--:|--:|--:|")
    for count in (2, 20):
        seconds = median_seconds({"": scoring(count)}, 1)[""]
        print(f"| {count} | {seconds:.1f} | {in_fresh_process(scoring_peak, count):.0f} |", flush=True)


REPORTS = {"influence-growth": growth}
