import pickle

import numpy as np
import pytest
from doubleml import DoubleMLData, DoubleMLIIVM, DoubleMLIRM, DoubleMLPLR
from doubleml.utils import PSProcessorConfig
from scipy.special import expit
from scipy.stats import norm
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import aipw_theory as at
from aipw_theory.inference.audit.doubleml_adapter import read_fit
from benchmarks.studies.sparse import USUAL, draw_sparse
from benchmarks.studies.wide import WideStudy
from tests.inference.cases import estimate, flatten_report, make_study

# DoubleML's confint() passes `inplace` to pandas, which deprecates it.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The inplace keyword")
EXACT = dict(solver="newton-cholesky", tol=1e-12)


def make_seeded_data(table):
    np.random.seed(0)  # noqa: NPY002 (DoubleML draws its folds from the global state)
    if isinstance(table, DoubleMLData):
        return table
    return DoubleMLData(table, "y", "a", force_all_x_finite="allow-nan")


def make_irm(table, outcome=None, propensity=None, **options):
    logistic = LogisticRegression(alpha=0, **EXACT) if propensity is None else propensity
    return DoubleMLIRM(
        make_seeded_data(table), LinearRegression() if outcome is None else outcome, logistic, **options
    )


def make_plr(table, outcome=None, treatment=None, **options):
    return DoubleMLPLR(
        make_seeded_data(table), outcome or LinearRegression(), treatment or LinearRegression(), **options
    )


def draw_continuous_table(n=400, p=40):
    return draw_sparse(
        np.random.default_rng(0), USUAL | dict(n=n, p=p, nonzero=5, treatment_sd=1)
    ).data.rename(columns={"d": "a"})


def add_scaler(learner):
    return make_pipeline(StandardScaler(), learner)


def add_fold_column(table, fitted):
    return table.assign(fold=sum(k * table.index.isin(test) for k, (_, test) in enumerate(fitted.smpls[0])))


def assert_matches_doubleml(result, fitted):
    expected = fitted.coef[0], fitted.se[0], *fitted.confint(level=result.level).iloc[0]
    assert (result.ate, result.plug_in_std_error, *result.plug_in_ci) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("score", ["ATE", "ATTE"])
@pytest.mark.parametrize("options", [{}, {"n_rep": 2, "normalize_ipw": True}, {"n_rep": 5, "n_folds": 2}])
def test_audit_reproduces_irm_estimates(score, options):
    fitted = make_irm(make_study(1, 800, 40, gamma=1.5), score=score, **options).fit()
    result = at.audit(fitted, level=0.9)
    assert_matches_doubleml(result, fitted)
    assert result.ci[0] < result.ate < result.ci[1]
    if score == "ATTE" and result.normalize:
        assert "scales the propensities" in result.no_prediction
    else:
        assert 0.5 < result.plug_in_coverage < 1


@pytest.mark.parametrize("score", ["partialling out", "IV-type"])
@pytest.mark.parametrize("table", [draw_continuous_table(), make_study()], ids=["dose", "0/1"])
def test_audit_reproduces_plr_estimates(score, table):
    fitted = make_plr(table, score=score, n_rep=3).fit()
    result = at.audit(fitted)
    assert_matches_doubleml(result, fitted)
    assert result.default_ci == pytest.approx(estimate(table, score="partially-linear").ci)
    assert result.reproduced == (None if score == "IV-type" else {"treatment_model": "linear"})


@pytest.mark.parametrize(
    ("model", "table", "options"),
    [
        (make_irm, make_study(2, 800, 40), {}),
        (lambda table: make_irm(table, score="ATTE"), make_study(2, 800, 40), {"estimand": "att"}),
        (make_plr, draw_continuous_table(), {"score": "partially-linear"}),
    ],
)
def test_audit_std_error_equals_estimate_on_same_folds(model, table, options):
    fitted = model(table).fit()
    ours = estimate(add_fold_column(table, fitted), fold_column="fold", like="doubleml", **options)
    result = at.audit(fitted)
    assert (result.std_error, *result.ci) == pytest.approx((ours.std_error, *ours.ci), rel=1e-5)


def test_audit_without_sample_splitting_uses_scheme_none():
    table, everyone = make_study(2, 500, 40), np.arange(500)
    fitted = make_irm(table, draw_sample_splitting=False).set_sample_splitting((everyone, everyone)).fit()
    result, design = at.audit(fitted), at.calibrate(table, treatment="a", outcome="y")
    assert_matches_doubleml(result, fitted)
    limit = at.variance(design=design, like="doubleml", scheme="none")
    assert result.plug_in_coverage == pytest.approx(limit.plug_in_coverage)


@pytest.mark.parametrize("learner", [LinearRegression(), add_scaler(LinearRegression())])
def test_audit_follows_undetermined_coefficients_in_learner_units(learner):
    """The minimum-norm solution depends on the units, so a gradient in the wrong units gives another sum."""
    table = make_study(3).assign(copy=lambda t: 30 * t.x0 + (t.a == 0) * (t.index < 40) * t.x1**2)
    table = table.assign(
        **{f"site{i}": 1.0 * np.isin(table.index, [i, i // 2 + 20, i + 40]) for i in range(10)}
    )
    outcomes = table.y, 10 * np.random.default_rng(0).standard_normal(len(table))
    fitted, other = (
        make_irm(table.assign(y=y), learner, LogisticRegression(**EXACT)).fit() for y in outcomes
    )
    fit = read_fit(fitted)
    identified, (control, treated) = fit.refit_outcome(fit.median_repeats[0])
    assert identified.is_least_squares
    weights = treated - control
    assert [weights @ y for y in outcomes] == pytest.approx([fitted.coef[0], other.coef[0]], rel=1e-6)
    # The noise has sd 1. The rest of the error is effect heterogeneity and the imbalance of the sites.
    assert at.audit(fitted).std_error == pytest.approx(np.linalg.norm(weights), rel=0.25)


def test_audit_identifies_least_squares_in_single_precision():
    table = make_study()
    single, double = (
        at.audit(make_irm(table.astype(kind), None, LogisticRegression()).fit()) for kind in ("f4", "f8")
    )
    assert single.std_error == pytest.approx(double.std_error, rel=1e-3)


def set_params_after_construction(table):
    return make_irm(table).set_ml_nuisance_params("ml_m", "a", {"alpha": 100}).fit()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "models"),
    [
        (set_params_after_construction, dict(ridge=100 / 480)),
        (
            lambda t: make_irm(t, add_scaler(Ridge(24)), LogisticRegression(alpha=10)).fit(),
            dict(ridge=1 / 48, outcome_ridge=0.1),
        ),
        (lambda t: make_irm(t.assign(x0=1e3 * t.x0), add_scaler(Lasso(0.1))).fit(), dict(outcome_lasso=0.1)),
        (
            lambda t: make_irm(t, None, LogisticRegression(alpha=10, l1_ratio=1)).fit(),
            dict(lasso=1 / 48),
        ),
        (
            lambda t: make_irm(
                t, None, add_scaler(LogisticRegressionCV(alphas=[1e5, 20], scoring="neg_log_loss"))
            ).fit(),
            dict(ridge=1 / 24),
        ),
        (lambda t: make_irm(t, None, LogisticRegression()).fit(), dict(ridge=1 / 480)),
        (lambda t: make_irm(t, Lasso(50)).fit(), dict(outcome_ridge=np.inf)),
    ],
    ids=["set later", "ridges", "scaled lasso", "logistic lasso", "cross-validated", "default", "no slope"],
)
def test_audit_identifies_penalties_from_predictions(fit, models):
    result = at.audit(fit(make_study()))
    assert result.reproduced.pop("treatment_model") == "logistic"
    assert result.reproduced == pytest.approx(models, rel=0.06)
    assert (result.plug_in_coverage is None) == bool(result.what_if) == ("lasso" in str(models))


@pytest.mark.parametrize(
    ("options", "penalty"), [({}, "ridge"), (dict(l1_ratio=1, solver="liblinear"), "lasso")]
)
def test_learner_with_deprecated_c_parameter_is_identified(options, penalty):
    with pytest.warns(FutureWarning, match="deprecated"):
        fitted = make_irm(make_study(), None, LogisticRegression(C=0.1, **options)).fit()
    assert at.audit(fitted).reproduced[penalty] == pytest.approx(10 / 480, rel=0.06)


@pytest.mark.parametrize(
    "fit",
    [
        lambda t: make_irm(t, None, make_pipeline(PCA(4), LogisticRegression())).fit(),
        lambda t: make_irm(t, None, make_pipeline(PolynomialFeatures(), LogisticRegression())).fit(),
        lambda t: make_irm(t, None, DecisionTreeClassifier(max_depth=2)).fit(),
        lambda t: make_irm(t, ps_processor_config=PSProcessorConfig(calibration_method="isotonic")).fit(),
        lambda t: make_irm(t).fit(
            external_predictions={"a": {"ml_m": 1 / (1 + np.exp(-t[["x0"]].to_numpy()))}}
        ),
        lambda t: make_irm(t, None, LogisticRegression(alpha=20, l1_ratio=0.5)).fit(),
    ],
    ids=["PCA", "polynomials", "a tree", "calibration", "external", "elastic net"],
)
def test_audit_of_unidentified_propensity_has_std_error_but_no_coverage(fit):
    result = at.audit(fit(make_study()))
    assert (result.reproduced, result.plug_in_coverage, result.what_if) == (None, None, ())
    assert result.std_error > 0
    assert "treatment's predictions are not those" in flatten_report(result)


def test_audit_rejects_penalty_on_unstandardised_columns():
    table = make_study()
    table[["x0", "x1", "x2", "x3"]] /= 30
    assert (
        "StandardScaler" in at.audit(make_irm(table, None, LogisticRegression(alpha=10)).fit()).no_prediction
    )


def test_audit_gives_verdict_and_weight_diagnostics_for_any_learner():
    table = make_study(gamma=2).set_index(np.arange(600) + 1000)
    table.loc[table.index[:9], "x1"] = np.nan
    fitted = make_irm(table, DecisionTreeRegressor(max_depth=3), DecisionTreeClassifier(max_depth=4)).fit()
    result, probability, a = at.audit(fitted), fitted.predictions["ml_m"].ravel(), table.a
    weights = a / probability + (1 - a) / (1 - probability)
    by_arm = weights.groupby(a)
    means = (weights * table.x0).groupby(a).sum() / by_arm.sum()
    assert (result.std_error, result.plug_in_coverage) == (None, None)
    assert result.difference == pytest.approx(fitted.coef[0] - result.default_ate)
    assert result.effective_sizes == pytest.approx(tuple(by_arm.sum() ** 2 / (weights**2).groupby(a).sum()))
    assert result.clipped_share == np.isin(probability, (0.01, 0.99)).mean() > 0
    assert result.balance[0].after == pytest.approx((means[1] - means[0]) / table.x0.std(ddof=0))
    assert result.largest_weights[0].weight == pytest.approx((weights / by_arm.transform("mean")).max())
    assert "Verdict" in flatten_report(result)


def test_audit_balance_of_continuous_treatment_is_correlation():
    fitted = make_plr(table := draw_continuous_table(), treatment=Lasso(0.2)).fit()
    first, left = at.audit(fitted).balance[0], table.a - fitted.predictions["ml_m"].ravel()
    assert (first.before, first.after) == pytest.approx((table.X1.corr(table.a), table.X1.corr(left)))


@pytest.mark.parametrize("model", [make_irm, make_plr])
@pytest.mark.parametrize("learner", [Ridge(30), Lasso(0.05, tol=1e-12)])
def test_refit_outcome_gradient_matches_finite_difference(model, learner):
    table, perturbation = make_study(n=300), 1e-5 * np.random.default_rng(0).standard_normal(300)
    before, after = (model(each, learner).fit() for each in (table, table.assign(y=table.y + perturbation)))
    fit = read_fit(before)
    control, treated = fit.refit_outcome(fit.median_repeats[0])[1]
    assert (treated - control) @ perturbation == pytest.approx(after.coef[0] - before.coef[0], rel=0.02)


@pytest.mark.slow
def test_audit_detects_lasso_bias():
    data = draw_sparse(np.random.default_rng(0), USUAL | dict(n=1000, p=120, nonzero=40))
    result = at.audit(make_irm(data, Lasso(0.06), LogisticRegression(alpha=20, l1_ratio=1)).fit())
    assert result.differs
    assert 0 < result.difference_ci[0] < result.difference < 0.4
    assert result.difference_std_error < result.default_std_error
    assert "above ours" in flatten_report(result)


@pytest.mark.slow
def test_audit_predicts_lasso_coverage_over_sparsity_grid():
    design = USUAL | dict(n=1000, p=100, nonzero=10)
    logistic = LogisticRegression(alpha=0.02 * 800, l1_ratio=1)
    result = at.audit(make_irm(draw_sparse(np.random.default_rng(1), design), Lasso(0.07), logistic).fit())
    assert [result.what_if[0].nonzero, len(result.what_if)] == [1, 5]
    for each in result.what_if:
        true = at.variance(
            **design | dict(nonzero=each.nonzero), like="doubleml", lasso=0.02, outcome_lasso=0.07
        )
        assert each.bias == pytest.approx(true.bias, rel=0.25, abs=0.005)  # gamma is measured to about 10%
        assert each.coverage_range[0] <= each.plug_in_coverage <= each.coverage_range[1]
    assert "uncorrelated" in flatten_report(result)


@pytest.mark.slow
def test_difference_std_error_includes_training_influence():
    """With these two folds, the rows' scores alone give three quarters of the true sd."""
    design = USUAL | dict(n=200, p=30, nonzero=10, treatment_sd=1)
    studies = (draw_sparse(np.random.default_rng(seed), design) for seed in range(60))
    audits = [at.audit(make_plr(data, n_folds=2).fit()) for data in studies]
    assert 0.75 < np.std([each.difference / each.difference_std_error for each in audits]) < 1.25


def test_wide_audit_compares_with_spectral_estimate():
    table = WideStudy(n=300, p=320)(np.random.default_rng(0)).table
    result = at.audit(make_plr(table, Lasso(0.2), Lasso(0.2), n_folds=2).fit(), level=0.9)
    expected = estimate(table, score="partially-linear", level=0.9)
    assert (result.default_method, result.differs) == ("spectral", True)
    assert result.default_ci == pytest.approx(expected.ci)
    assert result.difference_ci[0] < result.ate - 0.5 < result.difference_ci[1]


@pytest.mark.parametrize(("penalty", "differs"), [(0.01, False), (0.3, True)])
def test_coverage_range_spans_bias_interval(penalty, differs):
    fitted = make_plr(draw_continuous_table(), Lasso(penalty), Lasso(penalty)).fit()
    result = at.audit(fitted, level=0.9)
    estimates = norm(np.linspace(*result.difference_ci, 1001), fitted.se[0])
    margin = norm.ppf(0.95) * fitted.se[0]
    coverages = estimates.cdf(margin) - estimates.cdf(-margin)
    assert result.differs == differs
    assert result.coverage_range == pytest.approx((coverages.min(), coverages.max()), abs=1e-4)
    assert flatten_report(result).startswith(f"DoubleML's 90% interval covers {coverages.min():.0%} to ")


@pytest.mark.slow
@pytest.mark.parametrize(("p", "method"), [(130, "partially-linear"), (330, "spectral")])
@pytest.mark.parametrize("score", ["ATE", "ATTE"])
def test_default_estimate_targets_irm_estimand_when_aipw_has_too_few_rows(p, method, score):
    """The effect is 2·x0, whose means over all rows, the treated and the overlap are far apart."""
    errors = []
    for rng in map(np.random.default_rng, range(4)):
        x = rng.standard_normal((400, p if score == "ATE" else max(p, 240)))
        a = 1.0 * (rng.random(400) < expit(x[:, 0] - (1.5 if score == "ATE" else 0)))
        data = DoubleMLData.from_arrays(x, (2 * a + 1) * x[:, 0] + 0.3 * rng.standard_normal(400), a)
        model = make_irm(data, DummyRegressor(), DummyClassifier(), score=score, n_folds=2)
        result = at.audit(model.fit())
        assert result.default_method == method
        errors.append(result.default_ate - 2 * x[(a == 1) | (score == "ATE"), 0].mean())
    assert abs(np.mean(errors)) < 0.3  # The partially linear coefficient is off by 0.8 or more.


def make_clustered_data(columns, p=4, **options):
    table = WideStudy(n=300, p=p, nonzero=3, cluster_count=37, **options)(np.random.default_rng(0)).table
    table["period"] = np.random.default_rng(1).integers(11, size=300).astype(str)
    return DoubleMLData(table, "y", "a", list(table.filter(like="x")), cluster_cols=columns)


@pytest.mark.parametrize("columns", [["group"], ["group", "period"]])
@pytest.mark.parametrize(
    ("build_model", "options", "target"),
    [
        (make_plr, {"n_rep": 2}, {"score": "partially-linear"}),
        (make_irm, {"normalize_ipw": True}, {}),
        (make_irm, {"score": "ATTE"}, {"estimand": "att"}),
    ],
)
def test_clustered_audit_reproduces_doubleml_and_estimate(columns, build_model, options, target):
    data = make_clustered_data(columns, treated_share=0.5)
    fitted = build_model(data, n_folds=3, **options).fit()
    result = at.audit(fitted)
    assert_matches_doubleml(result, fitted)
    design = dict(cluster=columns, multiway=len(columns) > 1, covariates=data.x_cols, independent=True)
    assert result.default_ci == pytest.approx(estimate(data.data, **design, **target).ci)
    assert result.difference_ci[0] < 0 < result.difference_ci[1]
    assert f"in {37 if len(columns) == 1 else 11} clusters" in flatten_report(result)


def test_difference_std_error_is_invariant_to_copies_within_clusters():
    table = draw_continuous_table(200, 20).assign(group=np.arange(200))
    single, copied = (
        at.audit(make_plr(DoubleMLData(rows, "y", "a", cluster_cols="group"), Lasso(0.2), Lasso(0.2)).fit())
        for rows in (table, table.loc[table.index.repeat(4)].reset_index(drop=True))
    )
    assert copied.difference_std_error == pytest.approx(single.difference_std_error, rel=0.05)


def test_wide_audit_has_verdict_for_one_cluster_column_only():
    one_way, two_way = (
        at.audit(make_plr(make_clustered_data(columns, 300), Lasso(0.2), Lasso(0.2), n_folds=2).fit())
        for columns in (["group"], ["group", "period"])
    )
    assert one_way.difference_ci[0] < one_way.ate - 0.5 < one_way.difference_ci[1]
    assert (two_way.differs, two_way.coverage_range) == (None, None)
    assert "only one cluster column" in flatten_report(two_way)


@pytest.mark.parametrize(("before", "after"), [("group", "period"), ("group", None), (None, "group")])
def test_changed_cluster_columns_raise(before, after):
    fitted = make_plr(data := make_clustered_data(before)).fit()
    data.cluster_cols = after
    with pytest.raises(at.InputError, match="cluster_cols"):
        at.audit(fitted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "name", "expected"), [(Lasso(0.2), "lasso", 0.2), (Ridge(160), "ridge", 2)]
)
def test_wide_audit_identifies_penalties(learner, name, expected):
    result = at.audit(
        make_plr(draw_continuous_table(100, 150), add_scaler(learner), add_scaler(learner)).fit()
    )
    result = pickle.loads(pickle.dumps(result))
    assert (result.reproduced[name], result.reproduced[f"outcome_{name}"]) == pytest.approx(
        [expected] * 2, 0.02
    )
    if name == "lasso":
        assert result.what_if[0].plug_in_coverage > 0.8 > result.what_if[-1].coverage_range[0]


@pytest.mark.slow
def test_scenarios_span_uncertain_confounding():
    """With 90 rows for 60 covariates, a point estimate of the confounding would promise good coverage."""
    design = USUAL | dict(n=90, p=60, nonzero=20, treatment_sd=1, outcome_sd=0.7, confounding=0.3, effect=0)
    fitted = make_plr(draw_sparse(np.random.default_rng(0), design), Lasso(0.15), Lasso(0.15)).fit()
    scenario = at.audit(fitted).what_if[-1]
    assert scenario.coverage_range[0] < 0.7 < 0.85 < scenario.plug_in_coverage <= scenario.coverage_range[1]


def test_audit_rejects_unsupported_models():
    table = make_study()
    instrumented = DoubleMLData(table.assign(z=table.a), "y", "a", z_cols="z")
    for model, message in (
        (make_irm(table), "fit"),
        (make_irm(table).fit(store_predictions=False), "store_predictions"),
        (make_irm(table, weights=np.linspace(0.5, 1.5, 600)).fit(), "weighted"),
        (make_plr(DoubleMLData(table, "y", ["a", "x0"])).fit(), "one treatment"),
        (
            DoubleMLIIVM(instrumented, Ridge(), LogisticRegression(), LogisticRegression()),
            "got a DoubleMLIIVM",
        ),
    ):
        with pytest.raises(at.InputError, match=message):
            at.audit(model)


def test_help_describes_every_field():
    assert at.Audit.field_descriptions.keys() == at.Audit.__dataclass_fields__.keys()


def refit_without_predictions(model, _):
    model.draw_sample_splitting().fit(store_predictions=False)


STALE_FITS = {
    "y_col": (lambda model, _: setattr(model._dml_data, "y_col", "other_y"), "y_col"),
    "d_cols": (lambda model, _: setattr(model._dml_data, "d_cols", "other_a"), "d_cols"),
    "x_cols": (lambda model, _: setattr(model._dml_data, "x_cols", ["x0", "x1"]), "x_cols"),
    "outcome values": (lambda _, table: table.update(2 * table[["y"]]), "frame was modified"),
    "covariate values": (lambda _, table: table.update(table[["x1"]] ** 2), "frame was modified"),
    "deleted column": (lambda _, table: table.pop("x2"), "frame was modified"),
    "appended row": (lambda _, table: table.loc.__setitem__(len(table), table.iloc[0]), "frame was modified"),
    "refit": (refit_without_predictions, "store_predictions=False"),
    "drawn folds": (lambda model, _: model.draw_sample_splitting(), "sample splitting"),
    "set folds": (lambda model, _: model.set_sample_splitting(2 * model.smpls), "no current predictions"),
}


@pytest.mark.parametrize("build_model", [make_irm, make_plr])
@pytest.mark.parametrize("change", STALE_FITS)
def test_change_after_fit_raises_and_suggested_fix_works(build_model, change):
    table = make_study(n=200, p=3).assign(other_y=lambda t: t.y + t.a, other_a=lambda t: 1 - t.a)
    data = DoubleMLData(table, "y", "a", ["x0", "x1", "x2"])
    model, (apply_change, cause) = build_model(data, n_folds=2).fit(), STALE_FITS[change]
    apply_change(model, table)
    with pytest.raises(at.InputError, match=cause) as error:
        at.audit(model)
    if "new DoubleMLData" in str(error.value):
        data = DoubleMLData(table, data.y_col, data.d_cols, list(table.filter(like="x")))
        model = build_model(data, n_folds=2)
    assert at.audit(model.fit()).ate == pytest.approx(model.coef[0])


def test_harmless_change_after_fit_is_accepted():
    table, learner = make_study(n=200, p=3), Ridge(20)
    model = make_irm(table, learner).fit()
    expected = at.audit(model)
    table["label"], table.index, learner.alpha = "text", table.index + 7, 500
    actual = at.audit(model)
    assert (actual.ate, actual.reproduced) == (expected.ate, expected.reproduced)


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda t: make_irm(t, LinearRegression(positive=True)).fit(),
        lambda t: make_irm(t).set_ml_nuisance_params("ml_g0", "a", {"positive": True}).fit(),
        lambda t: make_irm(t).fit(external_predictions={"a": {"ml_g0": t[["x0"]].to_numpy() ** 2}}),
    ],
    ids=["constrained", "set later", "external"],
)
def test_unidentified_linear_learner_is_not_reported_as_stale(fit_model):
    assert "not those of least squares" in at.audit(fit_model(make_study())).no_std_error


@pytest.mark.parametrize("build_model", [make_irm, make_plr])
def test_truncated_linear_regression_is_not_least_squares(build_model):
    table, treatment_learner = make_study(), add_scaler(LogisticRegression())
    rescaled = table.assign(x0=1e7 * table.x0)
    result = at.audit(build_model(rescaled, None, treatment_learner).fit())
    assert (result.std_error, result.reproduced, result.plug_in_coverage) == (None, None, None)
    assert "dropped covariates" in result.no_std_error
    fixed = at.audit(build_model(rescaled, add_scaler(LinearRegression()), treatment_learner).fit())
    expected = at.audit(build_model(table, None, treatment_learner).fit())
    assert fixed.std_error == pytest.approx(expected.std_error)


def test_truncated_treatment_learner_is_not_least_squares():
    table = draw_continuous_table().assign(X1=lambda t: 1e7 * t.X1)
    result = at.audit(make_plr(table, add_scaler(LinearRegression())).fit())
    assert result.reproduced is None
    assert "dropped covariates" in result.no_prediction


def test_penalty_with_one_rescaled_column_is_not_reported_as_standardised():
    table = make_study(p=20).assign(x0=lambda t: 100 * t.x0)
    assert "StandardScaler" in at.audit(make_irm(table, Ridge(200)).fit()).no_prediction


def test_penalty_on_columns_standardised_over_all_rows_is_accepted():
    """A column with one outlier has a far smaller sd in the training sets that lack that row."""
    table = make_study(n=300, p=8)
    table.iloc[range(8), range(8)] += 100 * np.eye(8)
    table.iloc[:, :8] /= table.iloc[:, :8].std()
    assert "outcome_ridge" in at.audit(make_plr(table, Ridge(30)).fit()).reproduced


def test_std_error_includes_imbalance_from_rank_deficient_folds():
    """A dummy that is 0 on a fold's training rows gets no coefficient, so its effect is not adjusted for."""
    table, train, test = make_study(n=200, p=3), np.arange(100), np.arange(100, 200)
    table["site"] = 1.0 * (table.index < 30)
    audits = [
        at.audit(
            make_irm(table.assign(y=table.y + effect * table.site), None, LogisticRegression())
            .set_sample_splitting([(train, test), (test, train)])
            .fit()
        )
        for effect in (0, 1000)
    ]
    assert audits[1].std_error == pytest.approx(abs(audits[1].ate - audits[0].ate), rel=0.02)


def test_balance_lists_integer_column_labels_in_table_order():
    table = make_study(n=200, p=3).rename(columns={"x0": 2, "x1": 0, "x2": 1})
    assert [each.column for each in at.audit(make_irm(table).fit()).balance] == ["2", "0", "1"]
