"""The lasso and the partially linear score, against scikit-learn's estimators and DoubleML."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from doubleml import DoubleMLData, DoubleMLIRM, DoubleMLPLR
from doubleml.utils import PSProcessorConfig
from scipy.linalg import toeplitz
from sklearn.linear_model import ElasticNet, LassoCV, LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit

import aipw_theory as at
from aipw_theory.estimator.cross_fit import run_cross_fit
from aipw_theory.estimator.lasso import LassoRegression, fit_logistic_lasso
from aipw_theory.estimator.sample import SortedSample, assign_random_cells
from aipw_theory.model.estimator import Penalty, TunedPenalty
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.simulation.data_generation import DataGenerator, draw_data
from aipw_theory.simulation.simulate import resolve_without_theory

STUDY = dict(n=240, p=30, gamma=1, nonzero=3, outcome_sd=1.5, confounding=0.7, effect=0.5, effect_sd=1)
PARTIAL, CONTINUOUS = dict(score="partially-linear"), dict(score="partially-linear", treatment_sd=0.8)
LASSOS = dict(lasso=0.03, outcome_lasso=0.1)


def draw_study(**options):
    generator = DataGenerator(resolve_without_theory(resolve_design(STUDY | options)))
    return generator, draw_data(generator, np.random.default_rng(1))


def make_linear(lasso, ridge, rows=0):
    if lasso:
        return ElasticNet(alpha=lasso + ridge, l1_ratio=lasso / (lasso + ridge), tol=1e-12, max_iter=10**5)
    return Ridge(alpha=ridge * rows) if ridge else LinearRegression()


def make_logistic(lasso, ridge, rows, **settings):
    if not lasso + ridge:
        return LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12)
    strength = dict(alpha=(lasso + ridge) * rows, l1_ratio=lasso / (lasso + ridge))
    return LogisticRegression(**strength, tol=1e-10, max_iter=10**4, **settings)


def solve_score(generator, dataset, partitions):
    """Return the estimate, its plug-in variance and its gradient."""
    result = run_cross_fit(dataset.sample, generator.design.estimator, partitions)
    return np.mean(result.estimates), result.plug_in_variance, result.signed_weights


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        dict(**LASSOS, clip=0.2, treated_share=0.35),
        dict(**LASSOS, clip=0.01, ridge=0.1, outcome_ridge=0.2, estimand="att", p=300),
        dict(lasso=0.03, clip=0.01, repeats=2),
        dict(**LASSOS, **PARTIAL, treated_share=0.3, correlation=0.6),
        dict(**LASSOS, **CONTINUOUS, ridge=0.2, repeats=2),
        dict(**PARTIAL),
        dict(**PARTIAL, treatment_model="linear", ridge=0.3, outcome_ridge=0.5),
    ],
    ids=str,
)
@pytest.mark.slow
def test_cross_fit_matches_doubleml_on_same_folds(options):
    generator, dataset = draw_study(folds=3, **options)
    design, rng = generator.design, np.random.default_rng(0)
    scheme, penalty, outcome_penalty = design.estimator.scheme, design.penalty, design.outcome_penalty
    partitions = [assign_random_cells(scheme.cells, 240, rng) for _ in range(scheme.repeats)]
    treatment_model = make_logistic if design.estimator.propensity.model == "logistic" else make_linear
    arguments = (
        DoubleMLData.from_arrays(
            dataset.sample.columns[1:].T, dataset.sample.outcome, dataset.sample.treatment
        ),
        make_linear(outcome_penalty.lasso, outcome_penalty.ridge, 160),
        treatment_model(penalty.lasso, penalty.ridge, 160),
    )
    if not design.estimator.score.has_arms:
        model = DoubleMLPLR(*arguments)
    else:
        clipping = PSProcessorConfig(clipping_threshold=design.clip)
        model = DoubleMLIRM(
            *arguments, score="ATTE" if "estimand" in options else "ATE", ps_processor_config=clipping
        )
    model.set_sample_splitting([list(PredefinedSplit(cells).split()) for cells in partitions]).fit()
    estimate, plug_in, _ = solve_score(generator, dataset, partitions)
    assert estimate == pytest.approx(model.all_coef.mean(), abs=2e-5)
    assert plug_in == pytest.approx(np.mean(model.all_se**2), rel=1e-4)


def test_pooled_lasso_leaves_treatment_unpenalised():
    _, dataset = draw_study(**LASSOS, treated_share=0.3)
    sample = replace(dataset.sample, outcome=dataset.sample.outcome + 3 * dataset.sample.treatment)
    models = LassoRegression(
        SortedSample.from_sample(sample), (0, 1), (0,), Penalty(lasso=0.1)
    ).fit_coefficients()
    # A column this long escapes the penalty.
    expected = make_linear(0.1, 0).fit(
        np.column_stack([1e6 * dataset.sample.treatment, sample.columns[1:].T]), sample.outcome
    )
    assert models[0] == pytest.approx([expected.intercept_, *expected.coef_[1:]], abs=1e-5)
    assert models[1, 0] - models[0, 0] == pytest.approx(1e6 * expected.coef_[0], abs=1e-5)


@pytest.mark.parametrize(("lasso", "fit_intercept"), [(0.02, False), (0.002, True), (5, True)])
@pytest.mark.slow
def test_logistic_lasso_matches_saga(lasso, fit_intercept):
    data = SortedSample.from_sample(draw_study(**LASSOS, gamma=3, treated_share=0.2)[1].sample)
    fit = fit_logistic_lasso(data.select_rows((0,)), data.treated, Penalty(lasso=lasso), fit_intercept)
    expected = make_logistic(lasso, 0, 240, fit_intercept=fit_intercept).fit(data.columns[1:].T, data.treated)
    assert fit.coefficients[1:] == pytest.approx(expected.coef_[0], abs=1e-4)
    # With no slope left, saga stops before its intercept has converged.
    share = data.treated.mean()
    intercept = expected.intercept_[0] if lasso < 5 else math.log(share / (1 - share))
    assert fit.coefficients[0] == pytest.approx(intercept, abs=1e-4)


@pytest.mark.slow
def test_automatic_lasso_matches_scikit_learn_cross_validation():
    data = SortedSample.from_sample(draw_study(**LASSOS, p=12)[1].sample)
    x, auto, grid = data.columns[1:].T, TunedPenalty(parameter="lasso"), 0.8 ** np.arange(16)

    def list_penalties(x, y):
        return np.abs(x.T @ (y - y.mean())).max() / len(y) * grid

    controls, y = x[~data.treated], data.outcome[~data.treated]
    search = LassoCV(alphas=list_penalties(controls, y), cv=PredefinedSplit(np.arange(len(y)) % 5), tol=1e-10)
    actual = LassoRegression(data, (0,), (0,), auto).fit_coefficients()[0]
    assert actual[1:] == pytest.approx(search.fit(controls, y).coef_, abs=1e-5)

    lassos, folds = list_penalties(x, data.treated)[:12], PredefinedSplit(np.arange(240) % 5)
    search = GridSearchCV(make_logistic(1, 0, 1), {"alpha": 192 * lassos}, scoring="neg_log_loss", cv=folds)
    best = make_logistic(lassos[search.fit(x, data.treated).best_index_], 0, 240).fit(x, data.treated)
    actual = fit_logistic_lasso(data.select_rows((0,)), data.treated, auto, True).coefficients
    assert 0 < search.best_index_ < 11
    assert actual[1:] == pytest.approx(best.coef_[0], abs=1e-4)


def test_balanced_score_uses_orthogonal_residual():
    generator, dataset = draw_study(**PARTIAL, like="estimate", ridge=0.2)
    x, a = dataset.sample.columns[1:].T, dataset.sample.treatment
    residual = a - make_logistic(0, 0.2, 240).fit(x, a).predict_proba(x)[:, 1]
    w = residual - LinearRegression().fit(x, residual).predict(x)
    assert solve_score(generator, dataset, [dataset.cells])[0] == pytest.approx(
        w @ dataset.sample.outcome / (w @ a), abs=1e-6
    )


@pytest.mark.parametrize(
    "options",
    [
        dict(outcome_model="pooled", normalize=True, outcome_ridge=0.2),
        dict(scheme="none", estimand="atc", p=300),
        dict(**CONTINUOUS, scheme="cyclic"),
        dict(**PARTIAL, fold_sizes=(1, 2, 3), folds=3),
    ],
    ids=str,
)
def test_weights_are_gradient_of_estimate(options):
    generator, dataset = draw_study(**LASSOS, **options)
    perturbation = 1e-4 * np.random.default_rng(0).standard_normal(240)
    moved = replace(dataset, sample=replace(dataset.sample, outcome=dataset.sample.outcome + perturbation))
    (before, _, gradient), (after, _, _) = (
        solve_score(generator, each, [dataset.cells]) for each in (dataset, moved)
    )
    assert after - before == pytest.approx(gradient @ perturbation, rel=2e-3)


@pytest.mark.parametrize(
    "options",
    [
        dict(**LASSOS, **CONTINUOUS, scheme="none", p=60, effect_sd=0, correlation=0.3),
        dict(lasso=0.05, outcome_lasso=0.03, scheme="none", estimand="att", sigma1=2),
        dict(**CONTINUOUS, folds=2, ridge=0.5, outcome_ridge=1),
        dict(**PARTIAL, scheme="none", effect=3),
    ],
    ids=str,
)
@pytest.mark.slow
def test_simulated_moments_match_raw_estimates(options, pool):
    run = at.simulate(**STUDY | dict(n=80, p=10) | options, replicates=600, executor=pool)
    assert abs(run.variance - run.spread_variance) < 3 * run.spread_std_error
    assert abs(run.errors.mean() - math.sqrt(80) * run.bias) < 3 * math.sqrt(run.variance / 600)
    assert run.std_error < run.spread_std_error


@pytest.mark.parametrize(
    "options", [{}, dict(correlation=-0.7), dict(eigenvalues=[0.5, 3], alignment=2)], ids=str
)
def test_draw_data_has_sparse_design_coefficients(options):
    generator, dataset = draw_study(**LASSOS, **CONTINUOUS, n=60_000, p=12, nonzero=2, decay=1, **options)
    x, a = dataset.sample.columns[1:].T, dataset.sample.treatment
    of_treatment = LinearRegression().fit(x, a).coef_
    assert of_treatment / of_treatment[0] == pytest.approx([1, 0.5, *[0] * 10], abs=0.03)
    coefficients = (
        LinearRegression().fit(np.column_stack([a, x, a[:, None] * x]), dataset.sample.outcome).coef_
    )
    assert coefficients[0] == pytest.approx(0.5, abs=0.02) == dataset.truth
    assert coefficients[1:].reshape(2, 12)[:, [2, 3, 6, 7, 10, 11]] == pytest.approx(0, abs=0.03)
    result = np.cov([x @ of_treatment, x @ coefficients[1:13], x @ coefficients[13:]])
    assert result == pytest.approx(np.array([[1, 1.05, 0], [1.05, 2.25, 0], [0, 0, 1]]), abs=0.05)
    if "eigenvalues" in options:
        values, vectors = np.linalg.eigh(np.cov(x.T))
        assert values == pytest.approx(np.repeat([0.5, 3], 6), rel=0.04)
        assert values[6:] @ (of_treatment @ vectors[:, 6:]) ** 2 == pytest.approx(9 / 9.25, abs=0.02)
    else:
        assert np.cov(x.T) == pytest.approx(
            toeplitz(options.get("correlation", 0) ** np.arange(generator.p)), abs=0.02
        )


@pytest.mark.slow
def test_simulate_runs_correlated_lasso_without_theory_past_max_p(run_json, run, tmp_path, monkeypatch):
    monkeypatch.setattr("aipw_theory.simulation.simulate.MAX_SAMPLED_P", 19)
    command = (
        "simulate --n 100 --p 20 --gamma 1 --folds 2 --correlation 0.5 --lasso auto --outcome-lasso 0.1 "
        "--nonzero 2 --outcome-sd 1 --confounding 1 --replicates 4"
    )
    result = run_json(command, "--out", tmp_path / "qq.png")
    assert (result["theory"], result["theory_bias"], result["theory_coverage"], result["lasso"]) == (
        None,
    ) * 4
    assert result["variance"] > 0
    report = run(command).output
    assert (
        report.index("bias")
        < report.index("root mean squared")
        < report.index("coverage of")
        < report.index("Variance")
    )
    assert "does not take a lasso" in report
    assert "nan" not in report


def test_lasso_error_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.linear_model", None)
    with ThreadPoolExecutor(1) as thread, pytest.raises(at.MissingExtraError, match=r"\[data\]"):
        at.simulate(**STUDY, **LASSOS, executor=thread)
