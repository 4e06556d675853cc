"""The default errors and intervals, against the manual's formulas written the obvious way."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.linalg import fractional_matrix_power

from aipw_theory.estimator.sandwich import Sandwich
from aipw_theory.inference.config import resolve_analysis_config
from aipw_theory.inference.fitting import fit_study
from aipw_theory.inference.loading import load_study
from aipw_theory.io.table_config import parse_table_options
from benchmarks.studies import designs as designed
from benchmarks.studies import hard as hard_studies
from benchmarks.studies.base import build_table, draw_treatment, measure_coverage
from tests.inference.cases import estimate, flatten_report, make_case, make_discontinuous_study, make_study


def compute_cr2_residuals(x, y, groups):
    hat = x @ np.linalg.pinv(x)
    residuals = y - hat @ y
    for members in groups == np.unique(groups)[:, None]:
        residual_maker = np.eye(members.sum()) - hat[np.ix_(members, members)]
        residuals[members] = fractional_matrix_power(residual_maker, -0.5).real @ residuals[members]
    return residuals


def compute_naive_variance(table, weights, groups=None):
    """Compute the variance from least squares in each arm, with HC2 or CR2 residuals."""
    n, y, treated = len(table), table.y.to_numpy(), table.a.to_numpy()
    x = np.column_stack([np.ones(n), table.filter(like="x")])
    units = np.arange(n) if groups is None else groups
    members = units == np.unique(units)[:, None]
    target = members @ (x - x.mean(axis=0)) / n
    noise, effects, coefficient_noise = np.zeros(n), np.zeros(n), 0
    for arm, sign in ((0, -1), (1, 1)):
        rows = treated == arm
        bread = np.linalg.inv(x[rows].T @ x[rows])
        coefficients, residuals = (
            bread @ x[rows].T @ y[rows],
            compute_cr2_residuals(x[rows], y[rows], units[rows]),
        )
        noise[rows], effects = sign * weights[rows] * residuals, effects + sign * x @ coefficients
        if groups is None:
            covariance = bread * np.sum((y[rows] - x[rows] @ coefficients) ** 2) / (rows.sum() - x.shape[1])
        else:
            scores = members[:, rows] @ (x[rows] * residuals[:, None]) @ bread
            covariance = scores.T @ scores
        coefficient_noise += np.trace(target @ covariance @ target.T)
    return np.sum((members @ (noise + (effects - effects.mean()) / n)) ** 2) - coefficient_noise


@pytest.mark.parametrize("clustered", [False, True])
def test_sandwich_matches_naive_variance(clustered):
    table = make_study(1, 400, 12, gamma=0.3, effect_sd=2, varying_noise=True).assign(
        site=np.arange(400) % 25
    )
    result = estimate(table, **{"cluster" if clustered else "exclude": "site"}, linear=True)
    expected = compute_naive_variance(
        table, result.rows.weight.to_numpy(), table.site.to_numpy() if clustered else None
    )
    assert result.std_error**2 == pytest.approx(expected, rel=1e-9)


def test_sandwich_pools_arms_for_dummies_within_clusters():
    table = make_case(hard_studies.draw_wards).table.query("floor < 4 and hospital < 'H2'")
    table = table[table.groupby("hospital").a.transform("std") > 0]
    result = estimate(table, cluster=["hospital", "floor"], categorical="hospital", linear=True)
    x = np.column_stack([table.a, table.x0, pd.get_dummies(table.hospital)]).astype(float)
    wards = table.groupby(["hospital", "floor"]).ngroup().to_numpy()
    parts = (2 * table.a - 1) * result.rows.weight * compute_cr2_residuals(x, table.y.to_numpy(), wards)
    assert result.std_error == pytest.approx(np.linalg.norm(parts.groupby(wards).sum()), rel=1e-6)


def test_sandwich_widens_for_extrapolated_rows():
    table = make_study(2, 1000, 1, effect_sd=2)
    table = table.assign(probability=stats.logistic.cdf(3 * table.x0))
    table["a"] = np.random.default_rng(2).binomial(1, table.probability)
    table["y"] += 2 * table.a * table.x0
    result = estimate(table, propensity="probability", linear=True)
    arms = [table[table.a == arm] for arm in (0, 1)]
    beyond = np.array([np.mean(table.x0 > arms[0].x0.max()), np.mean(table.x0 < arms[1].x0.min())])
    beyond -= [5 / len(rows) for rows in arms]
    fits = (np.vander(rows.x0, 2) for rows in arms)
    residuals = [
        compute_cr2_residuals(x, rows.y.to_numpy(), rows.index.to_numpy())
        for x, rows in zip(fits, arms, strict=True)
    ]
    allowance = 0.75**2 * (beyond @ beyond) * np.mean(np.concatenate(residuals) ** 2)
    assert beyond.min() > 0.02
    assert result.std_error**2 == pytest.approx(
        compute_naive_variance(table, result.rows.weight.to_numpy()) + allowance
    )


@pytest.mark.slow
def test_sandwich_widens_for_last_features_and_trees():
    table, settings = make_discontinuous_study(), resolve_analysis_config({})
    loaded = load_study(table, parse_table_options({"treatment": "a", "outcome": "y"}), settings)
    analysis, result = fit_study(loaded, settings), estimate(table)
    columns, count = analysis.adjusted.model.sample.columns, len(analysis.features)
    sample, names = loaded.sample, [f"x{j}" for j in range(3 + count // 2)]
    half = build_table(
        columns[1 : 1 + len(names)], sample.treated, sample.outcome, probability=analysis.fit.propensity
    )
    moved = (
        result.ate
        - estimate(half, propensity="probability", numeric=names, linear=True, independent=True).ate
    )
    without_shift = Sandwich(
        replace(analysis.adjusted, last_shift=np.zeros(2)), analysis.overlap.extrapolated
    )
    assert abs(moved) > 0.1 * result.std_error
    assert result.std_error**2 - without_shift.compute_uncertainty().variance == pytest.approx(
        (0.6 * moved) ** 2, rel=1e-3
    )


def test_risk_intervals_follow_the_delta_method():
    """A covariate that nearly fixes the outcome correlates the two risks, and so narrows both intervals."""
    rng = np.random.default_rng(3)
    x, a = rng.integers(2, size=(2, 20_000))
    table = build_table([x], a, draw_treatment(rng, 5 * x - 3 + 0.5 * a))
    result, influence = estimate(table, linear=True), []
    for arm in (0, 1):
        cell = table.y[a == arm].groupby(table.x0).mean()[x].to_numpy()
        influence.append((cell + (a == arm) * (table.y - cell) / np.mean(a == arm)).to_numpy())
    control, treated = influence
    assert np.corrcoef(control, treated)[0, 1] > 0.5
    relative = treated / treated.mean() - control / control.mean()
    for ends, values in ((np.log(result.risk_ratio_ci), relative), (result.ci, treated - control)):
        assert np.ptp(ends) == pytest.approx(2 * 1.96 * values.std() / 20_000**0.5, rel=0.01)


@pytest.mark.slow
def test_risk_is_positive_in_an_arm_with_events():
    bound = 0
    for seed in range(60):
        case = make_case(hard_studies.draw_few_events_in_an_arm, seed)
        for estimand in ("ate", "atc"):
            result = case.estimate(linear=True, estimand=estimand)
            assert all(arm.mean > 0 for arm in result.arms if arm.events)
            bound += (result.rows.weight * case.table.a) @ case.table.y < 0
    assert bound > 0


@pytest.mark.parametrize("sign", [1, -1])
def test_arm_interval_is_gamma_for_skewed_outcome(sign):
    rng = np.random.default_rng(4)
    a, spent = np.arange(4000) < 200, rng.binomial(1, 0.1, 4000) * rng.lognormal(0, 1, 4000)
    result = estimate(build_table([rng.standard_normal(4000)], a, sign * spent), linear=True, ridge=np.inf)
    shape = 200 / max(stats.variation(spent[a]), stats.variation(spent)) ** 2
    ends = sign * spent[a].mean() * shape / stats.gamma.ppf([0.025, 0.975], shape)
    assert result.arms[1].ci == pytest.approx(sorted(ends), rel=0.05)
    assert "too skewed for a symmetric interval" in flatten_report(result)
    assert not make_case(designed.draw_small_arm).estimate().skewed


@pytest.mark.validation
def test_interval_covers_rare_large_values(pool):
    assert measure_coverage(hard_studies.draw_hospital_bills, 100, pool, linear=True).coverage > 0.92
