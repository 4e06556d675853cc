"""The gap between a study's variance and its asymptotic value, by a simulation within a time budget.

Budgets use a model of a replicate's cost, since a clock would make results depend on the machine.
"""

import math
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.model.design import UnresolvedDesign, UnsizedDesign
from aipw_theory.model.estimator import Penalty
from aipw_theory.simulation.aggregation import simulate_replicates, summarise_replicates
from aipw_theory.simulation.data_generation import DataGenerator, compute_covariate_count
from aipw_theory.simulation.runner import compute_max_workers
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.existence import find_existence_limit
from aipw_theory.theory.limits import FiniteSampleVariance
from aipw_theory.theory.variance import compute_variance

# A study is not scaled below these sizes, where its gap would no longer be proportional to 1/n.
_MIN_ROWS, _MIN_WIDE_ROWS = 2000, 200
_MIN_COVARIATES, _WIDE_COVARIATES = 20, 300
_MIN_REPLICATES = 4  # fewer cannot estimate their own error
_MAX_REPLICATE_SECONDS = 5.0  # more would exceed every budget


@dataclass(frozen=True, kw_only=True)
class SimulationBudget:
    """Modelled `seconds` on one core. A study is scaled down until they allow `target_replicates`."""

    seconds: float
    target_replicates: int
    max_replicates: int


_FINITE_BUDGET = SimulationBudget(seconds=4.5, target_replicates=60, max_replicates=2000)  # interactive use


@dataclass(frozen=True, kw_only=True)
class FiniteSampleGap:
    """A simulated gap. It has the default values if fewer than two data sets have an estimate."""

    replicates: int
    scaled_down: bool
    log_ratio: float = math.nan  # of the variance to its asymptotic value
    relative_error: float = math.nan
    extra_bias: float = math.nan
    failure_rate: float = 1.0


def simulate_finite_variance(design: UnresolvedDesign, seed: int, pool: Executor) -> FiniteSampleVariance:
    """Correct the asymptotic variance and bias of `design`, which must have an n, by its simulated gap."""
    n, p = design.n, compute_covariate_count(design)
    assert n is not None
    theory = compute_variance(design.with_size(n, p))
    if not can_simulate(design, n, p):
        raise InputError(
            f"With n = {n:,} and p = {p:,}, this design has too many covariates for each row, or too many "
            "fits, to simulate in seconds.",
            [WayOut("the asymptotic value", {"finite": False}), WayOut("simulate, which has no time limit")],
        )
    gap = simulate_gap(design, n, p, _FINITE_BUDGET, seed, pool)
    variance = theory.variance * math.exp(gap.log_ratio)
    return FiniteSampleVariance(
        variance=variance,
        std_error=variance * gap.relative_error,
        bias=theory.bias + gap.extra_bias,
        replicates=gap.replicates,
        failure_rate=gap.failure_rate,
        scaled_down=gap.scaled_down,
    )


def simulate_gap(
    design: UnsizedDesign, n: int, p: int, budget: SimulationBudget, seed: int, pool: Executor
) -> FiniteSampleGap:
    """Simulate the gap at `n` rows and `p` covariates. A smaller study's is extrapolated as a 1/n term."""
    small_n, small_p = _find_simulation_size(design, n, p, budget.seconds / budget.target_replicates)
    affordable = budget.seconds / estimate_replicate_seconds(design, small_n, small_p)
    count, share = round(max(min(affordable, budget.max_replicates), _MIN_REPLICATES)), small_n / n
    estimator, population = design.estimator, design.population
    if small_n < n:  # an automatic clip must stay that of the full study, or the asymptotic value changes
        clip = estimator.propensity.resolve_clip(estimator.estimand, population.treatment.treated_share, n)
        estimator = estimator.with_propensity(clip=clip)
    # Rows are drawn independently. The gap is a ratio, so it also applies under a design effect.
    unsized = UnsizedDesign(population=replace(population, design_effect=1.0), estimator=estimator)
    small = resolve_auto_parameters(_rescale_lasso(unsized, share, small_p / p).with_size(small_n, small_p))
    # Automatic lassos take their asymptotic values. Cross-validation would allow ten replicates: 20% error.
    penalty = small.penalty if estimator.propensity.penalty.has_lasso else small.estimator.propensity.penalty
    small = replace(small, estimator=small.estimator.with_penalties(penalty, small.outcome_penalty))
    compute_max_workers(estimate_replicate_memory(small, small_n, small_p))
    replicates = simulate_replicates(DataGenerator(small), count, seed, pool).require_all_results()
    try:
        summary = summarise_replicates(replicates)
    except NoAnswerError:
        return FiniteSampleGap(replicates=count, scaled_down=small_n < n)
    theory, variance = compute_variance(small), summary.variance.value
    return FiniteSampleGap(
        replicates=count,
        scaled_down=small_n < n,
        log_ratio=share * math.log(variance / theory.variance),
        relative_error=share * summary.variance.std_error / variance,
        extra_bias=share * (summary.bias.value / math.sqrt(small_n) - theory.bias),
        failure_rate=(summary.failures.total() / count) ** (1 / share),  # a large deviation: its log is ∝ n
    )


def can_simulate(design: UnsizedDesign, n: int, p: int) -> bool:
    """Return whether a replicate is fast enough for a budget, once the study is scaled down."""
    size = _find_simulation_size(design, n, p, _MAX_REPLICATE_SECONDS)
    is_fast = estimate_replicate_seconds(design, *size) <= _MAX_REPLICATE_SECONDS
    return is_fast and not design.with_size(n, p).is_spectral


def estimate_replicate_memory(design: UnsizedDesign, n: int, p: int) -> float:
    """Estimate the bytes of the data and its copies, the vectors of length n, and the p × p matrices."""
    estimator, scheme = design.estimator, design.estimator.scheme
    # A lasso copies its rows, as does each fold of its cross-validation. Three fits are kept at a time.
    lassos = [penalty for penalty in estimator.penalties if penalty.has_lasso]
    lasso_copies = max((min(len(scheme.weights), 3) + 2 + 6 * lasso.is_tuned for lasso in lassos), default=0)
    copies = (2 if estimator.score.has_arms else 3) + lasso_copies
    matrices = 6 * (design.population.spectrum.correlation != 0)  # for mixing the covariates
    if len(lassos) < 2:
        matrices = 2 * min(len(scheme.cells), 20) + 14
    return 8.0 * (copies * n * p + (100 + scheme.repeats) * n + matrices * p * p)


def estimate_replicate_seconds(design: UnsizedDesign, n: int, p: int) -> float:
    """Estimate the time on one core, to about 30%: fixed costs, passes over the data, and matrix products."""
    estimator, scheme = design.estimator, design.estimator.scheme
    terms, training, entries = len(scheme.weights), float(scheme.shares[0].sum()), n * (p + 15)
    partition = terms * (4.6e-4 + p * p * (3.6e-9 + 7.7e-11 * p)) + entries * (3.6e-9 * training + 8e-12 * p)
    lassos = sum(penalty.has_lasso for penalty in estimator.penalties)  # never cross-validated under a budget
    partition = partition * (lassos < 2) + lassos * (7e-4 * terms + 1.2e-8 * entries * training)
    tuning = 6e-4 + 1e-8 * entries + p * p * (2e-10 * n + 2.8e-10 * p)
    tuning *= estimator.propensity.penalty.tunes_ridge
    return 2e-4 + 7e-9 * entries + scheme.repeats * partition + tuning


def _find_simulation_size(design: UnsizedDesign, n: int, p: int, seconds: float) -> tuple[int, int]:
    """Scale `n` and `p` down until one replicate takes `seconds`, or as far as is safe."""
    while estimate_replicate_seconds(design, n, p) > seconds:
        min_rows = _MIN_ROWS if p < _WIDE_COVARIATES else _MIN_WIDE_ROWS
        if n <= max(min_rows, 4 * len(design.estimator.scheme.cells)):
            break
        next_p = max(round(0.8 * p), min(p, _MIN_COVARIATES))
        next_n = round(n * next_p / p) if next_p < p else round(0.8 * n)
        if next_p == p and p >= next_n * find_existence_limit(design).p_over_n / 2:
            break  # p/n is approaching the existence threshold
        n, p = next_n, next_p
    return n, p


def _rescale_lasso(design: UnsizedDesign, row_share: float, covariate_share: float) -> UnsizedDesign:
    """Rescale the lassos and the sparsity to behave the same in a smaller study.

    See docs/reference/theory.md.
    """
    estimator, sparsity = design.estimator, design.population.sparsity
    if not (sparsity and estimator.has_lasso):
        return design
    penalties = (
        replace(penalty, lasso=penalty.lasso / math.sqrt(row_share))
        if isinstance(penalty, Penalty)
        else penalty
        for penalty in estimator.penalties
    )
    sparsity = replace(sparsity, nonzero=max(int(sparsity.nonzero * covariate_share), 1))
    population = replace(design.population, sparsity=sparsity)
    return UnsizedDesign(population=population, estimator=estimator.with_penalties(*penalties))
