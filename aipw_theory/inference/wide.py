"""The fit stage for a study with about as many covariates as rows, or more."""

from dataclasses import dataclass

import numpy as np

from aipw_theory.estimator.nonlinear.features import compute_centred_ranks
from aipw_theory.estimator.sample import Sample
from aipw_theory.estimator.spectral import build_equations, compute_posterior
from aipw_theory.estimator.spectral_decomposition import decompose_covariates
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.inference.effects import EffectSummary
from aipw_theory.inference.independence_checks import check_independence
from aipw_theory.io.table_config import TableOptions
from aipw_theory.numerics.intervals import compute_t_critical
from aipw_theory.preprocessing.study import Study
from aipw_theory.utils.arrays import Array
from aipw_theory.utils.formatting import show_progress

# Pairs of the fewest levels of a fixed effect, and the most dummies that such columns may have for each row.
_FIXED_EFFECT_RULES = ((2, 0.1), (10, 0.75))
_TREATMENT_BIN_COUNT = 7  # odd, so that the bins are symmetric about the median
_MIN_F_STATISTIC = 3  # of the weights' means across the bins; smaller differences are taken as noise
_MIN_ENTRIES_FOR_PROGRESS = 3_000_000  # about one second of work


@dataclass(frozen=True, kw_only=True)
class SpectralFit:
    """The effect, and the columns that were projected out for it."""

    effect: EffectSummary
    selected: tuple[str, ...]
    fixed_effects: tuple[str, ...]
    residuals: Array  # 2 × n: of ridge regressions of the treatment and the outcome
    responses: Array  # 2 × n: the treatment and the outcome, with those columns projected out
    instrument: Array  # n: each row's weight in the estimating equation


def fit_wide_study(study: Study, options: TableOptions, config: AnalysisConfig) -> SpectralFit:
    """Decompose the covariates, check independence on the residuals, and estimate the effect."""
    sample, fixed_effects = study.sample, _choose_fixed_effects(study)
    factors = [study.selection.encode_groups([name])[study.order] for name in fixed_effects]
    factors += [] if sample.absorbed is None else [sample.absorbed]
    dummies = [codes[:, None] == np.arange(codes.max() + 1) for codes in factors]
    controls = np.hstack(dummies, dtype=float) if dummies else None
    responses = np.array([sample.treatment, sample.outcome])
    with show_progress("Decomposing", 1, shown=sample.columns.size > _MIN_ENTRIES_FOR_PROGRESS) as advance:
        decomposition = decompose_covariates(sample.columns[1:].T, responses, controls, sample.clusters)
        advance(1)
    coordinates = decomposition.responses @ decomposition.eigenvectors
    residuals = coordinates / (1 + decomposition.eigenvalues) @ decomposition.eigenvectors.T
    # Ridge residuals would shrink the cluster means of clustered covariates, and hide the clusters.
    projected = coordinates @ decomposition.eigenvectors.T
    check_independence(study, options, config, projected)
    equations = build_equations(decomposition, _stabilize_weights(sample))
    posterior = compute_posterior(equations)
    low, high = posterior.compute_interval(0.95)
    effect = EffectSummary(
        ate=posterior.compute_quantile(0.5),
        std_error=(high - low) / (2 * compute_t_critical(posterior.degrees_of_freedom, 0.95)),
        ci=posterior.compute_interval(config.level),
        p_value=posterior.compute_p_value(),
        degrees_of_freedom=posterior.degrees_of_freedom,
    )
    selected = tuple(study.names[index] for index in decomposition.selected)
    return SpectralFit(
        effect=effect,
        selected=selected,
        fixed_effects=fixed_effects,
        residuals=residuals,
        responses=projected,
        instrument=equations.instrument,
    )


def _stabilize_weights(sample: Sample) -> Array | None:
    """Divide any sampling weights by their mean in each arm, or in each quantile bin of the treatment.

    The outcome's distribution given the treatment and the covariates stays the population's. Reweighting the
    treatment itself would change the confounding from that which the unweighted spectrum cancels.
    """
    if (weights := sample.case_weights) is None:
        return None
    ranks = compute_centred_ranks(sample.treatment, np.sort(sample.treatment))
    bins = np.unique_inverse(np.rint(_TREATMENT_BIN_COUNT * ranks)).inverse_indices
    means = (np.bincount(bins, weights) / np.bincount(bins))[bins]
    between, within = float(means.var()), float((weights - means).var())
    f_statistic = between / max(int(bins.max()), 1) / (within / len(weights) + 1e-300)
    return weights / means ** (1 - _MIN_F_STATISTIC / max(f_statistic, _MIN_F_STATISTIC))


def _choose_fixed_effects(study: Study) -> tuple[str, ...]:
    """Return the categorical columns to project out. The others' dummies are ordinary covariates."""
    frame = study.selection.frame
    levels = {name: frame[name].nunique(dropna=False) for name in study.selection.categorical}
    for min_levels, max_share in _FIXED_EFFECT_RULES:
        names = tuple(name for name, count in levels.items() if count >= min_levels)
        if sum(levels[name] - 1 for name in names) <= max_share * len(frame):
            return names
    return ()
