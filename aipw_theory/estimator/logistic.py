"""Logistic regression for the propensity, with a ridge penalty that is given or tuned by leave-one-out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from aipw_theory.estimator.linalg import LeastSquaresSolver, compute_cholesky_root, solve_leave_cluster_out
from aipw_theory.estimator.sample import RowSubset, SortedSample
from aipw_theory.exceptions import NoAnswerError
from aipw_theory.model.estimator import NO_PENALTY, Penalty
from aipw_theory.numerics.logistic_integrals import expit
from aipw_theory.utils.arrays import Array, Index, Mask

_TOLERANCE = 1e-6  # on the last step's change in any row's log-odds
_MIN_GAIN = 1e-9  # in the total loss
_MAX_GRADIENT_STEPS = 30  # a typical fit needs about ten
_MAX_STEPS = 200  # Newton steps that have not converged by then never will
_MAX_LOG_ODDS_STEP = 20  # takes a probability from ½ to numerically 0 or 1
_RIDGE_FACTOR = 4.0  # the loss is close to a parabola over three such steps
_MAX_TUNING_STEPS = 12  # seven powers of ten from the start, where the penalty is in effect 0 or infinite
_RIDGE_TOLERANCE = 0.03  # relative, in √λ; the loss is flat at its minimum, so a closer fit gains nothing
_MIN_TUNING_GAIN = 0.02  # a smaller fall in the total log-loss is not worth another fit
_MANY_CLUSTERS = 30  # per column; with more, leaving out a row is as good as leaving out its cluster


class SeparationError(NoAnswerError):
    """The covariates separate the arms of a training set, so its MLE does not exist."""


@dataclass(frozen=True, kw_only=True)
class LogisticFit:
    """The coefficients of a logistic regression, the intercept first."""

    coefficients: Array
    separated_count: int = 0  # rows whose fitted propensity tends to 0 or 1; the rest of the fit converges


@dataclass(frozen=True, kw_only=True)
class TunedFit:
    """A logistic fit, with its total leave-one-out log-loss and each row's leave-one-out log-odds."""

    ridge: float
    fit: LogisticFit
    loss: float
    held_out_log_odds: Array


def fit_logistic(
    training: RowSubset,
    treated: Mask,
    gram: Array,
    penalty: Penalty,
    fit_intercept: bool,
    warm_start: LogisticFit | None = None,
) -> LogisticFit:
    """Minimise the mean log-loss plus `penalty` on the `training` rows, whose Gram matrix is `gram`.

    Conjugate gradients, preconditioned by the Gram matrix that least squares needs anyway, take O(np) a step.
    Only a fit that they do not finish, such as one near separation, pays O(np²) for Newton steps.
    """
    sample_weight, total_weight = training.sample_weight, gram[0, 0]
    share = sample_weight @ treated / total_weight
    coefficients = np.zeros(len(gram))
    coefficients[0] = np.log(share / (1 - share)) * fit_intercept
    if penalty.is_infinite:
        return LogisticFit(coefficients=coefficients)
    ridge = np.append(0, np.full(len(gram) - 1, penalty.compute_curvature(total_weight)))
    root = initial_root = compute_hessian_root(share * (1 - share) * gram, ridge[-1], fit_intercept)
    sign = np.where(treated, 1.0, -1.0)
    margin, signed_weight = sign * coefficients[0], sign * sample_weight
    # A coefficient that these rows leave undetermined must not be inherited from other rows.
    if warm_start and not warm_start.separated_count and root.shape[1] == len(gram) - (not fit_intercept):
        coefficients, margin = warm_start.coefficients, sign * training.predict(warm_start.coefficients)
    direction = previous_gradient = np.zeros(len(gram))
    previous_gain, error, use_newton = np.inf, expit(-margin), False  # error = P(the other arm | x)
    for step in range(_MAX_STEPS):
        use_newton |= step >= _MAX_GRADIENT_STEPS
        if use_newton:
            hessian = training.compute_gram(sample_weight * error * (1 - error))
            root = _update_root(initial_root, hessian + np.diag(ridge))
        gradient = training.sum_weighted_rows(signed_weight * error) - ridge * coefficients
        steepest = root @ (gradient @ root)
        gain = gradient @ steepest
        momentum = 0 if use_newton else max(0, (gain - previous_gradient @ steepest) / previous_gain)
        direction, previous_gradient, previous_gain = steepest + momentum * direction, gradient, gain + 1e-300
        change = sign * training.predict(direction)
        max_change = np.abs(change).max()
        # Once the loss has stopped falling, the rows along which it is flat tend to a probability of 0 or 1.
        is_stalled = use_newton and gain < _MIN_GAIN and not penalty.is_active
        if is_stalled and (separated_count := _count_separated_rows(training, initial_root, hessian)):
            return LogisticFit(coefficients=coefficients, separated_count=separated_count)
        if max_change < _TOLERANCE:
            # Rows with a propensity near 0 or 1 hardly affect a gradient step, so a Newton step decides.
            if use_newton or error.min() > 1e-4:
                return LogisticFit(coefficients=coefficients + direction)
            use_newton = True
            continue
        derivatives = direction @ (ridge * coefficients), direction @ (ridge * direction)
        max_length = _MAX_LOG_ODDS_STEP / max_change
        length, error = _search_line(margin, error, change, sample_weight, derivatives, max_length)
        coefficients, margin = coefficients + length * direction, margin + length * change
        if not penalty.is_active and margin.min() > 0:
            raise SeparationError("The covariates separate the treated from the controls.")
    raise SeparationError(f"The propensity fit does not converge in {_MAX_STEPS} steps: near separation.")


def compute_hessian_root(gram: Array, ridge: float, fit_intercept: bool) -> Array:
    """Return the root of the inverse of `gram`, with `ridge` added to its diagonal after the intercept."""
    hessian = gram + np.diag(np.append(0, np.full(len(gram) - 1, ridge)))
    if fit_intercept:
        return LeastSquaresSolver.from_gram(hessian).root
    # An intercept that is decoupled from the other coefficients, and has no direction, stays at zero.
    hessian[0, 1:] = hessian[1:, 0] = 0
    return LeastSquaresSolver.from_gram(hessian).root[:, 1:]


def compute_held_out_margins(
    training: RowSubset,
    treated: Mask,
    coefficients: Array,
    penalty: Penalty = NO_PENALTY,
    fit_intercept: bool = True,
    clusters: Index | None = None,
) -> Array:
    """Return each row's log-odds of its own arm, after one Newton step that omits it or its cluster."""
    sign, sample_weight = np.where(treated, 1.0, -1.0), training.sample_weight
    margin = sign * training.predict(coefficients)
    error = expit(-margin)
    # The two floors prevent a division by 0 for a row with a probability of 0 or 1, or with its own dummy.
    curvature = sample_weight * np.maximum(error * (1 - error), 1e-100)
    ridge = penalty.compute_curvature(sample_weight.sum())
    root = compute_hessian_root(training.compute_gram(curvature), ridge, fit_intercept)
    if clusters is None:
        norms = training.compute_squared_norms(root)
        return margin - norms * sample_weight * error / np.maximum(1 - curvature * norms, 1e-9)
    scale = np.sqrt(curvature)
    basis, residuals = (training.predict(root.T) * scale).T, sign * sample_weight * error / scale
    return margin - sign * (solve_leave_cluster_out(basis, residuals, clusters) - residuals) / scale


def tune_logistic_ridge(data: SortedSample, cells: tuple[int, ...], fit_intercept: bool = True) -> TunedFit:
    """Minimise the leave-one-out log-loss on `cells`: bracket from the best ridge for γ = 1, then refine."""
    training, gram = data.select_rows(cells), data.compute_gram(0, cells) + data.compute_gram(1, cells)
    treated = data.treated[training.rows]
    clusters = None if data.clusters is None else data.clusters[training.rows]
    if clusters is not None and np.count_nonzero(np.bincount(clusters)) > _MANY_CLUSTERS * len(gram):
        clusters = None

    def evaluate_ridge(ridge: float, warm_start: LogisticFit | None) -> TunedFit:
        penalty = Penalty(ridge=ridge)
        fit = fit_logistic(training, treated, gram, penalty, fit_intercept, warm_start)
        margins = compute_held_out_margins(
            training, treated, fit.coefficients, penalty, fit_intercept, clusters
        )
        loss = float(training.sample_weight @ np.logaddexp(0, -margins))
        log_odds = np.where(treated, margins, -margins)
        return TunedFit(ridge=ridge, fit=fit, loss=loss, held_out_log_odds=log_odds)

    previous = evaluate_ridge(max(len(gram) - 1, 1) / len(treated), None)
    best, factor = evaluate_ridge(previous.ridge * _RIDGE_FACTOR, previous.fit), _RIDGE_FACTOR
    if best.loss > previous.loss:
        previous, best, factor = best, previous, 1 / _RIDGE_FACTOR
    for _ in range(_MAX_TUNING_STEPS):
        candidate = evaluate_ridge(best.ridge * factor, best.fit)
        if candidate.loss >= best.loss:
            return _refine_ridge([previous, best, candidate], evaluate_ridge)
        previous, best = best, candidate
        # Towards larger penalties the loss may start flat and fall later, until the coefficients vanish.
        if previous.loss - best.loss < _MIN_TUNING_GAIN and (factor < 1 or best.ridge > 1):
            break
    return best


def _count_separated_rows(training: RowSubset, root: Array, hessian: Array) -> int:
    """Count the rows along which `hessian`, whitened by `root`, is as small as the remaining gain."""
    curvatures, directions = np.linalg.eigh(root.T @ hessian @ root)
    norms = training.compute_squared_norms(root @ directions[:, curvatures < 100 * _MIN_GAIN])
    return int(np.count_nonzero(norms > 1e-6))  # above the directions' rounding error


def _update_root(root: Array, hessian: Array) -> Array:
    """Return the root of the inverse of `hessian`, within the directions that `root` spans."""
    reduced = root.T @ hessian @ root
    # Near separation, rounding can make the Hessian indefinite. The smallest sufficient jitter is used.
    for jitter in (1e-15, 1e-12, 1e-9, 1e-6):
        if (inner := compute_cholesky_root(reduced + jitter * np.eye(len(reduced)))) is not None:
            return root @ inner
    return root


def _search_line(
    margin: Array,
    error: Array,
    change: Array,
    weight: Array,
    derivatives: tuple[float, float],
    max_length: float,
) -> tuple[float, Array]:
    """Return a step length near the minimum along `change`, by bracketed Newton steps, and `error` there."""
    penalty_slope, penalty_curvature = derivatives
    weighted = weight * change
    squared = weighted * change
    low, high, length = 0.0, max_length, 0.0
    slope = initial_slope = float(error @ weighted) - penalty_slope
    for _ in range(30):
        proposal = length + slope / (float((error - error * error) @ squared) + penalty_curvature + 1e-300)
        length = proposal if low < proposal < high else (low + high) / 2 * (initial_slope > 0)
        error = expit(-margin - length * change)
        slope = float(error @ weighted) - penalty_slope - length * penalty_curvature
        # Conjugate directions need a nearly exact minimum.
        if abs(slope) <= 0.02 * initial_slope or initial_slope <= 0:
            break
        low, high = (length, high) if slope > 0 else (low, length)
    return length, error


def _refine_ridge(bracket: list[TunedFit], evaluate: Callable[[float, LogisticFit], TunedFit]) -> TunedFit:
    """Interpolate by parabolas in √λ, as the loss is quadratic in a small λ and in the log of a large λ."""
    for _ in range(2):
        bracket.sort(key=lambda tuned: tuned.ridge)
        middle = 1 + int(np.argmin([tuned.loss for tuned in bracket[1:-1]]))
        bracket = bracket[middle - 1 : middle + 2]
        best = bracket[1]
        offsets = [math.sqrt(tuned.ridge / best.ridge) - 1 for tuned in bracket]
        left, right = ((bracket[side].loss - best.loss) / offsets[side] for side in (0, 2))
        vertex = (right * offsets[0] - left * offsets[2]) / (2 * (right - left) + 1e-300)
        if abs(vertex) < _RIDGE_TOLERANCE:
            break
        bracket.append(evaluate(best.ridge * (1 + vertex) ** 2, best.fit))
    return min(bracket, key=lambda tuned: tuned.loss)
