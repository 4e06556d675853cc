"""Cross-fitting on arrays, as a weighted sum of outcomes. Both `simulate` and `estimate` run it.

An array whose first axis has length 2 holds the control arm, then the treated arm.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import repeat

import numpy as np

from aipw_theory.estimator.lasso import LassoRegression, build_regression, fit_logistic_lasso
from aipw_theory.estimator.least_squares import ArmRegression, SmallArmError, split_by_arm, tune_linear_ridge
from aipw_theory.estimator.logistic import LogisticFit, SeparationError, fit_logistic, tune_logistic_ridge
from aipw_theory.estimator.sample import RowSubset, Sample, SortedSample
from aipw_theory.model.estimator import ARMS, Estimand, Estimator, Penalty, TunedPenalty
from aipw_theory.model.scheme import KFold, Term
from aipw_theory.numerics.logistic_integrals import expit
from aipw_theory.utils.arrays import Array, Index, Mask, clamp_values, sum_arrays

_MIN_PROBABILITY = 1e-300  # so that its inverse is a finite float

type _EvaluatedTerm = tuple[Index, LinearScore, Array]  # the rows, their score and their fitted treatment


@dataclass(frozen=True, kw_only=True)
class LinearScore:
    """The score level − slope·effect of each row. The estimate makes the scores sum to 0."""

    level: Array
    slope: Array

    def solve_effect(self) -> tuple[float, Array]:
        """Return the estimate, and each row's contribution to its error."""
        total = self.slope.sum()
        estimate = float(self.level.sum() / total)
        return estimate, (self.level - estimate * self.slope) / total


@dataclass(frozen=True, kw_only=True)
class CrossFit:
    """A fit in which weights[arm]·outcome estimates the arm's mean over the target, in the sample's order.

    With a lasso on the outcome, the weights are only the gradient of the estimate, which is in `estimates`.
    """

    weights: Array
    inverse_weights: Array  # the part of `weights` that does not pass through an outcome model
    row_shares: Array  # each row's share of the target: 1/n when all count equally
    propensity: Array  # or fitted treatment; unclipped, averaged over the terms that evaluate the row, or NaN
    ranks: list[int]  # the minimum over each arm's outcome fits, excluding intercepts
    ridge: float | None  # as given or as tuned; None if there was no fit to tune
    clip: float
    coefficients: list[Array]  # of the propensity in each term of each partition, the intercept first
    estimates: list[float]  # of each partition
    plug_in_variance: float
    clipped_share: float
    separated_rows: int  # the maximum over the propensity fits

    @property
    def signed_weights(self) -> Array:
        """The weights of the effect."""
        return self.weights[1] - self.weights[0]


class _CrossFitter(ABC):
    """The running sums of a `CrossFit`. Each score is a subclass that evaluates the scheme's terms."""

    def __init__(self, sample: Sample, estimator: Estimator) -> None:
        self._sample, self._estimator, n = sample, estimator, sample.row_count
        self._cell_count = len(estimator.scheme.cells)
        treated_share = np.average(sample.treated, weights=sample.case_weights)
        self._clip = float(estimator.propensity.resolve_clip(estimator.estimand, treated_share, n))
        self._penalty = estimator.propensity.penalty  # the first fit resolves a tuned ridge
        self._ranks = [len(sample.columns) - 1] * 2
        self._coefficients: list[Array] = []
        self._clipped_share, self._separated_rows = 0.0, 0
        self._latest_fit: tuple[tuple[int, ...], LogisticFit] | None = None  # with its training cells

    def fit(self, partitions: Iterable[Index], shares: Iterable[float]) -> CrossFit:
        """Solve the score on each of `partitions`, and average the solutions with weights `shares`."""
        n, estimates, plug_in_variance = self._sample.row_count, [], 0.0
        weights, inverse_weights = np.zeros((2, 2, n))
        row_shares, propensity, evaluation_counts = np.zeros((3, n))
        for cells, share in zip(partitions, shares, strict=False):
            parts, (levels, slopes), self._latest_fit = np.zeros((2, 2, n)), np.zeros((2, n)), None
            for rows, score, fitted in self._evaluate_terms(cells, parts, share):
                levels[rows] += score.level
                slopes[rows] += score.slope
                propensity[rows] += fitted
                evaluation_counts[rows] += 1
            if not (total := slopes.sum()):
                raise SmallArmError("The treatment does not vary, given the covariates.")
            inverse_weights += share / total * parts[0]
            weights += share / total * (parts[0] + parts[1])
            row_shares += share / total * slopes
            estimate, contributions = LinearScore(level=levels, slope=slopes).solve_effect()
            estimates.append(estimate)
            plug_in_variance += share * float(contributions @ contributions)
        return CrossFit(
            weights=weights,
            inverse_weights=inverse_weights,
            row_shares=row_shares,
            propensity=propensity / np.where(evaluation_counts, evaluation_counts, np.nan),
            ranks=self._ranks,
            ridge=float(self._penalty.ridge) if isinstance(self._penalty, Penalty) else None,
            clip=self._clip,
            coefficients=self._coefficients,
            estimates=estimates,
            plug_in_variance=plug_in_variance,
            clipped_share=self._clipped_share,
            separated_rows=self._separated_rows,
        )

    @abstractmethod
    def _evaluate_terms(self, cells: Index, weights: Array, share: float) -> Iterator[_EvaluatedTerm]:
        """Yield each term's score. Write the outcomes' direct and model `weights`, of shape (2, 2, n)."""

    def _iter_terms(self, data: SortedSample, target: Array) -> Iterator[tuple[Term, RowSubset, float]]:
        """Yield each term, with its evaluation rows and the weight of one unit of `target` in it."""
        scheme, total = self._estimator.scheme, target.sum()
        for term in scheme.terms:
            evaluation = data.select_rows(term.evaluation)
            if isinstance(scheme, KFold):  # each fold is weighted by its actual target rows
                yield term, evaluation, 1 / total
            elif term_total := float(target[evaluation.rows].sum()):
                yield term, evaluation, term.weight / term_total
            else:
                raise SmallArmError(
                    "An evaluation fold has no row of the arm that the effect is averaged over."
                )

    def _fit_term_propensity(self, data: SortedSample, term: Term) -> Array:
        """Return the coefficients. The last fit is reused, or is a warm start if it shares most rows."""
        cells, latest = tuple(term.propensity), self._latest_fit
        if data.propensity is not None:
            fit = LogisticFit(coefficients=np.zeros(len(data.columns)))
        elif latest and latest[0] == cells:
            fit = latest[1]
        else:
            warm_start = latest[1] if latest and 2 * len(cells) > self._cell_count else None
            fit_intercept = self._estimator.propensity.fit_intercept
            fit, self._penalty = fit_propensity(data, cells, self._penalty, fit_intercept, warm_start)
        self._latest_fit, self._separated_rows = (cells, fit), max(self._separated_rows, fit.separated_count)
        self._coefficients.append(fit.coefficients)
        return fit.coefficients


class _AipwCrossFitter(_CrossFitter):
    """The AIPW score."""

    def _evaluate_terms(self, cells: Index, weights: Array, share: float) -> Iterator[_EvaluatedTerm]:
        data = SortedSample(self._sample, cells, self._cell_count)
        direct_weights, model_weights = sorted_weights = np.zeros_like(weights)
        config, estimand = self._estimator.propensity, self._estimator.estimand
        fit_outcome = lru_cache(maxsize=3)(partial(self._fit_outcome, data))  # three-way reuses three fits
        clipped_arms = config.get_clipped_arms(estimand)
        target = data.sample_weight * mark_target_rows(data.treated, estimand)
        for term, evaluation, scale in self._iter_terms(data, target):
            propensity_coefficients = self._fit_term_propensity(data, term)
            rows, (regressions, coefficients) = evaluation.rows, fit_outcome(tuple(term.outcome))
            fitted = evaluation.predict(np.vstack([coefficients, propensity_coefficients]))
            probabilities = _resolve_probabilities(data, rows, fitted[2])
            clipped = clip_probabilities(probabilities, self._clip, clipped_arms)
            inverse = compute_inverse_weights(clipped, data.treated[rows], estimand)
            inverse *= evaluation.sample_weight
            shares = scale * target[rows]
            inverse *= _compute_normaliser(inverse) * shares.sum() if config.normalize else scale
            direct_weights[:, rows] += inverse
            # Least squares removes, on its training rows, the imbalance that the inverse weights leave.
            imbalance = evaluation.sum_weighted_rows(shares - inverse)
            for regression in regressions:
                regression.add_weights(model_weights, imbalance)
                for arm in regression.arms:
                    self._ranks[arm] = min(self._ranks[arm], regression.rank)
            is_clipped = probabilities[list(clipped_arms)].min(axis=0) < self._clip
            self._clipped_share += share * float(shares @ is_clipped)
            score = compute_aipw_score(data.outcome[rows], fitted[:2], inverse, shares)
            yield data.order[rows], score, probabilities[1]
        weights[..., data.order] = sorted_weights

    def _fit_outcome(
        self, data: SortedSample, cells: tuple[int, ...]
    ) -> tuple[list[ArmRegression | LassoRegression], Array]:
        """Return the regressions that the estimand needs, and each arm's coefficients."""
        config = self._estimator.outcome
        groups = config.get_arm_groups(self._estimator.estimand)
        regressions = [_build_checked_regression(data, arms, cells, config.penalty) for arms in groups]
        return regressions, sum_arrays(regression.fit_coefficients() for regression in regressions)


class _PartiallyLinearCrossFitter(_CrossFitter):
    """The partially linear score. Its linear fits treat all rows as one arm."""

    def _evaluate_terms(self, cells: Index, weights: Array, share: float) -> Iterator[_EvaluatedTerm]:
        sample, estimator = self._sample, self._estimator
        data = SortedSample(sample.merge_arms(), cells, self._cell_count)
        is_logistic = estimator.propensity.model == "logistic"
        data_by_arm = SortedSample(sample, cells, self._cell_count) if is_logistic else None
        get_regression = lru_cache(maxsize=6)(partial(_build_checked_regression, data, (0,)))
        treatment, treated = sample.treatment[data.order], sample.treated[data.order]
        direct_weights, model_weights = sorted_weights = np.zeros_like(weights)
        for term, evaluation, scale in self._iter_terms(data, data.sample_weight):
            rows, regression = evaluation.rows, get_regression(tuple(term.outcome), estimator.outcome.penalty)
            if data_by_arm is not None:
                log_odds = evaluation.predict(self._fit_term_propensity(data_by_arm, term))
                fitted = _resolve_probabilities(data, rows, log_odds)[1]
            else:
                if self._penalty.tunes_ridge:
                    self._penalty = tune_linear_ridge(data.select_rows(term.propensity), treatment)
                treatment_regression = get_regression(tuple(term.propensity), self._penalty)
                fitted = evaluation.predict(treatment_regression.fit_coefficients(treatment)[0])
            residuals = treatment[rows] - fitted
            instrument = scale * evaluation.sample_weight * residuals
            if estimator.balanced:  # the treatment passes through the outcome's model, as the outcome does
                residuals = treatment[rows] - evaluation.predict(regression.fit_coefficients(treatment)[0])
            direct_weights[0, rows] += instrument
            regression.add_weights(model_weights, np.outer([-1, 0], evaluation.sum_weighted_rows(instrument)))
            self._ranks = [min(self._ranks[0], regression.rank)] * 2
            outcome = data.outcome[rows] - evaluation.predict(regression.fit_coefficients()[0])
            yield data.order[rows], compute_partialling_out_score(outcome, residuals, instrument), fitted
        weights[..., data.order] = [split_by_arm(part[0], treated) for part in sorted_weights]


_CROSS_FITTERS: dict[str, type[_CrossFitter]] = {
    "aipw": _AipwCrossFitter,
    "partially-linear": _PartiallyLinearCrossFitter,
}


def run_cross_fit(
    sample: Sample, estimator: Estimator, partitions: Iterable[Index], shares: Iterable[float] | None = None
) -> CrossFit:
    """Average `estimator` over `partitions`, which give each row's cell, with equal `shares` by default."""
    fitter = _CROSS_FITTERS[estimator.score.name]
    return fitter(sample, estimator).fit(partitions, shares or repeat(1 / estimator.scheme.repeats))


def fit_propensity(
    data: SortedSample,
    cells: tuple[int, ...],
    penalty: Penalty | TunedPenalty,
    fit_intercept: bool,
    warm_start: LogisticFit | None,
) -> tuple[LogisticFit, Penalty | TunedPenalty]:
    """Return the fit on `cells` and the next fit's penalty. A ridge is tuned once, a lasso in every fit."""
    if not (data.count_rows(0, cells) and data.count_rows(1, cells)):
        raise SmallArmError("A propensity training set has rows of one arm only.")
    training = data.select_rows(cells)
    treated = data.treated[training.rows]
    if penalty.has_lasso:
        return fit_logistic_lasso(training, treated, penalty, fit_intercept, warm_start), penalty
    if not isinstance(penalty, Penalty):
        tuned = tune_logistic_ridge(data, cells, fit_intercept)
        return tuned.fit, Penalty(ridge=tuned.ridge)
    gram = data.compute_gram(0, cells) + data.compute_gram(1, cells)
    fit = fit_logistic(training, treated, gram, penalty, fit_intercept, warm_start)
    if 2 * fit.separated_count > len(treated):
        raise SeparationError("The covariates separate most of the treated from the controls.")
    return fit, penalty


def compute_aipw_score(outcome: Array, predictions: Array, inverse: Array, target: Array) -> LinearScore:
    """Return the difference of the arms' `predictions`, corrected by their weighted residuals.

    `target` is each row's weight in the average, and `inverse` its weight in each arm, on the same scale.
    """
    control, treated = target * predictions + inverse * (outcome - predictions)
    return LinearScore(level=treated - control, slope=target)


def compute_partialling_out_score(outcome: Array, treatment: Array, instrument: Array) -> LinearScore:
    """Return the partially linear score from three residuals. A treatment may be its own instrument."""
    return LinearScore(level=outcome * instrument, slope=treatment * instrument)


def compute_arm_probabilities(log_odds: Array) -> Array:
    """Return each arm's probability, with shape (2, n) and full precision in both tails."""
    return expit(np.array([-log_odds, log_odds]))


def mark_target_rows(treated: Mask, estimand: Estimand) -> Mask:
    """Mark the rows that the effect is averaged over."""
    return np.where(treated, 1 in estimand.target, 0 in estimand.target)


def clip_probabilities(probabilities: Array, clip: float, arms: tuple[int, ...] = (0, 1)) -> Array:
    """Return both arms' `probabilities`, with those of `arms` at or above `clip`."""
    floors = np.array([[max(clip * (arm in arms), _MIN_PROBABILITY)] for arm in (0, 1)])
    return clamp_values(probabilities, floors, 1 - floors[::-1])


def compute_inverse_weights(probabilities: Array, treated: Mask, estimand: Estimand) -> Array:
    """Return P(target | x)/P(arm | x) in each row's own arm and 0 in the other, with shape (2, n)."""
    return np.array([~treated, treated]) * (estimand.sum_over_target(list(probabilities)) / probabilities)


def _resolve_probabilities(data: SortedSample, rows: Index, log_odds: Array) -> Array:
    """Return each arm's probability on `rows`: the known one if there is one, or else from `log_odds`."""
    if data.propensity is None:
        return compute_arm_probabilities(log_odds)
    return np.array([1 - data.propensity[rows], data.propensity[rows]])


def _compute_normaliser(inverse_weights: Array) -> Array:
    totals = inverse_weights.sum(axis=1, keepdims=True)
    if not totals.all():
        arm = ARMS[totals.argmin()]
        raise SmallArmError(
            f"An evaluation fold has no row of the {arm} arm, so its weights cannot be normalised."
        )
    return 1 / totals


def _build_checked_regression(
    data: SortedSample, arms: tuple[int, ...], cells: tuple[int, ...], penalty: Penalty | TunedPenalty
) -> ArmRegression | LassoRegression:
    row_count, p = sum(data.count_rows(arm, cells) for arm in arms), len(data.columns) - 1
    if not penalty.is_active and row_count < p + len(arms):
        qualifier = f" of the {ARMS[arms[0]]} arm" if len(arms) == 1 and data.treated.any() else ""
        raise SmallArmError(
            f"Least squares has too few rows: a training set holds {row_count:,}{qualifier}, "
            f"for {p:,} covariates and an intercept."
        )
    return build_regression(data, arms, cells, penalty)
