import math

import pytest

import aipw_theory as at
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.simulation import finite_sample as finite
from aipw_theory.simulation.finite_sample import SimulationBudget, simulate_gap
from aipw_theory.theory.variance import compute_variance


@pytest.fixture(autouse=True)
def short_budget(monkeypatch):
    monkeypatch.setattr(
        finite, "_FINITE_BUDGET", SimulationBudget(seconds=1, target_replicates=40, max_replicates=300)
    )


@pytest.mark.slow
def test_finite_variance_of_small_study_matches_simulate(pool):
    options = dict(n=300, p=20, gamma=1.5, folds=3, clip=0.02)
    result = finite.simulate_finite_variance(resolve_design(options), 3, pool)
    run = at.simulate(**options, replicates=result.replicates, seed=3, executor=pool)
    assert (result.variance, result.std_error) == pytest.approx((run.variance, run.std_error))
    assert (result.bias, result.failure_rate, result.scaled_down) == (0, 0, False)
    assert result.variance > run.theory + 3 * result.std_error


@pytest.mark.parametrize("clip", [0.01, "auto"])
@pytest.mark.validation
def test_gap_extrapolates_from_a_smaller_study(clip, pool):
    design = resolve_design(dict(n=5000, p=150, gamma=1, folds=2, clip=clip))
    small, full = (
        simulate_gap(
            design,
            5000,
            150,
            SimulationBudget(seconds=2, target_replicates=count, max_replicates=150),
            0,
            pool,
        )
        for count in (400, 1)
    )
    assert (small.scaled_down, full.scaled_down) == (True, False)
    assert abs(small.log_ratio - full.log_ratio) < 3 * math.hypot(small.relative_error, full.relative_error)
    assert small.log_ratio > 2 * small.relative_error


@pytest.mark.slow
def test_finite_variance_scales_down_and_keeps_bias(pool):
    options = dict(
        n=10**6, p=10**5, gamma=1, folds=2, ridge=0.3, outcome_ridge=1, outcome_sd=1, confounding=0.3
    )
    result, theory = finite.simulate_finite_variance(resolve_design(options), 0, pool), at.variance(**options)
    assert result.scaled_down
    assert result.bias == pytest.approx(theory.bias, rel=1e-3)
    assert result.variance == pytest.approx(theory.variance, rel=0.03)


@pytest.mark.slow
def test_finite_variance_is_nan_without_estimates(pool):
    result = finite.simulate_finite_variance(resolve_design(dict(n=8, p=1, gamma=0.1)), 0, pool)
    assert math.isnan(result.variance)
    assert result.failure_rate == 1


@pytest.mark.slow
def test_finite_variance_rejects_a_wide_study():
    options = dict(n=200, p=50_000, gamma=1, ridge=10, outcome_ridge=10, outcome_sd=1, confounding=0.1)
    with pytest.raises(at.InputError, match="to simulate in seconds") as error:
        at.variance(**options, finite=True)
    assert at.variance(**options | error.value.ways_out[0].options).finite is None
    assert not at.plan(**options, power=0.8).corrected


def test_rescale_lasso_keeps_asymptotic_values():
    options = dict(gamma=1, folds=2, outcome_sd=1, confounding=0.8, effect_sd=1)
    design = resolve_design(dict(n=40_000, p=8000, nonzero=400, lasso=0.004, outcome_lasso=0.01, **options))
    small = compute_variance(finite._rescale_lasso(design, 0.01, 0.01).with_size(400, 80))
    assert (small.variance, small.bias) == pytest.approx(
        (compute_variance(design).variance, compute_variance(design).bias)
    )


@pytest.mark.slow
def test_finite_variance_of_lasso_exceeds_asymptotic_value():
    options = dict(n=100, p=50, gamma=1, treatment_sd=1, score="partially-linear", folds=2, nonzero=1)
    options |= dict(lasso="auto", outcome_lasso="auto", outcome_sd=1, confounding=1)
    result = at.variance(**options, finite=True)
    assert result.variance + 2 * result.finite.std_error < result.finite.variance < 1.2 * result.variance
