import math

import numpy as np
import pytest
from scipy import optimize

import aipw_theory as at
from aipw_theory.model.parse_design import resolve_estimator

DESIGN = dict(n=2000, p=100, gamma=1, treated_share=0.2)


@pytest.mark.parametrize(
    ("options", "equivalent"),
    [
        (dict(like="doubleml"), dict(folds=5, clip=0.01)),
        (dict(like="doubleml-r"), dict(folds=5, clip=1e-12)),
        (dict(like="r-aipw"), dict(folds=10, clip=0.025, outcome_model="pooled")),
        (dict(like="teffects"), dict(scheme="none")),
        (dict(like="estimate"), dict(scheme="none", ridge="auto", clip="auto")),
        (dict(like="doubleml", clip=0, folds=3), dict(folds=3)),
        (dict(like="doubleml", scheme="none"), dict(scheme="none", clip=0.01)),
        (dict(like="doubleml", fold_sizes=(1, 1, 2)), dict(scheme="k-fold", fold_sizes=(1, 1, 2), clip=0.01)),
        (dict(like="estimate", repeats=2, ridge=0), dict(repeats=2, clip="auto")),
    ],
    ids=str,
)
def test_like_is_overridden_by_other_options(options, equivalent):
    assert at.variance(**DESIGN, **options) == at.variance(**DESIGN, **equivalent)


def test_like_stratifies_folds_only_for_doubleml_irm():
    assert resolve_estimator(dict(like="doubleml")).stratified
    for options in (
        dict(like="doubleml", score="partially-linear"),
        dict(like="doubleml-r"),
        dict(like="r-aipw"),
    ):
        assert not resolve_estimator(options).stratified


def test_auto_clip_follows_the_smaller_arm_in_arrays_too():
    assert at.variance(**DESIGN, clip="auto").clip == pytest.approx(math.sqrt(0.2 / 2000))
    design = dict(n=2000, p=100, intercept=-1, like="estimate")
    result = at.variance(**design, gamma=[0.5, 2])
    assert result.variance == pytest.approx(
        [at.variance(**design, gamma=gamma).variance for gamma in (0.5, 2)], rel=1e-7
    )


@pytest.mark.parametrize(
    "design",
    [
        dict(kappa=0.1, gamma=2),
        dict(kappa=3, gamma=0.7, intercept=-1),
        dict(kappa=0.3, gamma=4, correlation=0.8, alignment=3),
    ],
    ids=str,
)
def test_auto_ridge_minimises_the_test_log_loss(design):
    nodes, weights = np.polynomial.hermite_e.hermegauss(150)

    def compute_loss(log_ridge):
        fit = at.fixed_point(**design, ridge=math.exp(log_ridge))
        fitted = (
            fit.fitted_intercept + fit.alpha * fit.gamma * nodes[:, None] + fit.sigma * fit.kappa**0.5 * nodes
        )
        probability = 1 / (1 + np.exp(-fit.intercept - fit.gamma * nodes[:, None]))
        return weights @ (np.logaddexp(0, fitted) - probability * fitted) @ weights

    best = math.exp(optimize.minimize_scalar(compute_loss, bounds=(-8, 5), options={"xatol": 1e-6}).x)
    assert at.fixed_point(**design, ridge="auto").ridge == pytest.approx(best, rel=1e-4)
    assert at.fixed_point(**design | dict(gamma=0), ridge="auto").ridge == math.inf


def test_auto_penalty_and_clip_are_not_treated_as_zero():
    with pytest.raises(at.InputError, match="no correlation"):
        at.variance(kappa=0.1, gamma=1, ridge="auto", correlation=0.7, check=True)
    with pytest.raises(at.InputError, match="depends on the sample size"):
        at.variance(kappa=0.1, gamma=1, clip="auto")


@pytest.mark.parametrize(
    "options",
    [
        dict(folds=5),
        dict(folds=3, repeats=2),
        dict(scheme="none"),
        dict(scheme="cyclic"),
        dict(like="r-aipw"),
    ],
    ids=str,
)
def test_scheme_accepts_the_label_of_a_result(options):
    result = at.variance(**DESIGN | dict(p=20), **options)
    assert at.variance(**DESIGN | dict(p=20), like=options.get("like"), scheme=result.scheme) == result


def test_scheme_accepts_every_label_that_compare_prints():
    labels = set()
    for design in (dict(n=2000, p=40, gamma=1), dict(n=2000, p=260, gamma=0.3, treated_share=0.15)):
        for row in at.compare(**design).rows:
            if row.variance is not None:
                assert at.variance(**design, scheme=row.scheme).variance == pytest.approx(row.variance)
                labels.add(row.scheme)
    assert {"5-fold, pooled outcome model", "5-fold, effect on the treated", "regression adjustment"} < labels
    assert at.variance(**DESIGN, scheme="no cross-fitting") == at.variance(**DESIGN, scheme="none")
    assert at.variance(**DESIGN, scheme="5 folds") == at.variance(**DESIGN, folds=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(scheme="5-fold", folds=3), "conflicts with `folds`"),
        (dict(scheme="1-fold"), "from 2 to 1,000"),
        (dict(scheme="5-fold, twice"), "must be one of"),
        (dict(scheme="three-way, 2 repeats"), "belong to k-fold"),
    ],
)
def test_scheme_rejects_an_invalid_label(options, message):
    with pytest.raises(at.InputError, match=message):
        at.variance(**DESIGN, **options)


def test_nonzero_broadcasts_and_validates_each_entry():
    design = dict(n=1000, p=100, gamma=1, lasso=0.02, folds=2)
    result = at.variance(**design, nonzero=[10, 200])
    assert result.variance[0] == pytest.approx(at.variance(**design, nonzero=10).variance, rel=1e-7)
    assert result.status[1] == "more non-zero slopes than covariates"
    for nonzero in ([10, 2.5], [10, 0], [10, True]):
        with pytest.raises(at.InputError, match="`nonzero` must be"):
            at.variance(**design, nonzero=nonzero)
