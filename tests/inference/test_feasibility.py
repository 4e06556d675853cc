import numpy as np
import pandas as pd
import pytest
from causaldata import cps_mixtape, nsw_mixtape

import aipw_theory as at
from benchmarks.studies import designs as designed_studies
from benchmarks.studies import ordinary as ordinary_studies
from benchmarks.studies.continuous import SCORE
from tests.inference.cases import estimate, flatten_report, is_near, make_case, make_study


def get_suggestions(table, match, **options):
    with pytest.raises(at.NoAnswerError, match=match) as caught:
        estimate(table, **options)
    return [dict(suggestion.options) for suggestion in caught.value.ways_out if suggestion.options]


@pytest.mark.validation
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"estimand": "att"},
        {"ridge": np.inf},
        {"clip": 0.1},
        {"like": "doubleml"},
        {"like": "teffects", "ridge": 1},
    ],
)
def test_estimate_without_overlap_raises_under_every_option(options):
    table = make_case(ordinary_studies.draw_no_overlap).table
    assert get_suggestions(table, r"overlap too little.*\d+% of the", **options) == []


@pytest.mark.parametrize(("flipped", "estimand"), [(False, "att"), (True, "atc")])
def test_positivity_violation_suggests_identified_estimand(flipped, estimand):
    table, rng = make_study(1, 2000, 4), np.random.default_rng(1)
    table["a"] = ((table.x0 > -0.43) & (rng.random(2000) < 0.5)) ^ flipped
    table["y"] = table.a + np.exp(-table.x0) + rng.standard_normal(2000)
    assert get_suggestions(table, r"3\d% of the rows have a (lower|higher) propensity") == [
        {"estimand": estimand},
        SCORE,
    ]
    assert is_near(estimate(table, estimand=estimand), 1)


@pytest.mark.slow
def test_estimate_on_nsw_with_cps_controls():
    trained = nsw_mixtape.load_pandas().data.query("treat == 1")
    table = pd.concat([trained, cps_mixtape.load_pandas().data], ignore_index=True).drop(columns="data_id")
    table = table.rename(columns={"treat": "a", "re78": "y"})
    assert get_suggestions(table, "overlap too little") == [{"estimand": "att"}, SCORE]
    low, high = estimate(table, estimand="att").ci
    assert low < 1794 < high  # the experiment's answer (Dehejia and Wahba, 1999)
    assert "hardly overlap" in flatten_report(estimate(table, like="doubleml"))


def test_small_arm_suggests_feasible_models():
    case = make_case(designed_studies.draw_small_arm)
    suggestions = get_suggestions(case.table, "the treated arm has")
    assert suggestions == [SCORE, {"outcome_model": "pooled"}, {"estimand": "att"}]
    assert all(is_near(estimate(case.table, **suggestion), case.truth) for suggestion in suggestions)
    assert "assumes a common effect" in flatten_report(case.estimate())


@pytest.mark.slow
def test_small_training_set_error_names_arm():
    table, options = make_study(0, 400, 30, intercept=-2.3, effect_sd=0), dict(scheme="three-way")
    suggestions = get_suggestions(table, "a training set holds .* of the treated arm", **options)
    assert {"scheme": "none"} in suggestions
    assert all(is_near(estimate(table, **options | suggestion), 1) for suggestion in suggestions)


def test_separation_suggests_penalty():
    table = make_study(0, 300, 100, gamma=2)
    (suggestion,) = get_suggestions(table, "separate", like="doubleml")
    assert suggestion == {"ridge": "auto"}
    assert is_near(estimate(table, like="doubleml", **suggestion), 1)


def test_extreme_weight_suggests_clip():
    table = make_study().assign(chance=0.5)
    table.loc[table.a.idxmax(), "chance"] = 1e-12
    (suggestion,) = get_suggestions(
        table, r"largest weight is .*e\+09.*limit is 10,000", propensity="chance", clip=0
    )
    assert is_near(estimate(table, propensity="chance", **suggestion), 1)


@pytest.mark.parametrize("outcome_model", ["separate", "pooled"])
def test_sample_size_error_suggests_spectral_method(outcome_model):
    suggestions = get_suggestions(make_study(0, 50, 80), "spectral method", outcome_model=outcome_model)
    assert suggestions == [{"score": "partially-linear", "outcome_model": None}]


def test_single_cluster_arm_raises():
    table = make_study().assign(site=lambda t: np.where(t.a, -1, t.index % 9))
    get_suggestions(table, "treated arm has only one cluster", cluster="site")


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (-1.0, {"weights": "c"}, "cannot be negative, but 'c' is -1 at row 3"),
        (np.nan, {"weights": "c"}, "missing value"),
        (1.0, {"propensity": "c"}, "above 0 and below 1"),
        (0.5, {"propensity": "c", "ridge": 1}, "`propensity` and `ridge` conflict"),
        (0.5, {"weights": np.ones(600)}, "name of a column"),
        (0.5, {"fold_column": "c", "repeats": 2}, "fixes one partition"),
        (0.4, {"fold_column": "c", "cluster": "site"}, "puts a cluster in several folds"),
        (0.5, {"ridge": "best"}, "unless it is 'auto'"),
    ],
)
def test_invalid_option_raises(column, options, message):
    table = make_study().assign(c=np.where(np.arange(600) == 3, column, 0.5), site=np.arange(600) % 30)
    with pytest.raises(at.InputError, match=message):
        estimate(table, covariates=["x0", "x1"], **options)


@pytest.mark.parametrize(("n", "strays"), [(500, 0), (3000, 0), (3000, 3)])
def test_positivity_violation_in_fifth_of_rows_raises(n, strays):
    table = make_study(2, n, 3, gamma=0.4).assign(is_ineligible=np.arange(n) % 5 == 0)
    table["a"] = np.where(table.is_ineligible, table.index < 5 * strays, table.a)
    assert get_suggestions(table, r"2\d% of the rows have a lower propensity than (almost )?any") == [
        {"estimand": "att"},
        SCORE,
    ]


def test_report_warns_of_limited_overlap():
    table = make_study(1, 2000, 3, gamma=3)
    result = estimate(table)
    assert is_near(result, 1)
    headline = str(result).split("\n\n")[0]
    assert f"{result.clipped_share:.0%} of the target's rows have a clipped" in headline
    assert "lie beyond one arm's range" in headline


def test_report_warns_of_negative_weights():
    table = make_study(0, 500, 5, gamma=1.5, intercept=-3)
    result = estimate(table)
    weights = result.rows.weight[table.a == 1]
    share = -weights.clip(upper=0).sum() / weights.abs().sum()
    assert f"{share:.0%} of one arm's weight is negative" in str(result).split("\n\n")[0]
