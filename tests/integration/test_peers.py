"""The entries of docs/migrating.md give the numbers of the libraries that they replace. An absent peer is skipped."""

import copy
import math
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import funcgrad

N = 48


def perceptron(bias=True):
    return nn.Sequential(nn.Linear(4, 5, bias=bias), nn.Tanh(), nn.Linear(5, 3, bias=bias))


@pytest.fixture
def model():
    return perceptron()


@pytest.fixture
def batch():
    return torch.randn(N, 4), torch.randint(3, (N,))


@pytest.fixture
def queries():
    return torch.randn(6, 4), torch.randint(3, (6,))


def loader(batch):
    """Its last batch is shorter."""
    return DataLoader(TensorDataset(*batch), 20)


def collected(model, attribute):
    """What a peer has left on each parameter."""
    return {name: getattr(p, attribute) for name, p in model.named_parameters()}


def margin(logits, labels):
    own = labels[:, None] == torch.arange(logits.shape[1])
    return ((logits * own).sum(1) - logits.masked_fill(own, -torch.inf).logsumexp(1)).sum()


class TestOpacus:
    @pytest.fixture
    def twin(self, model, batch):
        opacus = pytest.importorskip("opacus")
        twin = copy.deepcopy(model)
        F.cross_entropy(opacus.GradSampleModule(twin)(batch[0]), batch[1]).backward()
        return twin

    def test_grad_sample(self, model, twin, batch):
        assert_close(funcgrad.per_sample_grads(model, batch), collected(twin, "grad_sample"))

    @pytest.mark.parametrize("per_layer", [False, True])
    def test_clipping(self, model, twin, batch, per_layer):
        from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer

        limits = {"0.weight": 0.3, "0.bias": 0.2, "2.weight": 0.7, "2.bias": 0.8}
        optimizer = (DPPerLayerOptimizer if per_layer else DPOptimizer)(
            torch.optim.SGD(twin.parameters()),
            noise_multiplier=0,
            max_grad_norm=list(limits.values()) if per_layer else 1.3,
            expected_batch_size=N,
        )
        optimizer.clip_and_accumulate()
        ours = funcgrad.clipped_grad_sum(model, batch, max_norm=limits if per_layer else 1.3).grads
        # Opacus adds 1e-6 to each norm.
        assert_close(ours, collected(twin, "summed_grad"), rtol=1e-4, atol=1e-4)


class TestBackpack:
    def run(self, model, batch, extension, attribute):
        backpack = pytest.importorskip("backpack")
        twin = backpack.extend(copy.deepcopy(model))
        with backpack.backpack(getattr(backpack.extensions, extension)()):
            backpack.extend(nn.CrossEntropyLoss())(twin(batch[0]), batch[1]).backward()
        return collected(twin, attribute)

    def test_batch_grad(self, model, batch):
        theirs = self.run(model, batch, "BatchGrad", "grad_batch")
        assert_close(funcgrad.per_sample_grads(model, batch), {name: N * rows for name, rows in theirs.items()})

    def test_batch_l2_grad(self, model, batch):
        theirs = self.run(model, batch, "BatchL2Grad", "batch_l2")
        ours = funcgrad.per_sample_norms(model, batch, per_param=True)
        assert_close({name: (norms / N).square() for name, norms in ours.items()}, theirs)

    def test_variance(self, model, batch):
        theirs = self.run(model, batch, "Variance", "variance")
        ours = funcgrad.grad_moments(model, batch).variance
        assert_close({name: variance * (N - 1) / N**3 for name, variance in ours.items()}, theirs)

    @pytest.mark.parametrize(
        ("extension", "attribute", "operator"),
        [
            ("DiagHessian", "diag_h", funcgrad.hessian_operator),
            ("DiagGGNExact", "diag_ggn_exact", funcgrad.diagonal_operator),
        ],
    )
    def test_diagonals(self, model, batch, extension, attribute, operator):
        theirs = self.run(model, batch, extension, attribute)
        op = operator(funcgrad.objective(model, batch))
        assert_close(op.unravel(funcgrad.diagonal(op).value), theirs)

    @pytest.mark.parametrize(
        ("extension", "operator"), [("HMP", funcgrad.hessian_operator), ("GGNMP", funcgrad.ggn_operator)]
    )
    def test_products_are_with_diagonal_blocks(self, model, batch, extension, operator):
        for name, multiply in self.run(model, batch, extension, extension.lower()).items():
            V = torch.randn(2, *model.get_parameter(name).shape)
            op = operator(funcgrad.objective(model, batch, params=[name]))
            assert_close((op @ {name: V})[name], multiply(V))

    def test_kflr(self, batch):
        model = perceptron(bias=False)
        blocks = [torch.kron(*factors) for factors in self.run(model, batch, "KFLR", "kflr").values()]
        op = funcgrad.kfac_operator(funcgrad.objective(model, batch), fisher="exact", corrected=False)
        assert_close(op.to_dense(), torch.block_diag(*blocks))


class Pooled(nn.Module):
    def forward(self, x):
        return x.mean(1)


class TestCurvlinops:
    @pytest.fixture
    def curvlinops(self):
        return pytest.importorskip("curvlinops")

    def made(self, kind, model, batch, **options):
        return kind(model, nn.CrossEntropyLoss(), list(model.parameters()), loader(batch), **options)

    def dense(self, theirs):
        return theirs @ torch.eye(theirs.shape[1])

    @pytest.mark.parametrize(
        ("kind", "operator"),
        [
            ("HessianLinearOperator", funcgrad.hessian_operator),
            ("GGNLinearOperator", funcgrad.ggn_operator),
            ("EFLinearOperator", funcgrad.empirical_fisher_operator),
        ],
    )
    def test_exact_matrices(self, curvlinops, model, batch, kind, operator):
        theirs = self.made(getattr(curvlinops, kind), model, batch)
        assert_close(operator(funcgrad.objective(model, loader(batch))).to_dense(), self.dense(theirs))

    @pytest.mark.parametrize(("fisher_type", "fisher"), [("type-2", "exact"), ("empirical", "empirical")])
    @pytest.mark.parametrize(("kind", "corrected"), [("KFACLinearOperator", False), ("EKFACLinearOperator", True)])
    @pytest.mark.parametrize("sharing", [None, "expand", "reduce"])
    def test_kronecker(self, curvlinops, model, batch, kind, corrected, fisher_type, fisher, sharing):
        if sharing:
            model.insert(2, Pooled())
            batch = torch.randn(N, 7, 4), batch[1]
        options = {"fisher_type": fisher_type, "kfac_approx": sharing or "expand", "separate_weight_and_bias": False}
        theirs = self.made(getattr(curvlinops, kind), model, batch, **options)
        f = funcgrad.objective(model, loader(batch))
        ours = funcgrad.kfac_operator(f, fisher=fisher, corrected=corrected, sharing=sharing or "expand")
        assert_close(ours.to_dense(), self.dense(theirs))

        inverse = curvlinops.KFACInverseLinearOperator(theirs, damping=0.1, use_exact_damping=True)
        assert_close(ours.damped(0.1).inverse().to_dense(), self.dense(inverse))

    def test_conjugate_gradients(self, curvlinops, model, batch):
        from curvlinops.examples import IdentityLinearOperator

        ggn = self.made(curvlinops.GGNLinearOperator, model, batch)
        identity = IdentityLinearOperator([p.shape for p in model.parameters()], ggn.device, ggn.dtype)
        b = torch.randn(ggn.shape[1])
        theirs = curvlinops.CGInverseLinearOperator(ggn + identity, tolerance=1e-8, eps=1e-20) @ b
        ours = funcgrad.solve(funcgrad.ggn_operator(funcgrad.objective(model, batch)).damped(1.0), b).x
        assert_close(ours, theirs)

    def test_jacobian(self, curvlinops, model, batch):
        theirs = curvlinops.JacobianLinearOperator(model, list(model.parameters()), loader(batch))
        ours = funcgrad.ravel(funcgrad.per_sample_jacobians(model, batch), start_dim=2)
        assert_close(ours.flatten(0, 1), self.dense(theirs))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_pyhessian(model, batch):
    pyhessian = pytest.importorskip("pyhessian")
    theirs = pyhessian.hessian(copy.deepcopy(model), nn.CrossEntropyLoss(), dataloader=loader(batch), cuda=False)
    H = funcgrad.hessian_operator(funcgrad.objective(model, loader(batch)))
    values, _ = theirs.eigenvalues(maxIter=500, tol=1e-9, top_n=2)
    # PyHessian adds 1e-6 to each norm.
    assert_close(funcgrad.eigenpairs(H, 2, which="magnitude").values, torch.tensor(values), rtol=1e-3, atol=0)


class TestKronfluence:
    """The empirical Fisher draws nothing, so the two agree to rounding."""

    @pytest.fixture
    def analyse(self, tmp_path):
        kronfluence = pytest.importorskip("kronfluence")

        class Classification(kronfluence.Task):
            def compute_train_loss(self, batch, model, sample=False):
                return summed_loss(model(batch[0]), batch[1])

            def compute_measurement(self, batch, model):
                return summed_measure(model(batch[0]), batch[1])

        def analyse(model, batch, queries, strategy, **options):
            task, data = Classification(), TensorDataset(*batch)
            twin = kronfluence.prepare_model(copy.deepcopy(model), task)
            analyzer = kronfluence.Analyzer("peer", twin, task, cpu=True, output_dir=str(tmp_path), disable_tqdm=True)
            factors = kronfluence.FactorArguments(strategy=strategy, use_empirical_fisher=True)
            analyzer.fit_all_factors("factors", data, per_device_batch_size=20, factor_args=factors)
            arguments = {"score_args": kronfluence.ScoreArguments(**options), "per_device_train_batch_size": 20}
            if queries is None:
                analyzer.compute_self_scores("scores", "factors", data, **arguments)
                return analyzer.load_self_scores("scores")["all_modules"]
            analyzer.compute_pairwise_scores("scores", "factors", TensorDataset(*queries), data, 4, **arguments)
            return analyzer.load_pairwise_scores("scores")["all_modules"]

        return analyse

    def ekfac(self, model, batch):
        return funcgrad.kfac_operator(funcgrad.objective(model, batch), fisher="empirical")

    def assert_agree(self, ours, theirs):
        assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.abs().max().item())

    @pytest.mark.float32
    @pytest.mark.parametrize("strategy", ["ekfac", "kfac", "diagonal"])
    def test_pairwise_scores(self, analyse, model, batch, queries, strategy):
        f = funcgrad.objective(model, batch)
        if strategy == "diagonal":
            curvature = funcgrad.diagonal_operator(f, fisher="empirical")
        else:
            curvature = funcgrad.kfac_operator(f, fisher="empirical", corrected=strategy == "ekfac")
        ours = funcgrad.influence(model, batch, queries, measure=summed_measure, curvature=curvature, damping=0.01)
        self.assert_agree(ours, analyse(model, batch, queries, strategy, damping_factor=0.01))

    @pytest.mark.float32
    def test_identity(self, analyse, model, batch, queries):
        direction = funcgrad.per_sample_grads(model, queries, summed_measure)
        ours = funcgrad.grad_dots(model, batch, direction=direction).T
        self.assert_agree(ours, analyse(model, batch, queries, "identity"))

    @pytest.mark.float32
    def test_self_scores(self, analyse, model, batch):
        ours = funcgrad.self_influence(model, batch, curvature=self.ekfac(model, batch), damping=0.01)
        self.assert_agree(ours, analyse(model, batch, None, "ekfac", damping_factor=0.01))

    @pytest.mark.float32
    def test_damping_relative_to_each_layer(self, analyse, model, batch, queries):
        op = self.ekfac(model, batch)
        entries = op.unravel(funcgrad.diagonal(op).value)
        means = {layer: funcgrad.ravel([entries[f"{layer}.weight"], entries[f"{layer}.bias"]]).mean() for layer in "02"}
        curvature = op.damped({name: 0.1 * means[name[0]].item() for name in entries})
        ours = funcgrad.influence(model, batch, queries, measure=summed_measure, curvature=curvature, damping=0)
        self.assert_agree(ours, analyse(model, batch, queries, "ekfac", damping_factor=None))

    @pytest.mark.float32
    def test_token_scores_where_positions_do_not_mix(self, analyse, model):
        """Kronfluence splits a score by the position of a layer's input, and funcgrad by the term of the loss."""
        batch, queries = ((torch.randn(count, 7, 4), torch.randint(3, (count, 7))) for count in (N, 6))
        op = funcgrad.kfac_operator(funcgrad.objective(model, batch, summed_loss), fisher="empirical") / N
        options = {"measure": summed_measure, "curvature": op, "damping": 0.01, "per_token": True}
        ours = funcgrad.influence(model, batch, queries, summed_loss, **options)
        self.assert_agree(
            ours, analyse(model, batch, queries, "ekfac", damping_factor=0.01, compute_per_token_scores=True)
        )


def summed_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")


def summed_measure(logits, labels):
    return -margin(logits.flatten(0, -2), labels.flatten())


@pytest.mark.float32
def test_trak(model, batch, queries, tmp_path):
    """The two draw different projections, so TRAK's is left out, and ours is wide enough to be close to none."""
    trak = pytest.importorskip("trak")
    projector = trak.projectors.NoOpProjector(device="cpu")
    options = {"device": "cpu", "use_half_precision": False, "projector": projector}
    twin, size = copy.deepcopy(model), sum(p.numel() for p in model.parameters())
    traker = trak.TRAKer(twin, "image_classification", N, str(tmp_path), lambda_reg=0.1, **options)
    traker.load_checkpoint(model.state_dict(), model_id=0)
    traker.featurize(batch, num_samples=N)
    traker.finalize_features()
    traker.start_scoring_checkpoint("peer", model.state_dict(), model_id=0, num_targets=6)
    traker.score(queries, num_samples=6)
    theirs = torch.tensor(traker.finalize_scores("peer")).flatten()

    def scores(features, targets):
        damped = features.T @ features + 0.1 * size * torch.eye(features.shape[1])
        wrong = 1 - model(batch[0]).softmax(1)[range(N), batch[1]].detach()
        return (wrong[:, None] * features @ torch.linalg.solve(damped, targets.T)).flatten()

    exact = scores(
        *(funcgrad.ravel(funcgrad.per_sample_grads(model, b, margin), start_dim=1) for b in (batch, queries))
    )
    assert_close(F.normalize(exact, dim=0), F.normalize(theirs, dim=0))
    sketched = scores(*(funcgrad.projected_grads(model, b, margin, dim=2048) for b in (batch, queries)))
    assert F.cosine_similarity(sketched, theirs, dim=0) > 0.95


class TestLaplace:
    PRIOR = 2.0

    def fitted(self, model, batch, likelihood, subset, structure, **options):
        laplace = pytest.importorskip("laplace")
        twin = copy.deepcopy(model)
        posterior = laplace.Laplace(twin, likelihood, subset, structure, prior_precision=self.PRIOR, **options)
        posterior.fit(loader(batch))
        return posterior

    def precision(self, f, structure, scale=N):
        if structure == "kron":
            curvature = funcgrad.kfac_operator(f, fisher="exact", corrected=False)
        else:
            curvature = funcgrad.ggn_operator(f) if structure == "full" else funcgrad.diagonal_operator(f)
        return (scale * curvature).damped(self.PRIOR)

    @pytest.mark.parametrize("subset", ["all", "last_layer"])
    @pytest.mark.parametrize("structure", ["full", "diag", "kron"])
    def test_classification(self, batch, queries, subset, structure):
        # Laplace-torch gives a bias a Kronecker block of its own.
        model, x = perceptron(bias=structure != "kron"), queries[0]
        theirs = self.fitted(model, batch, "classification", subset, structure)
        params = "2.*" if subset == "last_layer" else None
        f = funcgrad.objective(model, loader(batch), params=params)
        precision, theta = self.precision(f, structure), funcgrad.ravel(f.params)

        log_joint = -N * f(f.params) - self.PRIOR * theta.square().sum() / 2
        evidence = log_joint + (len(theta) * math.log(self.PRIOR) - funcgrad.logdet(precision).value) / 2
        assert_close(evidence, theirs.log_marginal_likelihood())

        variances = funcgrad.output_covariance(model, x, precision.inverse(), params=params).diagonal(0, 1, 2)
        probabilities = (model(x) / (1 + math.pi / 8 * variances).sqrt()).softmax(1)
        assert_close(probabilities, theirs(x, pred_type="glm", link_approx="probit"))

    @pytest.mark.parametrize("structure", ["full", "diag", "kron"])
    def test_regression(self, queries, structure):
        model, batch, sigma = perceptron(bias=structure != "kron"), (torch.randn(N, 4), torch.randn(N, 3)), 0.3
        _, covariances = self.fitted(model, batch, "regression", "all", structure, sigma_noise=sigma)(queries[0])
        f = funcgrad.objective(model, loader(batch), nn.MSELoss(reduction="sum"))
        precision = self.precision(f, structure, scale=1 / (2 * sigma**2))
        assert_close(funcgrad.output_covariance(model, queries[0], precision.inverse()), covariances)


class TestNeuralTangents:
    @pytest.fixture
    def nt(self, monkeypatch):
        # Only this subpackage needs TensorFlow.
        monkeypatch.setitem(sys.modules, "neural_tangents.experimental", types.ModuleType("experimental"))
        return pytest.importorskip("neural_tangents")

    @staticmethod
    def apply(params, x):
        from jax.numpy import tanh

        return tanh(x @ params["0.weight"].T + params["0.bias"]) @ params["2.weight"].T + params["2.bias"]

    def arrays(self, params):
        return {name: p.detach().numpy() for name, p in params.items()}

    @pytest.mark.float32
    @pytest.mark.parametrize(
        ("outputs", "axes", "divisor"),
        [
            ("full", {"trace_axes": ()}, 1),
            ("diagonal", {"trace_axes": (), "diagonal_axes": (-1,)}, 1),
            ("trace", {}, 3),
        ],
    )
    def test_kernel(self, nt, model, batch, queries, outputs, axes, divisor):
        kernel = nt.empirical_ntk_fn(self.apply, **axes)
        theirs = kernel(batch[0].numpy(), queries[0].numpy(), self.arrays(model.state_dict()))
        ours = funcgrad.ntk(model, batch[0], other=queries[0], outputs=outputs)
        assert_close(ours / divisor, torch.tensor(theirs.tolist()))

    @pytest.mark.float32
    def test_linearize(self, nt, model, batch):
        params = dict(model.state_dict())
        moved = {name: torch.randn_like(p) for name, p in params.items()}
        theirs = nt.linearize(self.apply, self.arrays(params))(self.arrays(moved), batch[0].numpy())
        change = {name: moved[name] - p for name, p in params.items()}
        with funcgrad.composable():
            output, slope = torch.func.jvp(lambda p: functional_call(model, p, batch[0]), (params,), (change,))
        assert_close(output + slope, torch.tensor(theirs.tolist()))
