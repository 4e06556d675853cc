import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from aipw_theory.estimator.cross_fit import run_cross_fit
from aipw_theory.estimator.least_squares import SmallArmError
from aipw_theory.estimator.linalg import LeastSquaresSolver
from aipw_theory.estimator.logistic import SeparationError
from aipw_theory.estimator.sample import Sample, assign_random_cells
from aipw_theory.model.estimator import (
    ESTIMANDS,
    MLE,
    TUNED_RIDGE,
    Estimator,
    OutcomeFit,
    Penalty,
    PropensityFit,
)
from aipw_theory.model.scheme import Scheme, resolve_scheme
from tests import naive

OVERLAPPING = Scheme([1, 2, 3], [([0, 1], [1, 2], [0, 2], 0.7), ([1, 2], [0, 1, 2], [1], 0.3)])
SCHEMES = [
    *map(resolve_scheme, ("three-way", "cyclic", "single-split", "none", "k-fold")),
    resolve_scheme(folds=25),
    resolve_scheme(fold_sizes=(1, 3), repeats=3),
    OVERLAPPING,
]


def draw_sample(rng, n=600, p=8):
    x = rng.standard_normal((n, p))
    treated = rng.random(n) < expit(x[:, 0] - 0.3)
    return x, Sample(
        columns=np.vstack([np.ones(n), x.T]),
        treated=treated,
        outcome=x.sum(axis=1) + treated * (1 + x[:, 1]) + rng.standard_normal(n),
    )


NO_SPLIT = resolve_scheme("none")


def fit_without_split(sample, propensity=MLE):
    return run_cross_fit(
        sample, Estimator(scheme=NO_SPLIT, propensity=propensity), [np.zeros(len(sample.treated), int)]
    )


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
@pytest.mark.parametrize(
    ("propensity", "outcome", "estimand", "weighted"),
    [
        (PropensityFit(), OutcomeFit(), "ate", False),
        (
            PropensityFit(penalty=Penalty(ridge=0.1), clip=0.2, normalize=True),
            OutcomeFit(model="pooled"),
            "att",
            True,
        ),
        (
            PropensityFit(penalty=Penalty(ridge=0.01), fit_intercept=False),
            OutcomeFit(penalty=Penalty(ridge=0.3)),
            "atc",
            False,
        ),
        (
            PropensityFit(clip=0.1, fit_intercept=False),
            OutcomeFit(model="pooled", penalty=Penalty(ridge=0.3)),
            "ate",
            True,
        ),
    ],
)
def test_cross_fit_matches_naive_scikit_learn(scheme, propensity, outcome, estimand, weighted):
    rng = np.random.default_rng(0)
    x, sample = draw_sample(rng)
    sample = replace(sample, case_weights=rng.uniform(0.2, 1.8, 600) if weighted else None)
    partitions = [assign_random_cells(scheme.cells, 600, rng) for _ in range(scheme.repeats)]
    fit = run_cross_fit(
        sample,
        Estimator(scheme=scheme, propensity=propensity, outcome=outcome, estimand=ESTIMANDS[estimand]),
        partitions,
    )
    settings = (
        propensity.penalty.ridge,
        propensity.clip,
        propensity.normalize,
        propensity.fit_intercept,
        ESTIMANDS[estimand].target,
        outcome.model == "pooled",
        outcome.penalty.ridge,
    )
    expected = [
        naive.compute_aipw(
            x,
            sample.treated,
            sample.outcome,
            cells,
            scheme.terms,
            *settings,
            sample.case_weights,
            scheme.name == "k-fold",
        )
        for cells in partitions
    ]
    assert fit.estimates == pytest.approx(expected, abs=2e-7)
    assert fit.signed_weights @ sample.outcome == pytest.approx(np.mean(expected), abs=2e-7)
    if not outcome.penalty.ridge:
        for weights in fit.weights:
            assert sample.columns @ weights == pytest.approx(sample.columns @ fit.row_shares, abs=1e-11)


def test_cross_fit_uses_a_known_propensity():
    _, sample = draw_sample(np.random.default_rng(5))
    fitted = fit_without_split(sample)
    assert fitted.propensity == pytest.approx(expit(fitted.coefficients[0] @ sample.columns))
    given = fit_without_split(
        replace(sample, propensity=fitted.propensity), PropensityFit(penalty=Penalty(ridge=math.inf))
    )
    assert given.weights == pytest.approx(fitted.weights)


def test_cross_fit_error_names_the_missing_arm():
    _, sample = draw_sample(np.random.default_rng(6))
    cells = np.where(sample.treated, np.arange(600) % 2, np.arange(600) % 3)
    with pytest.raises(SmallArmError, match="no row of the treated arm, so its weights cannot be normalised"):
        run_cross_fit(
            sample,
            Estimator(scheme=resolve_scheme(folds=3), propensity=PropensityFit(normalize=True)),
            [cells],
        )
    with pytest.raises(SmallArmError, match="no row of the arm that the effect is averaged over"):
        run_cross_fit(
            sample, Estimator(scheme=resolve_scheme("single-split"), estimand=ESTIMANDS["att"]), [cells]
        )


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.slow
def test_tuned_ridge_minimises_held_out_loss(clustered):
    x, sample = draw_sample(np.random.default_rng(7), 120, 20)
    groups = np.arange(120) // (3 if clustered else 1)

    def compute_loss(ridge):
        model = LogisticRegression(alpha=ridge * 120, solver="newton-cholesky")
        held_out = cross_val_predict(
            model, x, sample.treated, groups=groups, cv=LeaveOneGroupOut(), method="predict_proba"
        )
        return log_loss(sample.treated, held_out)

    ridge = fit_without_split(
        replace(sample, clusters=groups if clustered else None), PropensityFit(penalty=TUNED_RIDGE)
    ).ridge
    assert compute_loss(ridge) < min(compute_loss(ridge * 1.6), compute_loss(ridge / 1.6))


def test_cross_fit_with_constant_propensity_is_regression_adjustment():
    _, sample = draw_sample(np.random.default_rng(1))
    fit = fit_without_split(sample, PropensityFit(penalty=Penalty(ridge=math.inf)))
    control, treated = (
        np.linalg.lstsq(sample.columns.T[arm], sample.outcome[arm])[0]
        for arm in (~sample.treated, sample.treated)
    )
    assert fit.signed_weights @ sample.outcome == pytest.approx(
        (treated - control) @ sample.columns.mean(axis=1)
    )


def test_logistic_fit_distinguishes_separation_from_strong_signal():
    rng = np.random.default_rng(2)
    x, sample = draw_sample(rng)
    with pytest.raises(SeparationError):
        fit_without_split(replace(sample, treated=x[:, 0] + x[:, 1] > 0))
    strong = replace(sample, treated=rng.random(600) < expit(12 * x[:, 0]))
    fit = fit_without_split(strong, PropensityFit(clip=0.01))
    assert fit.separated_rows == 0
    assert fit.signed_weights @ strong.outcome == pytest.approx(
        naive.compute_aipw(x, strong.treated, strong.outcome, np.zeros(600), NO_SPLIT.terms, clip=0.01),
        abs=1e-6,
    )
    sample.columns[-1] = np.isin(np.arange(600), np.flatnonzero(sample.treated)[:3])
    assert fit_without_split(sample, PropensityFit(clip=0.01)).separated_rows == 3


@pytest.mark.parametrize("redundant", [0, 5])
def test_solver_computes_a_generalised_inverse(redundant):
    x = np.random.default_rng(3).standard_normal((80, 300))
    x[0] = 1
    x[1 : 1 + redundant] = 2 * x[10 : 10 + redundant] + 1
    gram = x @ x.T
    solver = LeastSquaresSolver.from_gram(gram)
    assert solver.root.shape == (80, 80 - redundant)
    assert gram @ solver.inverse @ gram == pytest.approx(gram, abs=1e-8)
    values = np.random.default_rng(4).standard_normal((2, 300))
    expected = values - np.linalg.lstsq(x.T, values.T)[0].T @ x
    assert solver.compute_residuals(x, values) == pytest.approx(expected, abs=1e-9)


def test_random_cells_are_stratified():
    rng = np.random.default_rng(4)
    strata, fractions = rng.random(1003) < 0.1, np.array([0.2, 0.3, 0.5])
    cells = assign_random_cells(fractions, 1003, rng, strata)
    for arm in (strata, ~strata):
        assert np.bincount(cells[arm]) == pytest.approx(fractions * arm.sum(), abs=1.5)


def test_logistic_fit_separates_a_row_with_its_own_dummy():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        dummy = np.arange(30) == 0
        columns = np.array([np.ones(30), (dummy - dummy.mean()) / dummy.std()])
        sample = Sample(
            columns=columns, treated=rng.permutation(30) < rng.integers(5, 25), outcome=np.ones(30)
        )
        assert fit_without_split(sample, PropensityFit(clip=0.01)).separated_rows == 1
