"""Fit the nuisance models with the paper's forests, or with any scikit-learn estimators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
lazy from sklearn import base, ensemble

from aipw_theory.estimator.sample import Fold, predict_out_of_fold
from aipw_theory.exceptions import InputError, NoAnswerError, WayOut, import_extra
from aipw_theory.model.estimator import ESTIMANDS
from aipw_theory.network.conditions import compute_subsample_size
from aipw_theory.network.cross_fit import check_both_arms
from aipw_theory.utils.arrays import Array, Mask
from aipw_theory.utils.validation import check_choice, check_integer
lazy from aipw_theory.estimator.adjustment import PartialResiduals
lazy from aipw_theory.estimator.cross_fit import (
    LinearScore,
    clip_probabilities,
    compute_aipw_score,
    compute_inverse_weights,
)

type Sampling = Literal["bootstrap", "subsample"]
PAPER_TREES = 500
PAPER_CLIP = 0.01
_TREE_MODULES = ("sklearn.tree", "sklearn.ensemble", "xgboost", "lightgbm")


@dataclass(frozen=True, kw_only=True)
class Learners:
    """A regressor and a classifier. Either may be None, for the paper's forest."""

    trees: int
    sampling: str
    regressor: Any = None
    classifier: Any = None

    def __post_init__(self) -> None:
        check_integer("trees", self.trees, 1, 100_000)
        check_choice("sampling", self.sampling, ("bootstrap", "subsample"))
        import_extra("sklearn", "data")
        _check_learner("outcome_learner", self.regressor, "predict")
        _check_learner("propensity_learner", self.classifier, "predict_proba")

    def describe_models(self, with_propensity: bool) -> str:
        """Return the names of the learners in use."""
        models = [self.regressor, self.classifier] if with_propensity else [self.regressor]
        forest = f"{self.trees:,} {self.sampling} trees"
        return " and ".join(dict.fromkeys(forest if x is None else type(x).__name__ for x in models))

    def compute_aipw_score(
        self,
        x: Array,
        propensity_x: Array,
        treated: Mask,
        y: Array,
        folds: Sequence[Fold],
        clip: float,
        rng: np.random.Generator,
    ) -> LinearScore:
        """Return the score of the average effect. `x` and `propensity_x` have a row for each unit."""

        def predict_fold(fold: Fold) -> Array:
            propensities = self._predict_propensity(propensity_x, treated, fold, rng)
            arm_folds = (replace(fold, train=fold.train & (treated == arm)) for arm in (0, 1))
            return np.vstack([propensities, *(self._predict_mean(x, y, part, rng) for part in arm_folds)])

        check_both_arms(folds, treated)
        probabilities, predictions = np.split(predict_out_of_fold(folds, predict_fold), 2)
        if not clip and not np.where(treated, probabilities[1], probabilities[0]).all():
            raise NoAnswerError(
                "A unit's fitted propensity is 0 for the arm that it is in.",
                [WayOut("clipping", {"clip": PAPER_CLIP})],
            )
        inverse = compute_inverse_weights(clip_probabilities(probabilities, clip), treated, ESTIMANDS["ate"])
        return compute_aipw_score(y, predictions, inverse, np.ones(len(y)))

    def compute_residuals(
        self, x: Array, variables: Array, folds: Sequence[Fold], rng: np.random.Generator
    ) -> PartialResiduals:
        """Return the out-of-fold residuals of `variables`, of shape (k, n), on `x`."""
        means = predict_out_of_fold(
            folds, lambda f: np.array([self._predict_mean(x, y, f, rng) for y in variables])
        )
        return PartialResiduals(residuals=variables - means)

    def _predict_mean(self, x: Array, y: Array, fold: Fold, rng: np.random.Generator) -> Array:
        """Return the conditional mean of `y` on the test rows of `fold`."""
        model = self._make_model(self.regressor, "RandomForestRegressor", fold.train, rng)
        if not _is_tree_model(model):
            return np.ravel(model.fit(x[fold.train], y[fold.train]).predict(x[fold.test]))
        x = _standardize_values(x)
        model = model.fit(x[fold.train], _standardize_values(y)[fold.train])
        return np.ravel(y.mean() + y.std() * model.predict(x[fold.test]))

    def _predict_propensity(self, x: Array, treated: Mask, fold: Fold, rng: np.random.Generator) -> Array:
        """Return the probability of each arm on the test rows of `fold`, with shape (2, rows)."""
        model = self._make_model(self.classifier, "RandomForestClassifier", fold.train, rng, max_depth=2)
        x = _standardize_values(x) if _is_tree_model(model) else x
        return model.fit(x[fold.train], treated[fold.train].astype(int)).predict_proba(x[fold.test]).T

    def _make_model(
        self, learner: Any, forest: str, train: Mask, rng: np.random.Generator, **params: Any
    ) -> Any:
        """Return a seeded clone of `learner`, or if it is None the paper's `forest`."""
        seed = int(rng.integers(2**31))
        if learner is None:
            if self.sampling == "subsample":
                # The paper does not say how many features a split tries. Its subsampled rows match with this.
                params |= {"max_samples": compute_subsample_size(int(train.sum())), "max_features": "sqrt"}
            return getattr(ensemble, forest)(int(self.trees), min_samples_leaf=5, random_state=seed, **params)
        model = base.clone(learner)
        unset = (name for name, value in model.get_params().items() if value is None)
        return model.set_params(**{name: seed for name in unset if name.endswith("random_state")})


def _check_learner(option: str, learner: Any, method: str) -> None:
    is_estimator = not isinstance(learner, type) and hasattr(learner, "fit") and hasattr(learner, method)
    if learner is not None and not is_estimator:
        raise InputError(f"`{option}` must be a scikit-learn estimator with fit and {method}.")


def _is_tree_model(model: Any) -> bool:
    """Return whether trees get the inputs directly. A pipeline's first step may rely on their units."""
    if hasattr(model, "steps"):
        return _is_tree_model(model.steps[0][1])
    return type(model).__module__.startswith(_TREE_MODULES) or (
        getattr(model, "estimator", None) is not None and _is_tree_model(model.estimator)
    )


def _standardize_values(values: Array) -> Array:
    """Standardise along axis 0: trees work in float32, which loses a column that is tiny or far from 0."""
    sds = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(sds > 0, sds, 1)
