"""Missing outcomes, stacked imputations, multiway clusters and replicate weights."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import aipw_theory as at
from benchmarks.studies.designs import (
    draw_crossed_clusters,
    draw_dropout,
    draw_imputations,
    draw_replicate_survey,
)

ROLES = dict(treatment="a", outcome="y")
OLS = dict(score="partially-linear", treatment_model="linear", linear=True)


def draw_table(generator, seed=0, **options):
    return generator(np.random.default_rng(seed), **options).table


def get_first_suggestion(table, **options):
    with pytest.raises(at.InputError) as caught:
        at.estimate(table, **ROLES, **options)
    return dict(caught.value.ways_out[0].options)


@pytest.mark.parametrize("estimand", ["ate", "att", "atc"])
@pytest.mark.parametrize("folds", [None, 3])
def test_missing_outcomes_balance_each_arm_to_all_enrolled_rows(estimand, folds):
    table = draw_table(draw_dropout)
    result = at.estimate(table, **ROLES, missing_outcomes=True, estimand=estimand, folds=folds)
    target = table[table.a.isin({"ate": (0, 1), "att": (1,), "atc": (0,)}[estimand])]
    assert (result.n, result.missing_outcome_rows) == (len(table), table.y.isna().sum())
    assert result.rows.weight.isna().equals(table.y.isna())
    for arm in (0, 1):
        weights = result.rows.weight.fillna(0) * (table.a == arm)
        assert weights @ table[["x", "z"]].to_numpy() == pytest.approx(target[["x", "z"]].mean(), abs=1e-9)
    assert "missing at random" in " ".join(str(result).split())


def test_missing_outcomes_add_no_variance_through_a_linear_effect():
    table = draw_table(draw_dropout, n=4000, noise_sd=1e-3)
    result = at.estimate(table, **ROLES, missing_outcomes=True, linear=True)
    assert result.std_error == pytest.approx(stats.sem(table.x), rel=0.06)


def test_missing_outcomes_is_suggested_before_dropping_rows():
    table = draw_table(draw_dropout)
    assert get_first_suggestion(table) == {"missing_outcomes": True}
    table.loc[:4, "z"], table.loc[5:6, "a"] = np.nan, np.nan
    result = at.estimate(table, **ROLES, **get_first_suggestion(table))
    assert (result.n, result.filled) == (len(table) - 2, {"z": 5})


def test_missing_outcomes_accepts_labels_in_a_file_and_any_row_order(tmp_path):
    table = draw_table(draw_dropout)
    table["y"] = (table.y > 0).astype(float).where(table.y.notna())
    expected = at.estimate(table, **ROLES, missing_outcomes=True)
    labelled = table.assign(y=table.y.map({0: "no", 1: "yes"})).sample(frac=1, random_state=0)
    labelled.to_csv(path := tmp_path / "trial.csv", index=False)
    assert at.estimate(path, **ROLES, missing_outcomes=True).ci == pytest.approx(expected.ci, rel=1e-7)


def test_missing_outcomes_rejects_a_region_that_is_never_observed():
    table = draw_table(draw_dropout, n=3000)
    table.loc[table.z > 0.3, "y"] = np.nan
    with pytest.raises(at.NoAnswerError, match="Positivity") as caught:
        at.estimate(table, **ROLES, missing_outcomes=True)
    assert at.estimate(table, **ROLES, **caught.value.ways_out[0].options).n == table.y.count()


def test_calibrate_with_missing_outcomes_reproduces_the_pilot_standard_error():
    table = draw_table(draw_dropout)
    design = at.calibrate(table, **ROLES, missing_outcomes=True)
    expected = at.estimate(table, **ROLES, missing_outcomes=True).std_error
    assert design.design_effect > 1.2
    assert at.variance(design=design, n=len(table), p=2).std_error == pytest.approx(expected, rel=1e-6)


def test_imputation_equals_naive_rubin_rules():
    table = draw_table(draw_imputations)
    result = at.estimate(table, **ROLES, imputation="set")
    parts = [at.estimate(part.drop(columns="set"), **ROLES) for _, part in table.groupby("set")]
    count, estimates = len(parts), [part.ate for part in parts]
    between = np.var(estimates, ddof=1) * (1 + 1 / count)
    total = np.mean([part.std_error**2 for part in parts]) + between
    complete = np.mean([part.degrees_of_freedom for part in parts])
    large_sample = (count - 1) * (total / between) ** 2
    observed = (complete + 1) / (complete + 3) * complete * (1 - between / total)
    degrees_of_freedom = large_sample * observed / (large_sample + observed)
    assert result.ci == pytest.approx(
        stats.t.interval(0.95, degrees_of_freedom, np.mean(estimates), total**0.5)
    )
    assert result.imputations == count
    assert (result.rows.weight * (2 * table.a - 1)) @ table.y == pytest.approx(result.ate)


@pytest.mark.parametrize("name", ["set", ".imp", "_mi_m", "Imputation_"])
@pytest.mark.parametrize("decimals", [0, 6])
def test_stacked_imputations_are_detected(name, decimals):
    table = draw_table(draw_imputations).rename(columns={"set": name}).sample(frac=1, random_state=1)
    assert get_first_suggestion(table.assign(y=(3 * table.y).round(decimals))) == {"imputation": name}


def test_imputation_leaves_out_the_incomplete_original():
    table = draw_table(draw_imputations)
    original = table[table["set"] == 1].assign(set=0, x=lambda rows: rows.x.where(rows.z > 0))
    expected = at.estimate(table, **ROLES, imputation="set").ci
    assert at.estimate(pd.concat([original, table]), **ROLES, imputation="set").ci == pytest.approx(expected)
    with pytest.raises(at.InputError, match="fewer rows than the original"):
        at.estimate(pd.concat([original, table[table.z < 0]]), **ROLES, imputation="set")


def compute_naive_cr2(design, outcome, clusters):
    """Return the CR2 variance of the coefficient of the first column."""
    solver = np.linalg.pinv(design)
    annihilator = np.eye(len(design)) - design @ solver
    residuals, total = annihilator @ outcome, 0.0
    for label in np.unique(clusters):
        rows = np.flatnonzero(clusters == label)
        values, vectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        total += (solver[0, rows] @ (vectors / np.sqrt(values)) @ vectors.T @ residuals[rows]) ** 2
    return total


def test_multiway_equals_naive_inclusion_exclusion_and_is_close_to_statsmodels():
    table = draw_table(draw_crossed_clusters, seed=1, rows_per_cell=2)
    result = at.estimate(table, **ROLES, **OLS, cluster=["shop", "day"], multiway=True)
    design = table[["a", "x"]].assign(intercept=1.0).to_numpy()
    shop, day, cell = (
        compute_naive_cr2(design, table.y.to_numpy(), codes.to_numpy())
        for codes in (table.shop, table.day, 1000 * table.shop + table.day)
    )
    assert result.std_error**2 == pytest.approx(shop + day - cell, rel=1e-8)
    reference = sm.OLS(table.y.to_numpy(), design).fit(
        cov_type="cluster", cov_kwds={"groups": table[["shop", "day"]].to_numpy()}
    )
    assert result.std_error == pytest.approx(reference.bse[0], rel=0.05)  # CR1 in place of CR2.


def test_multiway_with_nested_dimensions_equals_the_larger_one_way_error():
    table = draw_table(draw_crossed_clusters).assign(region=lambda rows: rows.shop // 2).drop(columns="day")
    result = at.estimate(table, **ROLES, cluster=["shop", "region"], multiway=True)
    one_way = (at.estimate(table, **ROLES, covariates=["x"], cluster=name) for name in ("shop", "region"))
    assert result.std_error == pytest.approx(max(each.std_error for each in one_way), rel=1e-3)


@pytest.mark.parametrize("method", ["jackknife", "fay", "bootstrap"])
def test_replicate_weights_equal_the_formula_and_are_close_to_refitting(method):
    table = draw_table(draw_replicate_survey, method=method)
    options = get_first_suggestion(table, weights="wt")
    assert options == {"replicate_weights": "rep", "weights": "wt"}
    result = at.estimate(table, **ROLES, **OLS, **options)
    replicates = table.filter(like="rep").to_numpy().T
    deviations = replicates / table.wt.to_numpy() - 1
    scale = np.mean(deviations**2)
    assert result.covariates == ("x",)
    assert result.std_error**2 == pytest.approx(np.mean((deviations @ result.rows.influence) ** 2) / scale)
    design = table[["a", "x"]].assign(intercept=1.0)
    refits = np.array([sm.WLS(table.y, design, weights).fit().params["a"] for weights in replicates])
    assert result.std_error**2 == pytest.approx(np.mean((refits - result.ate) ** 2) / scale, rel=0.1)


def test_replicate_weights_are_detected_without_weights_and_beside_clusters():
    table = draw_table(draw_replicate_survey).assign(psu=lambda rows: np.arange(len(rows)) // 12)
    expected = at.estimate(table, **ROLES, weights="wt", replicate_weights="rep", exclude=["psu"]).ci
    for options in (dict(covariates=["x"]), dict(weights="wt", cluster="psu")):
        assert at.estimate(table, **ROLES, **options | get_first_suggestion(table, **options)).ci == expected


def test_numbered_measurements_are_not_replicate_weights():
    table, rng = draw_table(draw_dropout).dropna(), np.random.default_rng(0)
    body_weight = rng.normal(70, 10, len(table))
    repeated = {f"weight{month}": body_weight + rng.normal(0, 3, len(table)) for month in range(1, 13)}
    assert at.estimate(table.assign(weight=body_weight, **repeated), **ROLES).p == 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(replicate_weights="rep"), "needs `weights`"),
        (dict(replicate_weights="nothing", weights="wt"), "at least 2 columns"),
        (dict(replicate_weights="rep", weights="wt", cluster="x"), "both describe"),
        (dict(replicate_weights="rep", weights="scaled"), "same scale"),
        (dict(multiway=True, cluster="x"), "2 to 4 columns"),
    ],
)
def test_invalid_design_options_raise(options, message):
    table = draw_table(draw_replicate_survey).assign(scaled=lambda rows: 100 * rows.wt)
    with pytest.raises(at.InputError, match=message):
        at.estimate(table, **ROLES, covariates=["x"], **options)
