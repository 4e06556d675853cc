"""Checks that the data can identify the estimand, and suggestions for when they cannot."""

from collections.abc import Callable

import numpy as np

from aipw_theory.estimator.adjustment import AdjustedEstimate
from aipw_theory.estimator.cross_fit import CrossFit
from aipw_theory.estimator.least_squares import POOLED, ArmModels, SmallArmError, split_by_arm
from aipw_theory.estimator.logistic import SeparationError
from aipw_theory.estimator.overlap import MAX_CLIPPED_SHARE, Overlap
from aipw_theory.estimator.sample import Sample
from aipw_theory.exceptions import AipwTheoryError, NoAnswerError, WayOut
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.model.estimator import ARMS, ESTIMANDS, Estimand, Estimator
from aipw_theory.utils.arrays import Array, Index

_MAX_WEIGHT = 1e4  # of one row, where the weights of an arm sum to about 1
_MISCLASSIFIED_ROWS_PER_COLUMN = 5
_MAX_INFLATION_OVER_POOLED = 2.5  # of the weights' norm, which is the standard error per unit of noise
_OVERLAP_EFFECT = "the effect with overlap weights"
_TARGET_ROWS = {"ate": "rows", "att": "treated", "atc": "controls"}
_OTHER_ESTIMANDS = [WayOut(ESTIMANDS[name].description, {"estimand": name}) for name in ("att", "atc")]
_POOLED = WayOut("one regression for both arms, which assumes a common effect", {"outcome_model": "pooled"})
_PENALTY = WayOut("a penalty", {"ridge": "auto"})
_NO_FOLDS = WayOut("no cross-fitting", {"scheme": "none"})
_FEWER_COVARIATES = WayOut("fewer `covariates`")


class OverlapError(NoAnswerError):
    """A positivity violation: much of the target population has no counterpart in one arm."""


class TooManyCovariatesError(NoAnswerError):
    """Least squares on all the rows has no residual degree of freedom."""


class ExtremeWeightError(NoAnswerError):
    """One row's weight exceeds the sum of the others by orders of magnitude."""


def run_with_suggestions[T](run: Callable[[AnalysisConfig], T], config: AnalysisConfig) -> T:
    """Return `run(config)`. If that has no answer, add to the error each candidate change that has one."""
    try:
        return run(config)
    except NoAnswerError as error:
        suggestions, suggests_penalty = [], isinstance(error, SeparationError | ExtremeWeightError)
        for candidate in _list_candidates(error, config):
            try:
                run(config.with_options(**candidate.options))
                suggestions.append(candidate)
            except AipwTheoryError as cause:
                if suggests_penalty and isinstance(cause, OverlapError):
                    raise cause from error  # Poor overlap is the cause, and a penalty would only hide it.
        if isinstance(error, OverlapError) and not suggestions:
            raise OverlapError(
                f"{error.cause}\nThe effect can be estimated only on the rows where both arms occur. "
                "Keep those, and leave out any covariate that records the treatment or follows from it.",
                limit=error.limit,
            ) from error
        raise type(error)(error.cause, [*suggestions, *error.ways_out], error.limit) from error


def check_sample_size(sample: Sample, estimator: Estimator) -> None:
    """Raise unless each regression has a residual degree of freedom, and each arm two independent units."""
    n, p = len(sample.treated), len(sample.columns) - 1
    if n <= p + 2:
        raise TooManyCovariatesError(
            f"There are {n:,} rows for {p:,} covariates. Least squares has too few rows.",
            [_FEWER_COVARIATES],
            n - 3,
        )
    for arm, name in enumerate(ARMS):
        in_arm = sample.treated == arm
        row_count = int(np.count_nonzero(in_arm))
        if row_count < 2 or (sample.clusters is not None and not np.ptp(sample.clusters[in_arm])):
            unit, subject = "row" if row_count < 2 else "cluster", f"The {name} arm has"
            if sample.continuous_treatment is not None:
                subject = "The treatment is on one side of its mean in"
            raise NoAnswerError(f"{subject} only one {unit}, so its variance cannot be estimated.")
        if (arm,) in estimator.outcome.get_arm_groups(estimator.estimand) and row_count <= p + 1:
            raise SmallArmError(
                f"Least squares has too few rows: the {name} arm has {row_count:,}, "
                f"for {p:,} covariates and an intercept.",
                [_FEWER_COVARIATES],
                row_count - 2,
            )
    if sample.clusters is not None:
        _check_cluster_count(sample, sample.clusters, estimator)


def compute_inflation(adjusted: AdjustedEstimate, reference_weights: Array) -> float:
    """Return the norm of the weights over that of `reference_weights`, scaled to sum to 1 in each arm."""
    reference = reference_weights / reference_weights.sum(axis=1, keepdims=True)
    return float(np.linalg.norm(adjusted.signed_weights) / np.linalg.norm(reference))


def check_inflation(adjusted: AdjustedEstimate, fit: CrossFit) -> None:
    """Raise if per-arm regressions need far larger weights than the pooled one. No outcome is read."""
    sample, limit = adjusted.model.sample, _MAX_INFLATION_OVER_POOLED
    # The difference of means has the smallest weights, so this bound usually avoids the pooled regression.
    if adjusted.model.is_pooled or compute_inflation(adjusted, np.eye(2)[:, 1 * sample.treated]) <= limit:
        return
    pooled = ArmModels(sample, POOLED).balance_weights(fit.inverse_weights, fit.row_shares)
    inflation = compute_inflation(adjusted, split_by_arm(pooled[1] - pooled[0], sample.treated))
    if inflation > limit:
        raise SmallArmError(
            f"Per-arm regressions extrapolate on these {len(sample.columns) - 1:,} columns: their weights "
            f"have {inflation:,.1f} times the norm of a pooled regression's, and the limit is {limit}.",
            limit=limit,
        )


def check_overlap(overlap: Overlap, estimand: Estimand) -> None:
    """Raise if so many propensities are clipped that the estimate depends mostly on the outcome model."""
    if overlap.clipped_share > MAX_CLIPPED_SHARE:
        evidence = f"a propensity within {overlap.clip:.2g} of 0 or 1"
        raise _build_overlap_error(estimand, overlap.clipped_share, evidence, MAX_CLIPPED_SHARE)


def check_common_support(sample: Sample, log_odds: Array) -> None:
    """Raise if too few rows have held-out `log_odds`, of shape (n,), at which both arms occur.

    If the treatment is deterministic, a fit of its rule still misclassifies a few rows for each column.
    """
    control, treated = log_odds[~sample.treated], log_odds[sample.treated]
    count = np.count_nonzero((log_odds >= treated.min()) & (log_odds <= control.max()))
    min_count = min(_MISCLASSIFIED_ROWS_PER_COLUMN * (len(sample.columns) + 2), len(control), len(treated))
    if count < min_count:
        raise OverlapError(
            f"The arms overlap too little to estimate {_OVERLAP_EFFECT}: only {count:,} of the "
            f"{sample.row_count:,} rows have a propensity at which both arms occur. "
            f"The minimum is {min_count:,}.",
            limit=min_count,
        )


def check_extrapolation(overlap: Overlap, weights: Array, estimand: Estimand) -> None:
    """Raise if the bias from extrapolating over a positivity violation could exceed the standard error.

    The norm of `weights` is the standard error per unit of noise. At that share of rows, an effect that
    differs there by one noise sd moves the estimate by one standard error. A gradual boundary is allowed two.
    """
    arm = int(np.argmax(overlap.positivity_violation * overlap.sharpness))
    share = overlap.positivity_violation[arm]
    if share > (limit := 2 * float(np.linalg.norm(weights)) / max(overlap.sharpness[arm], 1)):
        qualifier = "" if share == overlap.unmatched[arm] else "almost "
        evidence = f"a {'lower' if arm else 'higher'} propensity than {qualifier}any {ARMS[arm]} row"
        raise _build_overlap_error(estimand, share, evidence, limit)


def check_weights(fit: CrossFit) -> None:
    """Raise if an inverse propensity weight is so large that the arms are in effect separated."""
    if not (max_weight := np.abs(fit.weights).max()) < _MAX_WEIGHT:
        raise ExtremeWeightError(
            f"The largest weight is {max_weight:.2g} times an arm's total; the limit is {_MAX_WEIGHT:,.0f}. "
            "That row's fitted probability of its own arm is nearly 0."
        )


def _list_candidates(error: NoAnswerError, config: AnalysisConfig) -> list[WayOut]:
    """List the changes of options that may avoid `error`, in order of preference."""
    can_change_score = config.has_score_option and config.estimator.score.has_weights
    other_score = [config.suggest_partially_linear(_OVERLAP_EFFECT)] if can_change_score else []
    candidates: dict[type[NoAnswerError], list[WayOut]] = {
        OverlapError: [*_OTHER_ESTIMANDS, *other_score],
        SmallArmError: [*other_score, _POOLED, *_OTHER_ESTIMANDS, _NO_FOLDS],
        SeparationError: [_PENALTY],
        ExtremeWeightError: [WayOut("clipping", {"clip": "auto"}), _PENALTY],
    }
    return candidates.get(type(error), [])


def _check_cluster_count(sample: Sample, clusters: Index, estimator: Estimator) -> None:
    """Raise if whole clusters are treated, and are too few for a regression on cluster-level covariates."""
    first_rows = np.unique(clusters, return_index=True)[1]
    counts = np.bincount(sample.treated[first_rows], minlength=2).tolist()
    if min(counts) > len(sample.columns) or (sample.treated != sample.treated[first_rows][clusters]).any():
        return
    p = sum(np.allclose(column, column[first_rows][clusters], 0, 1e-9) for column in sample.columns[1:])
    for arms in estimator.outcome.get_arm_groups(estimator.estimand):
        if (count := sum(counts[arm] for arm in arms)) <= p + len(arms):
            subject = f"the {ARMS[arms[0]]} arm has" if len(arms) == 1 else "there are"
            raise SmallArmError(
                f"Least squares has too few clusters: {subject} {count:,}, for {p:,} covariates that are "
                "constant within a cluster.",
                [_FEWER_COVARIATES],
                count - len(arms) - 1,
            )


def _build_overlap_error(estimand: Estimand, share: float, evidence: str, limit: float) -> OverlapError:
    return OverlapError(
        f"The arms overlap too little to estimate {estimand.description}: "
        f"{share:.{0 if share > 0.1 else 1}%} of the {_TARGET_ROWS[estimand.name]} have {evidence}.",
        limit=limit,
    )
