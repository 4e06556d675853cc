"""The variance of an adjusted estimate under a sampling design, with Satterthwaite's degrees of freedom.

A row contributes (its weight)·(its residual, corrected for leverage) + (its share of the target)·(its fitted
effect, centred). For rows the correction is HC2, and for clusters CR2 (Bell and McCaffrey, 2002).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from aipw_theory.estimator import linalg
from aipw_theory.estimator.adjustment import AdjustedEstimate
from aipw_theory.estimator.least_squares import (
    POOLED,
    ArmModels,
    ArmRegression,
    LinearModel,
    PartiallyLinearModel,
)
from aipw_theory.estimator.sample import Sample
from aipw_theory.numerics.intervals import compute_t_interval
from aipw_theory.utils.arrays import Array, Index, sum_arrays

EFFECT = np.array([-1.0, 1.0])
CONTRASTS = (EFFECT, *np.eye(2))  # the effect, the control mean and the treated mean
_REMAINING_BIAS_SHARE = 0.6  # of an approximation's last shift, since it removes only part of a bias
# The error allowed to a model beyond its arm's range, in sd of the noise. With 0.5, thin tails of the
# propensity and an effect that grows in them covered under 90%.
_EXTRAPOLATION_ERROR = 0.75
# The share of the squared weights whose noise no residual may measure; it would cost 0.5% of the error.
_MAX_DROPPED_SHARE = 0.01
_NEGLIGIBLE_LEVERAGE = 0.005  # on average; pairs of rows then change the degrees of freedom by under 1%


@dataclass(frozen=True, kw_only=True)
class Uncertainty:
    """A variance, and the degrees of freedom of its estimate."""

    variance: float
    degrees_of_freedom: float = math.inf

    @property
    def std_error(self) -> float:
        """The square root of the variance."""
        return math.sqrt(self.variance)

    def compute_interval(self, estimate: float, level: float) -> tuple[float, float]:
        """Return the two-sided Student t interval around `estimate` at `level`."""
        return compute_t_interval(estimate, self.std_error, self.degrees_of_freedom, level)


@dataclass(frozen=True, kw_only=True)
class Contributions:
    """Each row's part of an estimate's error."""

    noise: Array  # measured by a regression's residuals
    heterogeneity: Array  # from the fitted effects, and from the residuals of an arm without a model
    coefficient_noise: float  # what the coefficients' error adds to the sum of squares of `heterogeneity`
    bias_allowance: float  # the squared bias that the models may have left


@dataclass(frozen=True, kw_only=True)
class _CorrectedRegression:
    """One regression's residuals, and its part of Bell and McCaffrey's matrix diag(diagonal) − P·Pᵀ."""

    arms: tuple[int, ...]
    rows: Index
    residuals: Array
    coefficient_noise: float
    diagonal: Array
    squared_norms: Array  # of the rows of P
    projections: Array  # P for clusters; for rows, any array with the sum of squares of P·Pᵀ
    dropped: float = 0.0  # the squared weights along directions in which a cluster is fitted exactly


class Sandwich:
    """The errors of the two arms' means, and of any contrast of them.

    `unmatched` is the share of the target beyond each arm's range. `clusters` replace the sample's.
    """

    def __init__(
        self, adjusted: AdjustedEstimate, unmatched: Array | None = None, clusters: Index | None = None
    ) -> None:
        sample, weights = adjusted.model.sample, adjusted.signed_weights
        self._original, clusters = adjusted, sample.clusters if clusters is None else clusters
        self._parts = _correct_regressions(adjusted, clusters)
        dropped = sum(part.dropped for part in self._parts)
        if not adjusted.model.is_pooled and dropped > _MAX_DROPPED_SHARE * (weights @ weights):
            # An arm's own dummy fits a cluster exactly. A dummy that both arms share leaves a residual.
            adjusted = replace(adjusted, model=ArmModels(sample, POOLED))
            self._parts = _correct_regressions(adjusted, clusters)
        self._adjusted, self._clusters, self._fitted_rows = adjusted, clusters, adjusted.model.fitted_rows
        self._unmatched = np.zeros(2) if unmatched is None else unmatched
        self.effect = adjusted.effect
        self.residuals = adjusted.residuals  # corrected for leverage
        for part in self._parts:
            self.residuals[part.rows] = part.residuals

    @cached_property
    def noise_degrees_of_freedom(self) -> float:
        """Bell and McCaffrey's degrees of freedom: (Σ eigenvalues)²/Σ eigenvalues² of their matrix."""
        if self._clusters is None:
            diagonal, norms = np.hstack([(part.diagonal, part.squared_norms) for part in self._parts])
            cross_terms = sum(np.sum(part.projections**2) for part in self._parts)
        else:
            diagonal, norms = np.sum([(part.diagonal, part.squared_norms) for part in self._parts], axis=0)
            stacked = np.hstack([part.projections for part in self._parts])
            cross_terms = np.sum((stacked.T @ stacked) ** 2)
        squares = diagonal @ (diagonal - 2 * norms) + cross_terms
        return max(float(np.sum(diagonal - norms) ** 2 / squares), 1.0) if squares > 0 else 1.0

    def replace_clusters(self, clusters: Index) -> Sandwich:
        """Return the sandwich of the same estimate for other `clusters`."""
        return Sandwich(self._original, self._unmatched, clusters)

    def compute_contributions(self, contrast: Array = EFFECT) -> Contributions:
        """Decompose the error of contrast·(the two means)."""
        adjusted, sample, shares = self._adjusted, self._adjusted.model.sample, self._adjusted.row_shares
        weights, fitted = contrast @ adjusted.weights, contrast @ adjusted.predictions
        errors = weights * self.residuals
        noise = sum(
            float(contrast[list(part.arms)].sum()) ** 2 * part.coefficient_noise for part in self._parts
        )
        if sample.response is not None:
            noise += _compute_calibration_gain(adjusted, fitted, sample.response.probability, noise)
        extrapolated = _EXTRAPOLATION_ERROR * contrast * self._unmatched
        allowance = float(_REMAINING_BIAS_SHARE * contrast @ adjusted.last_shift) ** 2
        allowance += (float(contrast @ EFFECT) / 2 * adjusted.residual_bias) ** 2  # half of it in each arm
        allowance += float(extrapolated @ extrapolated) * float(np.mean(self.residuals**2))
        # DoubleML's partially linear weights lose a share of the effect itself. No other weights do.
        allowance += (float(weights @ sample.treatment - contrast[1]) * self.effect) ** 2
        return Contributions(
            noise=errors * self._fitted_rows,
            heterogeneity=shares * (fitted - shares @ fitted) + errors * ~self._fitted_rows,
            coefficient_noise=float(noise),
            bias_allowance=allowance,
        )

    def compute_influence(self, contrast: Array = EFFECT) -> Array:
        """Return each row's part of the error of contrast·(the two means). The parts sum to 0."""
        parts = self.compute_contributions(contrast)
        influence = parts.noise + parts.heterogeneity
        return influence - influence.sum() * self._adjusted.row_shares

    def compute_uncertainty(self, contrast: Array = EFFECT) -> Uncertainty:
        """Return the variance of contrast·(the two means), with the effect's degrees of freedom."""
        parts = self.compute_contributions(contrast)
        terms = np.array([parts.noise, parts.heterogeneity, self._adjusted.row_shares])
        if self._clusters is not None:
            terms = linalg.sum_by_cluster(terms, self._clusters)
        noise, effects, shares = terms
        noise_variance = float(noise @ noise)
        effect_variance = max(float(effects @ (effects + 2 * noise)) - parts.coefficient_noise, 0)
        target_degrees = max(float((shares @ shares) ** 2 / np.sum((shares**2) ** 2)) - 1, 1)
        if not (variance := noise_variance + effect_variance):
            return Uncertainty(variance=0.0, degrees_of_freedom=target_degrees)
        inverse_degrees = (noise_variance / variance) ** 2 / self.noise_degrees_of_freedom
        inverse_degrees += (effect_variance / variance) ** 2 / target_degrees
        degrees = float(min(1 / inverse_degrees, len(noise) - 1))
        return Uncertainty(variance=variance + parts.bias_allowance, degrees_of_freedom=degrees)

    def compute_variance_terms(self) -> tuple[Array, Array]:
        """Return row terms whose means are the residual variances of the treatment and the outcome.

        The noise is weighted as in the estimate, so that their ratio also holds under heteroskedasticity.
        """
        model, n = self._adjusted.model, len(self.residuals)
        assert isinstance(model, PartiallyLinearModel)
        squares = model.sample.sample_weight * model.treatment_residuals**2
        noise_terms = n * self._adjusted.row_shares * self.residuals**2
        return squares * n / (n - model.covariate_model.solver.rank), noise_terms

    def compute_standard_deviations(self) -> tuple[float, float, float]:
        """Return the sd of each arm's noise, and of the effect over independent rows."""
        treated, shares = self._adjusted.model.sample.treated, self._adjusted.row_shares
        control_sd, treated_sd = (math.sqrt(np.mean(self.residuals[treated == arm] ** 2)) for arm in (0, 1))
        if not self._fitted_rows.all():  # the residuals of an arm without a model hold the effect's variation
            return control_sd, treated_sd, 0.0
        parts = self.compute_contributions()
        effect_variance = max(float(parts.heterogeneity @ parts.heterogeneity) - parts.coefficient_noise, 0)
        return control_sd, treated_sd, math.sqrt(effect_variance / (shares @ shares))


def compute_uncertainties(
    sandwich: Sandwich, sample: Sample, signed_weights: Array, contrasts: Sequence[Array]
) -> list[Uncertainty]:
    """Return the variance of each contrast of the two means, under the design that `sample` records."""
    if sample.cluster_dimensions:
        return _compute_multiway(sandwich, sample.cluster_dimensions, contrasts)
    if (deviations := sample.replicate_deviations) is None:
        return [sandwich.compute_uncertainty(contrast) for contrast in contrasts]
    # With replicate deviations f, the variance is the mean of (Σ f·influence)² divided by the mean of f².
    # The degrees of freedom are Satterthwaite's, for independent noise of constant variance.
    scaled = deviations * signed_weights
    gram, mean_square = scaled @ scaled.T, float(np.mean(deviations**2))
    return [
        Uncertainty(
            variance=float(np.mean((deviations @ sandwich.compute_influence(contrast)) ** 2)) / mean_square
            + sandwich.compute_contributions(contrast).bias_allowance,
            degrees_of_freedom=float(gram.trace() ** 2 / np.sum(gram**2)),
        )
        for contrast in contrasts
    ]


def _compute_multiway(
    sandwich: Sandwich, dimensions: Sequence[Index], contrasts: Sequence[Array]
) -> list[Uncertainty]:
    """Combine CR2 variances by inclusion and exclusion, over each intersection of the `dimensions`.

    The result is at least the largest one-way variance, and has the smallest one-way degrees of freedom.
    """
    totals, one_way = np.zeros(len(contrasts)), []
    for size in range(1, len(dimensions) + 1):
        for subset in combinations(dimensions, size):
            clustered = sandwich.replace_clusters(np.unique(subset, axis=1, return_inverse=True)[1].ravel())
            terms = [clustered.compute_uncertainty(contrast) for contrast in contrasts]
            totals -= (-1) ** size * np.array([term.variance for term in terms])
            one_way += [terms] if size == 1 else []
    return [
        Uncertainty(
            variance=max(total, *(term.variance for term in terms)),
            degrees_of_freedom=min(term.degrees_of_freedom for term in terms),
        )
        for total, *terms in zip(totals.tolist(), *one_way, strict=True)
    ]


def _compute_calibration_gain(
    adjusted: AdjustedEstimate, fitted: Array, response: Array, coefficient_noise: float
) -> float:
    """Return the variance that non-response would add to the target's mean of `fitted`, but does not.

    The covariates' means are known for all enrolled rows, so the linear part of `fitted` has no such error.
    """
    sample, shares = adjusted.model.sample, adjusted.row_shares
    covariates = sample.replace_columns(sample.columns[: 1 + adjusted.model.covariate_count])
    linear = LinearModel(covariates).predict_index(fitted)
    squares = (shares * (linear - shares @ linear)) ** 2
    return float(squares @ (1 - response) * max(1 - coefficient_noise / (squares.sum() or 1), 0))


def _correct_regressions(adjusted: AdjustedEstimate, clusters: Index | None) -> list[_CorrectedRegression]:
    model, residuals, weights = adjusted.model, adjusted.residuals, adjusted.signed_weights
    covariance = None  # the partially linear effect is constant, so its coefficients' error adds nothing
    if isinstance(model, ArmModels):
        covariance = _compute_target_covariance(model.sample, adjusted.row_shares, clusters)
    if clusters is None:
        return [_correct_rows(fit, residuals, weights, covariance) for fit in model.regressions]
    return [_correct_clusters(fit, residuals, weights, covariance, clusters) for fit in model.regressions]


def _compute_target_covariance(sample: Sample, shares: Array, clusters: Index | None) -> Array:
    """Return Σ vvᵀ over rows or `clusters`, where v sums share·(x − the target's mean)."""
    mean, arm_shares = sample.columns @ shares, [shares[sample.treated == arm] for arm in (0, 1)]
    if clusters is not None:
        sums = np.array([np.bincount(clusters, column * shares) for column in sample.columns])
        moments = sums @ sums.T
    elif sample.grams is not None and all(np.ptp(values) < 1e-15 for values in arm_shares):
        moments = sum_arrays(arm_shares[arm][0] ** 2 * sample.grams[arm] for arm in (0, 1))
    else:
        moments = linalg.compute_weighted_gram(sample.columns, shares**2)
    cross = np.outer(mean, moments[0])
    return moments - cross - cross.T + moments[0, 0] * np.outer(mean, mean)


def _correct_rows(
    regression: ArmRegression, residuals: Array, weights: Array, covariance: Array | None
) -> _CorrectedRegression:
    """Apply HC2 to `regression`. `weights` are the effect's, and `covariance` is the target mean's."""
    maps = [(subset, regression.compute_basis_map(arm)) for arm, subset in regression.training.items()]
    rows, sample_weight, root = regression.rows, regression.sample_weight, regression.solver.root
    leverage = sample_weight * np.concatenate([subset.compute_squared_norms(basis) for subset, basis in maps])
    noise, diagonal = linalg.apply_hc2_correction(residuals[rows], leverage), np.zeros(len(weights))
    diagonal[rows] = noise.gain * weights[rows] ** 2
    projections = squared_norms = diagonal[rows] * leverage  # the diagonal of P·Pᵀ dominates at low leverage
    if regression.rank >= _NEGLIGIBLE_LEVERAGE * len(rows):
        projections = sum_arrays(
            basis.T @ subset.compute_gram(diagonal[subset.rows] * subset.sample_weight) @ basis
            for subset, basis in maps
        )
    trace = 0.0 if covariance is None else np.vdot(root, covariance @ root)
    return _CorrectedRegression(
        arms=regression.arms,
        rows=rows,
        residuals=noise.residuals,
        coefficient_noise=noise.variance * float(sample_weight @ sample_weight / sample_weight.sum() * trace),
        diagonal=diagonal[rows],
        squared_norms=squared_norms,
        projections=projections,
    )


def _correct_clusters(
    regression: ArmRegression, residuals: Array, weights: Array, covariance: Array | None, clusters: Index
) -> _CorrectedRegression:
    """Apply CR2 to `regression`. `weights` are the effect's, and `covariance` is the target mean's."""
    rows, count, root = regression.rows, int(clusters.max()) + 1, regression.solver.root
    clusters, scale = clusters[rows], np.sqrt(regression.sample_weight)
    maps = [(subset, regression.compute_basis_map(arm)) for arm, subset in regression.training.items()]
    basis = np.vstack([block.T @ basis_map for subset, basis_map in maps for block in subset.blocks])
    basis *= scale[:, None]
    values = np.column_stack([residuals[rows] * scale, weights[rows]])
    corrected, dropped = linalg.apply_cr2_correction(basis, values, clusters)
    scores = linalg.sum_basis_by_cluster(basis, corrected[:, 0], clusters, count)[:, len(regression.arms) :]
    projections = linalg.sum_basis_by_cluster(basis, corrected[:, 1], clusters, count)
    noise = 0.0 if covariance is None else np.vdot(scores.T @ scores, root.T @ covariance @ root)
    return _CorrectedRegression(
        arms=regression.arms,
        rows=rows,
        residuals=corrected[:, 0] / scale,
        coefficient_noise=float(noise),
        diagonal=np.bincount(clusters, corrected[:, 1] ** 2, count).astype(float),
        squared_norms=np.vecdot(projections, projections),
        projections=projections,
        dropped=float(dropped[1]),
    )
