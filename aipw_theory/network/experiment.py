"""The paper's experiment (its Appendix A), in the two readings of docs/evidence/dependent-data.md."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from aipw_theory.estimator.cross_fit import LinearScore, compute_aipw_score, compute_inverse_weights
from aipw_theory.exceptions import NoAnswerError, WayOut
from aipw_theory.model.estimator import ESTIMANDS
from aipw_theory.network.cross_fit import TrainingFoldError, draw_folds
from aipw_theory.network.learners import PAPER_CLIP, Learners
from aipw_theory.network.neighbourhoods import DEFAULT_RADIUS, GraphNeighbourhoods, draw_random_graph
from aipw_theory.results import Result, result_class, result_field
from aipw_theory.utils.arrays import Array, Mask
lazy from aipw_theory.estimator.sandwich import Uncertainty
lazy from aipw_theory.network.estimate import solve_over_pairs
lazy from aipw_theory.simulation.runner import run_replicates

# The two differ only in the treated outcome where the network feature is below 0.5.
LOW_TREATED_OUTCOME = {"table-1": 0.0, "emmenegger": 3.5}
_NOISE_RANGE = 0.12**0.5
_BINS = 1000  # on [0, 1], so that every step of the design falls between two bins

_ORACLE_DRAWS = 50  # for each replicate; they cost little beside one forest


@dataclass(frozen=True, kw_only=True)
class NetworkData:
    """One data set. `features` has the columns C and X, and `truth` is the average effect on this graph."""

    adjacency: Any
    features: Array
    treated: Mask
    outcome: Array
    oracle_score: LinearScore
    truth: float


@result_class
class Experiment(Result):
    """The forests' estimator over new graphs and new data."""

    report_function = "network:format_experiment"

    design: str = result_field("The reading of the paper's design.")
    n: int = result_field("The number of units.")
    degree: float = result_field("The mean degree.")
    folds: int | None = result_field("The folds of neighbourhood cross-fitting, or None.")
    trees: int = result_field("The trees in each forest.")
    sampling: str = result_field("bootstrap or subsample.")
    seed: int = result_field("The seed.")
    truth: float = result_field("The true effect, averaged over the graphs.")
    bias: float = result_field("The estimator's bias.")
    bias_std_error: float = result_field("Its Monte Carlo error.")
    sd: float = result_field("The estimator's standard deviation.")
    sd_std_error: float = result_field("Its Monte Carlo error.")
    oracle_sd: float = result_field("The standard deviation with the true nuisance functions.")
    coverage: float = result_field("How often the 95% interval held the average effect on its graph.")
    iid_coverage: float = result_field("The same for the interval that takes units as independent.")
    training_size: float = result_field("The mean number of units that a forest was trained on.")
    replicates: int = result_field("The replicates that were run.")
    failed: int = result_field("Those without an estimate.")
    interrupted: bool = result_field("Whether the run was cut short.")
    stopped_by: str | None = result_field("What cut it short.")


@dataclass(frozen=True, kw_only=True)
class _NetworkReplicate:
    estimate: float
    oracle: float
    truth: float
    covers: bool
    covers_if_independent: bool
    training_size: float
    oracle_variance: float  # over further draws


def draw_network(design: str, n: int, degree: float, rng: np.random.Generator) -> NetworkData:
    """Draw a graph, and data on it. X is the neighbours' mean of (2W − 1)C."""
    adjacency, covariate = draw_random_graph(n, degree, rng), rng.random(n)
    propensity = _compute_propensity(covariate)
    treated = rng.random(n) < propensity
    degrees = np.diff(adjacency.indptr)
    spillover = adjacency @ np.where(treated, covariate, -covariate) / np.maximum(degrees, 1)
    means = _compute_outcome_means(design, spillover, covariate)
    outcome = np.where(treated, means[1], means[0]) + _NOISE_RANGE * (rng.random(n) - 0.5)
    inverse = compute_inverse_weights(np.array([1 - propensity, propensity]), treated, ESTIMANDS["ate"])
    counts = enumerate(np.bincount(degrees))
    truth = sum(count * _compute_effect_at_degree(design, d) for d, count in counts if count) / n
    return NetworkData(
        adjacency=adjacency,
        features=np.column_stack([covariate, spillover]),
        treated=treated,
        outcome=outcome,
        oracle_score=compute_aipw_score(outcome, means, inverse, np.ones(n)),
        truth=float(truth),
    )


def run_experiment(
    n: int,
    degree: float,
    design: str,
    folds: int | None,
    learners: Learners,
    count: int,
    seed: int,
    pool: Executor,
) -> Experiment:
    """Run `count` replicates.

    The oracle estimator knows the nuisances. It is unbiased and cheap, and shares most of the real one's
    noise, so the bias and the standard deviation are measured as differences from it.
    """
    run = run_replicates(partial(_run_replicate, design, n, degree, folds, learners), count, seed, pool)
    finished = [result for result in run.results if result is not None]
    if len(finished) < 2 and run.interrupted:
        raise NoAnswerError(f"The run ended before two replicates had finished: {run.stopped_by}")
    if len(finished) < 2:
        raise NoAnswerError(
            f"In {len(run.results) - len(finished):,} of {len(run.results):,} replicates a training fold "
            "was empty or one-armed.",
            [WayOut("more `folds`"), WayOut("a smaller `degree`"), WayOut("no cross-fitting")],
        )

    def collect_field(name: str) -> Array:
        return np.array([getattr(replicate, name) for replicate in finished])

    estimate, oracle, oracle_variance = map(collect_field, ("estimate", "oracle", "oracle_variance"))
    root_count, difference = math.sqrt(len(finished)), estimate - oracle
    variances = oracle_variance + (estimate - estimate.mean()) ** 2 - (oracle - oracle.mean()) ** 2
    sd = math.sqrt(max(variances.mean(), 0))
    return Experiment(
        design=design,
        n=n,
        degree=degree,
        folds=folds,
        trees=learners.trees,
        sampling=learners.sampling,
        seed=seed,
        truth=float(collect_field("truth").mean()),
        bias=float(difference.mean()),
        bias_std_error=float(difference.std(ddof=1) / root_count),
        sd=sd,
        sd_std_error=float(variances.std(ddof=1) / root_count / (2 * sd or 1)),
        oracle_sd=math.sqrt(oracle_variance.mean()),
        coverage=float(collect_field("covers").mean()),
        iid_coverage=float(collect_field("covers_if_independent").mean()),
        training_size=float(collect_field("training_size").mean()),
        replicates=len(run.results),
        failed=len(run.results) - len(finished),
        interrupted=run.interrupted,
        stopped_by=run.stopped_by,
    )


def _compute_propensity(covariate: Array) -> Array:
    return np.select([covariate < 0.33, covariate < 0.66], [0.15, 0.5], 0.85)


def _compute_outcome_means(design: str, spillover: Array, covariate: Array) -> Array:
    """Return g₀ and g₁, stacked. The paper's cases with C < −0.2 never occur."""
    high, low = np.where(covariate >= 0.2, 0.5, -0.75), np.where(covariate >= 0.2, 0.25, -0.5)
    control = np.where(spillover >= 0.4, high, low)
    treated = np.select([spillover >= 0.7, spillover >= 0.5], [4.0, 1.5], LOW_TREATED_OUTCOME[design])
    return np.array(np.broadcast_arrays(control, treated))


@lru_cache
def _compute_effect_at_degree(design: str, degree: int) -> float:
    """Return 𝔼[g₁ − g₀] at `degree`, by convolving the distribution of one neighbour's (2W − 1)C."""
    covariate = (np.arange(_BINS) + 0.5) / _BINS
    treated = _compute_propensity(covariate)
    neighbour_pmf = np.concatenate([(1 - treated)[::-1], treated]) / _BINS
    size = degree * (len(neighbour_pmf) - 1) + 1
    probabilities = np.fft.irfft(np.fft.rfft(neighbour_pmf, size) ** degree, size) if degree else np.ones(1)
    spillover = (np.arange(size) - (size - 1) / 2) / (_BINS * max(degree, 1))
    # Each side of a step gets half of an atom on it. C matters only through C ≥ 0.2.
    offsets = np.array([-1e-9, 1e-9])[:, None, None]
    means = _compute_outcome_means(design, spillover + offsets, np.array([[0.1], [0.6]]))
    return float(np.array([0.2, 0.8]) @ (means[1] - means[0]).mean(axis=0) @ probabilities)


def _run_replicate(
    design: str, n: int, degree: float, folds: int | None, learners: Learners, rng: np.random.Generator
) -> _NetworkReplicate | None:
    draw = draw_network(design, n, degree, rng)
    balls, units = GraphNeighbourhoods(draw.adjacency, DEFAULT_RADIUS), np.arange(n)
    try:
        parts = draw_folds(balls, units, folds, rng)
        x = draw.features
        score = learners.compute_aipw_score(x, x, draw.treated, draw.outcome, parts, PAPER_CLIP, rng)
    except TrainingFoldError:
        return None
    solution = solve_over_pairs(score, balls, units)
    further = [
        draw_network(design, n, degree, rng).oracle_score.solve_effect()[0] for _ in range(_ORACLE_DRAWS)
    ]

    def contains_truth(error: Uncertainty) -> bool:
        low, high = error.compute_interval(solution.estimate, 0.95)
        return low <= draw.truth <= high

    return _NetworkReplicate(
        estimate=solution.estimate,
        oracle=draw.oracle_score.solve_effect()[0],
        truth=draw.truth,
        covers=contains_truth(solution.error),
        covers_if_independent=contains_truth(solution.if_independent),
        training_size=float(np.mean([part.train.sum() for part in parts])),
        oracle_variance=float(np.var(further, ddof=1)),
    )
