"""`plan`, against the z-test's power and simulation."""

import math

import pytest
from scipy.stats import norm

import aipw_theory as at

AUTO_LASSO = dict(
    gamma=1, outcome_sd=1, confounding=1, nonzero=10, folds=5, lasso="auto", outcome_lasso="auto"
)
PARTIALLY_LINEAR = dict(score="partially-linear", treatment_sd=1, gamma=1)
BIASED = dict(gamma=1, folds=5, outcome_sd=1, confounding=0.5, correlation=0.5)


def compute_z_power(variance, n, effect, level=0.95):
    shift, z = effect * math.sqrt(n / variance), norm.isf((1 - level) / 2)
    return norm.sf(z - shift) + norm.cdf(-z - shift)


def compute_biased_power(design, n, p, effect):
    """Return the power of a test that must exceed the null bias, with the bias at `effect` against it."""
    null, result = (at.variance(**design, n=n, p=p, effect=item) for item in (0, effect))
    shift = (effect - abs(null.bias) - abs(result.bias)) / result.std_error
    return norm.sf(1.959964 - shift) + norm.cdf(-1.959964 - shift)


@pytest.mark.parametrize(
    "design",
    [dict(gamma=0.5), dict(gamma=1, folds=5, clip=0.01), dict(gamma=2, ridge=0.2, treated_share=0.3)],
    ids=str,
)
def test_plan_solves_each_unknown_asymptotically(design):
    def compute_power(n, p):
        return compute_z_power(at.variance(n=n, p=p, **design).variance, n, 0.15, 0.9)

    fixed = dict(level=0.9, limit_only=True, **design)
    planned = at.plan(p=150, effect=0.15, power=0.85, **fixed)
    n = planned.n
    assert compute_power(n - 1, 150) < 0.85 <= compute_power(n, 150) == pytest.approx(planned.power)
    assert at.plan(n=n, effect=0.15, power=0.85, **fixed).p == 150
    assert at.plan(n=n, p=150, effect=-0.15, **fixed).power == pytest.approx(planned.power)
    assert at.plan(n=n, p=150, power=planned.power, **fixed).effect == pytest.approx(0.15)
    assert compute_z_power(planned.classical_variance, planned.classical_n, 0.15, 0.9) == pytest.approx(
        0.85, abs=1e-3
    )


def test_plan_respects_existence_thresholds_for_large_effect():
    planned = at.plan(p=100, effect=1000, power=0.8, gamma=1, ridge=1, limit_only=True)
    assert planned.n / 6 > 101
    assert planned.n < 620
    assert planned.classical_n_power is None


@pytest.mark.validation
def test_plan_power_holds_in_simulation(pool):
    design = dict(p=40, gamma=0.5)
    planned = at.plan(effect=0.38, power=0.8, executor=pool, **design)
    run = at.simulate(n=planned.n, replicates=2500, seed=77, executor=pool, **design)
    assert planned.corrected
    assert planned.classical_n < planned.limit_answer < planned.n < 2000
    assert "Corrected for this finite n" in str(planned)
    assert compute_z_power(run.variance, planned.n, 0.38) == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(p=10, effect=1), at.InputError, "`n` and `power` are missing"),
        (dict(n=100, p=2, effect=1, power=0.8), at.InputError, "all four"),
        (dict(kappa=0.1, effect=1, power=0.8), at.InputError, "Give `p`"),
        (dict(p=10, effect=0, power=0.8), at.InputError, "must not be 0"),
        (dict(p=10, effect=1, power=0.01), at.InputError, "above 0.05"),
        (dict(n=100, effect=0.01, power=0.8), at.NoAnswerError, "even one covariate gives 5.0%"),
        (dict(p=10, effect=1e-9, power=0.8), at.NoAnswerError, "No n up to"),
        (dict(n=100, p=50, effect=1), at.NoAnswerError, "too few rows"),
    ],
)
def test_plan_error_names_cause(options, error, message):
    with pytest.raises(error, match=message):
        at.plan(gamma=1, **options)


@pytest.mark.parametrize(
    "design", [AUTO_LASSO, AUTO_LASSO | PARTIALLY_LINEAR, PARTIALLY_LINEAR | dict(ridge=1, folds=5)], ids=str
)
@pytest.mark.slow
def test_plan_solves_each_unknown_under_bias(design):
    planned = at.plan(**design, p=100, effect=0.4, power=0.8, limit_only=True)
    n = planned.n
    assert (
        compute_biased_power(design, n - 1, 100, 0.4)
        < 0.8
        <= compute_biased_power(design, n, 100, 0.4)
        == pytest.approx(planned.power)
    )
    assert planned.lasso == at.variance(**design, n=n, p=100).lasso
    assert at.plan(**design, n=n, p=100, power=planned.power, limit_only=True).effect == pytest.approx(
        0.4, 1e-3
    )
    p = at.plan(**design, n=n, effect=0.4, power=0.8, limit_only=True).p
    assert compute_biased_power(design, n, p + 1, 0.4) < 0.8 <= compute_biased_power(design, n, p, 0.4)


@pytest.mark.slow
def test_plan_requires_enough_covariates_for_sparsity():
    design = dict(AUTO_LASSO, nonzero=40, confounding=0.5, effect=0.3, power=0.8, limit_only=True)
    with pytest.raises(at.NoAnswerError, match="even 80 covariates give"):
        at.plan(**design, n=300)
    with pytest.raises(at.InputError, match="more nonzero coefficients"):
        at.plan(**design, p=79)


def test_plan_honest_n_matches_least_squares_closed_form():
    """With no cross-fitting the plug-in variance is 1 - p/n of the true one (Cattaneo, Jansson and Newey)."""
    exact = 100 / (1 - (norm.isf(0.035) / norm.isf(0.025)) ** 2)
    planned = at.plan(**PARTIALLY_LINEAR, scheme="none", p=100, effect=0.1, coverage=0.93, limit_only=True)
    assert exact <= planned.n == planned.honest_n <= 1.035 * exact


@pytest.mark.slow
def test_plan_lasso_interval_covers_from_honest_n():
    planned = at.plan(**AUTO_LASSO, p=200, effect=0.5, power=0.8, limit_only=True)
    sizes = (round(factor * planned.honest_n) for factor in (0.96, 1, 10))
    before, at_n, after = (at.variance(**AUTO_LASSO, n=n, p=200).plug_in_coverage for n in sizes)
    assert planned.plug_in_coverage < before < 0.94 <= at_n < after
    assert f"{planned.honest_n:,}" in str(planned)
    fixed = dict(AUTO_LASSO, lasso=0.03, outcome_lasso=0.08)
    assert at.plan(**fixed, n=500, p=200, power=0.8, limit_only=True).honest_n is None


def test_plan_allows_for_bias_or_raises():
    design = dict(**BIASED, p=300, ridge=0.05, outcome_ridge=0.05, limit_only=True)
    planned = at.plan(**design, effect=0.3, power=0.8)
    error = math.sqrt(planned.variance / planned.n)
    # The test rejects beyond the bias plus 1.96 errors, and the bias works against the effect.
    assert norm.sf(abs(planned.bias) + 1.959964 * error, 0.3 - abs(planned.bias), error) == pytest.approx(
        0.8, abs=1e-3
    )
    assert at.plan(**design, n=planned.n, power=planned.power).effect == pytest.approx(0.3)
    for size in (dict(power=0.8), dict(n=10_000)):
        with pytest.raises(at.NoAnswerError, match="at least half of the effect"):
            at.plan(**design, effect=0.005, **size)


@pytest.mark.slow
def test_plan_allows_more_covariates_than_rows():
    design = dict(BIASED, confounding=0, ridge=1, outcome_ridge=1, limit_only=True, effect=0.5, power=0.8)
    n = at.plan(**design, p=2000).n
    assert n < 2000 <= at.plan(**design, n=n).p


@pytest.mark.slow
def test_plan_accepts_a_precise_pilot_run_without_a_long_run():
    design = dict(p=5, gamma=0.3, like="estimate", effect=0.3)
    planned = at.plan(**design, power=0.8)
    assert planned.corrected
    assert planned.replicates <= 150
    run = at.simulate(**design, n=planned.n, replicates=300)
    assert planned.variance == pytest.approx(run.variance, rel=0.005)
