"""The fields and the report of an estimate, besides its interval."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import aipw_theory as at
from benchmarks.studies import designs as designed_studies
from benchmarks.studies import hard as hard_studies
from benchmarks.studies import ordinary as ordinary_studies
from benchmarks.studies.base import build_table, draw_continuous_study, draw_treatment
from tests.inference.cases import estimate, flatten_report, make_case, make_study


@pytest.mark.parametrize("options", [{}, {"propensity": 0.5}, {"propensity": "0.5"}])
def test_estimate_without_covariates_equals_welch_test(options):
    table = make_study(n=80, gamma=0, effect_sd=0)[["a", "y"]]
    result, peer = (
        estimate(table, **options),
        stats.ttest_ind(*(table.y[table.a == a] for a in (1, 0)), equal_var=False),
    )
    assert (result.ate / result.std_error, result.unadjusted) == pytest.approx((peer.statistic, result.ate))
    assert result.p_value == pytest.approx(peer.pvalue, rel=0.05)
    assert "assumes random assignment" in flatten_report(result)
    assert estimate(make_study(n=80, gamma=0, effect_sd=0), covariates=[]).ate == pytest.approx(result.ate)


def test_scalar_propensity_equals_constant_column():
    table = make_study(gamma=0)
    assert estimate(table, propensity=0.4).ci == pytest.approx(
        estimate(table.assign(e=0.4), propensity="e").ci
    )
    with pytest.raises(at.InputError, match="propensity"):
        estimate(table, propensity=1.5)
    with pytest.raises(at.InputError, match="No covariates"):
        at.calibrate(table[["a", "y"]], treatment="a", outcome="y")


@pytest.mark.parametrize("draw", [designed_studies.draw_risk_ratio, hard_studies.draw_hospital_bills])
def test_p_value_inverts_asymmetric_interval(draw):
    case = make_case(draw, 1)
    result = case.estimate(linear=True)
    assert result.skewed or result.risk_ratio
    assert np.abs(case.estimate(linear=True, level=1 - result.p_value).ci).min() < 1e-6 * result.std_error


def test_report_shows_linear_estimate_after_nonlinear_step():
    case = make_case(ordinary_studies.draw_both_nonlinear)
    result, linear = case.estimate(), case.estimate(linear=True)
    assert (result.linear_ate, *result.linear_ci) == pytest.approx((linear.ate, *linear.ci))
    assert f"Without it: {linear.ate:.5g}" in flatten_report(result)
    assert "nonlinear" not in flatten_report(linear)


def test_features_are_named_as_terms_and_dummies_get_no_basis():
    rng = np.random.default_rng(0)
    age, income, noise = rng.standard_normal((3, 4000))
    smoker = rng.random(4000) < 0.2
    table = build_table(
        [],
        draw_treatment(rng, age / 2),
        age**2 + 3 * smoker * income + noise / 2,
        age=age,
        income=income,
        smoker=smoker,
    )
    assert set(estimate(table).outcome_features) == {"age^2", "income * smoker"}


def test_details_report_shows_arm_means():
    table = make_study().assign(x0=lambda t: 50 + 10 * t.x0, w=lambda t: 1 + t.x1**2)
    result = estimate(table, weights="w", details=True)
    means = [np.average(rows.x0, weights=rows.w) for _, rows in table.groupby("a")]
    assert [result.balance[0].control_mean, result.balance[0].treated_mean] == pytest.approx(means)
    assert "control mean" in flatten_report(result)
    assert len(str(estimate(make_study())).splitlines()) < 14


@pytest.mark.parametrize("dose", [False, True])
def test_row_table_gives_std_error_and_subgroup_effects(dose):
    table = (
        draw_continuous_study(np.random.default_rng(0), 6000, 3)
        if dose
        else make_study(0, 6000, 3, effect_sd=0)
    )
    table["y"] += table.a * (old := table.x0 > 0)
    result = estimate(table.assign(old=old), **{"score": "partially-linear"} if dose else {})
    assert np.linalg.norm(result.rows.influence) == pytest.approx(result.std_error, rel=0.02)
    sums = result.rows.groupby(old).sum()
    assert (result.ate + sums.influence / sums.share).tolist() == pytest.approx([1, 2], abs=0.12)


def test_results_stack_into_a_table():
    results = [estimate(make_study()), make_case(designed_studies.draw_risk_ratio).estimate()]
    table = pd.concat([each.to_frame() for each in results])
    assert table.ci_high.tolist() == [each.ci[1] for each in results]
    assert table.risk_ratio_ci_low.isna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("transform", "name"),
    [(lambda y: y, "Student t"), (lambda y: 1 * (y > 1), "Newcombe"), (lambda y: np.exp(2 * y), "gamma")],
)
def test_report_names_interval_method(transform, name):
    table = make_study(intercept=-1.5)
    report = flatten_report(estimate(table.assign(y=transform(table.y)), linear=True))
    assert f"Interval: {name}." in report
    assert ("too skewed" in report) == (name == "gamma")
    assert "few rows" not in report
