"""Identification of the linear or logistic model behind stored predictions, by refitting it.

A learner's own settings cannot say: they may be set or tuned later, or a pipeline, a calibration or
external predictions may stand between them and the predictions.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import logit
lazy from sklearn.linear_model import lasso_path

from aipw_theory.estimator.lasso import fit_logistic_lasso
from aipw_theory.estimator.least_squares import ArmRegression
from aipw_theory.estimator.linalg import LeastSquaresSolver
from aipw_theory.estimator.logistic import LogisticFit, fit_logistic
from aipw_theory.estimator.sample import Sample, SortedSample
from aipw_theory.exceptions import NoAnswerError
from aipw_theory.model.estimator import NO_PENALTY, Penalty
from aipw_theory.utils.arrays import Array, Index
from aipw_theory.utils.formatting import show_progress

# Root mean square distances between predictions, over the sd of the target or of a fair coin's log-odds.
_EXACT_TOLERANCE = 1e-4  # least squares has only rounding error, which may be that of single precision
_EARLY_STOP_TOLERANCE = 1e-3  # no other model need be tried
_LINEAR_TOLERANCE = 1e-2  # scikit-learn's solvers stop within this by default
_LOG_ODDS_TOLERANCE = 3e-2  # liblinear shrinks even a scaled-up intercept a little
_MAX_LASSO_DISTANCE_SD = 5e-3  # without that shift in log-odds; an elastic net is further from any lasso
_RESCALING_TOLERANCE = 5e-2  # a penalty in the columns' own units is then like one on standardised columns
_MAX_SD_RATIOS = (1.5, 3)  # so is any, if 90% and 100% of the columns' sd are this close to their median
_LOG_ODDS_SD = 2.0
# With many rows any two fits are close, so the distance is also compared with their noise.
_MAX_NOISE_RATIO = 0.3
_MAX_SECANT_STEPS = 12  # of the search for a penalty; a true one takes about five
_MIN_PROBABILITY = 1e-9  # beyond it a stored probability has few digits of its distance from 1
_RANK_CUTOFF = 1e-12  # LinearRegression drops a direction with a smaller share of the largest variance
_LASSO_TOLERANCE = 1e-6  # on the relative duality gap; scikit-learn's default is 1e-4
_MIN_ENTRIES_FOR_PROGRESS = 1_000_000  # of the covariates, over all folds


@dataclass(frozen=True, kw_only=True)
class StoredFold:
    """One learner's training data and stored predictions. Only a probability has a `clip`."""

    x: Array
    train: Index
    test: Index
    target: Array  # on the training rows
    stored: Array  # on the test rows
    clip: float | None = None
    test_weights: Array | None = None  # the estimate's weight on each prediction, for its gradient


@dataclass(frozen=True, kw_only=True)
class LearnerConfig:
    """A learner's preprocessing. With undetermined coefficients, units matter without a penalty too."""

    kind: Literal["ridge", "lasso"] = "ridge"
    standardised: bool = True
    free_intercept: bool = True  # liblinear, the usual logistic lasso, penalises it like a coefficient

    def make_penalty(self, strength: float) -> Penalty:
        """Make a penalty of this kind."""
        return Penalty(**{self.kind: strength})


_LEARNER_CONFIGS = [
    replace(config, standardised=standardised)
    for config in (
        LearnerConfig(),
        LearnerConfig(kind="lasso"),
        LearnerConfig(kind="lasso", free_intercept=False),
    )
    for standardised in (True, False)
]


class ReferenceLearner:
    """Our own regression on a fold's columns, with a penalty of any strength."""

    def __init__(self, fold: StoredFold, config: LearnerConfig) -> None:
        self._fold, self.config, count = fold, config, len(fold.train)
        covariates = np.take(fold.x.T, np.append(fold.train, fold.test), axis=1)
        trained = covariates[:, :count]
        # StandardScaler leaves a column alone if it is constant on the training rows.
        self._sds = np.where(np.ptp(trained, axis=1) > 0, trained.std(axis=1), 1)
        if config.standardised or config.free_intercept:
            covariates -= trained.mean(axis=1, keepdims=True)
        if config.standardised:
            covariates /= self._sds[:, None]
        if config.kind == "ridge" and len(covariates) > covariates.shape[1]:
            covariates = np.linalg.qr(covariates, mode="r")  # A ridge is invariant to this rotation.
        self._x_train, self._x_test = (
            np.vstack([np.ones((2 - config.free_intercept, rows.shape[1])), rows])
            for rows in np.hsplit(covariates, [count])
        )
        self._lasso = np.zeros(len(self._x_train))  # the latest coefficients, as a warm start
        # The strength here of a penalty of 1 on standardised columns.
        sd = 1.0 if config.standardised else float(np.median(self._sds))
        self._unit = sd**2 if config.kind == "ridge" else sd
        if fold.clip is None:
            self._bound, self._scale, self._stored = math.inf, float(fold.target.std()) or 1.0, fold.stored
        else:
            clip = max(fold.clip, _MIN_PROBABILITY)
            self._bound, self._scale = -float(logit(clip)), _LOG_ODDS_SD
            self._stored = logit(fold.stored.clip(clip, 1 - clip))

    def match_penalty(self, penalty: Penalty) -> PenaltyMatch:
        """Fit with `penalty`, and compare with the stored predictions."""
        return self._compare_predictions(penalty, self._predict_test_rows(penalty))

    def search_penalty(self, guess: float) -> PenaltyMatch:
        """Find the best match by secant steps in the log penalty, from `guess` unless that is 0."""
        if self.config.kind == "lasso":
            # Start near the penalty that zeroes every coefficient, since a small one is slow to fit.
            target = self._fold.target - (self._fold.target.mean() if self.config.free_intercept else 0.5)
            max_strength = float(np.abs(self._x_train[1:] @ target).max()) / len(target) + 1e-300
            initial, max_step = 0.4 * max_strength, 0.7
        else:
            max_strength, initial, max_step = 1e6 * self._unit, 0.1 * self._unit, 3.0
        log_strength, step = math.log(guess if 0 < guess < max_strength else initial), -0.2
        matches: list[PenaltyMatch] = []
        fitted = np.zeros(0)
        for _ in range(_MAX_SECANT_STEPS):
            before = fitted
            fitted = self._predict_test_rows(penalty := self.config.make_penalty(math.exp(log_strength)))
            matches.append(self._compare_predictions(penalty, fitted))
            if len(before):
                slope = (fitted - before) / step
                step = float(slope @ (self._stored - fitted) / (slope @ slope + 1e-300))
                step = min(max(step, -max_step), max_step, (math.log(max_strength) - log_strength) / 2)
            if matches[-1].distance < _EARLY_STOP_TOLERANCE / 10 or not abs(step) > 1e-3:
                break
            log_strength += step
        return min(matches, key=lambda match: match.distance)

    def standardise_penalty(self, strength: float) -> Penalty | None:
        """Convert `strength` to the equivalent penalty on standardised columns, if there is one."""
        penalty = self.config.make_penalty(strength / self._unit)
        if self.config.standardised or not 0 < strength < math.inf:
            return penalty
        sds = self._fold.x.std(axis=0)  # over all rows, since one outlier changes a fold's sd
        log_ratios = np.log(sds[sds > 0] / np.median(sds[sds > 0]))
        if all(np.quantile(np.abs(log_ratios), (0.9, 1)) < np.log(_MAX_SD_RATIOS)):
            return penalty
        standard = ReferenceLearner(self._fold, replace(self.config, standardised=True))
        return penalty if standard.match_penalty(penalty).distance < _RESCALING_TOLERANCE else None

    def check_truncation(self, standard: ReferenceLearner) -> None:
        """Raise if least squares in these units drops a direction that the `standard` columns span."""
        if self._solver.rank < LeastSquaresSolver.from_gram(standard._gram).rank:
            raise NoAnswerError(
                "LinearRegression dropped covariates, because their scales differ and it ignores singular "
                "values below 1e-6 of the largest. Use make_pipeline(StandardScaler(), LinearRegression())."
            )

    def is_linear(self) -> bool:
        """Test whether the stored predictions are linear in the columns, on the test rows."""
        unclipped = np.abs(self._stored) < self._bound * (1 - 1e-6)
        tested, stored = self._x_test[:, unclipped], self._stored[unclipped]
        if len(stored) <= len(tested):
            return True
        residuals = LeastSquaresSolver.from_gram(tested @ tested.T).compute_residuals(tested, stored)
        return bool(residuals.std() < _LINEAR_TOLERANCE * self._scale)

    def compute_gradient(self, penalty: Penalty, test_weights: Array) -> Array:
        """Differentiate `test_weights`·(a linear model's predictions) in the training targets."""
        sums = self._x_test @ test_weights
        if not penalty.is_active:
            return self._solver.solve(sums) @ self._x_train
        if penalty.has_lasso:  # It is least squares on the active set, apart from a constant.
            is_active = np.append(True, self._fit_coefficients(penalty)[1:] != 0)
            active = self._x_train[is_active]
            return LeastSquaresSolver.from_gram(active @ active.T).solve(sums[is_active]) @ active
        regression = ArmRegression(self._rows, (0,), (0,), penalty)
        regression.add_weights(weights := np.zeros((2, len(self._fold.train))), np.array([sums, sums]))
        return weights[0]

    def _compare_predictions(self, penalty: Penalty, fitted: Array) -> PenaltyMatch:
        errors = (fitted - self._stored) / self._scale
        distance = math.sqrt(np.mean(errors**2))
        is_logistic_lasso = penalty.has_lasso and self._fold.clip is not None
        if math.isnan(distance) or (is_logistic_lasso and errors.std() >= _MAX_LASSO_DISTANCE_SD):
            distance = math.inf
        return PenaltyMatch(learner=self, penalty=penalty, distance=distance)

    def _predict_test_rows(self, penalty: Penalty) -> Array:
        """Predict the test rows, as log-odds for a logistic fit, or NaN if the fit does not exist."""
        try:
            return (self._fit_coefficients(penalty) @ self._x_test).clip(-self._bound, self._bound)
        except NoAnswerError:
            return np.full(len(self._stored), np.nan)

    def _fit_coefficients(self, penalty: Penalty) -> Array:
        target = self._fold.target
        if self._fold.clip is not None:
            rows, start = self._rows.select_rows((0,)), LogisticFit(coefficients=self._lasso)
            if not penalty.has_lasso:
                return fit_logistic(rows, target == 1, self._gram, penalty, True).coefficients
            fit = fit_logistic_lasso(rows, target == 1, penalty, self.config.free_intercept, start)
            self._lasso = fit.coefficients
        elif penalty.has_lasso:
            self._lasso = np.append(target.mean(), self._fit_linear_lasso(float(penalty.lasso)))
        elif penalty.is_active:
            return ArmRegression(self._rows, (0,), (0,), penalty).fit_coefficients()[0]
        else:
            return self._solver.solve(self._x_train @ target)
        return self._lasso

    def _fit_linear_lasso(self, strength: float) -> Array:
        """Run coordinate descent from the latest fit. Its convergence is judged by the match."""
        covariates, centred = self._x_train[1:], self._fold.target - self._fold.target.mean()
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return lasso_path(
                covariates.T,
                centred,
                alphas=[strength],
                precompute=self._gram[1:, 1:].copy() if len(covariates) < len(centred) else False,
                Xy=covariates @ centred,
                coef_init=self._lasso[1:].copy(),
                tol=_LASSO_TOLERANCE,
                check_input=False,
            )[1][:, 0]

    @property
    def _gram(self) -> Array:
        return self._rows.compute_gram(0, (0,))  # cached there

    @cached_property
    def _rows(self) -> SortedSample:
        target, one_arm = self._fold.target, np.zeros(len(self._fold.train), dtype=bool)
        return SortedSample.from_sample(Sample(columns=self._x_train, treated=one_arm, outcome=target))

    @cached_property
    def _solver(self) -> LeastSquaresSolver:
        """The solver on the directions that scikit-learn keeps."""
        variances, directions = np.linalg.eigh(self._gram[1:, 1:])
        kept = variances > _RANK_CUTOFF * variances[-1]
        root = np.zeros((len(variances) + 1, kept.sum() + 1))
        root[0, 0] = len(self._fold.train) ** -0.5
        root[1:, 1:] = directions[:, kept] / np.sqrt(variances[kept])
        return LeastSquaresSolver(root)


@dataclass(frozen=True, kw_only=True)
class PenaltyMatch:
    """A fit of ours, and its distance from the stored predictions."""

    learner: ReferenceLearner
    penalty: Penalty
    distance: float

    @property
    def strength(self) -> float:
        """The strength of the ridge or the lasso."""
        return float(self.penalty.ridge + self.penalty.lasso)


@dataclass(frozen=True, kw_only=True)
class IdentifiedLearner:
    """A learner whose predictions our own fits gave on every fold."""

    penalty: Penalty | None  # on standardised columns; None if no such penalty is like the learner's
    is_least_squares: bool
    gradients: list[Array]  # of each fold that has `test_weights`


def identify_learner(folds: Sequence[StoredFold]) -> IdentifiedLearner | None:
    """Match every fold, or return None. Cross-validation varies the penalty, so its median is used."""
    penalties, gradients, previous = list[Penalty | None](), [], None
    is_long = len(folds) * folds[0].x.size > _MIN_ENTRIES_FOR_PROGRESS
    with show_progress("Refitting the learner", len(folds), shown=is_long) as advance:
        for fold in folds:
            if (match := _identify_fold(fold, previous)) is None:
                return None
            penalties.append(match.learner.standardise_penalty(match.strength))
            if fold.test_weights is not None:
                gradients.append(match.learner.compute_gradient(match.penalty, fold.test_weights))
            previous = match if 0 < match.strength < math.inf else previous
            advance(1)
    known = [penalty for penalty in penalties if penalty is not None]
    return IdentifiedLearner(
        penalty=_compute_median_penalty(known) if len(known) > len(penalties) / 2 else None,
        is_least_squares=all(penalty is not None and not penalty.is_active for penalty in penalties),
        gradients=gradients,
    )


def _compute_median_penalty(penalties: list[Penalty]) -> Penalty:
    # A fold with no nonzero coefficient, or with a negligible penalty, matches either kind.
    ridge_count = sum(0 < penalty.ridge < math.inf for penalty in penalties)
    is_lasso = sum(penalty.has_lasso for penalty in penalties) > ridge_count
    strength = float(np.median([penalty.ridge + penalty.lasso for penalty in penalties]))
    return Penalty(lasso=strength) if is_lasso and math.isfinite(strength) else Penalty(ridge=strength)


def _identify_fold(fold: StoredFold, previous: PenaltyMatch | None) -> PenaltyMatch | None:
    """Find the fit that gives the predictions of `fold`. The kind of `previous` is tried first."""
    is_linear, noise = fold.clip is None, math.sqrt((fold.x.shape[1] + 1) / len(fold.train))
    tolerance = min(_LINEAR_TOLERANCE if is_linear else _LOG_ODDS_TOLERANCE, _MAX_NOISE_RATIO * noise)
    is_constant = np.ptp(fold.stored) == 0  # The learner kept no coefficient.
    if previous is not None and not is_constant:
        match = ReferenceLearner(fold, previous.learner.config).search_penalty(previous.strength)
        if match.distance < tolerance:
            return match
    standard = ReferenceLearner(fold, LearnerConfig())
    if is_constant:
        constant = standard.match_penalty(Penalty(ridge=math.inf))
        if constant.distance < tolerance:
            return constant
    if not standard.is_linear():
        return None
    unpenalised = standard.match_penalty(NO_PENALTY)
    if is_linear and unpenalised.distance > _EXACT_TOLERANCE:
        unpenalised = ReferenceLearner(fold, LearnerConfig(standardised=False)).match_penalty(NO_PENALTY)
        if unpenalised.distance < _EXACT_TOLERANCE:
            unpenalised.learner.check_truncation(standard)
    if unpenalised.distance < (_EXACT_TOLERANCE if is_linear else _EARLY_STOP_TOLERANCE):
        return unpenalised
    matches = [] if is_linear else [unpenalised]
    for config in _LEARNER_CONFIGS:
        if config.free_intercept or not is_linear:
            matches.append(ReferenceLearner(fold, config).search_penalty(0))
            if matches[-1].distance < _EARLY_STOP_TOLERANCE:
                break
    best = min(matches, key=lambda match: match.distance)
    return best if best.distance < tolerance else None
