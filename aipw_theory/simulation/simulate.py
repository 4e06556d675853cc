"""The result of `simulate`: the estimator at a finite n, beside its asymptotic values."""

import math
from concurrent.futures import Executor

import numpy as np

from aipw_theory.exceptions import NoAnswerError
from aipw_theory.model.design import MAX_SAMPLED_P, Design, UnresolvedDesign
from aipw_theory.model.estimator import Penalty
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.results import result_class, result_field
from aipw_theory.simulation import aggregation
from aipw_theory.simulation.data_generation import DataGenerator
from aipw_theory.simulation.replicate import SEPARATION, SINGULAR_ARM
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.limits import Reliability
from aipw_theory.theory.result_fields import DesignResult, get_design_fields
from aipw_theory.theory.variance import Variance, compute_variance
from aipw_theory.utils.arrays import Array, FloatOrArray

_HEAVY_TAIL_RATIO = 1.1  # of the variance to the stable variance; less hardly changes a standard error
_MIN_TAIL_ESTIMATES = 100  # of which five lie outside the central interval


@result_class
class Simulation(DesignResult[float]):
    """The estimator at a finite n. Variances are of √n(estimate − truth), about its mean.

    The other fields repeat the design, under the names of the options. An automatic penalty or clip is
    chosen on each data set, and the field holds its asymptotic value. Where a lasso has more correlated
    covariates than the calculator takes, every field that needs the theory is NaN.
    """

    report_function = "plan:format_simulation_report"

    n: int = result_field("The sample size.")
    p: int = result_field("The number of covariates.")
    covariates: str = result_field("Their distribution.")
    seed: int = result_field("The seed of the random numbers.")
    variance: float = result_field("The simulated variance, with control variates wherever they help.")
    std_error: float = result_field("Its Monte Carlo error.")
    plain_variance: float = result_field("The variance from the moments given (X, A), with no controls.")
    plain_std_error: float = result_field("Its Monte Carlo error.")
    stable_variance: float = result_field(
        "The variance of the normal distribution with the same middle 95%, which rare data sets cannot move."
    )
    stable_std_error: float = result_field("Its Monte Carlo error.")
    heavy_tailed: bool = result_field("Whether rare data sets may dominate `variance`; use the stable one.")
    theory: float = result_field("The asymptotic variance.")
    bias: float = result_field("The simulated bias of the estimate itself.")
    bias_std_error: float = result_field("Its Monte Carlo error.")
    theory_bias: float = result_field("The asymptotic bias.")
    theory_shrinkage: float = result_field("The asymptotic share of the effect that the estimate loses.")
    biased: bool = result_field("Whether the estimator has a bias. AIPW with least squares has none.")
    rmse: float = result_field("The simulated root mean squared error of the estimate itself.")
    theory_rmse: float = result_field("Its asymptotic value.")
    quartiles: tuple[float, ...] = result_field("Of the variance given (X, A); NaN with an outcome lasso.")
    spread_variance: float = result_field("The variance of `errors`, which is the noisiest of the three.")
    spread_std_error: float = result_field("Its Monte Carlo error.")
    classical_variance: float = result_field("The textbook formula.")
    plug_in_variance: float = result_field("The mean of the variance that usual software reports.")
    theory_plug_in_variance: float = result_field("Its asymptotic value.")
    theory_coverage: float = result_field("The coverage of 95% intervals on the asymptotic variance.")
    classical_coverage: float = result_field("Their coverage on the classical variance.")
    plug_in_coverage: float = result_field("Their coverage on each data set's plug-in variance.")
    theory_plug_in_coverage: float = result_field("Its asymptotic value.")
    tail_share: float = result_field("The theory's share of the squared weights that a few rows carry.")
    reliability: Reliability | None = result_field(
        'The verdict of `variance` at this n. Where it is "unreliable", so is `std_error`.'
    )
    replicates: int = result_field("The number of data sets drawn.")
    separated: int = result_field("Those with no estimate, because a propensity fit does not exist.")
    singular: int = result_field("Those with no estimate, because a training set has too few rows of an arm.")
    interrupted: bool = result_field("Whether the run ended early.")
    stopped_by: str | None = result_field("Why, if it did.")
    errors: Array = result_field("√n(estimate − truth) on each data set that has an estimate.")


def resolve_with_theory(design: UnresolvedDesign) -> tuple[Design, Variance[float] | None]:
    """Resolve `design`, with its asymptotic variance. A sampled design has none past its maximum p."""
    if design.is_sampled and design.max_p > MAX_SAMPLED_P:
        return resolve_without_theory(design), None
    resolved = resolve_auto_parameters(design)
    return resolved, compute_variance(resolved)


def resolve_without_theory(design: UnresolvedDesign) -> Design:
    """Resolve `design` without solving the theory, so that an automatic penalty is NaN."""
    estimator, treatment = design.estimator, design.population.treatment
    penalty, outcome_penalty = (
        penalty
        if isinstance(penalty, Penalty)
        else Penalty(**{"ridge": penalty.ridge, penalty.parameter: math.nan})
        for penalty in estimator.penalties
    )
    return Design(
        population=design.population,
        estimator=estimator,
        p_over_n=design.p_over_n,
        n=design.n,
        penalty=penalty,
        outcome_penalty=outcome_penalty,
        clip=estimator.propensity.resolve_clip(estimator.estimand, treatment.treated_share, design.n),
    )


def run_simulation(
    generator: DataGenerator, theory: Variance[float] | None, count: int, seed: int, pool: Executor
) -> Simulation:
    """Run `count` replicates on `pool`, and compare them with the asymptotic values in `theory`, if any."""
    run = aggregation.simulate_replicates(generator, count, seed, pool)
    if run.interrupted and len(run.results) < 2:
        raise NoAnswerError(f"Only one replicate finished. {run.stopped_by}")
    summary, sqrt_n = aggregation.summarise_replicates(run.results), math.sqrt(generator.n)
    errors, reliability = summary.errors, theory.reliability if theory else None
    spread = aggregation.compute_plain_mean((errors - summary.bias.value) ** 2)
    if has_moments := not generator.design.estimator.outcome.penalty.has_lasso:  # exact ones, given (X, A)
        stable = aggregation.compute_stable_variance(summary.biases, summary.variances)
        quartiles = np.quantile(summary.variances, [0.25, 0.5, 0.75]).tolist()
    else:
        stable, quartiles = aggregation.compute_stable_variance(errors, np.zeros_like(errors)), [math.nan] * 3
    exceeds_stable = summary.plain_variance.value > _HEAVY_TAIL_RATIO * stable.value + 3 * stable.std_error
    has_observed_tail = exceeds_stable and len(errors) >= _MIN_TAIL_ESTIMATES

    def get_theory(name: str) -> float:
        return float(getattr(theory, name)) if theory else math.nan

    def compute_coverage(variance: FloatOrArray) -> float:
        covered = np.abs(errors) <= compute_z_critical() * np.sqrt(variance)
        return math.nan if np.isnan(variance).any() else float(covered.mean())

    return Simulation(
        **get_design_fields(generator.design),
        p=generator.p,
        covariates=generator.covariates,
        seed=seed,
        variance=summary.variance.value,
        std_error=summary.variance.std_error,
        plain_variance=summary.plain_variance.value,
        plain_std_error=summary.plain_variance.std_error,
        stable_variance=stable.value,
        stable_std_error=stable.std_error,
        heavy_tailed=(has_moments and reliability == "unreliable") or has_observed_tail,
        theory=get_theory("variance"),
        bias=summary.bias.value / sqrt_n,
        bias_std_error=summary.bias.std_error / sqrt_n,
        theory_bias=get_theory("bias"),
        theory_shrinkage=get_theory("shrinkage"),
        biased=generator.is_biased,
        rmse=math.hypot(math.sqrt(summary.variance.value), summary.bias.value) / sqrt_n,
        theory_rmse=get_theory("rmse"),
        quartiles=tuple(quartiles),
        spread_variance=spread.value,
        spread_std_error=spread.std_error,
        classical_variance=get_theory("classical_variance"),
        plug_in_variance=aggregation.compute_plain_mean(summary.plug_in_variances).value,
        theory_plug_in_variance=get_theory("plug_in_variance"),
        theory_coverage=compute_coverage(get_theory("variance")),
        classical_coverage=compute_coverage(get_theory("classical_variance")),
        plug_in_coverage=compute_coverage(summary.plug_in_variances),
        theory_plug_in_coverage=get_theory("plug_in_coverage"),
        tail_share=get_theory("tail_share"),
        reliability=reliability,
        replicates=len(run.results),
        separated=summary.failures[SEPARATION],
        singular=summary.failures[SINGULAR_ARM],
        interrupted=run.interrupted,
        stopped_by=run.stopped_by,
        errors=errors,
    )
