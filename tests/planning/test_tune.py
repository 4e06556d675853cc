"""`tune`, against grid searches and scikit-learn."""

import math
import re
import warnings

import numpy as np
import pytest
from scipy.special import expit
from sklearn import dummy, linear_model, pipeline, preprocessing
from sklearn.linear_model import LogisticRegression

import aipw_theory as at

SPARSE = dict(n=500, p=200, gamma=1, outcome_sd=1, confounding=1, nonzero=10, like="doubleml")
CONTINUOUS = dict(score="partially-linear", treatment_sd=1, effect=0.5)
AUTO = dict(lasso="auto", outcome_lasso="auto")
BIASED = dict(gamma=1, folds=5, outcome_sd=1, confounding=0.5, correlation=0.5)


def flatten_report(result):
    return " ".join(str(result).split())


def get_max_imbalance(design, tuned):
    """Return the imbalance halfway from cross-validation's to a constant's, and at least the former."""
    cv, constant = at.variance(**design, ridge=[tuned.cv_ridge, math.inf]).imbalance.max(axis=1)
    return max(cv, (cv + constant) / 2)


def run_learners(result):
    names = {}
    for module in (dummy, linear_model, pipeline, preprocessing):
        names |= vars(module)
    lines = re.findall(r"^  (\w+_model = .*)$", str(result), re.MULTILINE)
    exec("\n".join(lines), names)
    return {name: names[name] for name in (line.split()[0] for line in lines)}


@pytest.mark.parametrize("seed", range(16))
def test_tune_recommends_ridge_of_min_variance_within_constraints(seed):
    rng = np.random.default_rng(seed)
    design = dict(
        n=4000,
        p=int(rng.integers(20, 250)),
        gamma=rng.uniform(0.2, 2),
        treated_share=rng.uniform(0.25, 0.5),
        like=["doubleml", "r-aipw", "teffects", None][seed % 4],
    )
    tuned, grid = at.tune(**design), np.geomspace(1e-4, 1e3, 141)
    line, chosen = at.variance(**design, ridge=grid), at.variance(**design, ridge=tuned.recommended_ridge)
    assert tuned.max_imbalance == pytest.approx(get_max_imbalance(design, tuned))
    balanced = line.imbalance.max(axis=1) <= tuned.max_imbalance
    allowed = balanced & (line.plug_in_coverage >= 0.94)
    assert max(chosen.imbalance) <= tuned.max_imbalance
    assert (chosen.variance, chosen.plug_in_coverage) == pytest.approx(
        (tuned.recommended_variance, tuned.recommended_plug_in_coverage)
    )
    if tuned.widening is None:
        assert chosen.plug_in_coverage >= 0.94
        assert (chosen.variance <= 1.003 * line.variance[allowed]).all()
    else:
        assert chosen.variance <= 1.003 * line.variance[balanced].min()
        assert not allowed.any()
        assert tuned.widening**2 * chosen.plug_in_variance == pytest.approx(chosen.variance)
        assert f"widen it by a factor of {tuned.widening:.2f}" in flatten_report(tuned)


def test_tune_ignores_plug_in_coverage_for_our_estimate():
    design = dict(n=2000, p=150, gamma=1, scheme="none")
    ours, theirs = at.tune(**design, like="estimate"), at.tune(**design, like="teffects")
    assert (ours.widening, theirs.widening > 1) == (None, True)
    assert max(ours.rows[0].imbalance) == pytest.approx(ours.max_imbalance, rel=0.01)
    assert at.compare(n=2000, p=150, gamma=1, like="estimate").recommended == "none"


@pytest.mark.parametrize("design", [SPARSE, SPARSE | dict(p=1000, nonzero=3, confounding=0.5)], ids=str)
@pytest.mark.slow
def test_tune_lassos_beat_grid_search(design):
    tuned, factors = at.tune(**design), np.geomspace(0.3, 1.5, 7)
    grid = at.variance(
        **design, lasso=tuned.cv_lasso * factors[:, None], outcome_lasso=tuned.cv_outcome_lasso * factors
    )
    cv = at.variance(**design, **AUTO)
    assert (tuned.cv_lasso, tuned.cv_mse) == pytest.approx((cv.lasso, cv.rmse**2))
    assert tuned.mse <= 1.002 * np.nanmin(grid.rmse) ** 2 < tuned.cv_mse
    advised = at.variance(**design, **tuned.advice.options)
    assert advised.plug_in_coverage >= 0.94 > cv.plug_in_coverage
    assert advised.rmse <= 1.002 * np.min(grid.rmse[grid.plug_in_coverage >= 0.94], initial=math.inf)
    assert tuned.sklearn_c == pytest.approx(1 / (tuned.lasso * 400))
    assert "leaves out the noise" in flatten_report(tuned)


@pytest.mark.slow
def test_tune_partially_linear_advice_holds_at_nearby_effects():
    design = SPARSE | CONTINUOUS | dict(confounding=0.5)
    tuned = at.tune(**design)

    def compute_coverages(**penalties):
        return [at.variance(**design | dict(effect=e), **penalties).plug_in_coverage for e in (0.4, 0.6)]

    assert min(compute_coverages(**tuned.advice.options)) > 0.93
    assert min(compute_coverages(lasso=tuned.lasso, outcome_lasso=tuned.outcome_lasso)) < 0.8


@pytest.mark.parametrize(
    "options",
    [
        dict(nonzero=3),
        dict(nonzero=3, ridge=0.02, lasso="auto", outcome_ridge=0.1, outcome_lasso=0.05),
        dict(outcome_ridge=0.2, treated_share=0.4),
        dict(outcome_ridge=0.2, **CONTINUOUS),
        dict(lasso=0, outcome_ridge=0.2, score="partially-linear", treatment_model="logistic", effect=0.5),
        dict(nonzero=3, p=450),
    ],
    ids=str,
)
@pytest.mark.slow
def test_tune_printed_learners_minimize_penalised_loss(options):
    tuned = at.tune(**dict(n=500, p=30, gamma=1, outcome_sd=1, confounding=0.5, folds=5) | options)
    row, rng = tuned.rows[0], np.random.default_rng(0)
    for name, model in run_learners(tuned).items():
        share = {"control_model": 0.6, "treated_model": 0.4}.get(name, 1)
        x = preprocessing.scale(rng.standard_normal((round(400 * share), options.get("p", 30))))
        is_logistic, y = hasattr(model, "predict_proba"), x[:, :3].sum(axis=1) + rng.logistic(size=len(x))
        y = y > 0 if is_logistic else y
        with warnings.catch_warnings(action="error"):
            coefficients = model.fit(x, y)[-1].coef_.ravel()
        gradient = x.T @ (y - (model.predict_proba(x)[:, 1] if is_logistic else model.predict(x))) / len(x)
        ridge, lasso = (
            (row.ridge, row.lasso) if name == "treatment_model" else (row.outcome_ridge, row.outcome_lasso)
        )
        kept = coefficients != 0
        assert gradient[kept] == pytest.approx(
            ridge * coefficients[kept] + lasso * np.sign(coefficients[kept]), abs=3e-4
        )
        assert (np.abs(gradient[~kept]) <= lasso + 3e-4).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(SPARSE, lasso=0.1), "nothing to tune"),
        (dict(SPARSE, outcome_ridge="auto", outcome_lasso="auto"), "does not combine"),
        (dict(SPARSE, **CONTINUOUS, nonlinearity=1), "has none"),
        (dict(p_over_n=0.1, gamma=1, **CONTINUOUS), "needs `n`"),
    ],
)
def test_tune_rejects_conflicting_options(options, message):
    with pytest.raises(at.InputError, match=message):
        at.tune(**options)


def test_tune_advice_names_imbalance_as_gain():
    tuned = at.tune(n=5000, p=400, gamma=1, folds=5, nonlinearity=0.2)
    assert tuned.recommended_variance > tuned.cv_variance
    assert f"falls from {max(tuned.cv_imbalance):.3g} to" in tuned.advice.gain


@pytest.mark.parametrize(
    ("design", "expected"),
    [
        (dict(gamma=0.1), ["0.523", "4.6368", "21.05", "4.7341"]),
        (dict(gamma=2), ["0.183", "7.8414", "0.0652", "9.171"]),
        (dict(gamma=2, folds=5), ["inf", "7.128", "0.0245", "12.481"]),
    ],
)
def test_tune_reproduces_reference_table(design, expected):
    """From the separate grid implementation behind reference/limits.json, to the digits that it gives."""
    result = at.tune(p_over_n=0.07, **design)
    values = (result.ridge, result.variance, result.cv_ridge, result.cv_variance)
    assert [
        f"{value:.{len(text.partition('.')[2])}f}" for value, text in zip(values, expected, strict=True)
    ] == expected
    assert (
        ("no finite penalty is best" in " ".join(str(result).split()))
        == result.ridge_is_infinite
        == (expected[0] == "inf")
    )


@pytest.mark.parametrize("seed", range(24))
def test_tune_ridge_beats_dense_grid_search(seed):
    rng = np.random.default_rng(seed)
    scheme = [
        {},
        dict(scheme="cyclic"),
        dict(folds=2),
        dict(folds=5),
        dict(scheme="none"),
        dict(scheme="single-split"),
    ][seed % 6]
    design = dict(
        kappa=rng.uniform(0.01, 0.29),
        gamma=rng.uniform(0, 4),
        treated_share=rng.uniform(0.3, 0.7),
        n=5000,
        clip=rng.choice([0, 0.02]),
        **scheme,
    )
    nonlinearity = rng.choice([None, 10 ** rng.uniform(-2, 0.5)])

    def compute_objective(ridge):
        result = at.variance(**design, ridge=ridge)
        return (
            result.variance
            if nonlinearity is None
            else result.variance / 5000 + (nonlinearity * result.imbalance.sum(axis=-1)) ** 2
        )

    tuned = at.tune(**design, nonlinearity=nonlinearity)
    best = compute_objective([tuned.ridge])[0]
    assert best == pytest.approx(tuned.mse or tuned.variance)
    assert best <= np.nanmin(compute_objective([0, *np.geomspace(1e-4, 1e4, 250), math.inf])) * (1 + 1e-9)
    assert tuned.near_best[0] <= tuned.ridge <= tuned.near_best[1]
    for end in tuned.near_best:
        if 0 < end < math.inf:
            assert compute_objective([end])[0] == pytest.approx(1.01 * best, rel=1e-4)


def test_tune_works_where_mle_does_not_exist():
    tuned = at.tune(kappa=0.4, gamma=3)
    assert 0 < tuned.cv_ridge < tuned.ridge
    assert tuned.to_dict()["mle_variance"] is None
    assert "MLE does not exist" in str(tuned)


def test_tune_sklearn_c_gives_tuned_fit():
    n, p = 6000, 420
    tuned, rng = at.tune(n=n, p=p, gamma=2), np.random.default_rng(0)
    x = rng.standard_normal((n // 3, p))
    treated = rng.random(len(x)) < expit(2 * x[:, 0])
    fit = LogisticRegression(alpha=1 / tuned.sklearn_c, solver="newton-cholesky", tol=1e-10).fit(x, treated)
    gradient = x.T @ (treated - fit.predict_proba(x)[:, 1]) / len(x)
    assert gradient == pytest.approx(tuned.ridge * fit.coef_[0], abs=1e-8)
    assert fit.coef_[0, 0] / 2 == pytest.approx(
        at.fixed_point(kappa=0.21, gamma=2, ridge=tuned.ridge).alpha, rel=0.05
    )


@pytest.mark.parametrize(
    "design",
    [
        dict(n=1000, p=300),
        dict(n=400, p=600, estimand="att"),
        dict(n=5000, p=100, outcome_model="pooled", clip=0.02),
    ],
    ids=str,
)
@pytest.mark.validation
def test_tune_ridge_pair_beats_grid_search(design):
    tuned = at.tune(**BIASED, **design, outcome_ridge="auto")
    grid = np.append(np.geomspace(1e-3, 1e3, 19), math.inf)
    errors = at.variance(**BIASED, **design, ridge=grid[:, None], outcome_ridge=grid).rmse
    best = at.variance(**BIASED, **design, ridge=tuned.ridge, outcome_ridge=tuned.outcome_ridge)
    assert tuned.mse == pytest.approx(best.rmse**2)
    assert tuned.mse <= np.nanmin(errors) ** 2 * (1 + 1e-5) < tuned.cv_mse
    assert at.tune(**BIASED, **design, outcome_ridge=tuned.outcome_ridge).ridge == pytest.approx(tuned.ridge)


def test_tune_trade_offs_compare_by_value():
    first, repeated, other = (at.tune(kappa=0.1, gamma=gamma).trade_off for gamma in (1, 1, 2))
    assert first == repeated != other
