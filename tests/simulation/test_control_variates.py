import math
from dataclasses import astuple

import numpy as np
import pytest
from scipy import integrate, special, stats

from aipw_theory.model.parse_design import resolve_design
from aipw_theory.simulation.aggregation import (
    compute_best_mean,
    compute_controlled_mean,
    compute_plain_mean,
    compute_skewed_mean,
    compute_stable_variance,
    simulate_replicates,
    summarise_replicates,
)
from aipw_theory.simulation.control_variates import _integrate_weight_powers
from aipw_theory.simulation.data_generation import DataGenerator
from aipw_theory.theory.auto_penalties import resolve_auto_parameters

RIDGE_OUTCOME = dict(outcome_ridge=0.3, outcome_sd=2, confounding=0.5)


def make_generator(n, p, covariates="gaussian", **options):
    return DataGenerator(resolve_auto_parameters(resolve_design(dict(n=n, p=p, **options))), covariates)


@pytest.mark.parametrize(
    "design",
    [
        dict(n=60, p=4, gamma=1, clip=0.1),  # many of these fail
        dict(n=60, p=5, gamma=2, intercept=-1, folds=2, repeats=2, clip=0.1, normalize=True, ridge=0.05),
        dict(n=40, p=50, gamma=1, folds=2, ridge="auto", clip="auto", correlation=0.7, **RIDGE_OUTCOME),
        dict(n=60, p=3, gamma=2, folds=2, ridge=0.1, clip=0.1, estimand="att", covariates="genotype"),
        dict(n=60, p=1, gamma=2, folds=2, clip=0.1, outcome_model="pooled"),
    ],
    ids=str,
)
@pytest.mark.validation
def test_controls_have_mean_zero_in_tiny_studies(design, pool):
    replicates = simulate_replicates(make_generator(**design), 1200, 0, pool).results
    controls = np.array([[each.offset, *each.controls, *each.minor_controls] for each in replicates])
    assert np.all(np.abs(controls.mean(axis=0)) <= 4 * stats.sem(controls))


@pytest.mark.parametrize(
    ("gamma", "intercept", "centre", "sd", "bound", "correlation"),
    [(0.1, 0, 0.02, 1.2, 11.5, 0.1), (1, -1, -1, 1.6, 4.6, -0.7), (5, 2, 1, 6, 9, 0.95)],
)
def test_mean_squared_weight_matches_scipy_quad(gamma, intercept, centre, sd, bound, correlation):
    z = np.linspace(-12, 12, 2001)

    def evaluate_integrand(u):
        index = correlation * u + math.sqrt(1 - correlation**2) * z
        treated = np.trapezoid(special.expit(intercept + gamma * index) * stats.norm.pdf(z), z)
        return stats.norm.pdf(u) * treated / special.expit(np.clip(centre + sd * u, -bound, bound)) ** 2

    kinks = [(end - centre) / sd for end in (-bound, bound)]
    expected = integrate.quad(evaluate_integrand, -13, 13, points=kinks)[0]
    fit = np.array([[centre], [sd], [bound], [correlation]], dtype=float)
    result = _integrate_weight_powers(make_generator(1000, 10, gamma=gamma, intercept=intercept), *fit)
    assert result[1, 1, 0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_controls_reduce_error_and_match_plain_mean(pool):
    result = summarise_replicates(
        simulate_replicates(make_generator(800, 30, gamma=1, folds=3, clip=0.01), 600, 0, pool).results
    )
    assert result.variance.std_error < result.plain_variance.std_error / 2
    assert abs(result.variance.value - result.plain_variance.value) < 3 * result.plain_variance.std_error


@pytest.mark.slow
def test_controlled_mean_is_unbiased_with_failures():
    """The runs are short and skewed, and failure depends on the control."""
    rng, results = np.random.default_rng(0), []
    for _ in range(600):
        x = rng.exponential(size=30)
        usable = x > 0.1
        squares, controls = x[usable] ** 2, (x[:, None] - 1, np.ones(1))
        results.append([*astuple(compute_controlled_mean(squares, usable, *controls)), squares.mean()])
    values, errors, plain = np.transpose(results)
    assert values.mean() == pytest.approx(2.21, abs=3 * values.std() / math.sqrt(600))  # 1 + 1.1²
    assert values.var() < plain.var() / 2
    assert math.sqrt(np.mean(errors**2)) > 0.9 * values.std()


def test_controlled_mean_handles_huge_and_constant_values():
    usable, controls = np.ones(30, dtype=bool), (np.zeros((30, 2)), np.ones(2))
    assert astuple(compute_controlled_mean(np.full(30, 2.0), usable, *controls)) == (2, 0)
    values = 1e300 * np.linspace(1, 2, 30)
    assert astuple(compute_controlled_mean(values, usable, *controls)) == pytest.approx(
        astuple(compute_plain_mean(values))
    )


def test_best_mean_rejects_controls_after_an_outlier():
    values, usable = np.random.default_rng(0).normal(5, 0.1, 100), np.ones(100, dtype=bool)
    values[0], offsets = 500, np.append(900, np.zeros(99))
    controls = (np.zeros((100, 0)), np.zeros(0))
    controlled = compute_controlled_mean(values, usable, *controls, offsets)
    assert controlled.value < 1
    assert controlled.std_error < compute_skewed_mean(values).std_error
    assert compute_best_mean(values, usable, *controls, offsets) == compute_skewed_mean(values)


@pytest.mark.parametrize("conditional", [True, False])
@pytest.mark.slow
def test_stable_variance_matches_student_quantile(conditional):
    """Student's law with 2 degrees of freedom is normal given a variance whose mean is infinite."""
    rng, results = np.random.default_rng(0), []
    for _ in range(150):
        variances = 2 / rng.chisquare(2, 400)
        errors = 3 + np.sqrt(variances) * rng.standard_normal(400)
        moments = (np.full(400, 3.0), variances) if conditional else (errors, np.zeros(400))
        results.append(astuple(compute_stable_variance(*moments)))
    values, errors = np.transpose(results)
    assert np.median(values) == pytest.approx((stats.t.ppf(0.975, 2) / stats.norm.ppf(0.975)) ** 2, rel=0.06)
    assert errors.mean() == pytest.approx(values.std(), rel=0.2)
