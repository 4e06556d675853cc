"""`compare`: its rows and its recommendation."""

import math
import re
from unittest.mock import Mock

import pytest
from scipy.stats import norm

import aipw_theory as at
from aipw_theory.planning import recommendations

SPARSE = dict(n=500, p=200, gamma=1, outcome_sd=1, confounding=1, nonzero=10, like="doubleml")
AUTO = dict(lasso="auto", outcome_lasso="auto")
AUTO_LASSO = dict(
    gamma=1, outcome_sd=1, confounding=1, nonzero=10, folds=5, lasso="auto", outcome_lasso="auto"
)
PARTIALLY_LINEAR = dict(score="partially-linear", treatment_sd=1, gamma=1)


def flatten_report(result):
    return " ".join(str(result).split())


def test_compare_recommends_min_error_with_nominal_coverage():
    design = dict(n=5000, p=375, gamma=1, like="doubleml")
    result = at.compare(**design)
    covering = [row for row in result.rows if row.kind == "scheme" and row.plug_in_coverage >= 0.94]
    best = min(covering, key=lambda row: row.variance)
    assert result.recommended == best.scheme == "20-fold"
    assert at.variance(**design | result.advice.options).variance == best.variance
    assert "fitted 20 times in place of 5" in result.advice.cost
    assert "No cross-fitting has less error, but" in flatten_report(result)


def test_compare_does_not_trade_extreme_variance_for_coverage():
    result = at.compare(n=600, p=250, gamma=1, like="doubleml")
    assert {row.scheme: row.plug_in_coverage for row in result.rows}["20-fold"] > 0.94
    assert result.recommended == "none"


@pytest.mark.slow
def test_compare_widening_restores_coverage_under_bias():
    result = at.compare(**SPARSE, **AUTO)
    (row,) = (row for row in result.rows if row.scheme == result.recommended)
    chosen = at.variance(**SPARSE | result.advice.options, **AUTO)
    margin = row.merits.widening * norm.isf(0.025) * math.sqrt(chosen.plug_in_variance / 500)
    law = norm(chosen.bias, chosen.std_error)
    assert law.cdf(margin) - law.cdf(-margin) == pytest.approx(0.95)
    assert re.search(r"scheme +bias +RMSE", str(result))


def test_compare_suggests_changes_when_every_variance_is_extreme():
    design = dict(n=600, p=250, gamma=1)
    result = at.compare(**design)
    assert at.variance(**design, scheme="none").variance > 1e6
    assert result.recommended is None
    assert "No scheme has a reasonable error" in str(result)
    assert at.compare(**design | result.ways_out[0].options).recommended == "none"


def test_compare_rows_match_variance():
    rows = {row.scheme: row for row in at.compare(p_over_n=0.07, gamma=0.1, clip=0.01, folds=7).rows}
    assert rows["2-fold"].variance == pytest.approx(
        18.06, abs=0.005
    )  # beside DoubleML in docs/evidence/calculator.md
    assert rows["7-fold"].variance == at.variance(p_over_n=0.07, gamma=0.1, clip=0.01, folds=7).variance
    assert min(rows, key=lambda name: rows[name].variance) == "regression adjustment"


def test_compare_keeps_infeasible_row_with_reason():
    comparison = at.compare(p_over_n=0.2, gamma=0.5)
    rows = {row.scheme: row for row in comparison.rows}
    assert rows["three-way"].variance is None
    assert "Least squares" in rows["three-way"].reason
    assert rows["5-fold"].reason is None
    assert "[1] Least squares" in str(comparison)


@pytest.mark.slow
def test_variance_report_leads_with_bias_and_names_every_option():
    result = at.variance(
        **AUTO_LASSO | PARTIALLY_LINEAR, n=500, p=200, effect=0.5, decay=2, outcome_ridge=0.1
    )
    design, lead, *_ = str(result).split("\n\n")
    for phrase in (
        "partially linear",
        "continuous",
        "10 confounders",
        "1/j^2",
        "ridge = 0.1",
        "0.5; this score's bias",
    ):
        assert phrase in design
    assert f"lasso = {result.lasso:.4g} of least test error" in design
    for number in (f"{result.bias:.4g}", f"{result.rmse:.4g}", f"{result.plug_in_coverage:.1%}"):
        assert number in lead
    assert "nan" not in str(result).lower()


def test_compare_adds_estimators_past_least_squares_threshold():
    design = dict(p_over_n=0.1, gamma=1, treated_share=0.1, ridge=0.3, folds=5)
    rows = {row.scheme: row for row in at.compare(**design).rows}
    assert rows["5-fold"].variance is None
    assert (
        rows["5-fold, pooled outcome model"].variance
        == at.variance(**design, outcome_model="pooled").variance
    )
    assert rows["5-fold, effect on the treated"].variance == at.variance(**design, estimand="att").variance
    assert not any("pooled" in row.scheme for row in at.compare(**design | dict(p_over_n=0.01)).rows)


@pytest.mark.slow
def test_compare_marks_unreliable_rows_and_can_simulate_them():
    design = dict(n=400, p=30, gamma=0.6)
    result = at.compare(**design)
    rows = {row.scheme: row for row in result.rows}
    assert (rows["three-way"].reliability, rows["regression adjustment"].reliability) == (
        "unreliable",
        "low",
    )
    assert "** At n = 400, do not trust the asymptotic variance" in str(result)
    assert (at.tune(**design).mle_reliability, "**" in str(at.tune(**design))) == ("unreliable", True)
    assert (
        at.variance(n=120, p=12, gamma=0, ridge=math.inf).reliability == "unreliable"
    )  # by its spare rows alone
    simulated = at.variance(**design, folds=2, clip=0.05, finite=True)
    assert simulated.finite.variance > simulated.variance + 3 * simulated.finite.std_error
    assert "Simulated at n = 400" in str(simulated)


def test_compare_solves_max_variance_once(monkeypatch):
    spy = Mock(wraps=recommendations.compute_max_variance)
    monkeypatch.setattr(recommendations, "compute_max_variance", spy)
    assert at.compare(n=2000, p=100, gamma=1).recommended
    assert spy.call_count == 1
