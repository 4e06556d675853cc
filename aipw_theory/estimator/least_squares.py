"""Least-squares models of the outcome, as coefficients and as weights on their training rows.

An array whose first axis has length 2 holds the control arm, then the treated arm.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from aipw_theory.estimator.linalg import RANK_TOLERANCE, LeastSquaresSolver, compute_weighted_gram
from aipw_theory.estimator.sample import Observations, RowSubset, Sample, SortedSample
from aipw_theory.exceptions import NoAnswerError, import_extra
from aipw_theory.model.estimator import ARMS, NO_PENALTY, Penalty
from aipw_theory.utils.arrays import Array, Index, Mask, sum_arrays

POOLED = ((0, 1),)
# An arm fits a feature itself unless the feature's mean square on the other arm is this many times larger.
_MAX_EXTRAPOLATION = 100
_MIN_UNEXPLAINED_SHARE = 1e-9  # of the treatment's variance; second moments cannot resolve less
_RIDGE_GRID = np.geomspace(1e-5, 1e3, 57)


class SmallArmError(NoAnswerError):
    """A training set or a fold has too few rows of an arm."""


class ArmRegression:
    """Least squares on the `arms` of some `cells`, with an intercept for each arm and shared coefficients.

    The penalty excludes the intercepts, like scikit-learn's Ridge with alpha = ridge·rows.
    """

    def __init__(
        self, data: SortedSample, arms: tuple[int, ...], cells: tuple[int, ...], penalty: Penalty = NO_PENALTY
    ) -> None:
        check_training_arms(data, arms, cells)
        self.arms, self._outcome = arms, data.outcome
        self.training = {arm: data.select_rows(cells, (arm,)) for arm in arms}
        grams = {arm: data.compute_gram(arm, cells) for arm in arms}
        self._sizes = {arm: float(gram[0, 0]) for arm, gram in grams.items()}
        self._means = {arm: gram[0] / gram[0, 0] for arm, gram in grams.items()}
        if penalty.is_infinite:
            self.solver = LeastSquaresSolver(np.zeros((len(data.columns), 0)))
            return
        centred = sum_arrays(gram - np.outer(gram[0], self._means[arm]) for arm, gram in grams.items())
        centred[0] = centred[:, 0] = 0
        centred[0, 0] = total_weight = sum(self._sizes.values())
        centred.flat[len(centred) + 1 :: len(centred) + 1] += penalty.compute_curvature(total_weight)
        # The solver inverts the within-arm Gram matrix. Its root's first row, the intercept's, is zero.
        self.solver = LeastSquaresSolver(LeastSquaresSolver.from_gram(centred).root[:, 1:])

    @property
    def rows(self) -> Index:
        """The training rows."""
        return np.concatenate([subset.rows for subset in self.training.values()])

    @property
    def sample_weight(self) -> Array:
        """The case weights of the training rows."""
        return np.concatenate([subset.sample_weight for subset in self.training.values()])

    @property
    def rank(self) -> int:
        """The number of coefficients that the rows determine, excluding intercepts."""
        return self.solver.rank

    def compute_basis_map(self, arm: int) -> Array:
        """Return the matrix that maps a row of `arm` to u, where the hat matrix is uᵢ·uⱼ·sample_weightⱼ."""
        root = self.solver.root.copy()
        root[0] = -self._means[arm] @ root
        intercepts = np.zeros((len(root), len(self.arms)))
        intercepts[0, self.arms.index(arm)] = self._sizes[arm] ** -0.5
        return np.hstack([intercepts, root])

    def fit_coefficients(self, outcome: Array | None = None) -> Array:
        """Fit `outcome`, given on all rows. Return shape (2, 1 + p), with zeros for an excluded arm."""
        values = self._outcome if outcome is None else outcome
        moments = np.zeros((2, len(self.solver.root)))
        for arm, subset in self.training.items():
            moments[arm] = subset.sum_weighted_rows(subset.sample_weight * values[subset.rows])
        return self._solve_moments(moments)

    def add_weights(self, weights: Array, imbalance: Array) -> None:
        """Add to weights[arm] the gradient of imbalance[arm]·coefficients[arm] in the outcomes."""
        for arm in self.arms:
            # The normal equations are symmetric, so the solve that gives coefficients also gives weights.
            coefficients = self._solve_moments(imbalance * (np.arange(2) == arm)[:, None])
            for source_arm, subset in self.training.items():
                weights[arm, subset.rows] += subset.sample_weight * subset.predict(coefficients[source_arm])

    def _solve_moments(self, moments: Array) -> Array:
        centred = sum_arrays(moments[arm] - moments[arm, 0] * self._means[arm] for arm in self.arms)
        shared, coefficients = self.solver.solve(centred), np.zeros_like(moments)
        for arm in self.arms:
            coefficients[arm] = shared
            coefficients[arm, 0] = moments[arm, 0] / self._sizes[arm] - shared @ self._means[arm]
        return coefficients


class ArmModels:
    """AIPW's outcome regressions on a whole `sample`, whose controls come first.

    `groups` lists the arms that train each regression. An arm takes the pooled coefficient where its own is
    undetermined, as for a site with no treated row, and where it would have to extrapolate a nonlinear
    feature: a column after the first `covariate_count` covariates.
    """

    def __init__(
        self, sample: Sample, groups: tuple[tuple[int, ...], ...], covariate_count: int | None = None
    ) -> None:
        p, data = len(sample.columns) - 1, SortedSample.from_sample(sample)
        self.sample, self.covariate_count = sample, p if covariate_count is None else covariate_count
        self._groups, self.is_pooled = groups, groups == POOLED
        self.regressions = [ArmRegression(data, arms, (0,)) for arms in groups]
        self.arms = [arm for arms in groups for arm in arms]
        self.fitted_rows: Mask = np.isin(sample.treated, self.arms)
        self.separate_arms = sample.treated if len(groups) > 1 else None
        if not self.is_pooled and self.covariate_count < p:
            for arm, regression in zip(self.arms, self.regressions, strict=True):
                regression.solver = _build_supported_solver(data, arm, 1 + self.covariate_count)
        is_deficient = not self.is_pooled and any(regression.rank < p for regression in self.regressions)
        self._fallback = ArmRegression(data, (0, 1), (0,)) if is_deficient else None

    def replace_columns(self, columns: Array) -> ArmModels:
        """Refit on `columns`, which have other features after the covariates."""
        return ArmModels(self.sample.replace_columns(columns), self._groups, self.covariate_count)

    def balance_weights(self, weights: Array, row_shares: Array) -> Array:
        """Adjust `weights`, of shape (2, n), to reproduce each column's mean under `row_shares`."""
        weights = self._balance_within_arms(weights, row_shares)
        if self._fallback is not None:
            self._fallback.add_weights(weights, (row_shares - weights) @ self.sample.columns.T)
        return weights

    def compute_imbalance(self, weights: Array, row_shares: Array) -> Array:
        """Return each arm's imbalance in each column that only the pooled regression can remove."""
        if self._fallback is None:
            return np.zeros((2, len(self.sample.columns)))
        return (self._balance_within_arms(weights, row_shares) - row_shares) @ self.sample.columns.T

    def predict(self, values: Array) -> Array:
        """Return each arm's fit of `values`, with shape (2, n). An unmodelled arm shifts the other's fit."""
        columns, predictions = self.sample.columns, np.zeros((2, len(values)))
        if self._fallback is not None:
            predictions = self._fallback.fit_coefficients(values) @ columns
        residuals = values - self.select_observed(predictions)
        predictions += sum_arrays(model.fit_coefficients(residuals) for model in self.regressions) @ columns
        if not self.fitted_rows.all():
            fitted, unfitted = predictions[self.arms[0]], ~self.fitted_rows
            shift = np.average((values - fitted)[unfitted], weights=self.sample.sample_weight[unfitted])
            predictions[1 - self.arms[0]] = fitted + shift
        return predictions

    def predict_index(self, values: Array) -> Array:
        """Return the larger arm's fit of `values` on every row."""
        return self.predict(values)[np.bincount(self.sample.treated).argmax()]

    def compute_residuals(self, values: Array) -> Array:
        """Return `values` minus the fit of each row's own arm."""
        return values - self.select_observed(self.predict(values))

    def select_observed(self, by_arm: Array) -> Array:
        """Select from `by_arm`, of shape (2, n), each row's entry for its own arm."""
        return np.where(self.sample.treated, by_arm[1], by_arm[0])

    def _balance_within_arms(self, weights: Array, row_shares: Array) -> Array:
        weights, imbalance = weights.copy(), (row_shares - weights) @ self.sample.columns.T
        for regression in self.regressions:
            regression.add_weights(weights, imbalance)
        return weights


class LinearModel:
    """Least squares on the `fitted_rows` of a `sample`, by default all. It ignores the arms."""

    separate_arms = None

    def __init__(self, sample: Observations, fitted_rows: Mask | None = None) -> None:
        self.sample, self._columns = sample, sample.columns
        self.fitted_rows = np.ones(sample.row_count, dtype=bool) if fitted_rows is None else fitted_rows
        self._weights = sample.sample_weight * self.fitted_rows
        gram = sample.compute_gram() if fitted_rows is None else self._compute_gram()
        self.gram = gram  # before any fixed effect is absorbed
        if sample.absorbed is not None:
            self._columns = np.vstack([sample.columns[0], self._subtract_level_means(sample.columns[1:])])
            gram = self._compute_gram()
        self.solver = LeastSquaresSolver.from_gram(gram)

    def replace_columns(self, columns: Array) -> LinearModel:
        """Refit on `columns`."""
        return LinearModel(self.sample.replace_columns(columns), self.fitted_rows)

    def predict_index(self, values: Array) -> Array:
        """Return the fit of `values`, of shape (..., n), on every row."""
        # Level means are excluded: they contain each row's own value, which would leak into features.
        moments = (self._subtract_level_means(values) * self._weights) @ self._columns.T
        return self.solver.solve(moments) @ self.sample.columns

    def compute_residuals(self, values: Array) -> Array:
        """Return `values` minus their fit, including any absorbed fixed effect."""
        return self._subtract_level_means(values - self.predict_index(values))

    def _compute_gram(self) -> Array:
        return compute_weighted_gram(self._columns, self._weights)

    def _subtract_level_means(self, values: Array) -> Array:
        """Centre `values` within each level of the absorbed fixed effect, if there is one."""
        if (levels := self.sample.absorbed) is None:
            return values
        sums = np.array([np.bincount(levels, variable * self._weights) for variable in np.atleast_2d(values)])
        means = sums.reshape(-1, levels.max() + 1) / np.bincount(levels, self._weights)
        return values - means[:, levels].reshape(values.shape)


class PartiallyLinearModel:
    """Least squares on the columns and the treatment, with the interface of `ArmModels`.

    Its two arms are a treatment of 0 and of 1: for a continuous treatment, its mean and one unit more.
    Without `rescale`, `balance_weights` keeps the scale of the weights.
    """

    separate_arms, is_pooled = None, True

    def __init__(self, sample: Sample, rescale: bool = True, covariate_count: int | None = None) -> None:
        self.sample, self._treatment = sample, sample.treatment
        self._rescale = rescale or sample.absorbed is not None
        self.covariate_count = len(sample.columns) - 1 if covariate_count is None else covariate_count
        self.covariate_model = LinearModel(sample)
        self.fitted_rows = self.covariate_model.fitted_rows
        self.treatment_residuals = self.covariate_model.compute_residuals(self._treatment)
        self._sum_of_squares = float(sample.sample_weight @ self.treatment_residuals**2)
        if self._sum_of_squares < _MIN_UNEXPLAINED_SHARE * sample.row_count * self._treatment.var():
            raise NoAnswerError(
                "The covariates determine the treatment, so its effect is not identified. "
                "Exclude any covariate that records the treatment or follows from it."
            )

    @property
    def regressions(self) -> list[ArmRegression]:
        """This fit as one regression on a single arm, whose leverage the standard error corrects for."""
        sample, gram = self.sample, self.covariate_model.gram
        # The treatment's residual is orthogonal to the columns, so their Gram matrix is reused.
        last_column = self.treatment_residuals * math.sqrt(gram[0, 0] / self._sum_of_squares)
        columns, grams = np.vstack([sample.columns, last_column]), block_diag(gram, gram[0, 0])[None]
        merged = replace(sample, columns=columns, grams=grams).merge_arms()
        return [ArmRegression(SortedSample.from_sample(merged), (0,), (0,))]

    def replace_columns(self, columns: Array) -> PartiallyLinearModel:
        """Refit on `columns`, which have other features after the covariates."""
        return PartiallyLinearModel(self.sample.replace_columns(columns), self._rescale, self.covariate_count)

    def balance_weights(self, weights: Array, row_shares: Array) -> Array:
        """Make `weights` orthogonal to every column, and divide them by their sum of the treatment."""
        instrument = (weights[1] - weights[0]) / self.sample.sample_weight
        signed = self.sample.sample_weight * self.covariate_model.compute_residuals(instrument)
        return split_by_arm(signed / (signed @ self._treatment if self._rescale else 1), self.sample.treated)

    def predict(self, values: Array) -> Array:
        """Return the fit of `values` at a treatment of 0 and of 1, with shape (2, n)."""
        effect = self._fit_effect(values)
        shifted = values - effect * self._treatment
        untreated = shifted - self.covariate_model.compute_residuals(shifted)
        return np.array([untreated, untreated + effect])

    def predict_index(self, values: Array) -> Array:
        """Return the columns' part of the fit of `values`."""
        return self.covariate_model.predict_index(values - self._fit_effect(values) * self._treatment)

    def compute_residuals(self, values: Array) -> Array:
        """Return `values` minus their fit."""
        return values - self.select_observed(self.predict(values))

    def select_observed(self, by_arm: Array) -> Array:
        """Interpolate `by_arm`, of shape (2, n), at each row's observed treatment."""
        return by_arm[0] + self._treatment * (by_arm[1] - by_arm[0])

    def _fit_effect(self, values: Array) -> float:
        return float((self.sample.sample_weight * self.treatment_residuals) @ values / self._sum_of_squares)


def split_by_arm(signed_weights: Array, treated: Mask) -> Array:
    """Convert an effect's weights to those of the two arms' means, with shape (2, n)."""
    return np.array([-signed_weights * ~treated, signed_weights * treated])


def check_training_arms(data: SortedSample, arms: tuple[int, ...], cells: tuple[int, ...]) -> None:
    """Raise SmallArmError unless each of `arms` has a row in `cells`."""
    if empty := [arm for arm in arms if not data.count_rows(arm, cells)]:
        raise SmallArmError(f"An outcome model's training set has no row of the {ARMS[empty[0]]} arm.")


def tune_linear_ridge(training: RowSubset, values: Array) -> Penalty:
    """Return the ridge with the least leave-one-out error for `values`, which are given on all rows."""
    row_count, covariates = len(training.rows), np.hstack(training.blocks)[1:].T
    search = import_extra("sklearn.linear_model", "data").RidgeCV(alphas=_RIDGE_GRID * row_count)
    return Penalty(ridge=search.fit(covariates, values[training.rows]).alpha_ / row_count)


def _build_supported_solver(data: SortedSample, arm: int, first_feature: int) -> LeastSquaresSolver:
    """Restrict `arm` to the covariates and the combinations of features that it need not extrapolate."""
    own_gram, other_gram = data.compute_gram(arm, (0,)), data.compute_gram(1 - arm, (0,))
    solver = LeastSquaresSolver.from_gram(own_gram[:first_feature, :first_feature])
    feature_count = len(own_gram) - first_feature
    residuals = np.vstack([-solver.solve(own_gram[first_feature:, :first_feature]).T, np.eye(feature_count)])
    own, other = (residuals.T @ gram @ residuals / gram[0, 0] for gram in (own_gram, other_gram))
    totals, directions = np.linalg.eigh(own + other)
    whitening = directions[:, totals > RANK_TOLERANCE] / np.sqrt(totals[totals > RANK_TOLERANCE])
    shares, directions = np.linalg.eigh(whitening.T @ own @ whitening)
    supported = shares * (1 + _MAX_EXTRAPOLATION) > 1
    added = residuals @ whitening @ directions[:, supported] / np.sqrt(shares[supported] * own_gram[0, 0])
    root = np.hstack([np.pad(solver.root[:, 1:], ((0, feature_count), (0, 0))), added])
    root[0] = 0
    return LeastSquaresSolver(root)
