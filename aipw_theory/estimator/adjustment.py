"""Covariate adjustment on a whole sample: exactly balanced weights, and partialled-out residuals."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from aipw_theory.estimator.cross_fit import CrossFit
from aipw_theory.estimator.least_squares import ArmModels, LinearModel, PartiallyLinearModel
from aipw_theory.estimator.nonlinear import selection
from aipw_theory.estimator.nonlinear.features import ColumnLabel, FeatureName
from aipw_theory.estimator.nonlinear.screening import FeatureScreen
from aipw_theory.estimator.sample import Fold, Observations, predict_out_of_fold
from aipw_theory.utils.arrays import Array


@dataclass(frozen=True, kw_only=True)
class AdjustedEstimate:
    """An estimate in which each arm's mean over the target is weights[arm]·outcome + tree_shifts[arm]."""

    model: ArmModels | PartiallyLinearModel
    weights: Array
    row_shares: Array  # of the target
    features: tuple[FeatureName, ...] = ()  # selected for the outcome
    series_terms: tuple[FeatureName, ...] = ()  # added after them, without a test
    boosted_treatment: bool = False  # whether the last column is the trees' prediction of the treatment
    trees: Array | None = None  # their addition to each arm's prediction, with shape (2, n), if kept
    # How far the last features and the trees moved each mean.
    last_shift: Array = field(default_factory=lambda: np.zeros(2))
    residual_bias: float = 0.0  # the size of the effect's bias, estimated from neighbouring rows' residuals

    @cached_property
    def predictions(self) -> Array:
        """Each arm's predicted outcome, with shape (2, n)."""
        model, outcome = self.model, self.model.sample.outcome
        if self.trees is None:
            return model.predict(outcome)
        return self.trees + model.predict(outcome - model.select_observed(self.trees))

    @property
    def residuals(self) -> Array:
        """Each row's outcome minus its own arm's prediction."""
        return self.model.sample.outcome - self.model.select_observed(self.predictions)

    @property
    def boosted(self) -> bool:
        """Whether any trees were kept."""
        return self.boosted_treatment or self.trees is not None

    @property
    def signed_weights(self) -> Array:
        """The weights of the effect."""
        return self.weights[1] - self.weights[0]

    @property
    def tree_shifts(self) -> Array:
        """The trees' part of each mean."""
        if self.trees is None:
            return np.zeros(2)
        return self.trees @ self.row_shares - self.weights @ self.model.select_observed(self.trees)

    @property
    def means(self) -> Array:
        """The means of the control outcome and of the treated outcome."""
        return self.weights @ self.model.sample.outcome + self.tree_shifts

    @property
    def effect(self) -> float:
        """The difference of the means."""
        control, treated = self.means
        return float(treated - control)


@dataclass(frozen=True, kw_only=True)
class PartialResiduals:
    """The residuals of several variables, with shape (variables, n), and what the nonlinear step added."""

    residuals: Array
    fitted_share: float = 0.0  # of the residuals' variance, removed by fitting on the same rows
    features: tuple[FeatureName, ...] = ()
    boosted: bool = False


def adjust_linearly(model: ArmModels | PartiallyLinearModel, fit: CrossFit) -> AdjustedEstimate:
    """Make the weights of `fit` balance the columns of `model` exactly."""
    weights, shares = model.balance_weights(fit.weights, fit.row_shares), fit.row_shares
    if isinstance(model, PartiallyLinearModel):  # a row counts by the square of its treatment's residual
        shares = (weights[1] - weights[0]) ** 2 / model.sample.sample_weight
        shares /= shares.sum()
    return AdjustedEstimate(model=model, weights=weights, row_shares=shares)


def residualize_linear(sample: Observations, variables: Array, folds: Sequence[Fold]) -> PartialResiduals:
    """Return the out-of-fold least-squares residuals of `variables`, which has shape (variables, n)."""
    centred = variables - variables.mean(axis=1, keepdims=True)
    if len(folds) == 1:  # no cross-fitting
        model = LinearModel(sample, folds[0].train)
        fitted_share = (model.solver.rank + 1) / sample.row_count  # the effect is one more coefficient
        return PartialResiduals(residuals=model.compute_residuals(centred), fitted_share=fitted_share)
    residuals = predict_out_of_fold(
        folds, lambda fold: LinearModel(sample, fold.train).compute_residuals(centred)[:, fold.test]
    )
    return PartialResiduals(residuals=residuals)


def residualize_nonlinear(
    sample: Observations, labels: Sequence[ColumnLabel], variables: Array, folds: Sequence[Fold], seed: int
) -> PartialResiduals:
    """Apply `residualize_linear` with every feature that a variable needs, after removing any trees' fit."""
    screen, model, features = FeatureScreen(sample, seed), LinearModel(sample), list[FeatureName]()
    max_count = selection.compute_max_features(min(int(fold.train.sum()) for fold in folds), sample)
    variables = variables - variables.mean(axis=1, keepdims=True)
    for values in variables[::-1]:  # the outcome comes first, and is screened last
        model, added = selection.select_regression_features(
            model, values, [*labels, *features], screen, max_count - len(features)
        )
        features += added
    boosted, rng = False, np.random.default_rng(seed)
    for values in variables:
        if not selection.is_exact_fit(residuals := model.compute_residuals(values), values):
            trees = selection.boost_residuals(
                model, list(sample.columns[1:]), None, residuals, screen.rows, rng
            )
            if trees is not None:
                values -= trees[0]
                boosted = True
    linear = residualize_linear(model.sample, variables, folds)
    return replace(linear, features=tuple(features), boosted=boosted)
