"""Selecting nonlinear features from a fit's residuals, by score tests with a Bonferroni threshold.

Approximate tests of every column and pair make a shortlist for the exact tests. `scores` is each row's
weighted residual, whose variance is proportional to `weights`. Column 0 is the intercept.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.special import stdtrit

from aipw_theory.estimator.linalg import LeastSquaresSolver, sum_by_cluster
from aipw_theory.estimator.nonlinear import features
from aipw_theory.estimator.nonlinear.features import Feature
from aipw_theory.estimator.sample import Observations
from aipw_theory.utils.arrays import Array, FloatOrArray, Index, Mask, sum_arrays

_FALSE_POSITIVE_RATE = 0.01  # the probability of adding any feature to a correct model
_SINGLE_ARM_SHARE = 0.01  # of that probability, for a feature that passes in one arm alone
_TESTS_PER_COLUMN = 50  # a step may be anywhere
_SHORTLIST_THRESHOLD_RATIO = 0.75  # an approximate test may understate the exact one
_SHORTLIST_SIZE = 8  # columns, and as many pairs; the next round finds any that remain
# Each side of a step has this share of the rows, or this many; a smaller side would fit outliers.
_MIN_SIDE_SHARE, _SUFFICIENT_SIDE_ROWS = 0.03, 15
_MAX_ABSOLUTE_COLUMNS = 50  # up to which products with absolute values are tested too, at four times the cost
_BLOCK_ENTRIES = 50_000  # so that the sorted copies stay in the cache


@dataclass(frozen=True, kw_only=True)
class WorkingResiduals:
    """A fit's residuals, and each row's weight in its normal equations: π(1 − π) for a logistic fit."""

    values: Array
    precision: Array
    treated: Mask | None = None  # given if each arm has its own regression, and so its own coefficients


class FeatureScreen:
    """Score tests on `rows`: all rows, or a subsample of each arm in which each represents `inflation`."""

    def __init__(self, sample: Observations, seed: int, treated: Mask | None = None) -> None:
        self.rows, self.inflation = _draw_subsample(sample, treated, np.random.default_rng(seed))
        self._sample_weight = self.inflation * sample.sample_weight[self.rows]
        self._clusters = None if sample.clusters is None else sample.clusters[self.rows]
        self._buffer, p = np.empty((0, 0)), len(sample.columns)
        unit_count = len(self.rows) if self._clusters is None else len(np.unique(self._clusters))
        tail = _FALSE_POSITIVE_RATE / (2 * p * (_TESTS_PER_COLUMN + p / 2))
        self._threshold, self._arm_threshold = -stdtrit(unit_count - 1, [tail, _SINGLE_ARM_SHARE * tail])

    def select_features(
        self, design: Array, indices: list[Array], residuals: WorkingResiduals, max_count: int
    ) -> list[Feature]:
        """Select up to `max_count` features that are significant, given the `design` matrix and each other.

        They are built from its columns and from the fitted `indices`, which are numbered after them.
        """
        scores = self._sample_weight * residuals.values[self.rows]
        weights = self._sample_weight * residuals.precision[self.rows]
        columns = np.array([column[self.rows] for column in (*design, *indices)])
        fitted_rows = np.flatnonzero(weights)
        groups, tests = [fitted_rows], [(fitted_rows, self._threshold)]
        if residuals.treated is not None:
            # A heterogeneous effect makes one arm nonlinear, and pooling the arms would dilute that.
            groups = [fitted_rows[residuals.treated[self.rows[fitted_rows]] == arm] for arm in (False, True)]
            tests += [(rows, self._arm_threshold) for rows in groups]
        shortlists = (_list_promising_features(columns, scores, weights, *test) for test in tests)
        if not (shortlist := list(dict.fromkeys(chain.from_iterable(shortlists)))):
            return []
        candidates = features.evaluate_features(shortlist, list(columns), np.arange(len(self.rows)))
        inputs = columns[: len(design)], candidates, scores, weights, self._sample_weight, self._clusters
        regressions = [_ForwardRegression(rows, *inputs) for rows in groups]
        selected: list[Feature] = []
        while len(selected) < max_count and (best := self._find_best_candidate(regressions)) is not None:
            selected.append(shortlist[best])
            for regression in regressions:
                regression.add_candidate(best)
        return selected

    def append_columns(self, columns: Array, added: Array) -> Array:
        """Stack `columns` and `added`. Spare capacity avoids copying a large matrix in each round."""
        count = len(columns) + len(added)
        if columns.base is not self._buffer or count > len(self._buffer):
            self._buffer = np.empty((count + len(columns) // 10, columns.shape[1]))
            self._buffer[: len(columns)] = columns
        self._buffer[len(columns) : count] = added
        return self._buffer[:count]

    def _find_best_candidate(self, regressions: list[_ForwardRegression]) -> int | None:
        """Return the candidate with the largest gain that is significant in one regression or in all."""
        gains = sum_arrays(regression.compute_gains() for regression in regressions)
        # Equivalent candidates differ by rounding error, which must not decide among them.
        for index in np.argsort(-(gains / (gains.max() or 1)).round(6), kind="stable").tolist():
            if not gains[index]:
                break
            tests = [regression.compute_score_test(index) for regression in regressions]
            passes_in_arm = any(_is_significant(test, self._arm_threshold) for test in tests)
            if passes_in_arm or _is_significant(np.sum(tests, axis=0), self._threshold):
                return index
        return None


class _ForwardRegression:
    """Candidates and residuals on one regression's `rows`, times √weight and orthogonal to its design."""

    def __init__(
        self,
        rows: Index,
        design: Array,
        candidates: Array,
        scores: Array,
        weights: Array,
        sample_weight: Array,
        clusters: Index | None,
    ) -> None:
        self._weights, self._sample_weight = weights[rows], sample_weight[rows]
        self._clusters = None if clusters is None else clusters[rows]
        design, self._candidates = design.take(rows, axis=1), candidates.take(rows, axis=1)
        scale = np.sqrt(self._weights)
        design *= scale
        self._candidates *= scale
        solver = LeastSquaresSolver.from_gram(design @ design.T)
        for block in np.array_split(self._candidates, 8):  # in blocks, to bound the temporary arrays
            block -= solver.solve(block @ design.T) @ design
        self._residuals = scores[rows] / scale
        self._residual_share = max(1 - solver.rank / len(rows), 0.01)  # of the variance, after the fit

    def compute_gains(self) -> Array:
        """Return the decrease in the loss from adding each candidate."""
        scores, norms = self._candidates @ self._residuals, np.vecdot(self._candidates, self._candidates)
        return scores**2 / np.where(self._is_independent(norms), norms, np.inf)

    def compute_score_test(self, index: int) -> tuple[float, float, float]:
        """Return the score of candidate `index`, with its model-based and jackknife variances."""
        candidate, residuals, sample_weight = self._candidates[index], self._residuals, self._sample_weight
        if not self._is_independent(norm := candidate @ candidate):
            return 0.0, 0.0, 0.0
        shares, terms, score = candidate**2 / norm, candidate * residuals, float(candidate @ residuals)
        dispersion = self._weights @ residuals**2 / (self._weights @ sample_weight)
        variance = dispersion * norm * (shares @ sample_weight)
        if self._clusters is not None:
            shares, terms, totals = sum_by_cluster(np.array([shares, terms, candidate]), self._clusters)
            covariance = _compute_cluster_covariance(residuals, self._clusters)
            variance += covariance * max(totals @ totals - norm, 0)
        jackknife = np.sum(((terms - shares * score) / np.maximum(1 - shares, 1e-9)) ** 2)
        return score, float(variance) / self._residual_share, float(jackknife) / self._residual_share

    def add_candidate(self, index: int) -> None:
        """Add candidate `index` to the design."""
        if self._is_independent(norm := self._candidates[index] @ self._candidates[index]):
            direction = self._candidates[index] / math.sqrt(norm)
            self._residuals = self._residuals - (self._residuals @ direction) * direction
            self._candidates -= np.outer(self._candidates @ direction, direction)

    def _is_independent(self, squared_norm: FloatOrArray) -> FloatOrArray:
        """Return whether more than rounding error remains of a standardised candidate."""
        return squared_norm >= 1e-6 * self._weights.sum()


def _list_promising_features(
    columns: Array, scores: Array, weights: Array, rows: Index, threshold: float
) -> list[Feature]:
    """List the features whose z statistic on `rows` may reach `threshold`."""
    if len(rows) < len(scores):
        columns, scores, weights = columns.take(rows, axis=1), scores[rows], weights[rows]
    if not scores.any():
        return []
    scores = scores / math.sqrt(scores @ scores / weights.sum())
    arguments = columns, scores, weights, (_SHORTLIST_THRESHOLD_RATIO * threshold) ** 2
    return _screen_columns(*arguments) + _screen_pairs(*arguments)


def _screen_columns(columns: Array, scores: Array, weights: Array, minimum: float) -> list[Feature]:
    """List the features of the non-binary columns whose χ² statistics are largest, and above `minimum`."""
    interior = (columns > columns.min(axis=1, keepdims=True)) & (columns < columns.max(axis=1, keepdims=True))
    numeric, block_size = np.flatnonzero(interior.any(axis=1)), max(_BLOCK_ENTRIES // len(scores), 1)
    passed = []
    for start in range(0, len(numeric), block_size):
        block = numeric[start : start + block_size]
        order = columns[block].argsort(axis=1)
        values = np.take_along_axis(columns[block], order, axis=1)
        statistics, splits = _compute_column_statistics(values, scores[order], weights[order])
        for i in np.flatnonzero(statistics > minimum):
            passed.append((statistics[i], int(block[i]), values[i], splits[i]))
    strongest = sorted(passed, key=lambda item: -item[0])[:_SHORTLIST_SIZE]
    return [feature for item in strongest for feature in features.list_column_features(*item[1:])]


def _screen_pairs(columns: Array, scores: Array, weights: Array, minimum: float) -> list[Feature]:
    """List the features of the pairs of columns whose χ² statistics are largest, and above `minimum`."""
    values, p = columns[1:], len(columns) - 1
    if p <= _MAX_ABSOLUTE_COLUMNS:
        values = np.vstack([values, np.abs(values)])
        values -= values.mean(axis=1, keepdims=True)
    squares = values * values * np.sqrt((weights + scores * scores) / 2)
    statistics = ((values * scores) @ values.T) ** 2 / (squares @ squares.T + 1e-9)
    statistics = np.triu(statistics.reshape(-1, p, len(values) // p, p).max(axis=(0, 2)), 1)
    passed = statistics > minimum
    strongest = 1 + np.argwhere(passed)[np.argsort(-statistics[passed])[:_SHORTLIST_SIZE]]
    return [feature for pair in strongest.tolist() for feature in features.list_pair_features(*pair)]


def _compute_column_statistics(values: Array, scores: Array, weights: Array) -> tuple[Array, Array]:
    """Return each sorted column's largest χ² statistic of a square, a rank or a step, and the step's knot."""
    total = weights.sum(axis=1, keepdims=True)
    centred = values - np.vecdot(values, weights)[:, None] / total
    weighted = centred * weights
    norm = np.vecdot(weighted, centred)[:, None] + 1e-300
    intercept, trend = scores.sum(axis=1, keepdims=True) / total, np.vecdot(scores, centred)[:, None] / norm
    scores = scores - weights * intercept - weighted * trend

    def compute_statistic(score: Array, square: Array, mean: Array, slope: Array) -> Array:
        """Combine Σ score·c, Σ weight·c², Σ weight·c and Σ weight·centred·c of a candidate c."""
        return score**2 / np.maximum(square - mean**2 / total - slope**2 / norm, 1e-6 * total)

    below = weights.cumsum(axis=1)[:, :-1]
    steps = compute_statistic(scores.cumsum(axis=1)[:, :-1], below, below, weighted.cumsum(axis=1)[:, :-1])
    distinct = values[:, 1:] > values[:, :-1]
    edge = min(math.ceil(_MIN_SIDE_SHARE * values.shape[1]), _SUFFICIENT_SIDE_ROWS) - 1
    steps *= distinct
    steps[:, :edge] = steps[:, steps.shape[1] - edge :] = 0
    indices, best = np.arange(len(values)), steps.argmax(axis=1)
    statistics, ranks = [steps[indices, best]], _compute_sorted_ranks(distinct)
    for candidate in (centred * centred, ranks, ranks * ranks):
        factors = scores, candidate * weights, weights, weighted
        sums = (np.vecdot(candidate, factor)[:, None] for factor in factors)
        statistics.append(compute_statistic(*sums)[:, 0])
    return np.max(statistics, axis=0), (values[indices, best] + values[indices, best + 1]) / 2


def _compute_sorted_ranks(distinct: Mask) -> Array:
    """Return centred mid-ranks of sorted columns, given whether each value is `distinct` from the next."""
    n = distinct.shape[1] + 1
    starts = np.flatnonzero(np.column_stack([np.ones(len(distinct), dtype=bool), distinct]))
    lengths = np.diff(starts, append=len(distinct) * n)
    return np.repeat((starts % n + lengths / 2) / n - 0.5, lengths).reshape(-1, n)


def _is_significant(test: Iterable[float], threshold: float) -> bool:
    score, *variances = test
    return score**2 > threshold**2 * max(variances)


def _compute_cluster_covariance(values: Array, clusters: Index) -> float:
    """Return the mean product of `values` over pairs of rows in one cluster, or 0 if that is negative."""
    totals, sizes = np.bincount(clusters, values), np.bincount(clusters)
    return max(float(totals @ totals - values @ values), 0) / max(int(sizes @ (sizes - 1)), 1)


def _draw_subsample(
    sample: Observations, treated: Mask | None, rng: np.random.Generator
) -> tuple[Index, Array]:
    """Return a subsample of each arm, and the number of rows that each sampled row represents.

    Nonlinearity that 50·√n rows cannot detect in either model biases the estimate by a fraction of its error.
    An arm is kept whole unless sampling would at least halve it, as sampling ties the result to the seed.
    """
    n = sample.row_count
    size = max(10_000, round(25 * math.sqrt(n)))
    arms = [np.arange(n)] if treated is None else [np.flatnonzero(treated == arm) for arm in (0, 1)]
    drawn = [arm if len(arm) <= 2 * size else np.sort(rng.choice(arm, size, replace=False)) for arm in arms]
    counts = [len(rows) for rows in drawn]
    return np.concatenate(drawn), np.repeat(np.divide([len(arm) for arm in arms], counts), counts)
