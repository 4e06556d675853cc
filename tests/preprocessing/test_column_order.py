"""Permuting a table's columns changes no estimate, and reports keep the table's order."""

import numpy as np
import pandas as pd
import pytest

import aipw_theory as at
from benchmarks.studies.base import build_table, draw_treatment

ROLES = {"treatment": "a", "outcome": "y"}


def make_table(seed, row_count=800):
    """Return a table that needs features and trees, with categorical, duplicate and collinear columns."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((4, row_count))
    treated = draw_treatment(rng, 0.5 * x[0] + 0.4 * x[1] * x[2])
    rough = 6 * np.sign(np.sin(35 * x[0]))
    female = rng.integers(2, size=row_count)
    return build_table(
        x,
        treated,
        treated + x[1] * x[2] + rough + rng.standard_normal(row_count),
        total=x[1] + x[2],
        copy=3 * x[3] + 1,
        female=female,
        male=1 - female,
        region=rng.choice(["north", "south", "west"], row_count),
        site=rng.integers(80, size=row_count),
    )


def make_factorial_table():
    """Return a balanced design, in which every column has the same correlations."""
    cells = np.tile(np.arange(32), 8)
    treated, *x = (cells >> np.arange(5)[:, None]) & 1
    return build_table(x, treated, treated + x[0] + np.random.default_rng(0).standard_normal(len(cells)))


def permute_columns(table):
    return [table.iloc[:, ::-1], table.sample(frac=1, axis=1, random_state=0)]


def assert_same_estimate(result, expected):
    assert (result.ate, *result.ci) == pytest.approx((expected.ate, *expected.ci), abs=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "site"},
        {"cluster": "site", "folds": 3},
        {"exclude": "site", "score": "partially-linear", "folds": 2},
    ],
    ids=str,
)
@pytest.mark.slow
def test_estimate_with_trees_is_invariant(options):
    table = make_table(0, 1500)
    expected = at.estimate(table, **ROLES, **options)
    assert expected.boosted
    assert_same_estimate(at.estimate(table.iloc[:, ::-1], **ROLES, **options), expected)


def test_continuous_treatment_is_invariant():
    table = make_table(1).drop(columns="site")
    table["a"] += table.x0**2 + np.random.default_rng(1).standard_normal(len(table))
    expected = at.estimate(table, **ROLES, score="partially-linear")
    assert expected.propensity_features
    assert_same_estimate(at.estimate(table.iloc[:, ::-1], **ROLES, score="partially-linear"), expected)


@pytest.mark.parametrize("interactions", [False, True])
def test_columns_with_tied_correlations_are_invariant(interactions):
    table = make_factorial_table().assign(not_x0=lambda frame: 1 - frame.x0)
    options = {**ROLES, "folds": 2, "interactions": interactions}
    expected = at.estimate(table, **options)
    for permuted in permute_columns(table):
        assert_same_estimate(at.estimate(permuted, **options), expected)


def test_renaming_columns_keeps_the_folds():
    table = make_table(2).drop(columns=["site", "male"])
    renamed = table.rename(columns={"x0": "z", "x3": "b", "total": "c"})
    options = {**ROLES, "folds": 2, "linear": True}
    assert_same_estimate(at.estimate(renamed, **options), at.estimate(table, **options))


@pytest.mark.parametrize("options", [{}, {"trees": 3}, {"instrument": "z"}], ids=str)
def test_dependent_estimate_is_invariant(options):
    table = make_table(3, 400).drop(columns="site")
    table["y"] = table.y.round()  # ties in the outcome leave the order of the rows to the covariates
    if "instrument" in options:
        table["z"] = table.a + np.random.default_rng(3).standard_normal(len(table))
    graph = pd.DataFrame({"source": range(0, 400, 2), "target": range(1, 400, 2)})
    options = {**ROLES, **options, "graph": graph, "folds": 2}
    expected = at.dependent.estimate(table, **options)
    assert_same_estimate(at.dependent.estimate(table.iloc[:, ::-1], **options), expected)


def test_calibrate_is_invariant():
    table = make_table(4).drop(columns="site")
    expected, result = (at.calibrate(each, **ROLES) for each in (table, table.iloc[:, ::-1]))
    for name in ("gamma", "sigma0", "outcome_sd", "confounding", "eigenvalues", "signal_shares"):
        assert getattr(result, name) == pytest.approx(getattr(expected, name), abs=1e-7)


def test_reports_list_covariates_in_table_order():
    table = make_table(5)[["x3", "total", "x1", "y", "x2", "a", "x0", "copy"]]
    result = at.estimate(table, **ROLES, linear=True)
    assert result.covariates == tuple(row.column for row in result.balance) == ("x3", "x1", "x2", "x0")
    assert result.dropped_columns == {"total": "collinear", "copy": "collinear"}
    for row in result.balance:
        control_mean, treated_mean = table.groupby("a")[row.column].mean()
        assert row.before == pytest.approx((treated_mean - control_mean) / table[row.column].std(ddof=0))
