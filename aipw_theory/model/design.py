"""A design: a population, an estimator and a size. It is validated once, and is the theory's only input."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from aipw_theory.exceptions import InputError
from aipw_theory.model.estimator import MIN_SPECTRAL_DEGREES_OF_FREEDOM, Estimator, Penalty, TunedPenalty
from aipw_theory.utils.arrays import Array, FloatOrArray

MAX_SAMPLED_P = 5000  # for a lasso on correlated covariates, whose time grows as p² to p³
MAX_DESIGNS = 10_000_000  # their results take a few gigabytes

type CovariateKind = Literal["gaussian", "uniform", "genotype"]


@dataclass(frozen=True, kw_only=True, eq=False)  # Its arrays are unhashable, so a cache uses its identity.
class Spectrum:
    """Eigenvalues μ, with each one's share of the covariates and of the variance of the true log-odds.

    `correlation` is ρ when they represent correlations of ρ^|i − j|, and `alignment` is α when the signal's
    shares are proportional to shares·μ^α (docs/reference/theory.md, "Correlated covariates").
    """

    eigenvalues: Array
    shares: Array
    signal_shares: Array
    correlation: float | None = None
    alignment: float | None = None

    @property
    def is_heterogeneous(self) -> bool:
        """Whether a penalty shrinks some directions more than others."""
        return len(self.eigenvalues) > 1

    @property
    def mean(self) -> float:
        """The mean eigenvalue, which is 1 for standardised covariates."""
        return float(self.eigenvalues.dot(self.shares))


UNCORRELATED = Spectrum(
    eigenvalues=np.ones(1), shares=np.ones(1), signal_shares=np.ones(1), correlation=0.0, alignment=1.0
)


@dataclass(frozen=True, kw_only=True)
class Treatment:
    """A ~ Bernoulli(s(intercept + gamma·Z)), where Z is a standard normal index of the covariates.

    With an `sd` it is continuous: gamma·Z plus noise of that sd. It then has no arms, and its share is NaN.
    """

    gamma: FloatOrArray
    intercept: FloatOrArray
    treated_share: FloatOrArray
    sd: float | None = None

    @property
    def is_continuous(self) -> bool:
        """Whether it is continuous, and not 0 or 1."""
        return self.sd is not None

    @property
    def arm_shares(self) -> tuple[FloatOrArray, FloatOrArray]:
        """P(A = 0) and P(A = 1)."""
        return 1 - self.treated_share, self.treated_share


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Y(d) = sd·(confounding·Z + √(1 − confounding²)·z₁) + (d − ½)·e·z₂ + noise of sd sigma_d.

    z₁ and z₂ are further indices of the covariates. e is `effect_scale`, times √(p/n) if `per_covariate`,
    which is how the paper scales it. Least squares makes `sd` and `confounding` irrelevant, so they may be
    None. `effect` is added to the treated's outcome. A 0/1 outcome has a `risk`, which sets its noise.
    """

    sigma0: float = 1.0
    sigma1: float = 1.0
    effect_scale: float = 0.0
    per_covariate: bool = False
    sd: float | None = None
    confounding: float | None = None
    effect: float = 0.0
    effect_is_given: bool = False
    risk: float | None = None

    def compute_noise_scale(self, treatment_sd: float) -> float:
        """Return the positive scale of what no fit explains, for treatment noise of sd `treatment_sd`."""
        return max(self.sigma0, self.sigma1, self.effect_scale * treatment_sd)


@dataclass(frozen=True, kw_only=True)
class Sparsity:
    """Each of Z, z₁ and z₂ has `nonzero` covariates of its own, with coefficients ∝ j^(−decay)."""

    nonzero: FloatOrArray  # an integer, or an array of them
    decay: float = 0.0

    @property
    def coefficients(self) -> Array:
        """The nonzero coefficients of one index, whose variance is 1."""
        coefficients = np.arange(1.0, self.nonzero + 1) ** -self.decay
        return coefficients / np.linalg.norm(coefficients)


@dataclass(frozen=True, kw_only=True)
class Population:
    """The data's distribution. `design_effect` multiplies every variance; `sparsity` affects only a lasso."""

    treatment: Treatment
    spectrum: Spectrum
    outcome: Outcome
    design_effect: float = 1.0
    sparsity: Sparsity | None = None

    @property
    def indices_used(self) -> tuple[bool, bool, bool]:
        """Whether the treatment or the outcome depends on Z, on z₁ and on z₂."""
        sd, confounding = self.outcome.sd or 0.0, self.outcome.confounding or 0.0
        uses_z = np.any(self.treatment.gamma) or sd * confounding
        return bool(uses_z), bool(sd) and abs(confounding) < 1, bool(self.outcome.effect_scale)

    @property
    def min_covariate_count(self) -> int:
        """The number of covariates with a nonzero coefficient. For an array, the minimum."""
        return int(np.min(self.nonzero)) * sum(self.indices_used)

    @property
    def nonzero(self) -> FloatOrArray:
        """The number of nonzero coefficients of each index, or 0 if it is not stated."""
        return self.sparsity.nonzero if self.sparsity else 0


@dataclass(frozen=True, kw_only=True)
class UnsizedDesign:
    """A population and an estimator, for a study of any size."""

    population: Population
    estimator: Estimator

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array call, or () for one design."""
        return broadcast_shape(*self._broadcast_values)

    @property
    def _broadcast_values(self) -> tuple[FloatOrArray, ...]:
        penalties = *self.estimator.propensity.penalty.strengths, *self.estimator.outcome.penalty.strengths
        return self.population.treatment.gamma, self.population.nonzero, *penalties

    @property
    def is_sampled(self) -> bool:
        """Whether the asymptotic values need Monte Carlo, as those of a lasso on correlated covariates do."""
        return self.estimator.has_lasso and self.population.spectrum.is_heterogeneous

    @property
    def least_squares_threshold(self) -> FloatOrArray:
        """The p/n at which the smallest outcome regression has as many rows as covariates."""
        estimator, share = self.estimator, 1.0
        if estimator.score.has_arms:
            share = estimator.outcome.get_min_training_size(
                estimator.estimand, self.population.treatment.arm_shares
            )
        return share * estimator.scheme.min_outcome_share

    def scale_mle_threshold(self, threshold: FloatOrArray) -> FloatOrArray:
        """Convert the MLE's `threshold` on kappa to one on p/n, for the smallest propensity training set."""
        return threshold * self.estimator.scheme.min_propensity_share

    def with_size(self, n: int, p: int) -> UnresolvedDesign:
        """Return the design with `n` rows and `p` covariates."""
        return UnresolvedDesign(population=self.population, estimator=self.estimator, p_over_n=p / n, n=n)


@dataclass(frozen=True, kw_only=True)
class UnresolvedDesign(UnsizedDesign):
    """A design as it was requested: an automatic penalty or clip has no value yet.

    The ratio, the treatment's parameters, `nonzero` and the penalties may be arrays that broadcast together.
    """

    p_over_n: FloatOrArray
    n: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array call, or () for one design."""
        return broadcast_shape(self.p_over_n, *self._broadcast_values)

    @property
    def max_p(self) -> int:
        """The largest number of covariates in the call, or 0 without an n."""
        return round(float(np.max(self.p_over_n, initial=0)) * (self.n or 0))

    @property
    def is_spectral(self) -> FloatOrArray:
        """Whether `estimate` would use the spectral method, at each p/n."""
        has_rows = self.n is None or self.n > MIN_SPECTRAL_DEGREES_OF_FREEDOM
        return (self.p_over_n > self.estimator.spectral_ratio) & has_rows

    @property
    def kappa(self) -> FloatOrArray:
        """The ratio of p to the mean number of rows that train one propensity model."""
        return self.p_over_n / self.estimator.scheme.mean_training_share

    @property
    def effect_sd(self) -> FloatOrArray:
        """The standard deviation e of the effect over rows."""
        outcome = self.population.outcome
        return outcome.effect_scale * self.p_over_n**0.5 if outcome.per_covariate else outcome.effect_scale

    def replace(self, **changes: Any) -> UnresolvedDesign:
        """Return a copy with `changes`. It is unresolved, since resolved values may depend on them."""
        values = {field.name: getattr(self, field.name) for field in fields(UnresolvedDesign)}
        return UnresolvedDesign(**values | changes)

    def with_estimator(self, **changes: Any) -> UnresolvedDesign:
        """Return a copy with `changes` applied to the estimator."""
        return self.replace(estimator=replace(self.estimator, **changes))

    def with_penalties(
        self, propensity: Penalty | TunedPenalty, outcome: Penalty | TunedPenalty
    ) -> UnresolvedDesign:
        """Return a copy with these penalties on the two fits."""
        return self.replace(estimator=self.estimator.with_penalties(propensity, outcome))


@dataclass(frozen=True, kw_only=True)
class Design(UnresolvedDesign):
    """A design from `resolve_auto_parameters`: the two penalties and the `clip` are numbers.

    The estimator stays as it was requested, because on simulated data it makes its own choices.
    """

    penalty: Penalty
    outcome_penalty: Penalty
    clip: FloatOrArray

    @property
    def ridge(self) -> FloatOrArray:
        """λ, the propensity's ridge penalty."""
        return self.penalty.ridge


def make_aligned_spectrum(eigenvalues: Array, shares: Array, alignment: float) -> Spectrum:
    """Return the spectrum whose signal is proportional to shares·μ^alignment."""
    signal = shares * (eigenvalues / eigenvalues.max()) ** alignment
    shares, signal = shares / shares.sum(), signal / signal.sum()
    return Spectrum(eigenvalues=eigenvalues, shares=shares, signal_shares=signal, alignment=alignment)


def make_banded_spectrum(correlation: float, alignment: float) -> Spectrum:
    """Return a quadrature for correlations of ρ^|i − j|: μ = (1 − ρ²)/(1 − 2ρ·cos θ + ρ²) for uniform θ.

    The nodes are Chebyshev's in log μ, in which a penalty's poles stay π away however near ρ is to 1.
    """
    if abs(correlation) < 1e-15:
        return replace(UNCORRELATED, alignment=alignment)
    half_width = 2 * math.atanh(abs(correlation))  # of the range of log μ
    count = math.ceil(6 + 4 * half_width**0.5 + half_width * (6 + abs(alignment) / 3))
    angle = (np.arange(count) + 0.5) * math.pi / count
    below, above = (2 * half_width * function(angle / 2) ** 2 for function in (np.sin, np.cos))
    density = np.sin(angle) / np.sqrt(np.expm1(below) * -np.expm1(-above))
    spectrum = make_aligned_spectrum(np.exp(below - half_width), density, alignment)
    return replace(spectrum, correlation=correlation)


def broadcast_shape(*values: FloatOrArray) -> tuple[int, ...]:
    """Return the shape to which `values` broadcast, or () if all are scalars."""
    shapes = [value.shape for value in values if isinstance(value, np.ndarray)]
    try:
        shape = np.broadcast_shapes(*shapes) if shapes else ()
    except ValueError:
        raise InputError(f"The arrays do not broadcast together: their shapes are {shapes}.") from None
    if (count := math.prod(shape)) > MAX_DESIGNS:
        raise InputError(f"One call takes at most {MAX_DESIGNS:,} designs; got {count:,}.", limit=MAX_DESIGNS)
    return shape
