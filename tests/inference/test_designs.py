import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag, fractional_matrix_power
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

from aipw_theory.estimator.sample import assign_cluster_cells
from aipw_theory.numerics.intervals import (
    Bounds,
    compute_difference_bounds,
    compute_ratio_interval,
    compute_wilson_bounds,
)
from benchmarks.studies import designs as designed
from benchmarks.studies import ordinary as ordinary_studies
from benchmarks.studies.base import measure_coverage
from tests.inference.cases import estimate, flatten_report, is_near, make_case, make_study


def compute_naive_cr2(x, y, groups):
    """Return the first coefficient, its error and its degrees of freedom, for rows sorted by group."""
    bread = np.linalg.inv(x.T @ x)
    annihilator, members = np.eye(len(y)) - x @ bread @ x.T, groups == np.unique(groups)[:, None]
    adjustment = block_diag(*(fractional_matrix_power(annihilator[np.ix_(m, m)], -0.5).real for m in members))
    loadings = (members * (adjustment @ x @ bread[0])) @ annihilator
    spectrum = np.linalg.eigvalsh(loadings @ loadings.T)
    return bread[0] @ x.T @ y, np.linalg.norm(loadings @ y), spectrum.sum() ** 2 / (spectrum @ spectrum)


@pytest.mark.parametrize("design", ["rows", "treated by row", "treated by cluster"])
def test_clustered_std_error_equals_naive_cr2(design):
    table = make_case(designed.draw_clustered_study, 3, by_cluster=design == "treated by cluster").table
    x = np.column_stack([table.a, np.ones(len(table)), table.filter(like="x")])
    groups, options = (
        (table.index, {"exclude": "school"}) if design == "rows" else (table.school, {"cluster": "school"})
    )
    result = estimate(table, outcome_model="pooled", ridge=math.inf, linear=True, **options)
    expected = compute_naive_cr2(x, table.y.to_numpy(), groups.to_numpy())
    assert (result.ate, result.std_error, result.degrees_of_freedom) == pytest.approx(expected, rel=1e-8)


@pytest.mark.validation
def test_intervals_cover_on_designed_studies(pool):
    draws = [
        designed.draw_att_study,
        designed.draw_clustered_study,
        partial(designed.draw_clustered_study, by_cluster=True),
        designed.draw_survey,
    ]
    coverages = [measure_coverage(draw, 60, pool, seed).coverage for seed, draw in enumerate(draws)]
    coverages.append(measure_coverage(designed.draw_risk_ratio, 60, pool, ratio=True).coverage)
    assert min(coverages) > 0.85
    assert np.mean(coverages) == pytest.approx(0.95, abs=3 * math.sqrt(0.95 * 0.05 / 300))


def test_atc_mirrors_att():
    table = make_case(designed.draw_att_study).table
    one, other = (
        estimate(table, estimand="att", linear=True),
        estimate(table, estimand="atc", treated_value=0, linear=True),
    )
    assert (one.ate, one.std_error) == pytest.approx((-other.ate, other.std_error))
    assert one.arms[1].mean == pytest.approx(table.y[table.a == 1].mean())


def test_folds_keep_clusters_whole():
    rng = np.random.default_rng(0)
    clusters = rng.integers(20, size=500)
    cells = assign_cluster_cells(np.full(5, 0.2), clusters, rng, clusters < 5)
    assert len(set(zip(clusters, cells, strict=True))) == 20
    assert set(cells[clusters < 5]) == set(range(5))


def test_cluster_column_can_be_covariate():
    case = make_case(designed.draw_clustered_study, count=50)
    result = case.estimate(covariates=["x0", "school"], categorical=["school"])
    assert (result.p, result.clusters) == (50, 50)
    assert result.std_error == pytest.approx(case.estimate().std_error, rel=0.25)


def test_integer_weights_equal_repeated_rows_at_any_scale():
    table = make_study().assign(count=np.arange(600) % 4)
    copies = table.loc[table.index.repeat(table["count"])].drop(columns="count").reset_index(drop=True)
    result = estimate(table, weights="count", like="teffects")
    assert result.ate == pytest.approx(estimate(copies, like="teffects", independent=True).ate)
    assert result.rows.weight.isna().equals(table["count"] == 0)
    one, other = (estimate(table.assign(count=scale * table["count"]), weights="count") for scale in (1, 1e7))
    assert one.ci == pytest.approx(other.ci)


def test_known_propensity_removes_unmeasured_confounding():
    case = make_case(designed.draw_known_propensity)
    result = case.estimate()
    assert is_near(result, 1)
    assert result.rows.propensity.tolist() == pytest.approx(case.table.chance.tolist())
    assert not is_near(estimate(case.table, exclude="chance"), 1)


@pytest.mark.parametrize("outcome_model", ["separate", "pooled"])
@pytest.mark.parametrize("estimand", ["ate", "att", "atc"])
@pytest.mark.parametrize(
    "more", [{"propensity": "chance"}, {"exclude": "chance", "folds": 3, "normalize": True}]
)
def test_design_options_combine(outcome_model, estimand, more):
    table, rng = make_case(designed.draw_clustered_study, count=50).table, np.random.default_rng(1)
    table = table.assign(
        weight=rng.uniform(1, 3, len(table)), chance=1 / (1 + np.exp(-(table.x0 + table.x3) / 2))
    )
    options = dict(cluster="school", weights="weight", estimand=estimand, outcome_model=outcome_model, **more)
    assert is_near(estimate(table, **options), 1)
    risks = estimate(table.assign(y=table.y > 1), **options)
    assert 1 < risks.risk_ratio_ci[0] < risks.risk_ratio < risks.risk_ratio_ci[1]


def test_wilson_and_newcombe_equal_statsmodels():
    control, treated = (
        compute_wilson_bounds(3 / 80, 80, 1.959963985),
        compute_wilson_bounds(9 / 50, 50, 1.959963985),
    )
    assert (treated.low, treated.high) == pytest.approx(proportion_confint(9, 50, method="wilson"))
    difference = compute_difference_bounds(control, treated, 0)
    assert (difference.low, difference.high) == pytest.approx(
        confint_proportions_2indep(9, 50, 3, 80, method="newcomb")
    )


@pytest.mark.parametrize("correlation", [0, 0.4])
def test_ratio_interval_inverts_difference_interval(correlation):
    control, treated = compute_wilson_bounds(0.1, 80, 2), compute_wilson_bounds(0.3, 50, 2)
    for side, ratio in enumerate(compute_ratio_interval(control, treated, correlation)):
        scaled = Bounds(**{name: ratio * value for name, value in vars(control).items()})
        difference = compute_difference_bounds(scaled, treated, correlation)
        assert (difference.low, difference.high)[side] == pytest.approx(0, abs=1e-12)


def test_risk_interval_stays_in_range_without_events():
    table = make_case(ordinary_studies.draw_few_events).table
    result = estimate(table.assign(y=table.y * (1 - table.a)))
    assert (result.arms[1].events, result.risk_ratio, result.risk_ratio_ci[0]) == (0, 0, 0)
    assert result.arms[1].ci[1] > 3 / result.n_treated
    mirrored = estimate(table.assign(y=table.y * (1 - table.a)), treated_value=0).to_dict()
    assert (mirrored["risk_ratio"], mirrored["risk_ratio_ci"][1]) == (None, None)
    nearly_all = estimate(make_study().assign(y=lambda t: t.a * (t.index > 3)))
    assert 0.9 < nearly_all.ci[0] < nearly_all.ate <= nearly_all.ci[1] <= 1


def test_report_names_target_of_two_arms_among_three():
    table = make_study(n=900).set_axis(pd.Index([f"r{i}" for i in range(900)]))
    table["a"] = np.where(np.arange(900) % 3, np.where(table.a, "drug", "placebo"), "diet")
    result = estimate(table, treated_value="drug", control_value="placebo")
    assert result.ate == pytest.approx(estimate(table[table.a != "diet"], treated_value="drug").ate)
    assert "of 'a' = drug against placebo, over the rows with either" in flatten_report(result)
    assert result.other_arm_rows == 300
    assert result.rows.weight.isna().equals(table.a == "diet")


def test_balance_table_matches_row_table():
    table = make_study().sample(frac=1, random_state=0)
    result = estimate(table)
    x, sign = table.x3 / table.x3.std(ddof=0), 2 * table.a - 1
    inverse = 1 / result.rows.propensity.clip(result.clip, 1 - result.clip).where(
        table.a == 1, lambda p: 1 - p
    )
    gaps = [
        (sign * w / w.groupby(table.a).transform("sum")) @ x for w in (sign**2, inverse, result.rows.weight)
    ]
    assert pd.DataFrame(result.balance).set_index("column").loc["x3", "before":].tolist() == pytest.approx(
        gaps, abs=1e-9
    )
    assert result.rows.weight.groupby(table.a).sum().tolist() == pytest.approx([1, 1])
