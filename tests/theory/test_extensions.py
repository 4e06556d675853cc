"""A spectrum, other estimands, and pooled or ridge outcome models."""

import math

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge

import aipw_theory as at
from aipw_theory.model.estimator import OutcomeFit, Penalty
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.theory.auto_penalties import compute_test_loss, resolve_auto_parameters
from tests import naive
from tests.reference_values import EXTENSIONS
from tests.theory.test_variance import build_custom_k_fold, draw_design, list_metrics

PENALISED = dict(outcome_ridge=0.3, outcome_sd=1.5, confounding=0.6)


def draw_extended_design(seed):
    rng = np.random.default_rng([seed, 1])
    estimand, model = rng.choice(["ate", "att", "atc"]), rng.choice(["separate", "pooled"])
    spectrum = dict(eigenvalues=rng.uniform(0.1, 3, 4), alignment=rng.uniform(0, 3))
    return draw_design(seed) | spectrum | dict(estimand=str(estimand), outcome_model=str(model))


@pytest.mark.parametrize("case", EXTENSIONS["cases"], ids=lambda case: str(case["design"]))
def test_variance_equals_the_extended_reference(case):
    result = at.variance(**case["design"])
    for name in case.keys() & {"variance", "bias", "plug_in_variance"}:
        assert getattr(result, name) == pytest.approx(case[name], rel=case["rtol"], abs=0), name
    assert "not a published theorem" in result.basis


@pytest.mark.parametrize("seed", range(8))
def test_variance_ignores_the_spectrum_without_a_penalty(seed):
    design = draw_extended_design(seed) | dict(ridge=0)
    assert list_metrics(at.variance(**design)) == pytest.approx(
        list_metrics(at.variance(**design | dict(eigenvalues=None))), rel=1e-9, abs=1e-12
    )


@pytest.mark.parametrize("seed", range(8))
def test_variance_is_invariant_to_scaling_eigenvalues_and_penalties(seed):
    design = draw_extended_design(seed) | PENALISED | dict(ridge=0.1)
    scaled = design | {name: 7 * design[name] for name in ("eigenvalues", "ridge", "outcome_ridge")}
    one, other = at.variance(**design), at.variance(**scaled)
    assert [*list_metrics(one), one.bias] == pytest.approx(
        [*list_metrics(other), other.bias], rel=1e-9, abs=1e-12
    )


@pytest.mark.parametrize("seed", range(16))
def test_outcome_ridge_tends_to_unbiased_least_squares(seed):
    design = draw_extended_design(seed) | PENALISED
    near, exact = (at.variance(**design | dict(outcome_ridge=ridge)) for ridge in (1e-11, 0))
    assert list_metrics(near) == pytest.approx(list_metrics(exact), rel=1e-8, abs=1e-9)
    assert (exact.bias, near.bias) == (0, pytest.approx(0, abs=1e-10))
    assert list_metrics(exact) == list_metrics(at.variance(**draw_extended_design(seed)))


@pytest.mark.parametrize("seed", range(16))
def test_atc_mirrors_att(seed):
    design = draw_extended_design(seed) | (PENALISED if seed % 2 else {}) | dict(n=900, estimand="att")
    design["clip"] = "auto" if seed % 3 == 0 else design["clip"]
    exchanged = dict(intercept=-design["intercept"], sigma0=design["sigma1"], sigma1=design["sigma0"])
    treated, controls = at.variance(**design), at.variance(**design | exchanged | dict(estimand="atc"))
    *same, first, second = list_metrics(controls)
    assert list_metrics(treated) == pytest.approx([*same, second, first], rel=1e-9, abs=1e-12)
    for name in ("bias", "classical_variance", "clipped_share", "tail_share"):
        assert getattr(treated, name) == pytest.approx(getattr(controls, name), rel=1e-9), name


@pytest.mark.parametrize("seed", range(8))
def test_bias_is_linear_in_confounding_and_covariance_is_positive_definite(seed):
    design = draw_extended_design(seed) | PENALISED
    half, whole = (at.variance(**design | dict(confounding=value)) for value in (-0.5, 1))
    assert whole.bias == pytest.approx(-2 * half.bias, rel=1e-12)
    assert np.linalg.eigvalsh(whole.covariance).min() > 0


@pytest.mark.parametrize("estimand", ["att", "atc"])
@pytest.mark.parametrize("model", ["separate", "pooled"])
def test_variance_is_classical_with_few_covariates(estimand, model):
    result = at.variance(kappa=1e-9, gamma=1, intercept=-1, sigma1=2, estimand=estimand, outcome_model=model)
    assert (result.inflation, result.plug_in_coverage, *result.imbalance) == pytest.approx(
        (1, 0.95, 0, 0), abs=1e-6
    )


def test_classical_att_variance_equals_its_closed_form():
    result = at.variance(kappa=0.1, gamma=1, intercept=-1, sigma0=2, sigma1=3, effect_sd=0.5, estimand="att")
    share = result.treated_share
    assert result.classical_variance == pytest.approx(9.25 / share + 4 * (math.exp(-0.5) - share) / share**2)


@pytest.mark.slow
def test_banded_correlation_equals_its_eigenvalues():
    indices, design = np.arange(2000), dict(kappa=0.2, gamma=1, ridge=0.05, alignment=2)
    eigenvalues = np.linalg.eigvalsh(0.7 ** np.abs(indices[:, None] - indices))
    banded, listed = at.variance(**design, correlation=0.7), at.variance(**design, eigenvalues=eigenvalues)
    assert banded.variance == pytest.approx(listed.variance, rel=1e-3)  # the matrix's edges are 1/2,000 of it


def test_outcome_ridge_supports_custom_schemes_and_arrays():
    design = dict(p_over_n=0.9, gamma=1, ridge=0.3, correlation=0.5, effect_sd=1, clip=0.05, **PENALISED)
    preset = at.variance(**design, scheme="k-fold", fold_sizes=(1, 2, 7))
    by_hand = at.variance(**design | dict(outcome_ridge=[0, 0.3]), scheme=build_custom_k_fold((1, 2, 7)))
    assert by_hand.status.tolist() == ["too few rows in an arm for least squares", "ok"]
    for name in ("variance", "bias", "plug_in_variance"):
        assert getattr(by_hand, name)[1] == pytest.approx(getattr(preset, name), rel=1e-9)


def test_coverage_counts_the_bias_and_needs_n_for_it():
    design = dict(p_over_n=0.3, gamma=1, ridge=0.2, folds=5, **PENALISED)
    result = at.variance(**design, n=500)
    errors = result.bias + result.std_error * np.random.default_rng(0).standard_normal(400_000)
    assert result.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.003)
    covered = np.mean(np.abs(errors) < 1.959964 * math.sqrt(result.plug_in_variance / 500))
    assert result.plug_in_coverage == pytest.approx(covered, abs=0.003)
    assert math.isnan(at.variance(**design).plug_in_coverage)


def test_least_squares_limit_depends_only_on_the_reweighted_arm():
    rare = dict(p_over_n=0.1, gamma=1, treated_share=0.05, ridge=0.5, folds=5)
    assert at.variance(**rare, estimand="att").least_squares_limit == pytest.approx(0.8 * 0.95)
    assert at.variance(**rare, outcome_model="pooled").least_squares_limit == pytest.approx(0.8)
    with pytest.raises(at.NoAnswerError, match="the treated arm"):
        at.variance(**rare, estimand="atc")


def test_clipped_variance_is_finite_when_the_classical_one_overflows():
    result = at.variance(kappa=0.001, gamma=38, clip=0.1)
    assert (result.variance, result.classical_variance) == (pytest.approx(11.3, abs=0.05), math.inf)
    assert result.to_dict()["classical_variance"] is None


@pytest.mark.slow
def test_imbalance_equals_the_simulated_worst_case_bias():
    """With a constant propensity the arm's mean weight given Z is known, and with it the
    worst function of Z.
    """
    n, p, gamma, rng = 4000, 80, 1.5, np.random.default_rng(1)
    z, quadrature_weights = np.polynomial.hermite_e.hermegauss(80)
    quadrature_weights, probability = quadrature_weights / quadrature_weights.sum(), expit(gamma * z)
    line = np.linalg.solve(
        [[quadrature_weights @ (probability * z ** (i + j)) for i in (0, 1)] for j in (0, 1)], [1, 0]
    )
    norm = math.sqrt(quadrature_weights @ (probability * (line[0] + line[1] * z) - 1) ** 2)
    limit, biases = at.variance(n=n, p=p, gamma=gamma, scheme="none", ridge=math.inf), []
    for _ in range(20):
        x = rng.standard_normal((n, p))
        treated = rng.random(n) < expit(gamma * x[:, 0])
        worst = (expit(gamma * x[:, 0]) * (line[0] + line[1] * x[:, 0]) - 1) / norm
        result = naive.compute_aipw(x, treated, treated * worst, np.zeros(n, int), limit.terms, ridge=1e6)
        biases.append(result - worst.mean())
    assert np.mean(biases) == pytest.approx(limit.imbalance[1], rel=0.03)


@pytest.mark.slow
def test_imbalance_is_the_norm_of_the_biases_of_a_cross_fit():
    """The biases along orthonormal functions of Z are the coordinates of the imbalance."""
    n, p, rng, biases = 3000, 90, np.random.default_rng(2), []
    limit = at.variance(n=n, p=p, gamma=1, folds=2, ridge=0.5)
    for _ in range(30):
        x = rng.standard_normal((n, p))
        treated, z, cells = rng.random(n) < expit(x[:, 0]), x[:, 0], np.arange(n) % 2
        hermite = [(z**2 - 1) / 2**0.5, (z**3 - 3 * z) / 6**0.5, (z**4 - 6 * z**2 + 3) / 24**0.5]
        biases.append(
            [naive.compute_aipw(x, treated, treated * h, cells, limit.terms, 0.5) - h.mean() for h in hermite]
        )
    error = np.linalg.norm(np.std(biases, axis=0)) / math.sqrt(30)
    assert abs(np.linalg.norm(np.mean(biases, axis=0)) - limit.imbalance[1]) < 2 * error < 0.04


@pytest.mark.slow
def test_fixed_point_and_test_loss_match_scikit_learn_with_a_spectrum():
    n, p, rng, result = 3000, 400, np.random.default_rng(3), []
    spectrum, eigenvalues = dict(eigenvalues=[0.2, 1.8], alignment=0), np.tile([0.2, 1.8], p // 2)
    for _ in range(30):
        white = rng.standard_normal((2 * n, p))
        x, index, other = (
            white * np.sqrt(eigenvalues),
            white[:, :2].sum(axis=1) / 2**0.5,
            white[:, 2:4].sum(axis=1) / 2**0.5,
        )
        treated, train = rng.random(2 * n) < expit(1.5 * index), np.arange(2 * n) < n
        y = 2 * (0.6 * index + 0.8 * other) + rng.standard_normal(2 * n)
        slopes = LogisticRegression(alpha=0.05 * n).fit(x[train], treated[train]).coef_[0] * np.sqrt(
            eigenvalues
        )
        along, rows = slopes[:2].sum() / 2**0.5, train & treated
        errors = y - Ridge(0.3 * rows.sum()).fit(x[rows], y[rows]).predict(x)
        result.append(
            [
                along / 1.5,
                math.sqrt((slopes @ slopes - along**2) * n / p),
                np.mean(errors[~train & treated] ** 2),
            ]
        )
    limit = at.fixed_point(kappa=p / n, gamma=1.5, ridge=0.05, **spectrum)
    design = resolve_design(
        dict(n=n, p=p, gamma=1.5, scheme="none", outcome_sd=2, confounding=0.6, **spectrum)
    )
    expected = (
        limit.alpha,
        limit.sigma,
        compute_test_loss(
            resolve_auto_parameters(design.with_estimator(outcome=OutcomeFit(penalty=Penalty(ridge=0.3)))), 1
        )[0],
    )
    assert np.mean(result, axis=0) == pytest.approx(expected, rel=0.03)
