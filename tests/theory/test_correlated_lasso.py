"""The lasso on correlated covariates, whose coordinates' problem is solved on fixed Monte Carlo draws."""

import re
import sys

import numpy as np
import pytest
from scipy.linalg import toeplitz
from scipy.special import expit
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression

import aipw_theory as at
from aipw_theory.model.covariates import build_covariate_basis, build_sparse_indices
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.theory.auto_penalties import compute_test_loss, resolve_auto_parameters
from aipw_theory.theory.influence import lasso_solver
from tests.reference_values import CORRELATED_LASSO

FIELDS = ("bias", "variance", "plug_in_variance")
STUDY = dict(p=24, nonzero=3, gamma=1, outcome_sd=1, confounding=0.7, folds=2)
UNCORRELATED = STUDY | dict(n=120, lasso=0.05, outcome_lasso=0.15)
CORRELATED = UNCORRELATED | dict(correlation=0.5)
CONTINUOUS = dict(score="partially-linear", treatment_sd=1, effect=0.5)
AUTO = dict(lasso="auto", outcome_lasso="auto")


def get_covariates(population):
    return population.spectrum, population.sparsity, population.indices_used


def assert_within_monte_carlo_error(result, expected):
    for name in FIELDS:
        value, error = getattr(expected, name), getattr(result.monte_carlo_error, name)
        assert getattr(result, name) == pytest.approx(value, abs=4 * error + 0.005 * abs(value)), name
        assert error <= 0.03 * (expected.rmse if name == "bias" else value), name


@pytest.mark.slow
@pytest.mark.parametrize("case", CORRELATED_LASSO["cases"], ids=lambda case: str(case["design"]))
def test_variance_matches_reference(case):
    result = at.variance(**case["design"])
    for name in FIELDS:
        value, error = case[name]
        assert getattr(result, name) == pytest.approx(value, abs=3 * error + 0.02 * value), name


@pytest.mark.parametrize(
    "changes",
    [
        dict(clip=0.02, effect_sd=0.5, treated_share=0.4),
        dict(folds=None, scheme="none", outcome_model="pooled", ridge=0.1),
        dict(folds=None, scheme="three-way", n=400, outcome_lasso=0, estimand="att"),
        dict(outcome_lasso=10, lasso=0.25),
        CONTINUOUS | dict(p=150, n=60, folds=5, lasso=0.2, outcome_lasso=0.25),
    ],
    ids=str,
)
def test_variance_tends_to_uncorrelated_lasso(changes):
    design = UNCORRELATED | changes
    assert_within_monte_carlo_error(at.variance(**design, correlation=1e-6), at.variance(**design))


@pytest.mark.parametrize("changes", [dict(clip=0.02), CONTINUOUS], ids=str)
def test_elastic_net_tends_to_ridge_at_the_coefficients_signal_shares(changes):
    design = STUDY | changes | dict(n=120, confounding=1, ridge=0.2, outcome_ridge=0.4)
    eigenvalues, eigenvectors = np.linalg.eigh(0.7 ** np.abs(np.subtract.outer(range(24), range(24))))
    signal_shares = eigenvalues * eigenvectors[:3].sum(axis=0) ** 2
    spectrum = dict(nonzero=None, eigenvalues=eigenvalues, signal_shares=signal_shares / signal_shares.sum())
    result = at.variance(**design, correlation=0.7, lasso=1e-9, outcome_lasso=1e-9)
    assert_within_monte_carlo_error(result, at.variance(**design | spectrum))


@pytest.mark.slow
def test_large_sample_limit_matches_scikit_learn_when_fits_load_on_other_indices():
    """With strong factors the propensity's lasso loads on z₁, which biases AIPW even with no confounding."""
    design = dict(p=12, nonzero=3, gamma=1.5, outcome_sd=3, confounding=0, folds=2, lasso=0.06)
    design |= dict(outcome_lasso=0.8, eigenvalues=[8, 2, 0.5, 0.3], eigenvalue_shares=[1, 1, 1, 9], n=10**7)
    population, rng, n = resolve_design(design).population, np.random.default_rng(0), 300_000
    indices = build_sparse_indices(
        *get_covariates(population), build_covariate_basis(population.spectrum, 12)
    )
    whitened = rng.standard_normal((n, 12))
    x, (z, z1, _) = whitened @ indices.mixing.T, indices.directions @ whitened.T
    treated, outcome = rng.random(n) < expit(1.5 * z), 3 * z1 + rng.standard_normal(n)
    propensity = LogisticRegression(alpha=0.06 * n, l1_ratio=1).fit(x, treated).predict_proba(x)[:, 1]
    control_fit, treated_fit = (
        Lasso(0.8).fit(x[arm], outcome[arm]).predict(x) for arm in (~treated, treated)
    )
    weighted = np.where(
        treated, (outcome - treated_fit) / propensity, (control_fit - outcome) / (1 - propensity)
    )
    score, result = treated_fit - control_fit + weighted, at.variance(**design)
    assert result.bias == pytest.approx(score.mean(), abs=0.03)
    assert result.plug_in_variance == pytest.approx(score.var(), rel=0.03)
    assert abs(result.bias) > 0.3


@pytest.mark.parametrize(("correlation", "p"), [(0.9, 24), (-0.5, 150)])  # dense operators, and banded ones
def test_lasso_solver_matches_scikit_learn(correlation, p):
    population = resolve_design(CORRELATED | dict(correlation=correlation)).population
    solver = lasso_solver.LassoSolver(*get_covariates(population), p, "float64", 1)
    mixing = np.linalg.cholesky(toeplitz(correlation ** np.arange(p)))
    target, ones = np.random.default_rng(0).standard_normal(p), np.ones((1,) * 5)
    lasso, ridge = 0.4, 0.25
    fitted, _ = solver.solve(target * ones, ones / (1 + ridge), lasso * ones, None, np.full((1, 1, 1), 1e-10))
    expected = ElasticNet(
        (lasso + ridge) / p, l1_ratio=lasso / (lasso + ridge), fit_intercept=False, tol=1e-12
    )
    expected.set_params(max_iter=100_000).fit(mixing.T, target)
    assert fitted.ravel() == pytest.approx(expected.coef_ @ mixing, abs=1e-7)
    assert 0 < np.count_nonzero(expected.coef_) < p


def test_draws_of_adjacent_covariates_are_independent():
    population = resolve_design(CORRELATED).population
    squares = lasso_solver.LassoSolver(*get_covariates(population), 900, "float32", 8).circle_draws ** 2
    assert np.mean(squares[..., 1:] * squares[..., :-1]) == pytest.approx(1, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (at.curve, dict(n="100:200:3")),
        (at.tune, dict(outcome_lasso="auto")),
        (at.plan, dict(n=None, effect=0.8, power=0.8, limit_only=True)),
    ],
    ids=["curve", "tune", "plan"],
)
def test_searches_show_one_progress_bar_on_a_terminal(function, options, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    function(**CORRELATED | CONTINUOUS | options)
    output = capsys.readouterr().err
    assert re.search(r"Designs .*\]  3", output)
    assert output.count("\n") == 1


def test_array_call_repeats_scalar_digits_and_is_smooth():
    lassos = np.geomspace(0.12, 0.15, 5)
    curve, single = (at.variance(**CORRELATED | dict(outcome_lasso=value)) for value in (lassos, lassos[2]))
    assert [getattr(curve, name)[2] for name in FIELDS] == [getattr(single, name) for name in FIELDS]
    assert curve.monte_carlo_error.bias[2] == single.monte_carlo_error.bias
    assert np.abs(np.diff(curve.bias, 3)).max() < 0.02 * np.diff(curve.bias).min()
    assert "Monte Carlo error" in str(single)
    assert at.variance(**UNCORRELATED).monte_carlo_error is None


@pytest.mark.slow
def test_auto_lasso_minimizes_test_loss():
    design = resolve_auto_parameters(resolve_design(CORRELATED | AUTO))
    factors = np.array([1, 0.85, 1.15])
    nearby = dict(lasso=design.penalty.lasso * factors, outcome_lasso=design.outcome_penalty.lasso * factors)
    nearby = resolve_auto_parameters(resolve_design(CORRELATED | nearby, arrays=True))
    assert [compute_test_loss(nearby, model).argmin() for model in (0, 1)] == [0, 0]


def test_unconverged_solver_gives_no_figures(monkeypatch):
    monkeypatch.setattr(lasso_solver, "_MAX_ITERATIONS", 1)
    result = at.variance(**CORRELATED | dict(lasso=[0.05]))
    assert result.status.tolist() == ["not converged"]
    assert np.isnan([result.bias, result.variance]).all()


@pytest.mark.parametrize("function", [at.variance, at.compare, at.tune])
def test_too_many_correlated_covariates_raise(function):
    with pytest.raises(at.NoAnswerError, match="at most 5,000; got 5,001") as error:
        function(**CORRELATED | AUTO | dict(p=5001))
    assert error.value.limit == 5000


def test_fixed_point_rejects_correlated_lasso():
    with pytest.raises(at.InputError, match="only at `correlation=0`"):
        at.fixed_point(n=100, p=20, nonzero=2, gamma=1, lasso=0.05, correlation=0.5)


@pytest.mark.slow
def test_plan_finds_n_with_the_requested_power():
    design = CORRELATED | CONTINUOUS | dict(n=None, lasso=0.05, outcome_lasso=0.05, effect=0.2)
    result = at.plan(**design, power=0.8, limit_only=True)
    powers = [at.plan(**design | dict(n=round(result.n * k)), limit_only=True).power for k in (0.98, 1)]
    assert powers[0] < 0.8 <= powers[1]


@pytest.mark.slow
def test_tune_lowers_the_error_of_cross_validation():
    design = CORRELATED | dict(n=300, outcome_lasso=0)
    result = at.tune(**design | dict(lasso="auto"))
    assert result.variance < result.cv_variance
    assert at.variance(**design | dict(lasso=result.lasso)).variance == result.variance
