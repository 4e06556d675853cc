import math

import numpy as np
import pytest
from scipy import optimize
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeRegressor

from aipw_theory import dependent
from aipw_theory.network import conditions
from aipw_theory.network.neighbourhoods import GraphNeighbourhoods, draw_random_graph


@pytest.mark.parametrize(
    ("mixing", "rate", "growth", "radius", "compatible"),
    [
        ("exponential", 4.2, "exponential", 1.01 * math.log(1e6) / 4.2, True),
        ("exponential", 3.9, "exponential", 1.01 * math.log(1e6) / 3.9, False),
        ("polynomial", 4.2, "polynomial", 1e6 ** (1.01 / 4.2), True),
        ("polynomial", 3.9, "polynomial", 1e6 ** (1.01 / 3.9), False),
        ("polynomial", 50, "exponential", 1e6 ** (1.01 / 50), False),
        ("exponential", 0.5, "polynomial", 2.02 * math.log(1e6), True),
        ("m-dependent", 2, "exponential", 2, True),
    ],
)
def test_check_follows_the_papers_examples(mixing, rate, growth, radius, compatible):
    """Examples 5 to 7: the mixing rate must exceed twice the growth rate, here 2."""
    result = dependent.check(n=10**6, mixing=mixing, rate=rate, growth=growth, growth_rate=2)
    assert (result.radius, result.compatible) == (pytest.approx(radius), compatible)
    assert "valid" not in str(result)


def test_check_measures_a_graph_and_names_what_each_learner_needs():
    ring = np.column_stack([np.arange(10_000), np.roll(np.arange(10_000), 1)])
    result = dependent.check(graph=ring, mixing="m-dependent", rate=3)
    assert (result.mean_neighbourhood, result.replaced, result.compatible) == (7, 14, True)
    at_need = dict(penalty=result.m_estimator.penalty_needed, step_exponent=result.sgd.step_exponent_needed)
    again = dependent.check(graph=ring, mixing="m-dependent", rate=3, **at_need)
    assert (again.m_estimator.ratio, again.sgd.ratio) == pytest.approx((1, 1))
    assert (
        dependent.check(coordinates=np.arange(10_000), mixing="m-dependent", rate=3).largest_neighbourhood
        == 7
    )


@pytest.mark.parametrize(("exponent", "smallest"), [(0.7, 835), (0.8, 1.8e6)])
def test_sgd_step_condition_needs_large_n(exponent, smallest):
    result = conditions.compute_sgd_bound(100, 1, exponent, 1, 1, 1, 1).smallest_n
    assert result == pytest.approx(smallest, rel=0.03)
    assert conditions.compute_sgd_bound(result, 1, exponent, 1, 1, 1, 1).step_condition == pytest.approx(1)


def draw_two_neighbourhoods(n, rng):
    (balls,) = GraphNeighbourhoods(draw_random_graph(n, 2, rng), 1).iter_blocks()
    return np.unique(balls[rng.choice(n, 2)].indices)


def test_penalised_bound_is_attained_above_published_constant():
    """A constant kernel and the absolute loss: the fit is one number."""

    def fit(y):
        return optimize.minimize_scalar(
            lambda g: np.abs(y - g).mean() + 0.5 * g * g, bounds=(-2, 2), options={"xatol": 1e-10}
        ).x

    replaced, y = draw_two_neighbourhoods(100, np.random.default_rng(5)), np.full(100, 5.0)
    y[50:] = -5
    y[replaced] = 5
    moved = abs(fit(y) - fit(np.where(np.isin(np.arange(100), replaced), -5, y)))
    assert moved == pytest.approx(
        conditions.compute_penalised_bound(100, len(replaced), 0.5, 1, 1).bound, rel=1e-5
    )


@pytest.mark.parametrize("seed", range(5))
def test_penalised_bound_holds_for_logistic_regression(seed):
    rng, n, penalty = np.random.default_rng(seed), 300, 0.05
    x = rng.standard_normal((n, 3))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    y, replaced = rng.random(n) < 0.5, draw_two_neighbourhoods(n, rng)
    fits = []
    for label in (False, True):
        x[replaced], y[replaced] = (1, 0, 0), label
        fits.append(LogisticRegression(alpha=2 * penalty * n, fit_intercept=False, tol=1e-10).fit(x, y).coef_)
    bound = conditions.compute_penalised_bound(n, len(replaced), penalty, 1, 1).bound
    assert bound / 5 < np.linalg.norm(fits[0] - fits[1]) <= bound


@pytest.mark.parametrize("seed", range(5))
def test_sgd_bound_holds_for_ridge_regression(seed):
    rng, n, exponent, reach, penalty = np.random.default_rng(seed), 3000, 0.55, 2.0, 4.0
    smoothness, largest = reach**2 + penalty, 0.5
    z = rng.standard_normal((2, n, 3))
    z *= reach / np.linalg.norm(z, axis=2, keepdims=True)
    replaced = draw_two_neighbourhoods(n, rng)
    order = np.append(np.setdiff1d(np.arange(n), replaced), replaced)  # the last steps matter most
    fits = []
    for rows in (z[0], np.where(np.isin(np.arange(n), replaced)[:, None], z[1], z[0])):
        theta = np.zeros(2)
        for t, (y, *x) in enumerate(rows[order], 1):
            theta -= t**-exponent / smoothness * ((theta @ x - y) * np.array(x) + penalty * theta)
            assert np.linalg.norm(theta) <= largest
        fits.append(theta)
    bound = conditions.compute_sgd_bound(
        n, len(replaced), exponent, reach**2 * (1 + largest) + penalty * largest, smoothness, penalty, reach
    )
    assert bound.step_condition <= 1
    assert 0 < reach * np.linalg.norm(fits[0] - fits[1]) <= bound.bound


@pytest.mark.slow
def test_bagging_bound_holds_for_trees():
    rng, n, subsample, bags = np.random.default_rng(6), 2000, 20, 30
    x, replaced, grid = rng.random((n, 1)), draw_two_neighbourhoods(n, rng), np.linspace(0, 1, 200)[:, None]
    outcomes = [np.zeros(n), np.isin(np.arange(n), replaced) * 1.0]
    changes = []
    for _ in range(25):
        samples = rng.integers(n, size=(bags, subsample))
        before, after = (
            np.mean([DecisionTreeRegressor().fit(x[rows], y[rows]).predict(grid) for rows in samples], axis=0)
            for y in outcomes
        )
        changes.append(np.abs(after - before).max())
    bound = conditions.compute_bagging_bound(n, len(replaced), subsample, bags, 1).bound
    assert bound / 5 < np.sqrt(np.mean(np.square(changes))) <= bound
