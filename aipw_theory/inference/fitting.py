"""The fit stage: the weights, which do not depend on the outcome, and then the nonlinear outcome model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np
from scipy.special import logit
lazy from scipy.sparse.linalg import lsqr

from aipw_theory.estimator.adjustment import AdjustedEstimate, adjust_linearly
from aipw_theory.estimator.cross_fit import CrossFit, mark_target_rows, run_cross_fit
from aipw_theory.estimator.lasso import build_regression
from aipw_theory.estimator.least_squares import ArmModels, LinearModel, PartiallyLinearModel, SmallArmError
from aipw_theory.estimator.logistic import TunedFit
from aipw_theory.estimator.nonlinear import selection
from aipw_theory.estimator.nonlinear.augmentation import adjust_for_nonlinearity
from aipw_theory.estimator.nonlinear.features import FeatureName
from aipw_theory.estimator.nonlinear.screening import FeatureScreen
from aipw_theory.estimator.overlap import Overlap, measure_overlap
from aipw_theory.estimator.sample import (
    Fold,
    Sample,
    SortedSample,
    assign_cluster_cells,
    assign_random_cells,
    make_folds,
    predict_out_of_fold,
)
from aipw_theory.estimator.sandwich import Sandwich
from aipw_theory.exceptions import InputError
from aipw_theory.inference import feasibility
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.io.columns import factorize_labels
from aipw_theory.model.estimator import Estimator, Penalty
from aipw_theory.model.scheme import MAX_FOLDS, Scheme, resolve_scheme
from aipw_theory.numerics.logistic_integrals import expit
from aipw_theory.preprocessing.study import Study, reduce_columns
from aipw_theory.utils.arrays import Array, Index
from aipw_theory.utils.formatting import show_progress

_MIN_ENTRIES_FOR_PROGRESS = 5_000_000  # about one second of work
_MAX_TRIAL_INFLATION = 1.1  # of the weights' norm, over that of the inverse propensities alone
_PROGNOSTIC_NAMES = ("the ridge prognostic score", "the lasso prognostic score")
_MAX_PROGNOSTIC_FOLDS = 10
# Fewer columns inflate the weights only if the propensity is wrong, and are then needed.
_MIN_COLUMNS_PER_CLUSTER = 0.1


class Splitter(Protocol):
    """A cross-fitting scheme, with its folds."""

    scheme: Scheme

    def fit(self, sample: Sample, estimator: Estimator) -> CrossFit:
        """Cross-fit `estimator` on these folds of `sample`."""


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """A study with its fitted nuisance models and weights."""

    study: Study
    settings: AnalysisConfig
    estimator: Estimator  # with the scheme of the folds that were used
    fit: CrossFit
    overlap: Overlap | None
    adjusted: AdjustedEstimate
    screen: FeatureScreen
    propensity_features: Sequence[FeatureName] = ()
    linear: Analysis | None = None  # the fit with `linear=True`, if the nonlinear step added anything
    prognostic_scores: bool = False  # True if they replace the study's covariates in `adjusted`

    @property
    def features(self) -> list[FeatureName]:
        """The nonlinear features, all of which are balanced."""
        return [*self.propensity_features, *self.adjusted.features]

    @property
    def nonlinear_shift(self) -> float:
        """The change in the estimate due to the nonlinear step."""
        return self.adjusted.effect - (self.linear or self).adjusted.effect

    @cached_property
    def sandwich(self) -> Sandwich:
        """The variance estimator."""
        return Sandwich(self.adjusted, None if self.overlap is None else self.overlap.extrapolated)


def fit_study(
    study: Study,
    config: AnalysisConfig,
    splitter: Splitter | None = None,
    propensity_columns: Index | None = None,
) -> Analysis:
    """Fit the estimator. `splitter` overrides the folds; `propensity_columns` restricts the propensity."""
    config = config.with_linear_treatment_model() if study.selection.is_continuous else config
    scheme = config.estimator.scheme
    entry_count = study.sample.columns.size * len(scheme.cells) * scheme.repeats
    with show_progress("Estimating", 2, shown=entry_count > _MIN_ENTRIES_FOR_PROGRESS) as advance:
        select_model = partial(_select_outcome_model, study, splitter, propensity_columns)
        analysis = feasibility.run_with_suggestions(select_model, config)
        advance(1)
        if study.names and not config.linear:
            analysis = _add_nonlinear_outcome(analysis)
        advance(1)
    return replace(analysis, study=study, prognostic_scores=analysis.study is not study)


def _select_outcome_model(
    study: Study, splitter: Splitter | None, propensity_columns: Index | None, config: AnalysisConfig
) -> Analysis:
    """Fit the weights with the stated outcome model, or with the first whose weights are not inflated.

    A known propensity keeps the estimand under any outcome model, so there the fallbacks are a pooled
    regression and then prognostic scores. Otherwise inflated weights are an error.
    """
    make_fitter = partial(_FITTERS[config.estimator.score.name], splitter, propensity_columns)
    if not config.selects_outcome_model or study.sample.propensity is None:
        analysis = make_fitter(study, config).fit()
        if config.selects_outcome_model:
            feasibility.check_inflation(analysis.adjusted, analysis.fit)
        return analysis
    candidates = [config]
    if config.estimator.outcome.model != "pooled":
        candidates.append(config.with_options(outcome_model="pooled"))
    for candidate in candidates if len(study.names) + 2 < study.sample.row_count else ():
        with suppress(SmallArmError):
            analysis = make_fitter(study, candidate).fit()
            inflation = feasibility.compute_inflation(analysis.adjusted, analysis.fit.inverse_weights)
            if inflation <= _MAX_TRIAL_INFLATION:
                return analysis
    return make_fitter(_reduce_to_prognostic_scores(study, config.seed), candidates[-1]).fit()


def _add_nonlinear_outcome(analysis: Analysis) -> Analysis:
    """Add the features and boosted trees that the outcome model needs."""
    study, features, seed = analysis.study, analysis.features, analysis.settings.seed
    max_features = _compute_max_features(study.sample, analysis.estimator) - len(features)
    adjusted = adjust_for_nonlinearity(
        analysis.adjusted, [*study.labels, *features], analysis.fit, analysis.screen, max_features, seed
    )
    is_changed = adjusted.features or adjusted.boosted
    return replace(analysis, adjusted=adjusted, linear=analysis.linear or (analysis if is_changed else None))


def _compute_max_features(sample: Sample, estimator: Estimator) -> int:
    """Return the number of nonlinear features that the smallest outcome regression can support."""
    size = estimator.outcome.get_min_training_size(estimator.estimand, np.bincount(sample.treated).tolist())
    return selection.compute_max_features(size * estimator.scheme.min_outcome_share, sample)


@dataclass(frozen=True)
class _TreatmentFit:
    """The cross-fit under one treatment model, with that model's nonlinear features."""

    fit: CrossFit
    overlap: Overlap | None = None
    features: Sequence[FeatureName] = ()
    columns: Array | None = None  # the sample's columns, followed by the features'


class _WeightFitter(ABC):
    """The fit of the treatment model and of the balancing weights. Each score has a subclass."""

    def __init__(
        self, splitter: Splitter | None, columns: Index | None, study: Study, config: AnalysisConfig
    ) -> None:
        self.study, self.sample, self.config = study, study.sample, config
        self.splitter, self.propensity_columns = splitter or _FoldSplitter(study, config), columns
        self.estimator = replace(config.estimator, scheme=self.splitter.scheme)
        feasibility.check_sample_size(self.sample, self.estimator)
        self.screen = FeatureScreen(self.sample, config.seed, self.sample.treated)
        is_linear = config.linear or not study.names
        self.max_features = 0 if is_linear else _compute_max_features(self.sample, self.estimator)

    @abstractmethod
    def build_outcome_model(self) -> ArmModels | PartiallyLinearModel:
        """Build the regression that balances the weights."""

    @abstractmethod
    def measure_overlap(self, sample: Sample, log_odds: Array, held_out: Array) -> Overlap | None:
        """Measure overlap from fitted and `held_out` log-odds of shape (n,), if the estimand needs it."""

    def run_cross_fit(self, sample: Sample) -> CrossFit:
        """Cross-fit the nuisance models on the columns of `sample`."""
        with np.errstate(over="ignore", invalid="ignore"):  # `check_weights` reports extreme weights.
            return self.splitter.fit(sample, self.estimator)

    def fit(self) -> Analysis:
        """Fit weights that balance the columns of the treatment model."""
        model, estimand = self.build_outcome_model(), self.estimator.estimand
        linear, nonlinear = self._fit_treatment()
        analysis = Analysis(
            study=self.study,
            settings=self.config,
            estimator=self.estimator,
            fit=linear.fit,
            overlap=linear.overlap,
            adjusted=adjust_linearly(model, linear.fit),
            screen=self.screen,
        )
        if (overlap := (nonlinear or linear).overlap) is not None:
            feasibility.check_extrapolation(overlap, analysis.adjusted.signed_weights, estimand)
        if nonlinear is None or nonlinear.columns is None:
            return analysis
        return replace(
            analysis,
            fit=nonlinear.fit,
            overlap=overlap,
            propensity_features=nonlinear.features,
            adjusted=adjust_linearly(model.replace_columns(nonlinear.columns), nonlinear.fit),
            linear=analysis,
        )

    def _fit_treatment(self) -> tuple[_TreatmentFit, _TreatmentFit | None]:
        """Return the fit without nonlinear features, and the fit with them if any are selected."""
        sample = self.sample
        if self.config.replicates_preset:
            return _TreatmentFit(self.run_cross_fit(sample)), None
        if self.estimator.propensity.model == "linear":
            return self._fit_least_squares()
        if sample.propensity is None:
            return self._fit_logistic()
        log_odds = logit(sample.propensity)
        if (overlap := self.measure_overlap(sample, log_odds, log_odds)) is not None:
            feasibility.check_overlap(overlap, self.estimator.estimand)
        return _TreatmentFit(self.run_cross_fit(sample), overlap), None

    def _fit_least_squares(self) -> tuple[_TreatmentFit, _TreatmentFit | None]:
        sample, labels = self.sample, self.study.labels
        linear = _TreatmentFit(self.run_cross_fit(sample))
        model, features = selection.select_regression_features(
            LinearModel(sample), sample.treatment, labels, self.screen, self.max_features, "treatment"
        )
        if not features:
            return linear, None
        fit = self.run_cross_fit(sample.replace_columns(model.sample.columns))
        return linear, _TreatmentFit(fit, None, features, model.sample.columns)

    def _fit_logistic(self) -> tuple[_TreatmentFit, _TreatmentFit | None]:
        base, labels, indices = self.sample, self.study.labels, self.propensity_columns
        if indices is not None:
            base = base.replace_columns(base.columns[np.append(0, indices)])
            labels = [labels[index - 1] for index in indices]
        selected = selection.select_propensity_features(base, labels, self.screen, self.max_features)
        if (overlap := self._measure_tuned_overlap(selected.sample, selected.tuned)) is None:
            feasibility.check_common_support(selected.sample, selected.tuned.held_out_log_odds)
        else:
            feasibility.check_overlap(overlap, self.estimator.estimand)
        fit = self._fit_tuned(selected.sample, selected.tuned)
        if not selected.features:
            return _TreatmentFit(fit, overlap), None
        linear_fit, columns = self._fit_tuned(base, selected.linear), selected.sample.columns
        linear = _TreatmentFit(linear_fit, self._measure_tuned_overlap(base, selected.linear))
        if indices is not None:
            columns = np.vstack([self.sample.columns, columns[len(base.columns) :]])
        return linear, _TreatmentFit(fit, overlap, selected.features, columns)

    def _measure_tuned_overlap(self, sample: Sample, tuned: TunedFit) -> Overlap | None:
        log_odds = tuned.fit.coefficients @ sample.columns
        # A fit on few rows, or on few clusters, overfits and so understates the overlap.
        is_reliable = selection.has_many_rows(sample) and sample.clusters is None
        return self.measure_overlap(sample, log_odds, log_odds if is_reliable else tuned.held_out_log_odds)

    def _fit_tuned(self, propensity_sample: Sample, tuned: TunedFit) -> CrossFit:
        """Cross-fit with the propensity on `propensity_sample`, reusing `tuned` if there are no folds."""
        ridge: float | None
        if self.estimator.propensity.penalty.is_tuned and self.estimator.scheme.name == "none":
            ridge, propensity = tuned.ridge, expit(tuned.fit.coefficients @ propensity_sample.columns)
        else:
            fit = self.run_cross_fit(propensity_sample)
            if self.propensity_columns is None:
                return fit
            ridge, propensity = fit.ridge, fit.propensity  # The outcome model still uses every column.
        return replace(self.run_cross_fit(replace(self.sample, propensity=propensity)), ridge=ridge)


class _AipwFitter(_WeightFitter):
    def build_outcome_model(self) -> ArmModels:
        return ArmModels(self.sample, self.estimator.outcome.get_arm_groups(self.estimator.estimand))

    def measure_overlap(self, sample: Sample, log_odds: Array, held_out: Array) -> Overlap:
        return measure_overlap(sample, log_odds, held_out, self.estimator.estimand)

    def run_cross_fit(self, sample: Sample) -> CrossFit:
        fit, estimand = super().run_cross_fit(sample), self.estimator.estimand
        feasibility.check_weights(fit)
        if sample.response is None:
            return fit
        # With missing outcomes the target is all enrolled rows. An arm without a model is the target itself.
        shares = sample.response.calibrated_weights * mark_target_rows(sample.treated, estimand)
        shares /= shares.sum()
        is_reweighted = np.isin([[0], [1]], estimand.reweighted_arms)
        return replace(fit, row_shares=shares, weights=np.where(is_reweighted, fit.weights, shares))


class _PartiallyLinearFitter(_WeightFitter):
    def build_outcome_model(self) -> PartiallyLinearModel:
        return PartiallyLinearModel(self.sample, self.estimator.balanced)

    def measure_overlap(self, sample: Sample, log_odds: Array, held_out: Array) -> None:
        return None  # Overlap weights give no weight to rows outside the common support.


_FITTERS: dict[str, type[_WeightFitter]] = {"aipw": _AipwFitter, "partially-linear": _PartiallyLinearFitter}


class _FoldSplitter:
    """The folds in `fold_column`, in the sorted order of its labels, or else random folds."""

    def __init__(self, study: Study, config: AnalysisConfig) -> None:
        self.scheme, self._seed = config.estimator.scheme, config.seed
        self._cells = None if config.fold_column is None else self._read_cells(study, config)

    def fit(self, sample: Sample, estimator: Estimator) -> CrossFit:
        partitions = self._draw_partitions(sample, estimator) if self._cells is None else [self._cells]
        return run_cross_fit(sample, estimator, partitions)

    def _draw_partitions(self, sample: Sample, estimator: Estimator) -> Iterator[Index]:
        rng, fractions = np.random.default_rng(self._seed), self.scheme.cells
        strata = sample.treated if estimator.stratified else None
        for _ in range(self.scheme.repeats):
            if len(fractions) == 1:
                yield np.zeros(sample.row_count, dtype=np.intp)
            elif sample.clusters is None:
                yield assign_random_cells(fractions, sample.row_count, rng, strata)
            else:
                yield assign_cluster_cells(fractions, sample.clusters, rng, strata)

    def _read_cells(self, study: Study, config: AnalysisConfig) -> Index:
        name, clusters = config.fold_column, study.sample.clusters
        codes, labels = factorize_labels(study.selection.frame[name])
        low, high = (2, MAX_FOLDS) if config.infers_fold_count else (len(self.scheme.cells),) * 2
        if not low <= len(labels) <= high:
            expected = low if low == high else f"{low} to {high:,}"
            raise InputError(
                f"The fold column {name!r} has {len(labels):,} values, and this scheme needs {expected}."
            )
        cells = codes[study.order]
        if clusters is not None and len(np.unique(clusters * len(labels) + cells)) > clusters.max() + 1:
            raise InputError(
                f"`fold_column` and `cluster` conflict: {name!r} puts a cluster in several folds."
            )
        if self.scheme.name != "custom":
            self.scheme = resolve_scheme(self.scheme.name, fold_sizes=np.bincount(codes).tolist())
        return cells


def _reduce_to_prognostic_scores(study: Study, seed: int) -> Study:
    """Return `study` with a ridge and a lasso prediction of the outcome in place of many covariates.

    No row's cluster trains its own prediction, so under a known propensity the scores act as baseline
    covariates. The penalties are not tuned, since the final regression rescales each score.
    """
    sample, p, rng = study.sample, len(study.names), np.random.default_rng(seed)
    clusters = np.arange(sample.row_count) if sample.clusters is None else sample.clusters
    if p <= max(len(_PROGNOSTIC_NAMES), _MIN_COLUMNS_PER_CLUSTER * clusters.max()):
        return study
    fold_count = min(_MAX_PROGNOSTIC_FOLDS, int(clusters.max()) + 1)
    cells = assign_cluster_cells(np.full(fold_count, 1 / fold_count), clusters, rng, sample.treated)
    data, columns = SortedSample(sample, cells, fold_count), np.ones((3, sample.row_count))

    def predict_scores(fold: Fold) -> Array:
        outcome, arm = sample.outcome[fold.train], 1 * sample.treated[fold.train]
        centred = outcome - (np.bincount(arm, outcome) / np.bincount(arm).clip(1))[arm]
        ridge = lsqr(sample.columns[1:, fold.train].T, centred, math.sqrt(p), atol=1e-10, btol=1e-10)[0]
        penalty = Penalty(lasso=centred.std() * math.sqrt(math.log(p) / len(centred)))
        regression = build_regression(data, (0, 1), tuple(np.unique(cells[fold.train]).tolist()), penalty)
        return np.array([ridge, regression.fit_coefficients()[0, 1:]]) @ sample.columns[1:, fold.test]

    columns[1:] = predict_out_of_fold(make_folds(cells, fold_count), predict_scores)
    reduced = reduce_columns(list(_PROGNOSTIC_NAMES), columns, [int(np.count_nonzero(~sample.treated))])
    scores = sample.replace_columns(reduced.columns)
    return replace(study, sample=scores, names=reduced.names, labels=reduced.labels)
