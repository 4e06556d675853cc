"""The lasso and the elastic net, solved by scikit-learn's coordinate descent.

Intercepts are unpenalised, and are removed by centring. `covariates` has shape (p, n), with no ones.
"""

import math
import warnings
from collections.abc import Callable
from functools import cached_property

import numpy as np

from aipw_theory.estimator.least_squares import ArmRegression, SmallArmError, check_training_arms
from aipw_theory.estimator.linalg import LeastSquaresSolver
from aipw_theory.estimator.logistic import LogisticFit
from aipw_theory.estimator.sample import Fold, RowSubset, SortedSample, make_folds
from aipw_theory.exceptions import NoAnswerError, WayOut, import_extra
from aipw_theory.model.estimator import Penalty, TunedPenalty
from aipw_theory.numerics.logistic_integrals import expit
from aipw_theory.utils.arrays import Array, Mask

_DUALITY_GAP = 1e-6  # relative to the mean square, at the penalty that zeroes every coefficient
_MIN_DUALITY_GAP = 1e-13  # rounding error hides a smaller one
_MAX_SWEEPS = 100_000
_MAX_IRLS_STEPS = 100  # a typical fit needs four
_IRLS_TOLERANCE = 0.01  # on the last step's change in any row's log-odds; the error is about its square
_CV_FOLDS = 5  # as in scikit-learn
_GRID_RATIO = 0.8  # between consecutive penalties
_MIN_GRID_RATIO = 1e-3  # to the penalty that zeroes every coefficient, as in scikit-learn
_MAX_STEPS_PAST_BEST = 3  # after which the held-out loss does not fall again

type HeldOutLoss = Callable[[Penalty], float]  # the total loss on one fold's test rows


class LassoRegression:
    """An `ArmRegression` with a lasso. It is linear in the outcomes while its active set is unchanged."""

    def __init__(
        self,
        data: SortedSample,
        arms: tuple[int, ...],
        cells: tuple[int, ...],
        penalty: Penalty | TunedPenalty,
    ) -> None:
        check_training_arms(data, arms, cells)
        training = data.select_rows(cells, arms)
        self.arms, self.rank, self._penalty = arms, len(data.columns) - 1, penalty
        self._rows, self._outcome, self._centred = training.rows, data.outcome, _copy_covariates(training)
        first_size = data.count_rows(arms[0], cells)
        self._spans = dict(zip(arms, (slice(first_size), slice(first_size, None)), strict=False))
        self._means = {arm: self._centred[:, span].mean(axis=1) for arm, span in self._spans.items()}
        for arm, span in self._spans.items():
            self._centred[:, span] -= self._means[arm][:, None]

    def fit_coefficients(self, outcome: Array | None = None) -> Array:
        """Fit `outcome`, given on all rows. Return shape (2, 1 + p), with zeros for an excluded arm."""
        if outcome is None:
            return self._outcome_coefficients
        values, coefficients = outcome[self._rows], np.zeros((2, self.rank + 1))
        for arm, span in self._spans.items():
            coefficients[arm, 0] = values[span].mean()
            values[span] -= coefficients[arm, 0]
        if isinstance(penalty := self._penalty, TunedPenalty):
            losses = [self._build_held_out_loss(values, fold) for fold in _make_cv_folds(len(values))]
            penalty = _tune_lasso(penalty, _compute_max_lasso(self._centred, values), losses)
        shared = _solve_active_set(self._centred, values, penalty, np.zeros(self.rank))
        for arm, mean in self._means.items():
            coefficients[arm] += np.append(-shared @ mean, shared)
        return coefficients

    def add_weights(self, weights: Array, imbalance: Array) -> None:
        """Add to weights[arm] the gradient of imbalance[arm]·coefficients[arm] in the outcomes."""
        active, row_count = np.flatnonzero(self._outcome_coefficients[self.arms[0], 1:]), len(self._rows)
        covariates, gram = self._centred[active], np.zeros((len(active) + 1, len(active) + 1))
        ridge = Penalty(ridge=self._penalty.ridge).compute_curvature(row_count)
        gram[0, 0], gram[1:, 1:] = row_count, covariates @ covariates.T + ridge * np.eye(len(active))
        solver = LeastSquaresSolver(LeastSquaresSolver.from_gram(gram).root[1:])
        for arm, span in self._spans.items():
            centred = imbalance[arm, 1:] - imbalance[arm, 0] * self._means[arm]
            weights[arm, self._rows] += solver.solve(centred[active]) @ covariates
            weights[arm, self._rows[span]] += imbalance[arm, 0] / len(self._rows[span])

    @cached_property
    def _outcome_coefficients(self) -> Array:
        return self.fit_coefficients(self._outcome)

    def _build_held_out_loss(self, values: Array, fold: Fold) -> HeldOutLoss:
        table, coefficients = np.vstack([values, self._centred]), np.zeros(self.rank)
        for span in self._spans.values():
            if (in_training := fold.train[span]).any():
                table[:, span] -= table[:, span] @ (in_training / in_training.sum())[:, None]
        train, test = table.compress(fold.train, axis=1), table.compress(fold.test, axis=1)

        def compute_loss(penalty: Penalty) -> float:
            coefficients[:] = _solve_active_set(train[1:], train[0], penalty, coefficients)
            residuals = test[0] - coefficients @ test[1:]
            return float(np.sum(residuals**2))

        return compute_loss


def build_regression(
    data: SortedSample, arms: tuple[int, ...], cells: tuple[int, ...], penalty: Penalty | TunedPenalty
) -> ArmRegression | LassoRegression:
    """Return the linear regression with `penalty`, which may be tuned only if it is a lasso."""
    if isinstance(penalty, Penalty):
        if not penalty.has_lasso:
            return ArmRegression(data, arms, cells, penalty)
        penalty = Penalty(ridge=penalty.ridge, lasso=penalty.get_lasso(arms))
    return LassoRegression(data, arms, cells, penalty)


def fit_logistic_lasso(
    training: RowSubset,
    treated: Mask,
    penalty: Penalty | TunedPenalty,
    fit_intercept: bool,
    warm_start: LogisticFit | None = None,
) -> LogisticFit:
    """Minimise the mean log-loss plus `penalty` on the `training` rows."""
    covariates = _copy_covariates(training)

    def build_held_out_loss(fold: Fold) -> HeldOutLoss:
        train, test = covariates.compress(fold.train, axis=1), covariates.compress(fold.test, axis=1)
        coefficients = _fit_constant(treated[fold.train], len(covariates), fit_intercept)

        def compute_loss(penalty: Penalty) -> float:
            coefficients[:] = _run_irls(train, treated[fold.train], penalty, fit_intercept, coefficients)
            return _compute_log_loss(coefficients[0] + coefficients[1:] @ test, treated[fold.test])

        return compute_loss

    start = _fit_constant(treated, len(covariates), fit_intercept)
    if isinstance(penalty, TunedPenalty):
        losses = [build_held_out_loss(fold) for fold in _make_cv_folds(len(treated))]
        penalty = _tune_lasso(penalty, _compute_max_lasso(covariates, treated - expit(start[:1])), losses)
    start = warm_start.coefficients if warm_start else start
    return LogisticFit(coefficients=_run_irls(covariates, treated, penalty, fit_intercept, start))


def _solve_active_set(covariates: Array, values: Array, penalty: Penalty, start: Array) -> Array:
    """Run coordinate descent on an active set, which grows until no covariate violates the KKT conditions."""
    coefficients, active, is_solved = start.copy(), start != 0, False
    while True:
        residuals = values - coefficients[active] @ covariates[active]
        entering = (np.abs(covariates @ residuals) > len(values) * penalty.lasso) & ~active
        if is_solved and not entering.any():
            return coefficients
        active |= entering
        solution = _run_coordinate_descent(covariates[active], values, penalty, coefficients[active])
        coefficients[active], is_solved = solution, True


def _run_coordinate_descent(covariates: Array, values: Array, penalty: Penalty, start: Array) -> Array:
    """Minimise half the mean squared error plus `penalty`, with no intercept."""
    max_lasso = _compute_max_lasso(covariates, values)
    if penalty.is_infinite or penalty.lasso >= max_lasso:
        return np.zeros(len(covariates))
    # Under a small penalty every close fit has a small gap, though its coefficients may be far from optimal.
    tolerance = max(_DUALITY_GAP * penalty.lasso / max_lasso, _MIN_DUALITY_GAP)
    alpha = penalty.lasso + penalty.compute_curvature()
    enet_path = import_extra("sklearn.linear_model", "data").enet_path
    unchecked = import_extra("sklearn", "data").config_context(skip_parameter_validation=True)  # for speed
    with (
        unchecked,
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):  # sweeps are checked below
        _, coefficients, _, (sweep_count,) = enet_path(
            covariates.T,
            values,
            alphas=[alpha],
            l1_ratio=penalty.lasso / alpha,
            coef_init=start.copy(),
            precompute=False,
            tol=tolerance,
            max_iter=_MAX_SWEEPS,
            check_input=False,
            return_n_iter=True,
        )
    if sweep_count >= _MAX_SWEEPS:
        raise _build_convergence_error(penalty)
    return np.ravel(coefficients)


def _run_irls(covariates: Array, treated: Mask, penalty: Penalty, fit_intercept: bool, start: Array) -> Array:
    """Fit a logistic lasso by iteratively reweighted least squares on an active set.

    scikit-learn's own logistic lassos either penalise the intercept (liblinear) or are far slower (saga).
    """
    if penalty.is_infinite:
        return _fit_constant(treated, len(covariates), fit_intercept)
    row_count, fit, max_change = len(treated), start.copy(), math.inf
    active = np.flatnonzero(fit[1:])
    log_odds = fit[0] + fit[1 + active] @ covariates[active]

    def compute_loss(log_odds: Array, fit: Array) -> float:
        l1_norm, squared_norm = float(np.abs(fit[1:]).sum()), float(fit[1:] @ fit[1:])
        cost = penalty.lasso * l1_norm + penalty.compute_curvature() * squared_norm / 2
        return _compute_log_loss(log_odds, treated) / row_count + cost

    for _ in range(_MAX_IRLS_STEPS):
        probability = expit(log_odds)
        residuals = treated - probability
        entering = (np.abs(covariates @ residuals) > row_count * penalty.lasso) & (fit[1:] == 0)
        if max_change < (_IRLS_TOLERANCE**2 if entering.any() else _IRLS_TOLERANCE):
            return fit
        active = np.flatnonzero(entering | (fit[1:] != 0))
        weights, design = np.maximum(probability * (1 - probability), 1e-9), covariates[active]
        working, scale, shares = log_odds + residuals / weights, np.sqrt(weights), weights / weights.sum()
        level, centre = fit_intercept * (working @ shares), fit_intercept * (design @ shares)
        design -= centre[:, None]
        design *= scale
        solution = _run_coordinate_descent(design, (working - level) * scale, penalty, fit[1 + active])
        step, active_step = np.zeros_like(fit), solution - fit[1 + active]
        step[0], step[1 + active] = level - solution @ centre - fit[0], active_step
        change = step[0] + active_step @ centre + active_step @ design / scale
        max_change = float(np.abs(change).max())
        # A step that changes no log-odds by over 1 always lowers the objective. A longer one may overshoot.
        while max_change > 1 and compute_loss(log_odds + change, fit + step) > compute_loss(log_odds, fit):
            step, change, max_change = step / 2, change / 2, max_change / 2
        fit, log_odds = fit + step, log_odds + change
    raise _build_convergence_error(penalty)


def _tune_lasso(tuned: TunedPenalty, max_lasso: float, losses: list[HeldOutLoss]) -> Penalty:
    """Return the penalty with the least held-out loss, on a geometric grid that falls from `max_lasso`."""
    penalties, totals = list[Penalty](), list[float]()
    while (ratio := _GRID_RATIO ** len(totals)) > _MIN_GRID_RATIO:
        penalties.append(Penalty(ridge=tuned.ridge, lasso=max_lasso * ratio or math.inf))
        totals.append(sum(compute_loss(penalties[-1]) for compute_loss in losses))
        if len(totals) > np.argmin(totals) + _MAX_STEPS_PAST_BEST:
            break
    return penalties[np.argmin(totals)]


def _make_cv_folds(row_count: int) -> list[Fold]:
    """Interleave the rows. They are sorted by arm and otherwise random, so the folds are stratified."""
    if row_count < _CV_FOLDS:
        raise SmallArmError(f"A training set has {row_count} rows; cross-validation needs {_CV_FOLDS}.")
    return make_folds(np.arange(row_count) % _CV_FOLDS, _CV_FOLDS)


def _fit_constant(treated: Mask, covariate_count: int, fit_intercept: bool) -> Array:
    if (share := treated.mean()) in (0, 1):
        raise SmallArmError("A propensity training set has rows of one arm only.")
    return np.append(math.log(share / (1 - share)) * fit_intercept, np.zeros(covariate_count))


def _copy_covariates(training: RowSubset) -> Array:
    return np.concatenate([block[1:] for block in training.blocks], axis=1)


def _compute_max_lasso(covariates: Array, residuals: Array) -> float:
    """Return the smallest lasso that zeroes every coefficient."""
    return float(np.abs(covariates @ residuals).max(initial=0)) / len(residuals)


def _compute_log_loss(log_odds: Array, treated: Mask) -> float:
    return float(np.logaddexp(0, np.where(treated, -log_odds, log_odds)).sum())


def _build_convergence_error(penalty: Penalty) -> NoAnswerError:
    return NoAnswerError(
        f"A lasso of {penalty.lasso:.3g} is too small for coordinate descent to converge on these data.",
        [WayOut("a larger lasso")],
    )
