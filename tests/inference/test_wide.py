"""`estimate` with about as many covariates as rows, or more."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import aipw_theory as at
from benchmarks.studies.wide import EFFECT, WideStudy
from tests.inference.naive_spectral import estimate_naively

ROLES = {"treatment": "a", "outcome": "y"}
DESIGN = {"cluster": "group", "weights": "w", "categorical": ["site"]}


def estimate(table, **options):
    return at.estimate(table, **ROLES | {"score": "partially-linear"} | options)


def draw_table(p=90, n=60, has_design=False):
    rng = np.random.default_rng(0)
    groups = np.arange(n) % 23
    x = rng.normal(size=(n, p)) + 0.7 * has_design * rng.normal(size=(23, p))[groups]
    a = 1.5 * x[:, 0] + x.sum(axis=1) / (2 * p**0.5) + rng.normal(size=n)
    table = pd.DataFrame(x).add_prefix("x").assign(a=a, y=EFFECT * a + 2 * x[:, 1] + rng.normal(size=n))
    design = {"group": groups, "w": rng.lognormal(0, 0.4, n), "site": np.arange(n) % 3}
    return table.assign(**design) if has_design else table


@pytest.mark.slow
@pytest.mark.parametrize(("p", "has_design"), [(90, False), (50, False), (90, True)])
def test_estimate_matches_naive_implementation(p, has_design):
    table = draw_table(p, has_design=has_design)
    result, n = estimate(table, **DESIGN if has_design else {}), len(table)
    design = [np.ones((n, 1)), np.arange(n), np.ones(n)]
    if has_design:
        design = [np.eye(3)[table.site], table.group.to_numpy(), table.w.to_numpy()]
    selected, quantiles = estimate_naively(table.to_numpy()[:, :p], table[["a", "y"]].to_numpy().T, *design)
    assert result.selected == tuple(f"x{index}" for index in selected) == ("x0", "x1")
    # The two integrate on different grids.
    assert [result.ci[0], result.ate, result.ci[1]] == pytest.approx(quantiles, abs=1e-3)


def test_estimate_is_invariant_to_order_and_units():
    table, rng = draw_table(has_design=True), np.random.default_rng(1)
    expected = estimate(table, **DESIGN)
    changed = table.assign(y=1e6 * (table.y + 7 * table.a) + 1e9, a=1e-5 * table.a + 3, w=1e4 * table.w)
    changed.iloc[:, :90] = (changed.iloc[:, :90] + 5) * 10 ** rng.uniform(-8, 8, 90) * rng.choice([-1, 1], 90)
    result = estimate(changed.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0), **DESIGN)
    assert np.divide(result.ci, 1e11) - 7 == pytest.approx(expected.ci, abs=1e-6)
    assert set(result.selected) == set(expected.selected)


def test_estimate_ignores_weights_that_depend_only_on_the_arm():
    table = draw_table()
    table["a"] = 1 * (table.a > 0)
    assert estimate(table.assign(w=8 - 7 * table.a), weights="w").ci == pytest.approx(estimate(table).ci)


def test_estimate_ignores_constant_columns_and_fixed_effect_levels():
    table = draw_table(has_design=True)
    result = estimate(table.assign(y=table.y + 100 * table.site**2, constant=0.1), **DESIGN)
    assert result.ci == pytest.approx(estimate(table, **DESIGN).ci)
    assert (result.fixed_effects, result.dropped_columns) == (("site",), {"constant": "constant"})


def test_estimate_selects_one_of_two_duplicate_columns():
    table = draw_table()
    assert len(estimate(table.assign(twin=-2 * table.x0)).selected) == 2


@pytest.mark.slow
@pytest.mark.parametrize("design", [{}, {"cluster_count": 30}, {"sampled_on": "effect"}], ids=str)
def test_interval_covers_under_dense_confounding(design):
    study, rng = WideStudy(n=150, p=180, **design), np.random.default_rng(0)
    results = [study(rng).estimate() for _ in range(40)]
    assert np.mean([result.ci[0] < EFFECT < result.ci[1] for result in results]) >= 0.85  # 95% less 3 se
    assert np.median([result.ate for result in results]) == pytest.approx(EFFECT, abs=0.12)
    assert np.median([result.unadjusted for result in results]) > EFFECT + 0.4


@pytest.mark.parametrize(
    ("p", "options", "expected"),
    [
        (48, {}, "least-squares"),
        (49, {}, "spectral"),
        (5, {"adjustment": "spectral"}, "spectral"),
        (49, {"adjustment": "least-squares"}, "least-squares"),
        (49, {"like": "doubleml", "scheme": "none"}, "least-squares"),
    ],
)
def test_adjustment_follows_ratio_and_options(p, options, expected):
    assert estimate(draw_table(p), **options).adjustment == expected


def test_p_value_is_the_level_at_which_interval_reaches_zero():
    table = draw_table()
    assert estimate(table, level=1 - estimate(table).p_value).ci[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("p", "options"),
    [
        (90, {"score": "aipw", "estimand": "att"}),
        (5001, {"score": "aipw"}),
        (90, {"adjustment": "least-squares"}),
        (90, {"folds": 3, "scheme": "k-fold"}),
        (90, {"score": "aipw", "adjustment": "spectral"}),
    ],
)
def test_first_suggestion_leads_to_spectral_method(p, options):
    table = draw_table(p, n := 80 + p // 15).assign(a=np.random.default_rng(0).integers(0, 2, n))
    with pytest.raises(at.AipwTheoryError) as caught:
        estimate(table, **options)
    assert estimate(table, **options | caught.value.ways_out[0].options).adjustment == "spectral"


@pytest.mark.parametrize(
    "options",
    [
        {"frequency": "site"},
        {"imputation": "site"},
        {"missing_outcomes": True},
        {"multiway": True, "cluster": ["group", "site"]},
        {"replicate_weights": "x", "weights": "w"},
        {"propensity": 0.5},
        {"treatment_model": "logistic"},
        {"like": "doubleml"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_unsupported_pair_is_named(options):
    with pytest.raises(at.InputError, match=f"`adjustment` 'spectral'.*`{next(iter(options))}`"):
        estimate(draw_table(has_design=True), adjustment="spectral", **options)


def test_unidentified_effect_has_no_answer():
    table = draw_table(n=120, p=150)
    for unidentified, cause in (
        (table.assign(a=table.x0 - table.x5), "determine the treatment exactly"),
        (table.assign(y=table.a + 2 * table.x1), "determine the outcome exactly"),
        (table[["a", "y"]].join(pd.DataFrame(np.eye(120)).add_prefix("row_")), "unbounded: the covariates"),
        (table[:20], "19 residual degrees of freedom"),
    ):
        with pytest.raises(at.NoAnswerError, match=cause):
            estimate(unidentified)


def test_treatment_without_noise_has_no_answer_or_a_wide_interval():
    widths, causes, table = [], [], draw_table(n=200, p=400)
    for coefficients in np.random.default_rng(1).normal(size=(8, 400)) / 20:
        try:
            widths.append(np.ptp(estimate(table.assign(a=table.to_numpy()[:, :400] @ coefficients)).ci))
        except at.NoAnswerError as error:
            causes.append(error.cause)
    assert sum("unbounded: the data" in cause for cause in causes) >= 4
    assert min(widths, default=np.inf) > 5 * np.ptp(estimate(table).ci)


def test_size_limits_are_named():
    with pytest.raises(at.InputError, match="limit for the spectral method is 10,000"):
        estimate(draw_table(2, 10_001), adjustment="spectral")
    with pytest.raises(at.InputError, match="limits are 200,000 columns"):
        estimate(draw_table(700), interactions=True)


def test_undeclared_clusters_are_detected():
    case = WideStudy(cluster_count=40)(np.random.default_rng(0))
    with pytest.raises(at.InputError, match="40 groups") as caught:
        estimate(case.table)
    assert estimate(case.table, **caught.value.ways_out[0].options).clusters == 40


@pytest.mark.slow
def test_sparse_counts_pass_data_checks_in_linear_memory():
    counts = pd.DataFrame(np.random.default_rng(0).negative_binomial(0.05, 0.2, (300, 2400))).add_prefix("w")
    responses = draw_table(2, 300)[["a", "y"]]
    sparse_result = estimate(counts.astype(pd.SparseDtype(int, 0)).join(responses))
    table = counts.join(responses)
    tracemalloc.start()
    result, peak = estimate(table), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.ci == pytest.approx(sparse_result.ci)
    assert peak < 4 * 8 * counts.size  # One p × p matrix is 8 times the data.
    table.loc[:4, "w7"] = -99
    with pytest.raises(at.InputError, match="'w7' has -99"):
        estimate(table)


def test_command_reports_selection_and_assumption(run, tmp_path):
    draw_table().to_csv(path := tmp_path / "wide.csv", index=False)
    command = f"estimate {path} --treatment a --outcome y --score partially-linear --adjustment spectral"
    report = " ".join(run(f"{command} --details --out {tmp_path / 'rows.csv'}").stdout.split())
    assert all(text in report for text in ("projected out: x0, x1.", "our derivation", "least variance"))
    assert pd.read_csv(tmp_path / "rows.csv").shape == (60, 3)
    assert json.loads(run(f"{command} --json").stdout)["selected"] == ["x0", "x1"]
    assert "has no figure" in run(f"{command} --out {tmp_path / 'figure.png'}").stderr
