import math

import numpy as np
import pytest
from scipy import integrate, special
from sklearn.linear_model import LogisticRegression

import aipw_theory as at
from aipw_theory.numerics.logistic_integrals import integrate_log_logistic
from aipw_theory.theory.state_evolution.equations import solve_in_sample_residual
from tests.reference_values import PUBLISHED

FIELDS = ("alpha", "sigma", "prox_step", "fitted_intercept")


@pytest.mark.parametrize("row", PUBLISHED["thresholds"]["rows"], ids=str)
def test_threshold_equals_the_reference(row):
    result = at.threshold(gamma=row["gamma"], intercept=row["intercept"])
    assert result.threshold == pytest.approx(row["threshold"], rel=1e-9)


@pytest.mark.parametrize(
    "row", PUBLISHED["mle_fixed_points"]["rows"] + PUBLISHED["ridge_fixed_points"]["rows"], ids=str
)
def test_fixed_point_equals_the_reference(row):
    result = at.fixed_point(**{name: value for name, value in row.items() if name not in FIELDS})
    assert [getattr(result, name) for name in FIELDS] == pytest.approx(
        [row[name] for name in FIELDS], rel=1e-9
    )
    assert result.residual < 1e-11


def test_proximal_step_inverts_its_definition():
    rng = np.random.default_rng(0)
    step, log_odds = 10 ** rng.uniform(-8, 10, 50_000), rng.normal(0, 8, 50_000)
    residual = special.expit(-log_odds)
    assert solve_in_sample_residual(log_odds - step * residual, step) == pytest.approx(residual, rel=1e-12)


@pytest.mark.parametrize(("mean", "sd"), [(0.3, 0.5), (-30, 2), (-200, 20), (-600, 20), (5, 12)])
def test_logistic_mean_is_accurate_far_into_the_tail(mean, sd):
    result = integrate_log_logistic(np.array([[float(mean)]]), np.array([float(sd)]))[0].item()
    ratio, _ = integrate.quad(
        lambda t: math.exp(special.log_expit(mean + sd * t) - t * t / 2 - result) / math.sqrt(2 * math.pi),
        *(-12, 12 + sd), points=[sd, min(-mean / sd, sd)], epsabs=1e-13, limit=200,
    )  # fmt: skip
    assert ratio == pytest.approx(1, rel=1e-10)


@pytest.mark.parametrize("gamma", [0, 1, 20])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_fixed_point_converges_at_the_corners_of_the_domain(gamma, share):
    model = dict(gamma=gamma, treated_share=share)
    edge = 0.999 * at.threshold(**model).threshold
    mle = at.fixed_point(kappa=[1e-6, edge], **model)
    ridge = at.fixed_point(kappa=[[1e-6], [edge], [100]], ridge=[1e-6, 1, 1e12, math.inf], **model)
    assert max(mle.residual.max(), ridge.residual.max()) < 1e-9
    assert mle.alpha[0] == pytest.approx(1, abs=1e-3)
    assert mle.alpha[1] > 10
    # Under a large ridge the coefficients are 𝔼[Zρ]/λ at the constant fit, and V = κ/λ.
    z = np.linspace(-9, 9, 7201)
    propensity = special.expit(np.ravel(mle.intercept)[0] + gamma * z)
    information = np.average(propensity * (1 - propensity), weights=np.exp(-z * z / 2))
    assert 1e12 * ridge.alpha[:, 2] == pytest.approx(information, rel=1e-8)
    assert 1e12 * ridge.prox_step[:, 2] == pytest.approx([1e-6, edge, 100], rel=1e-8)
    assert (np.diff(ridge.alpha, axis=1) < 0).all()
    assert ridge.fitted_intercept[:, -1] == pytest.approx(special.logit(share), abs=1e-11)


@pytest.mark.parametrize(("ridge", "fit_intercept"), [(0, True), (0.05, True), (0.02, False)])
def test_fixed_point_describes_scikit_learns_fit(ridge, fit_intercept):
    n, p, gamma, intercept = 4000, 400, 1.5, -0.7
    limit = at.fixed_point(
        kappa=p / n, gamma=gamma, intercept=intercept, ridge=ridge, fit_intercept=fit_intercept
    )
    rng, fits = np.random.default_rng(1), []
    for _ in range(10):
        x = rng.standard_normal((n, p))
        treated = rng.random(n) < special.expit(intercept + gamma * x[:, 0])
        fit = LogisticRegression(alpha=ridge * n, fit_intercept=fit_intercept).fit(x, treated)
        fits.append(
            [fit.coef_[0, 0] / gamma, np.linalg.norm(fit.coef_[0, 1:]) / math.sqrt(p / n), fit.intercept_[0]]
        )
    assert np.mean(fits, axis=0) == pytest.approx(
        [limit.alpha, limit.sigma, limit.fitted_intercept], rel=0.05
    )


def test_fixed_point_array_call_equals_scalar_calls():
    gamma, kappa = np.array([0, 0.7, 6]), np.array([[0.05], [0.3]])
    result = at.fixed_point(kappa=kappa, gamma=gamma, treated_share=0.4)
    assert result.status.tolist() == [["ok"] * 3, ["ok", "ok", "the logistic MLE does not exist"]]
    assert np.isnan(result.alpha[1, 2])
    for i, j in zip(*np.nonzero(result.status == "ok"), strict=True):
        one = at.fixed_point(kappa=kappa[i, 0], gamma=gamma[j], treated_share=0.4)
        assert [getattr(result, name)[i, j] for name in FIELDS] == pytest.approx(
            [getattr(one, name) for name in FIELDS], rel=1e-10
        )
    assert at.threshold(gamma=gamma).threshold == pytest.approx(
        [at.threshold(gamma=g).threshold for g in gamma], rel=1e-13
    )


@pytest.mark.parametrize("function", [at.fixed_point, at.variance])
def test_result_is_empty_for_an_empty_array(function):
    assert function(kappa=[], gamma=1).threshold.shape == (0,)
